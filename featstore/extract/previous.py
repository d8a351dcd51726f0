"""What the store already has of a slide, and what a run keeps of that."""

from dataclasses import dataclass

from featstore.extract.rules import OUTDATED, REPAIRED, Rules
from featstore.pixels.tissue import TISSUE_RULE
from featstore.store import Geometry, SlideRecord
from featstore.store.records import Sampling


@dataclass(frozen=True)
class Previous:
    """`record` is `None` if it is absent or unreadable. `redo` is why to write it again, if so."""

    record: SlideRecord | None = None
    redo: str | None = None

    def sets_to_write(self, rules: Rules) -> list[str]:
        """The job's sets, less those that a sound slide has."""
        return rules.missing(self.record) if self.record and not self.redo else [*rules.sets]

    def fits(self, geometry: Geometry) -> bool:
        """Whether the slide had this size and scale."""
        old = self.record.geometry if self.record else None
        return old is not None and (old.size, old.mpp) == (geometry.size, geometry.mpp)

    def to_extend(self, rules: Rules, fingerprint: str) -> SlideRecord | None:
        """The record, if the slide keeps other sets, so that it must be changed in place."""
        old = self.record
        if old is None or not old.rows:
            return None
        if not self.redo:
            return old
        keeps_grid = old.fingerprint == fingerprint and self.redo != OUTDATED
        return old if keeps_grid and not {*old.sets} <= {*rules.sets} else None

    def tissue_rule(self, kept: Sampling | None) -> int:
        """A slide that gains sets on a `kept` grid or is repaired keeps its rule and locations."""
        repaired = self.record.sampling if self.record and self.redo == REPAIRED else None
        had = kept or repaired
        return min(had.tissue_rule, TISSUE_RULE) if had else TISSUE_RULE
