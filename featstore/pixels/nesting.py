"""The grids of 20× and 40×, which divide each cell of the 10× grid. Positions are microns."""

import numpy as np

from featstore.units import CELL_UM, Microns


def children(centers: np.ndarray, stride: Microns, split: int) -> np.ndarray:
    """(N, 2) centres to (N × split², 2): those of each location in turn, row by row."""
    step = stride // split
    steps = np.arange(split) * step - (stride - step) // 2
    offsets = np.stack(np.meshgrid(steps, steps), axis=-1).reshape(-1, 2)
    return (centers[:, None] + offsets).reshape(-1, 2)


def parent_of(centers: np.ndarray, stride: Microns) -> np.ndarray:
    """(N, 2): for each centre, the nearest point of the 10× grid with this stride."""
    return (centers - CELL_UM // 2 + stride // 2) // stride * stride + CELL_UM // 2


def parents(centers: np.ndarray, stride: Microns) -> np.ndarray:
    """The 10× locations that these are the `children` of, once each, row by row."""
    return np.unique(parent_of(centers, stride)[:, ::-1], axis=0)[:, ::-1].copy()
