"""A store of synthetic slides whose vectors are made from their pixels, without an encoder."""

import numpy as np
from PIL import Image

from featstore.slides.discovery import SlideSource
from featstore.store import Geometry, SlideRecord, create_store
from featstore.store.records import Grid, Sampling
from tests import synthetic

ACROSS, DOWN, STEP = 4, 3, 448
CHILDREN = np.array([(-1, -1), (1, -1), (-1, 1), (1, 1)]) * STEP / 4
MARK = (0, 200, 0)
ODD = "<img src=x onerror=alert(1)> =1+1 #?&%2F"


def centers(across=ACROSS, down=DOWN):
    return (np.stack(np.divmod(np.arange(across * down), across)[::-1], axis=1) + 0.5) * STEP


def commit(store, name, features, places, *, size, thumbnail=None, quality=None, **notes):
    """A slide at 0.5 µm/px. `thumbnail` covers all of it, and is all tissue."""
    values = {"centers": places} | {k: v.astype(np.float16) for k, v in features.items()}
    if "20x" in features:  # with four children for each location
        values["centers-2"] = (places[:, None] + CHILDREN).reshape(-1, 2)
        sampling = Sampling(stride_um=112, tissue_rule=1)
        notes["grids"] = {"centers-2": Grid(sampling=sampling, sets=["20x"])}
    if quality is not None:
        values["quality"] = np.asarray(quality, np.float32)
    if thumbnail is not None:
        values |= {"thumbnail": thumbnail, "mask": np.ones(thumbnail.shape[:2], np.uint8)}
        notes |= dict.fromkeys(["thumbnail_mpp", "mask_mpp"], size[0] / 2 / thumbnail.shape[1])
    record = SlideRecord(
        id=name,
        status="done",
        geometry=Geometry(mpp=(0.5, 0.5), size=size),
        sampling=Sampling(stride_um=224, tissue_rule=1),
        **{"fingerprint": name} | notes,
    )
    store.commit(record, values)


def make_lab(folder, count=12):
    """Slide n has a green square in row n, and that row is alike in all. Odd slides are sick.

    The files are named otherwise than the slides, and the second slide has an `ODD` id.
    """
    store = create_store(folder / "lab.zarr", encoder="synthetic", dims={"5x": 16, "10x": 16})
    ground, lines = synthetic.tissue(DOWN * STEP, ACROSS * STEP), ["slide,diagnosis,site"]
    for number in range(count):
        rng, rgb, name = np.random.default_rng(number), ground.copy(), f"s{number:02}"
        name = ODD if number == 1 else name
        x, y = centers()[number].astype(int)
        rgb[y - 112 : y + 112, x - 112 : x + 112] = MARK
        path = synthetic.write_svs(folder / f"scans/{number}.svs", rgb, 0.5, downsamples=(1, 4))
        rows = rng.normal(size=(ACROSS * DOWN, 16))
        rows[:, 0] += 2 * (number % 2) - 1
        rows[number] = 0.1 * rows[number] + (np.arange(16) == 5) * 4
        commit(
            store,
            name,
            {"5x": rows[:, ::-1], "10x": rows},
            centers(),
            size=rgb.shape[1::-1],
            thumbnail=np.asarray(Image.fromarray(rgb).reduce(16)),
            fingerprint=SlideSource(name, path).fingerprint(),
        )
        lines.append(f"{name},{['healthy', '<b>sick</b>'][number % 2]},{'AB'[number // 6]}")
    (folder / "labels.csv").write_text("\n".join(lines) + "\n")
    return folder


def is_marked(pixels):
    return (np.abs(np.asarray(pixels, float)[..., :3] - MARK).max(axis=-1) < 40).squeeze()
