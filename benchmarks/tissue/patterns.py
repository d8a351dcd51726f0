"""Random shapes and textures, from which the training scenes are painted."""

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage
from scipy.spatial import KDTree

from featstore.pixels.segmenter import LEAST_SIDE, SEGMENTER_MPP

SIDE = LEAST_SIDE
_POOL = 2 * SIDE


class Patterns:
    """Each method returns a new (SIDE, SIDE) cut of a pattern that was made once."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._noises = {grain: self._make_noise(grain) for grain in (0.6, 1.5, 4, 12)}
        self._strokes = [self._make_stroke(3.5, 26) for _ in range(500)]
        self._thin_strokes = [self._make_stroke(1, 3.5) for _ in range(100)]
        self._fats = [self._make_fat() for _ in range(6)]

    def noise(self, grain: float) -> np.ndarray:
        return self.cut([self._noises[grain]])

    def stroke(self, *, thin: bool = False) -> np.ndarray:
        """(SIDE, SIDE, 2): how much lines, rings or dots cover, and streaks that run along them."""
        return self.cut(self._thin_strokes if thin else self._strokes)

    def fat(self) -> np.ndarray:
        """Walls of cells 60 to 130 µm wide, with a mean of 1."""
        return self.cut(self._fats)

    def oval(self, least: float, most: float) -> np.ndarray:
        """How deep each pixel lies in an oval, whose shorter radius is in the given range."""
        rng = self._rng
        radius, angle = np.exp(rng.uniform(np.log(least), np.log(most))), rng.uniform(0, np.pi)
        y, x = np.mgrid[:SIDE, :SIDE] - rng.uniform(-0.7, 0.7, (2, 1, 1)) * radius - SIDE / 2
        along, across = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
        return radius - np.hypot(along / rng.choice([1, 1.3, 2, 8]), across)

    def cut(self, pool: list[np.ndarray]) -> np.ndarray:
        whole = pool[self._rng.integers(len(pool))]
        top, left = self._rng.integers(len(whole) - SIDE + 1, size=2)
        return np.rot90(whole[top : top + SIDE, left : left + SIDE], self._rng.integers(4))

    def _make_noise(self, grain: float) -> np.ndarray:
        noise = ndimage.gaussian_filter(self._rng.standard_normal((768, 768), np.float32), grain)
        return noise / noise.std()

    def _make_stroke(self, least: float, most: float) -> np.ndarray:
        rng, lines = self._rng, Image.new("1", (_POOL, _POOL))
        dotted = least > 3 and rng.random() < 0.22
        for _ in range(rng.integers(4, 9) if dotted else rng.integers(2, 5)):
            bend = rng.normal(0, rng.choice([0.02, 0.15])) + rng.normal(0, 0.04, 60)
            heading = rng.uniform(0, 2 * np.pi) + bend.cumsum()
            steps = 4 * np.column_stack([np.cos(heading), np.sin(heading)])
            path = steps[: rng.integers(2, 4) if dotted else rng.choice([15, 60, 60])].cumsum(0)
            spread = 0.35 if dotted else 0.2
            path += (0.5 + rng.uniform(-spread, spread, 2)) * _POOL - path[len(path) // 2]
            ImageDraw.Draw(lines).line(path.ravel().tolist(), 1)
        distance = ndimage.distance_transform_edt(~np.asarray(lines))
        wobble = self._noises[4][:_POOL, :_POOL] * rng.uniform(0, 0.06)
        least, most = (6, 18) if dotted else (least, most)
        radius = np.exp(rng.uniform(np.log(least), np.log(most))) * (1 + wobble)
        cover = ((radius - distance) / rng.uniform(1, min(4, least + 0.5)) + 0.5).clip(0, 1)
        streaks = np.interp(distance / radius, np.linspace(0, 1, 5), rng.normal(0, 0.8, 5))
        streaks += 0.5 * self._noises[12][rng.integers(500) :, rng.integers(500) :][:_POOL, :_POOL]
        return np.dstack([cover, streaks]).astype(np.float32)

    def _make_fat(self) -> np.ndarray:
        fine = 3 * _POOL
        cells = int((_POOL * SEGMENTER_MPP / self._rng.uniform(60, 130)) ** 2)
        tree = KDTree(self._rng.uniform(0, fine, (cells, 2)))
        nearest, second = tree.query(np.indices((fine, fine)).reshape(2, -1).T, 2)[0].T
        walls = (second - nearest < 1).reshape(_POOL, 3, _POOL, 3).mean(axis=(1, 3))
        return (walls / walls.mean()).astype(np.float32)
