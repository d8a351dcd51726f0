"""Training scenes: crops of real pictures, restained, with synthetic ink, fat and artefacts.

Light that passes through layers adds their optical densities, so scenes are built in density.
"""

import io

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage
from scipy.spatial import KDTree

from benchmarks.tissue.pictures import FAT, GLASS, INK, TISSUE, Picture
from featstore.pixels.glass import DENSITY, glass_colour
from featstore.pixels.segmenter import SEGMENTER_MPP

SIDE = 96
ALLOWED = np.array([[1, 1, 1], [1, 0, 0], [0, 1, 0], [0, 1, 0], [0, 0, 1]], bool)
"""For each label, which of glass, tissue and ink would be a right answer."""

_POOL = 2 * SIDE
_PENS = np.array(
    [
        *[(20, 20, 22), (45, 35, 45), (75, 70, 80), (110, 105, 112)],  # black
        *[(20, 50, 170), (30, 30, 185), (70, 130, 205), (70, 60, 190)],  # blue
        *[(20, 130, 70), (70, 185, 165), (25, 80, 70)],  # green
        *[(200, 25, 40), (215, 45, 60), (165, 20, 35), (230, 75, 85), (235, 110, 45)],  # red
        *[(110, 35, 165), (85, 25, 130), (145, 60, 195), (130, 30, 130)],  # purple
        *[(235, 50, 150), (245, 95, 175), (215, 35, 170), (225, 45, 110)],  # pink
    ]
)
_STAINS = np.array([[0.65, 0.70, 0.29], [0.12, 0.93, 0.33], [0, 0, 1]])  # H, E and the rest
_UNMIX = np.linalg.inv(_STAINS)
_OTHER_STAINS = np.array(
    [
        [[0.62, 0.60, 0.33], [0.20, 0.20, 0.12]],  # haematoxylin alone
        [[0.35, 0.58, 0.80], [0.36, 0.33, 0.18]],  # DAB in nuclei
        [[0.70, 0.62, 0.30], [0.30, 0.50, 0.70]],  # DAB in cytoplasm
        [[0.30, 0.85, 0.50], [0.80, 0.50, 0.22]],  # trichrome
        [[0.20, 0.70, 0.40], [0.80, 0.30, 0.20]],  # Alcian blue, or light green
        [[0.25, 0.85, 0.65], [0.05, 0.20, 0.70]],  # picrosirius red
    ]
)


