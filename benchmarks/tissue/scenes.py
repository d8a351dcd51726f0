"""Training scenes: crops of real pictures, restained, with synthetic ink, fat and artefacts.

Light that passes through layers adds their optical densities, so scenes are built in density.
"""

import io

import numpy as np
from PIL import Image
from scipy import ndimage

from benchmarks.tissue.patterns import SIDE, Patterns
from benchmarks.tissue.pictures import FAT, GLASS, INK, TISSUE, Picture
from featstore.pixels.glass import DENSITY, glass_colour
from featstore.pixels.segmenter import SEGMENTER_MPP, mirrored

ALLOWED = np.array([[1, 1, 1], [1, 0, 0], [0, 1, 0], [0, 1, 0], [0, 0, 1]], bool)
"""For each label, which of glass, tissue and ink would be a right answer."""

_PENS = np.array(
    [
        *[(20, 20, 22), (45, 35, 45), (75, 70, 80), (110, 105, 112)],  # black
        *[(20, 50, 170), (30, 30, 185), (70, 130, 205), (70, 60, 190)],  # blue
        *[(20, 130, 70), (70, 185, 165), (25, 80, 70)],  # green
        *[(10, 95, 60), (15, 110, 125), (25, 30, 85)],  # dark green, teal and navy
        *[(200, 25, 40), (215, 45, 60), (165, 20, 35), (230, 75, 85), (235, 110, 45)],  # red
        *[(110, 35, 165), (85, 25, 130), (145, 60, 195), (130, 30, 130)],  # purple
        *[(235, 50, 150), (245, 95, 175), (215, 35, 170), (225, 45, 110)],  # pink
        *[(120, 70, 30), (150, 85, 45), (90, 50, 30)],  # brown
    ]
)
_UNLIKE_TISSUE = 14  # so many of the first pens can be told from vessels and folds, however thin
_DENSE_TISSUES = np.array(  # the least and most red and blue that go with one unit of green
    [
        *2 * [[(0.5, 0.32), (0.9, 0.55)]],  # lymphocytes
        [(0.3, 0.17), (0.65, 0.35)],  # the same, through a scanner with vivid colours
        [(0.6, 0.55), (0.85, 0.75)],  # and with dull ones
        [(0.08, 0.3), (0.45, 0.65)],  # collagen, muscle, keratin and colloid
        *2 * [[(0.1, 0.6), (0.42, 1)]],  # blood, and thick frozen sections
        [(0.5, 1.1), (0.85, 1.45)],  # DAB
        [(0.05, 0.9), (0.6, 1.6)],  # blood in trichromes, bile and haemosiderin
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
        self._patterns = Patterns(self._rng)
        self._noise = self._patterns.noise
        self._bare, self._real_strokes = self._gather()

    def draw(self) -> tuple[np.ndarray, np.ndarray]:
        """(SIDE, SIDE, 3) densities, and (SIDE, SIDE, 3) bool: the classes that are right."""
        rng, chance = self._rng, self._rng.random
        density, labels, is_he = self._crop()
        is_small = chance() < 0.12
        dirt = (labels == GLASS) & (density[..., 1] > 0.06)
        if not (labels == INK).any() and dirt.mean() < 0.05:
            if (labels == TISSUE).mean() > 0.15 and chance() < 0.33:
                density = self._make_dense(density, labels)
            else:
                density = self._vary_tissue(density, labels, is_he)
            if (labels == TISSUE).mean() > 0.4 and chance() < (0.7 if is_small else 0.35):
                density = self._cut_away(density, labels)
        allowed = ALLOWED[labels]
        allowed[dirt, 2] = True
        if chance() < (0.1 if (labels == FAT).any() else 0.3):
            self._add_artefact(density, allowed)
        if chance() < (0.1 if (labels == INK).any() else 0.2 if is_small else 0.5):
            density = self._add_ink(density, allowed, _UNLIKE_TISSUE if is_small else len(_PENS))
        density = self._scan(density)
        if is_small:
            height, width = rng.integers(14, 56) + rng.integers(12, size=2)
            top, left = rng.integers(SIDE - max(height, width), size=2)
            window = np.s_[top : top + height, left : left + width]
            density, allowed = mirrored(density[window]), mirrored(allowed[window])
            if chance() < 0.45:  # with little glass in view, white is taken for its colour
                density += rng.uniform(0, 0.08 if (~allowed[..., 1]).any() else 0.6)
        return density, allowed

    def _gather(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Real glass with its noise, and real strokes on glass, laid out like `Patterns.stroke`."""
        bare, strokes = [np.zeros((SIDE, SIDE, 3), np.float32)], [self._patterns.stroke()]
        for _ in range(7000):
            density, labels, _ = self._crop()
            inked = labels == INK
            if (labels == GLASS).all() and np.percentile(np.abs(density), 99) < 0.04:
                bare.append(density)
            elif inked.mean() > 0.05 and (labels == TISSUE).mean() < 0.01:
                if ndimage.minimum_filter(labels != GLASS, 36).any() or inked.mean() > 0.5:
                    continue  # in a stain's colour, so wide a stroke would look like tissue
                amount = density.max(axis=2) * ndimage.maximum_filter(inked, 5)
                amount /= max(np.median(amount[inked]), 0.1)
                strokes.append(np.dstack([(1.5 * amount).clip(0, 1), 3 * (amount.clip(0.6) - 1)]))
        return bare, strokes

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
        flip = rng.choice([1, -1])
        density = DENSITY[np.rot90(np.asarray(rgb)[::flip], turn)] - self._glass[index]
        return density, np.rot90(np.asarray(labels)[::flip], turn).copy(), picture.is_he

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
            walls = self._patterns.fat() * np.exp(0.3 * self._noise(4) + rng.uniform(-4.3, -2.8))
            colour = (rng.uniform(0.2, 0.75), 1, rng.uniform(0.35, 0.7))
            density[where], labels[where] = walls[where][:, None] * colour, FAT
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

    def _make_dense(self, density: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Repaints some or all of the tissue as dark as pen, and nearly as even."""
        rng, chance = self._rng, self._rng.random
        green = density[..., 1].clip(0.01)
        relative = green / np.median(green[labels == TISSUE])
        where = (labels == TISSUE) * (2 * relative - 0.3).clip(0, 1)
        if chance() < 0.3:  # a node, or a core of one, in its capsule
            depth = self._patterns.oval(12, 150) + rng.uniform(0.3, 2) * self._noise(4)
            depth += rng.uniform(0, 0.8) * self._noise(1.5)
            capsule = depth > -rng.uniform(1, 10)
            if chance() < 0.6:
                density, labels[:] = self._patterns.cut(self._bare).copy(), GLASS
            density[capsule & (labels != TISSUE)] = rng.uniform(0.1, 0.5) * _STAINS[1]
            where, relative, labels[capsule] = depth.clip(0, 1), np.ones_like(green), TISSUE
        elif chance() < 0.5:
            patches = self._noise(rng.choice([4, 12, 12])) + 0.25 * self._noise(1.5)
            where *= (rng.uniform(1, 4) * (patches + rng.uniform(-0.6, 0.6))).clip(0, 1)
        texture = relative.clip(0.2, 2) ** rng.uniform(0.25, 1)
        for grain, most in ((0.6, 0.1), (1.5, 0.08), (4, 0.08)):
            texture *= 1 + rng.uniform(0.01, most) * self._noise(grain)
        red, blue = rng.uniform(*_DENSE_TISSUES[rng.integers(len(_DENSE_TISSUES))])
        dense = (rng.uniform(0.7, 2) / max(1, blue) * texture)[..., None] * (red, 1, blue)
        dense[..., 0] *= 1 + rng.uniform(0, 0.08) * self._noise(rng.choice([1.5, 4]))
        density = density + where[..., None] * (dense - density)
        return ndimage.gaussian_filter(density, rng.uniform(0.2, 0.9), axes=(0, 1))

    def _cut_away(self, density: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Leaves fragments, cores, lumens or clefts, with real glass between them."""
        rng, kind = self._rng, self._rng.integers(6)
        rough = self._noise(1.5) + 0.5 * self._noise(0.6)
        if kind < 2:  # fragments, or lumens
            kept = self._noise(rng.choice([4, 12])) + 0.1 * rough > rng.uniform(-1, 0.4)
        elif kind < 4:  # needle cores, which are shaped like strokes
            cover = ndimage.gaussian_filter(self._patterns.stroke()[..., 0], 2)
            kept = cover + rng.uniform(0.06, 0.15) * rough > 0.55
        elif kind == 4:  # a core of a microarray
            kept = self._patterns.oval(8, 32) + 0.6 * rough > 0
        else:  # clefts
            kept = np.abs(self._noise(12) + 0.05 * rough) > rng.uniform(0.15, 0.5)
        gaps = ndimage.grey_opening(~kept, 4)  # narrower ones go with the tissue
        labels[gaps] = GLASS
        if rng.random() < 0.3:  # loose cells
            kept = kept | (self._noise(0.6) > rng.uniform(2.2, 3))
        share = ndimage.gaussian_filter(kept.astype(np.float32), rng.uniform(0.3, 0.9))[..., None]
        return share * density + (1 - share) * self._patterns.cut(self._bare)

    def _add_artefact(self, density: np.ndarray, allowed: np.ndarray) -> None:
        rng, kind = self._rng, self._rng.integers(8)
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
        elif kind < 7:  # dust and smears
            amount = (self._noise(rng.choice([0.6, 1.5, 4])) - rng.uniform(0.8, 2.8)).clip(0, 1)
            amount *= np.exp(rng.uniform(-3.7, -0.5))
        else:  # not scanned
            density[x > 0], allowed[x > 0] = rng.uniform(-0.15, 0), ALLOWED[GLASS]
            return
        density += amount[..., None] * colour
        allowed[amount > 0.3, 2] = True

    def _add_ink(self, density: np.ndarray, allowed: np.ndarray, pens: int) -> np.ndarray:
        rng = self._rng
        index = rng.integers(pens)
        stroke = self._patterns.stroke(thin=index < _UNLIKE_TISSUE and rng.random() < 0.4)
        if rng.random() < 0.25:
            stroke = self._patterns.cut(self._real_strokes)
        cover, streaks = stroke.transpose(2, 0, 1)
        pen = (_PENS[index] + rng.normal(0, 10, 3)).clip(5, 250)
        colour = -np.log(pen / 255)
        if rng.random() < 0.2:  # opaque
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
        grey = density.mean(axis=2, keepdims=True)
        density = grey + rng.uniform(0.8, 1.15) * (density - grey)  # scanners differ in saturation
        light = glass * (stray + (1 - stray) * np.exp(-density.astype(np.float32)))
        light += (rng.uniform(0, 0.8) * self._noise(0.6) + 0.5 * self._noise(12))[..., None]
        if rng.random() < 0.25:  # uneven mounting medium, and the shadows of dust
            grey = rng.uniform(0, 0.008) * self._noise(rng.choice([0.6, 1.5, 4]))
            light *= 1 - (grey + rng.uniform(0, 0.15) * (self._noise(4) - 1.8).clip(0))[..., None]
        rgb = light.clip(0, 255).round().astype(np.uint8)
        if rng.random() < 0.2:
            Image.fromarray(rgb).save(
                file := io.BytesIO(), "jpeg", quality=rng.integers(70, 95).item()
            )
            rgb = np.asarray(Image.open(file))
        error = rng.normal(0, 0.004, 3) + (rng.uniform(0, 0.09) if rng.random() < 0.15 else 0)
        return DENSITY[rgb] + (np.log(glass / 255) + error).astype(np.float32)
