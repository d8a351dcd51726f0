"""Measures the mask on labelled pictures: `python -m benchmarks.tissue FOLDER`.

Each picture is resampled to the mask's resolution, and the locations of the default grid are
judged by the labels under their 10× patch.
"""

import argparse
import re
import time
from pathlib import Path

import numpy as np
import pandas
import torch
from PIL import Image

from benchmarks.tissue.pictures import FAT, GLASS, INK, TISSUE, Picture, read_pictures
from featstore.pixels.colour_mask import colour_mask
from featstore.pixels.glass import glass_colour
from featstore.pixels.grid import locations, shares
from featstore.pixels.tissue import MASK_MPP, find_tissue
from featstore.stain.recognise import looks_like_he
from featstore.units import CELL_UM

TARGETS = {"inked out": 0.9, "clean in": 0.98, "fat in": 0.85, "glass out": None}


def measure(picture: Picture, overlays: Path | None) -> dict[str, float]:
    size = [round(side * picture.mpp / MASK_MPP) for side in picture.labels.shape[::-1]]
    rgb = np.asarray(Image.fromarray(picture.rgb).resize(size, Image.Resampling.BICUBIC))
    labels = np.asarray(Image.fromarray(picture.labels).resize(size, Image.Resampling.NEAREST))
    size_um = size[0] * MASK_MPP, size[1] * MASK_MPP
    started = time.process_time()
    glass = glass_colour(rgb)
    by_colour = colour_mask(rgb, glass)
    tissue, ink = find_tissue(rgb, glass, by_colour)
    is_he = looks_like_he(rgb, tissue, glass)
    kept = {2: locations(tissue, size_um, CELL_UM, ink)}
    seconds = time.process_time() - started
    kept[1] = locations(by_colour, size_um, CELL_UM)

    grid = locations(np.ones_like(tissue), size_um, CELL_UM)
    share = {label: shares(labels == label, grid) for label in (GLASS, TISSUE, FAT, INK)}
    clean = (share[TISSUE] + share[FAT] >= 0.75) & (share[INK] == 0)
    kinds = {
        "inked out": share[INK] >= 0.25,
        "clean in": clean & (share[FAT] < 0.5),
        "fat in": clean & (share[FAT] >= 0.5),
        "glass out": share[GLASS] == 1,
    }
    found = {"seconds": seconds, "locations": len(kept[2]), "misjudged": is_he != picture.is_he}
    for rule, centers in kept.items():
        is_in = np.isin(grid @ [1, 2**32], centers @ [1, 2**32])
        for kind, chosen in kinds.items():
            found[kind] = chosen.sum()
            found[f"{kind} {rule}"] = (is_in[chosen] == kind.endswith("in")).sum()
    if overlays:
        tint = np.where(ink[..., None], (255, 230, 0), (0, 60, 70))
        shown = np.where(tissue[..., None], rgb, (rgb + tint) // 2).astype(np.uint8)
        Image.fromarray(shown).save(overlays / f"{picture.name}.jpg")
    return found


def rates(counts: pandas.DataFrame) -> pandas.DataFrame:
    table = pandas.DataFrame({"stain misjudged": counts["misjudged"]})
    for kind in TARGETS:
        table[f"{kind}: of"] = counts[kind].astype(int)
        for rule in (1, 2):
            table[f"{kind}: rule {rule}"] = 100 * counts[f"{kind} {rule}"] / counts[kind]
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--overlays", type=Path, help="a folder for pictures of the masks")
    options = parser.parse_args()
    if options.overlays:
        options.overlays.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    found = {p.name: measure(p, options.overlays) for p in read_pictures(options.folder)}
    counts = pandas.DataFrame(found).T.astype(float)
    series = counts.groupby(lambda name: re.sub(r"\d+$", "", name)).sum()
    table = rates(pandas.concat([series, counts.sum().to_frame("ALL").T]))
    print(table.to_string(float_format="%.1f", na_rep=""))
    for kind, target in TARGETS.items():
        if target:
            own = rates(counts[counts[kind] >= 20])[f"{kind}: rule 2"].sort_values()
            worst = ", ".join(f"{name} {rate:.1f}%" for name, rate in own[:4].items())
            met = f"{(own >= 100 * target).sum()} of {len(own)} pictures"
            print(f"{kind}: {met} reach {target:.0%}. Worst: {worst}")
    print(f"{1000 * counts['seconds'].sum() / counts['locations'].sum():.2f} ms of CPU a location")


if __name__ == "__main__":
    main()
