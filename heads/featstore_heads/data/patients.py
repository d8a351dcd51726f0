"""From the values of slides to those of their patients, and back."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np


def group_by_patient(keys: Iterable[Hashable]) -> list[list[int]]:
    """The places of each patient's slides. A key is a patient and their target."""
    members = defaultdict(list)
    for place, key in enumerate(keys):
        members[key].append(place)
    return list(members.values())


def patient_means(values: np.ndarray, patients: Sequence[list[int]]) -> np.ndarray:
    sizes = np.array([len(own) for own in patients])
    sums = np.add.reduceat(values[np.concatenate(patients)], sizes.cumsum() - sizes)
    return sums / sizes[:, None]


def for_slides(values: np.ndarray, patients: Sequence[list[int]]) -> np.ndarray:
    """Each patient's values, at the places of their slides."""
    repeated = values.repeat([len(own) for own in patients], axis=0)
    return repeated[np.argsort(np.concatenate(patients))]