class Scenes:
    def __init__(self, pictures: list[Picture], seed: int) -> None:
        weights = np.array([picture.weight for picture in pictures])
        self._rng = np.random.default_rng(seed)
        self._pictures, self._weights = pictures, weights / weights.sum()
        self._glass = [DENSITY[glass_colour(picture.rgb)] for picture in pictures]
        self._places = [self._places_of(picture) for picture in pictures]
        self._noises = {grain: self._make_noise(grain) for grain in (0.6, 1.5, 4, 12)}
        self._strokes = [self._make_stroke() for _ in range(400)]
        self._fats = [self._make_fat() for _ in range(6)]

    def draw(self) -> tuple[np.ndarray, np.ndarray]:
        """(SIDE, SIDE, 3) densities, and (SIDE, SIDE, 3) bool: the classes that are right."""
        chance = self._rng.random
        density, labels, is_he = self._crop()
        dirt = (labels == GLASS) & (density[..., 1] > 0.06)
        if not (labels == INK).any() and dirt.mean() < 0.05:
            density = self._vary_tissue(density, labels, is_he)
        allowed = ALLOWED[labels]
        allowed[dirt, 2] = True
        if chance() < (0.1 if (labels == FAT).any() else 0.35):
            self._add_artefact(density, allowed)
        if chance() < (0.1 if (labels == INK).any() else 0.45):
            density = self._add_ink(density, allowed)
        return self._scan(density), allowed

    def _places_of(self, picture: Picture) -> list[np.ndarray]:
        coarse = picture.labels[::8, ::8]
        red, green, _ = picture.rgb[::8, ::8].astype(int).transpose(2, 0, 1)
        hard = [
            (coarse == TISSUE) & (green < 110),
            *2 * [(coarse == TISSUE) & (red - green > 85)],  # blood, and bright eosin
            *2 * [ndimage.binary_erosion(coarse == GLASS) & (green < green.max() - 22)],  # dirt
        ]
        kinds = [coarse == label for label in (GLASS, TISSUE, TISSUE, TISSUE, FAT, FAT, INK, INK)]
        return [8 * np.argwhere(kind) for kind in (*kinds, *hard) if kind.sum() > 20]

    def _crop(self) -> tuple[np.ndarray, np.ndarray, bool]:
        rng = self._rng
        index = rng.choice(len(self._pictures), p=self._weights)
        picture, kinds = self._pictures[index], self._places[index]
        places = kinds[rng.integers(len(kinds))]
        side = SIDE * SEGMENTER_MPP / picture.mpp * np.exp(rng.uniform(-0.9, 0.45))
        side = min(int(side), *picture.labels.shape)
        corner = places[rng.integers(len(places))] - rng.integers(side, size=2)
        top, left = corner.clip(0, np.array(picture.labels.shape) - side)
        window, turn = np.s_[top : top + side, left : left + side], rng.integers(4)
        rgb = Image.fromarray(picture.rgb[window]).resize((SIDE, SIDE), Image.Resampling.BICUBIC)
        labels = Image.fromarray(picture.labels[window]).resize(rgb.size, Image.Resampling.NEAREST)
        density = DENSITY[np.rot90(np.asarray(rgb), turn)] - self._glass[index]
        return density, np.rot90(np.asarray(labels), turn).copy(), picture.is_he

    def _vary_tissue(self, density: np.ndarray, labels: np.ndarray, is_he: bool) -> np.ndarray:
        rng, chance = self._rng, self._rng.random
        solid = (labels == TISSUE) * (density[..., 1] / 0.3).clip(0, 1)
        level = np.median(density[..., 1][labels == TISSUE]) if (labels == TISSUE).any() else 0
        if is_he and level < 0.7 and chance() < 0.25:  # blood, lymphocytes, melanin or a fold
            kind = rng.integers(4)
            colour = np.array([(0.12, 1, 0.7), (0.8, 1, 0.4), (0.6, 0.85, 1), (0.5, 1, 0.45)])[kind]
            where = (self._noise(rng.choice([4, 12])) + 0.4 * self._noise(1.5) - 0.4).clip(0, 1)
            if kind == 3:
                where = (1.5 - 9 * np.abs(self._noise(12) + 0.05 * self._noise(1.5))).clip(0, 1)
            grain = 1 + (0.45 if kind == 2 else rng.uniform(0.08, 0.3)) * self._noise(0.6)
            density += (rng.uniform(0.3, 0.9) * where * solid * grain.clip(0))[..., None] * colour
        if is_he and chance() < 0.14:  # a lobule of fat
            where = self._noise(12) + 0.1 * self._noise(1.5) > rng.uniform(-1, 0.5)
            walls = self._from(self._fats) * np.exp(0.3 * self._noise(4) + rng.uniform(-4.3, -2.8))
            colour = (rng.uniform(0.2, 0.75), 1, rng.uniform(0.35, 0.7))
            density[where], labels[where] = walls[where][:, None] * colour, FAT
        if chance() < 0.2:  # fragments and needle cores, which are shaped like strokes
            kept = self._noise(rng.choice([4, 12])) > 0.2
            if chance() < 0.6:
                kept = self._from(self._strokes)[..., 0] + 0.2 * self._noise(1.5) > 0.55
            density *= ndimage.gaussian_filter(kept.astype(np.float32), 0.5)[..., None]
            labels[~kept] = GLASS
        stains = _STAINS + rng.normal(0, 0.05, (3, 3))
        is_dense = level > 0.25 and not (labels == FAT).any()  # so that it still shows afterwards
        if is_he and is_dense and level < 0.7 and chance() < 0.15:
            stains[:2] = _OTHER_STAINS[rng.integers(6)] + rng.normal(0, 0.04, (2, 3))
        stains[:2] *= np.exp(rng.normal(0, 0.22, (2, 1)))
        strength = min(np.exp(rng.uniform(-0.3, 0.6)), 1.5 / max(level, 0.1))
        if is_dense and chance() < 0.2:
            strength = rng.uniform(0.07, 0.2) / level  # faded
        if is_he:
            density = density @ (strength * _UNMIX @ stains.clip(0.02)).astype(np.float32)
        if is_dense and chance() < 0.2:  # out of focus
            density = ndimage.gaussian_filter(density, rng.uniform(0.5, 1.5), axes=(0, 1))
        return density

    def _add_artefact(self, density: np.ndarray, allowed: np.ndarray) -> None:
        rng, kind = self._rng, self._rng.integers(7)
        y, x = np.mgrid[:SIDE, :SIDE] - rng.uniform(0, SIDE, (2, 1, 1))
        angle, colour = rng.uniform(0, 2 * np.pi), 1 + rng.normal(0, 0.07, 3)
        across = x * np.cos(angle) + y * np.sin(angle)
        if kind < 3:  # tinted film or mounting medium
            edge = across + rng.uniform(0, 8) * self._noise(12) + rng.uniform(0, 40)
            amount = (edge / rng.choice([1, 1, 20])).clip(0, 1) * (1 + 0.1 * self._noise(12))
            amount *= rng.uniform(0.02, 0.17)
            colour = (rng.uniform(0.4, 1.1), 1, rng.uniform(0.3, 1.3))
        elif kind < 5:  # the edge of a coverslip, or of a bubble
            distance = across if kind == 3 else np.hypot(x, y) - rng.uniform(4, 60)
            amount = (rng.uniform(0.7, 4 if kind == 3 else 2) - np.abs(distance)).clip(0, 1)
            amount *= rng.uniform(0.1, 1.3) * (1 + 0.2 * self._noise(1.5))
        elif kind == 5:  # dust and smears
            amount = (self._noise(rng.choice([0.6, 1.5, 4])) - rng.uniform(1.3, 2.8)).clip(0, 1)
            amount *= rng.uniform(0.05, 0.6)
        else:  # not scanned
            density[x > 0], allowed[x > 0] = rng.uniform(-0.15, 0), ALLOWED[GLASS]
            return
        density += amount[..., None] * colour
        allowed[amount > 0.3, 2] = True

    def _add_ink(self, density: np.ndarray, allowed: np.ndarray) -> np.ndarray:
        rng = self._rng
        cover, streaks = self._from(self._strokes).transpose(2, 0, 1)
        pen = (_PENS[rng.integers(len(_PENS))] + rng.normal(0, 10, 3)).clip(5, 250)
        colour = -np.log(pen / 255)
        if rng.random() < 0.3:  # opaque
            amount = (cover * rng.uniform(0.6, 1))[..., None]
            density = -np.log((1 - amount) * np.exp(-density) + amount * pen / 255)
            sure, trace = cover > 0.5, cover > 0.1
        else:
            amount = (
                cover
                * rng.uniform(max(0.45, min(1, 0.6 / colour.max())), 1.2)
                * (1 + rng.uniform(0, 0.35) * streaks).clip(0)
            )
            if rng.random() < 0.15:  # a dry pen skips
                amount *= (1.2 + self._noise(4) * 0.4 + streaks * 0.7).clip(0, 1)
            density = density + amount[..., None] * colour
            sure = (cover > 0.5) & (amount * colour.max() > 0.25)
            trace = (amount * colour.max() > 0.08) | (cover > 0.5)
        allowed[trace, 2] = True
        allowed[sure] = ALLOWED[INK]
        return density

    def _scan(self, density: np.ndarray) -> np.ndarray:
        """Through a camera with stray light and noise, and with the glass's colour a little off."""
        rng = self._rng
        glass, stray = rng.uniform(215, 255), rng.uniform(0, 0.07)
        light = glass * (stray + (1 - stray) * np.exp(-density.astype(np.float32)))
        light += (rng.uniform(0, 0.8) * self._noise(0.6) + 0.5 * self._noise(12))[..., None]
        rgb = light.clip(0, 255).round().astype(np.uint8)
        if rng.random() < 0.2:
            Image.fromarray(rgb).save(
                file := io.BytesIO(), "jpeg", quality=rng.integers(70, 95).item()
            )
            rgb = np.asarray(Image.open(file))
        error = rng.normal(0, 0.004, 3) + (rng.uniform(0, 0.09) if rng.random() < 0.15 else 0)
        return DENSITY[rgb] + (np.log(glass / 255) + error).astype(np.float32)

    def _noise(self, grain: float) -> np.ndarray:
        return self._from([self._noises[grain]])

    def _from(self, pool: list[np.ndarray]) -> np.ndarray:
        whole = pool[self._rng.integers(len(pool))]
        top, left = self._rng.integers(len(whole) - SIDE, size=2)
        return np.rot90(whole[top : top + SIDE, left : left + SIDE], self._rng.integers(4))

    def _make_noise(self, grain: float) -> np.ndarray:
        noise = ndimage.gaussian_filter(self._rng.standard_normal((768, 768), np.float32), grain)
        return noise / noise.std()

    def _make_stroke(self) -> np.ndarray:
        """(_POOL, _POOL, 2): how much a line, ring or dot covers, and streaks that run along it."""
        rng, lines = self._rng, Image.new("1", (_POOL, _POOL))
        for _ in range(rng.integers(1, 4)):
            bend = rng.normal(0, rng.choice([0.02, 0.15])) + rng.normal(0, 0.04, 60)
            heading = rng.uniform(0, 2 * np.pi) + bend.cumsum()
            steps = 3 * np.column_stack([np.cos(heading), np.sin(heading)])
            path = steps[: rng.choice([2, 20, 60, 60, 60])].cumsum(axis=0)
            path += rng.uniform(0.3, 0.7, 2) * _POOL - path[len(path) // 2]
            ImageDraw.Draw(lines).line(path.ravel().tolist(), 1)
        distance = ndimage.distance_transform_edt(~np.asarray(lines))
        wobble = self._noises[4][:_POOL, :_POOL] * rng.uniform(0, 0.06)
        radius = np.exp(rng.uniform(np.log(3.5), np.log(32))) * (1 + wobble)
        cover = ((radius - distance) / rng.uniform(1, 4) + 0.5).clip(0, 1)
        streaks = np.interp(distance / radius, np.linspace(0, 1, 5), rng.normal(0, 0.8, 5))
        streaks += 0.5 * self._noises[12][rng.integers(500) :, rng.integers(500) :][:_POOL, :_POOL]
        return np.dstack([cover, streaks]).astype(np.float32)

    def _make_fat(self) -> np.ndarray:
        """Walls of cells 60 to 130 µm wide, with a mean of 1."""
        fine = 3 * _POOL
        cells = int((_POOL * SEGMENTER_MPP / self._rng.uniform(60, 130)) ** 2)
        tree = KDTree(self._rng.uniform(0, fine, (cells, 2)))
        nearest, second = tree.query(np.indices((fine, fine)).reshape(2, -1).T, 2)[0].T
        walls = (second - nearest < 1).reshape(_POOL, 3, _POOL, 3).mean(axis=(1, 3))
        return (walls / walls.mean()).astype(np.float32)
