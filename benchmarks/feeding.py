"""How many locations a second one core can hand to an encoder, on a 20× and a 40× slide.

python -m benchmarks.feeding WORK_DIR
"""

import os
import sys
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.extraction import standard_slides
from featstore.encoders.device import pick_device
from featstore.encoders.threads import tuned_process
from featstore.extract.benchmarking import feeding_rate
from featstore.extract.pipeline import choose_pipeline
from featstore.slides.discovery import find_slides


def main(work: Path) -> None:
    sources, pipeline = find_slides(standard_slides(work)), choose_pipeline()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    cpu = pick_device("cpu")
    # The meta device computes nothing, which leaves the part that the host does for a GPU.
    devices = {
        "all on the CPU": cpu,
        "the host's part for a GPU": replace(cpu, torch=torch.device("meta")),
    }
    with tuned_process():
        for label, device in devices.items():
            for source in sources:
                rates = sorted(feeding_rate([source], pipeline, device) / 3 for _ in range(3))
                print(f"{source.id}, {label}: {rates[1]:.0f} locations/s")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
