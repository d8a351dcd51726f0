"""StainTools itself, patch by patch, for matching published pipelines."""

import numpy as np
import torch

from featstore.errors import FeatstoreError
from featstore.stain.fit import stain_vectors
from featstore.store.space import Stains


class StainToolsNormaliser:
    def __init__(self, target: Stains) -> None:
        try:
            import staintools
            from staintools.miscellaneous.exceptions import TissueMaskException
        except ImportError as error:
            raise FeatstoreError(
                f"--stain staintools needs the staintools extra ({error}). In featstore's folder "
                "run: pip install '.[staintools]'. On a server, its OpenCV also needs libgl1."
            ) from error
        self._no_tissue = TissueMaskException
        # StainTools' own fit differs from run to run, and a feature space must not.
        self._normaliser = staintools.StainNormalizer("vahadane")
        self._normaliser.stain_matrix_target = stain_vectors(target)
        self._normaliser.maxC_target = np.array([target.strength])

    def __call__(self, patches: torch.Tensor) -> torch.Tensor:
        """(N, 3, H, W) floats from 0 to 255, to the same."""
        images = patches.round().byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()
        done = np.stack([self._transform(image) for image in images])
        return torch.from_numpy(done).permute(0, 3, 1, 2).to(patches)

    def _transform(self, image: np.ndarray) -> np.ndarray:
        """A patch with no tissue, or none of one stain, has no fit and stays as it is."""
        try:
            with np.errstate(divide="raise", invalid="raise"):
                return self._normaliser.transform(image.copy())
        except (self._no_tissue, FloatingPointError):
            return image
