"""The viewer in Chromium, on a synthetic 40× slide with 200,000 locations of 2048 dimensions."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter

from benchmarks.explore_stores import Tissue, grid
from benchmarks.paving import paved_slide
from featstore.pixels.overview import overview
from featstore.slides.discovery import SlideSource
from featstore.slides.slide import open_slide
from featstore.store import SlideRecord, Store, create_store
from featstore.store.records import Sampling
from featstore_cli.workflows.viewer import view
from featstore_heads import train
from tests.browser import driven

_SIZE, _MPP, _STRIDE_UM, _TISSUE = (140_000, 111_000), 0.2527, 56, 0.9
_LOADED = """kind => document.querySelector(kind)
    && !document.querySelector(`${kind}:not(.leaflet-tile-loaded), .leaflet-zoom-anim`)"""
_FRAMES = """() => {
    window.frames_ms = [];
    let last = performance.now();
    const tick = (now) => { frames_ms.push(now - last); last = now; requestAnimationFrame(tick); };
    requestAnimationFrame(tick);
}"""


def large_lab(work: Path) -> Store:
    """The slide in `scans`, its store with twelve small slides more, and a `model` of those."""
    path = paved_slide(work / "scans/large.svs", _SIZE, _MPP, downsamples=(1, 4, 16, 64))
    store, tissue = create_store(work / "large.zarr", encoder="e", dims={"40x": 2048}), Tissue(2048)
    lesion = (np.arange(2048) % 16 == 0).astype(np.float16)
    if "large" not in store:
        cells = np.array(_SIZE) * _MPP // _STRIDE_UM
        places = np.argwhere(np.ones(cells.astype(int))) + 0.5
        places = places[np.hypot(*(places / cells * 2 - 1).T) < _TISSUE]
        field = gaussian_filter(np.random.default_rng(0).normal(size=cells.astype(int)), 18)
        amounts = (field / field.std())[tuple(places.astype(int).T)].clip(0, 1).astype(np.float16)
        rows = np.concatenate([tissue.slide(n, 2500) for n in range(-(-len(places) // 2500))])
        rows = rows[np.random.default_rng(0).permutation(len(places))]
        rows[:, lesion > 0] += amounts[:, None]
        with open_slide(path) as slide:
            seen = overview(slide)
        record = SlideRecord(
            id="large",
            status="done",
            fingerprint=SlideSource("large", path).fingerprint(),
            geometry=slide.geometry,
            sampling=Sampling(stride_um=_STRIDE_UM, tissue_rule=1),
            thumbnail_mpp=seen.thumbnail_mpp,
        )
        centers = places * _STRIDE_UM / _MPP
        store.commit(record, {"centers": centers, "40x": rows, "thumbnail": seen.thumbnail})
    if not (work / "model/model.json").exists():
        for n in (n for n in range(12) if f"small-{n}" not in store):
            features = {"40x": tissue.slide(n, 100) + lesion * (n % 2)}
            store.add_slide(f"small-{n}", centers=grid(100, 224), mpp=0.25, features=features)
        rows_of_labels = "".join(f"small-{n},p{n},{n % 2}\n" for n in range(12))
        (work / "labels.csv").write_text(f"slide,patient,lesion\n{rows_of_labels}")
        train(store, labels=work / "labels.csv", target="lesion", folds=3, out=work / "model")
    return store


def viewer(work: Path) -> None:
    store = large_lab(work)
    print(f"{len(store['large']):,} locations")
    with view(store, model=work / "model", slides=work / "scans") as running, driven() as browser:
        page = browser.new_page(viewport={"width": 1440, "height": 860})
        page.set_default_timeout(600_000)

        def measure(what: str, action: Callable[[], object], until: Callable[[], object]) -> None:
            started, cpu = time.perf_counter(), time.process_time()
            action()
            until()
            seconds, cpu = time.perf_counter() - started, time.process_time() - cpu
            print(f"{what}: {seconds:.2f} s, {cpu:.2f} s of the server's CPU")

        def loaded(kind: str) -> Callable[[], object]:
            return lambda: page.wait_for_function(_LOADED, arg=f"{kind}.leaflet-tile")

        page.goto(f"{running.url}#slide=small-0")
        page.wait_for_selector("#highest")
        page.wait_for_function("() => !document.querySelector('#status').textContent")
        measure("the slide is on the screen", lambda: page.click("[title=large]"), loaded("img"))
        measure("then its heatmap", lambda: None, loaded("canvas"))
        measure(
            "a click to similar patches",
            lambda: page.click("#map"),
            lambda: page.wait_for_selector("#similar a"),
        )
        for button in ("Fit", "10×", "40×"):
            page.get_by_role("button", name=button, exact=True).click()
            page.wait_for_timeout(1500)
            page.evaluate(_FRAMES) if button == "Fit" else page.evaluate("frames_ms.length = 0")
            for start, end in ((900, 400), (900, 400), (400, 900), (400, 900)):
                page.mouse.move(start, 450)
                page.mouse.down()
                page.mouse.move(end, 450, steps=30)
                page.mouse.up()
            median, worst = np.percentile(page.evaluate("frames_ms"), [50, 99])
            print(f"dragging at {button}: frames of {median:.0f} ms, 99% under {worst:.0f} ms")
