"""What a model keeps of its training slides, and the part of that which is fit to share."""

from typing import Annotated, Any

from pydantic import Field

from featstore.store import models
from featstore.store.documents import digest
from featstore.store.models import ROSTER, SKETCHES, ModelFiles
from featstore.store.sketch import Sketch
from featstore.validated import Frozen

FoldName = Annotated[str, Field(pattern=r"^r[0-9]+f[0-9]+$")]


class Trace(Frozen):
    """Recognises a slide, and gives the folds that tested it: none if it was left out."""

    marks: list[str] = Field(default_factory=list)
    """Each `one_way` digest of the slide's fingerprints and of its features."""
    sketch: Sketch | None = None
    folds: list[FoldName]


class Member(Trace):
    """A slide of the training stores, by name."""

    id: str
    fingerprint: str
    content: str | None = None
    """A digest of its features in the model's sets."""
    patient: str | None
    origin: str | None = None
    cluster: str | None = None
    universal_ids: list[str] = Field(default_factory=list)
    local_ids: list[str] = Field(default_factory=list)
    named: bool | None = None
    """These three are the patient's `PatientIds`, with what the keys of that time told."""

    def trace(self) -> Trace:
        own = map(one_way, filter(None, [self.fingerprint, self.content]))
        return Trace(marks=sorted({*self.marks, *own}), sketch=self.sketch, folds=self.folds)


class Roster(Frozen):
    """A trained model has `slides`, and a packed one has only their `traces`."""

    slides: list[Member] = Field(default_factory=list)
    traces: list[Trace] = Field(default_factory=list)
    decisions: dict[str, dict[FoldName, dict[str, Any]]] = Field(default_factory=dict)
    """By region rule: each fold's threshold and calibration, fitted without its test slides."""

    def anonymous(self) -> "Roster":
        """Without names or patients, in an order that tells nothing."""
        traces = [*self.traces, *(member.trace() for member in self.slides if member.folds)]
        return Roster(traces=sorted(traces, key=lambda t: t.marks), decisions=self.decisions)


def one_way(mark: str) -> str:
    """A fingerprint can be looked up in any store. This can only be tested against one."""
    return digest(["mark", mark])


def read_roster(model: ModelFiles) -> Roster:
    """Empty for a packed model of format version 1."""
    name = next((name for name in (ROSTER, SKETCHES) if name in model.attachments), None)
    try:
        return Roster.model_validate(models.unseal(model.read(name))) if name else Roster()
    except (ValueError, RecursionError) as error:
        raise model.damaged(str(name)) from error
