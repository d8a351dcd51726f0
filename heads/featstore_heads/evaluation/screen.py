"""The results of a screen: a test of each target against chance, and the false discovery rate."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from featstore.validated import Frozen
from featstore_heads.evaluation.intervals import Estimate, two_sided
from featstore_heads.evaluation.measure import Items

FALSE_DISCOVERY_RATE = 0.05
_NULL_OVERLAP = 2.0  # the most that sharing training data adds to the variance; see FOLD_OVERLAP


class Finding(Frozen):
    """One target's measure by patient. `smallest_class` counts patients, and `q` is adjusted."""

    target: str
    positive: str | None
    slides: int
    patients: int
    smallest_class: int | None
    estimate: Estimate
    site_alone: float | None
    within_site: float | None
    p: float
    q: float = 1.0

    @property
    def discovery(self) -> bool:
        return self.q <= FALSE_DISCOVERY_RATE


class ScreenResult(Frozen):
    """`findings` are ranked, the surest first. `skipped` says why a target was not tested.

    `refused` are those of them that were named outright, and not by a pattern.
    """

    out: Path
    measure: str
    findings: list[Finding]
    skipped: dict[str, str]
    refused: list[str]
    cautions: list[str]

    @property
    def report(self) -> Path:
        return self.out / "screen.html"

    @property
    def rows(self) -> list[dict[str, Any]]:
        """Those of `screen.csv`."""
        return [
            {"target": f.target, self.measure: f.estimate.value}
            | {"low": f.estimate.low, "high": f.estimate.high, "p": f.p, "q": f.q}
            | {"discovery": f.discovery}
            | f.model_dump(exclude={"target", "estimate", "p", "q"})
            for f in self.findings
        ]

    def to_json(self) -> dict[str, Any]:
        found = {"targets": self.rows, "report": str(self.report)}
        return found | self.model_dump(mode="json", exclude={"findings"})


def p_above_chance(gain: float, folds: Sequence[Items], repeats: int) -> float:
    """One-sided, for a mean AUC or correlation that is `gain` above chance.

    It uses the variance under shuffled targets. The bootstrap's is too small for a rare class that
    happens to be ranked well. Repeats share their patients, so they earn no credit.
    """
    variances = []
    for targets, _, clusters in folds:
        if targets.ndim == 1:
            counts = np.bincount(targets)
            pairs = counts[counts > 0] * (len(targets) - counts[counts > 0])
            variance = np.sqrt((len(targets) + 1) / (12 * pairs)).mean() ** 2
        else:
            variance = 1 / (len(targets) - 1)
        variances.append(variance * len(targets) / len(np.unique(clusters)))
    z = gain / np.sqrt(_NULL_OVERLAP * np.mean(variances) * repeats / len(folds))
    return two_sided(z) / 2 if z > 0 else 1 - two_sided(z) / 2


def ranked(findings: Sequence[Finding]) -> list[Finding]:
    """With the q-values of Benjamini and Hochberg."""
    from scipy.stats import false_discovery_control

    adjusted = false_discovery_control([finding.p for finding in findings]).tolist()
    found = (f.model_copy(update={"q": q}) for f, q in zip(findings, adjusted, strict=True))
    return sorted(found, key=lambda finding: (finding.p, -finding.estimate.value))
