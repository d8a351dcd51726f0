"""A measurement, such as an age or a score. The output is its prediction, in the same unit."""

from collections.abc import Iterator, Mapping

import numpy as np

from featstore.errors import SettingsError
from featstore_heads.data.study import Subject
from featstore_heads.evaluation.regression import Pearson, RegressionMetrics, summarise
from featstore_heads.evaluation.summary import Tested
from featstore_heads.labels import Cohort, LabelledSlide
from featstore_heads.labels.numbers import read_measurements
from featstore_heads.labels.rows import LabelRows
from featstore_heads.labels.source import LABEL
from featstore_heads.tables import Row
from featstore_heads.tasks.continuous import Continuous
from featstore_heads.trainers.losses import SquaredError


class Regression(Continuous):
    name = "regression"
    column = "prediction"
    plural = "predictions"
    needs = "three patients whose values are not all equal"

    @property
    def measure(self) -> Pearson:
        return Pearson()

    def read(self, rows: LabelRows, role: str = LABEL) -> Cohort:
        if rows.source.positive:
            raise SettingsError("--positive names a class, and regression has none. Leave it out.")
        return read_measurements(rows, role)

    def stratifications(self, targets: np.ndarray) -> Iterator[np.ndarray]:
        for quantiles in ([0.25, 0.5, 0.75], [0.5], []):
            yield np.searchsorted(np.quantile(targets, quantiles), targets[:, 0])

    def loss(self, targets: np.ndarray) -> SquaredError:
        return SquaredError(targets)

    def summarise(self, tested: Tested, seed: int) -> RegressionMetrics:
        return summarise(tested, seed)

    def title(self, output: int) -> str:
        return f"predicted {self.target}"

    def target_cells(self, slide: LabelledSlide | Subject | None) -> Row:
        return {"label": slide.value[0] if slide else None}

    def read_target(self, row: Mapping[str, str]) -> LabelledSlide:
        return LabelledSlide(0, value=(float(row["label"]),))
