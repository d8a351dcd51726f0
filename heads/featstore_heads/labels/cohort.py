"""The slides that have a label, and an account of those that do not."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from featstore.text import some


@dataclass(frozen=True)
class LabelledSlide:
    """`label` is a place in the cohort's `classes`. A patient or site is spelled one way only.

    `value` is a target that is not a class: a measurement, or a time and an event.
    """

    label: int
    patient: str | None = None
    site: str | None = None
    value: tuple[float, ...] = ()


@dataclass(frozen=True)
class Cohort:
    """Of two classes, the positive one is last. `left_out` maps slide ids to reasons.

    `unused_rows` has the id in each row of the label table that found no slide. `members`
    has each label's class, where a class is made of other labels than its own name.
    """

    classes: tuple[str, ...]
    slides: dict[str, LabelledSlide]
    left_out: dict[str, str] = field(default_factory=dict)
    unused_rows: tuple[str, ...] = ()
    members: dict[str, int] = field(default_factory=dict)

    @property
    def positive(self) -> str | None:
        """The positive class, when there are two."""
        measured = any(slide.value for slide in self.slides.values())
        return self.classes[1] if len(self.classes) == 2 and not measured else None

    def without(self, reasons: Mapping[str, str]) -> "Cohort":
        """The cohort with more slides left out. A slide that is out keeps its first reason."""
        slides = {slide: found for slide, found in self.slides.items() if slide not in reasons}
        return replace(self, slides=slides, left_out={**reasons, **self.left_out})

    def summary(self) -> str:
        """What matched and what did not, for a person to read before training."""
        lines = [f"Labelled: {_head_count(self.slides.values())}"]
        for label, name in enumerate(self.classes if len(self.classes) > 1 else ()):
            members = [slide for slide in self.slides.values() if slide.label == label]
            role = " (positive class)" if name == self.positive else ""
            written = [text for text, place in self.members.items() if place == label]
            role += f" [{some(written, 8)}]" if written and " or ".join(written) != name else ""
            lines.append(f"  {name}{role}: {_head_count(members)}")
        if self.left_out:
            lines.append(f"Left out: {_count(len(self.left_out), 'slide')}")
        by_reason = defaultdict(list)
        for slide, reason in sorted(self.left_out.items()):
            by_reason[reason].append(slide)
        for reason, slides in sorted(by_reason.items()):
            lines.append(f"  {reason}: {len(slides):,} ({some(slides, 3)})")
        if rows := self.unused_rows:
            lines.append(f"Table rows without a slide: {len(rows):,} ({some(rows, 3)})")
        return "\n".join(lines)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _head_count(slides: Collection[LabelledSlide]) -> str:
    text = _count(len(slides), "slide")
    if patients := {slide.patient for slide in slides} - {None}:
        text += f" of {_count(len(patients), 'patient')}"
        if unknown := sum(slide.patient is None for slide in slides):
            text += f" ({unknown:,} with no known patient)"
    return text
