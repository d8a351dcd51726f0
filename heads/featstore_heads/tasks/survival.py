"""A time to an event, which may be censored. The output is a risk: a log hazard ratio."""

from collections.abc import Iterator, Mapping

import numpy as np

from featstore_heads.data.study import Subject
from featstore_heads.evaluation.decision import Decision
from featstore_heads.evaluation.summary import Tested
from featstore_heads.evaluation.survival import Concordance, SurvivalMetrics, summarise
from featstore_heads.labels import Cohort, LabelledSlide
from featstore_heads.labels.events import read_survival
from featstore_heads.labels.rows import LabelRows
from featstore_heads.labels.source import LABEL
from featstore_heads.tables import Row
from featstore_heads.tasks.continuous import Continuous
from featstore_heads.trainers.losses import CoxLoss


class Survival(Continuous):
    name = "survival"
    column = "risk"
    plural = "risks"
    needs = "an event and a patient who outlasts it"

    @property
    def measure(self) -> Concordance:
        return Concordance()

    def read(self, rows: LabelRows, role: str = LABEL) -> Cohort:
        return read_survival(rows, self.members)

    def stratifications(self, targets: np.ndarray) -> Iterator[np.ndarray]:
        times, events = targets.T
        late = times > np.median(times[events > 0] if events.any() else times)
        yield from (2 * events + late, events, np.zeros(len(events)))

    def loss(self, targets: np.ndarray) -> CoxLoss:
        return CoxLoss(targets)

    def summarise(self, tested: Tested, seed: int) -> SurvivalMetrics:
        return summarise(tested, seed)

    def title(self, output: int) -> str:
        return "risk"

    def decision_cells(self, pooled: np.ndarray, decision: Decision) -> Row:
        group = "high" if pooled[0] > decision.threshold else "low"
        return {"risk_group": group, "threshold": decision.threshold}

    def target_cells(self, slide: LabelledSlide | Subject | None) -> Row:
        return {"time": slide.value[0] if slide else None, "event": slide.label if slide else None}

    def read_target(self, row: Mapping[str, str]) -> LabelledSlide:
        return LabelledSlide(int(row["event"]), value=(float(row["time"]), float(row["event"])))
