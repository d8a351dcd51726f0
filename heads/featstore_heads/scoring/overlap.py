"""Whether training had a slide or its patient, and whether that can be known."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from featstore.identity.copies import exact_marks, similar_pairs, sketch_of
from featstore.identity.groups import connected
from featstore.identity.keys import KeyFiles, Keys
from featstore.identity.people import Identity, PatientIds, identify, patient_ids
from featstore.identity.roster import Member, Roster, Trace, one_way
from featstore.patient_ids import own_id
from featstore.store import Store, StoredSlide
from featstore_heads.model import Model

_MATCHING_TOKENS = 8  # of 128. Two encodings of a slide share most, and two slides next to none

PACKED = "a packed model holds nothing about its training patients"
TRAINING_UNNAMED = "the model's training patients are unknown, or have pseudonyms without their key"
PSEUDONYM = "their patients have pseudonyms, and the key is not at hand"
NO_PATIENT = "their patients are not known"


@dataclass(frozen=True)
class Overlap:
    """`seen` is `slide` or `patient` if training had it, and `folds` then tested that.

    Otherwise `unchecked` says why training may have had the patient all the same, if it may.
    """

    seen: str | None = None
    folds: list[str] = field(default_factory=list)
    unchecked: str | None = None


def compare_with_training(
    model: Model,
    stores: Sequence[Store],
    slides: Mapping[str, StoredSlide],
    patients: Mapping[str, str],
    origins: Mapping[str, str],
    absent_patients: Mapping[str, str],
    *,
    key: KeyFiles | None = None,
    independent: bool = False,
) -> tuple[dict[str, Identity], dict[str, Overlap]]:
    """Each slide's identity and overlap. `absent_patients` are what tables say of training slides.

    With `independent`, only a copy or a universal id links a slide or its patient to training.
    """
    sets, keys = model.manifest.sets, Keys(key, [model.location, *(s.location for s in stores)])
    identities = identify(slides, sets, patients, origins, keys, independent=independent)
    return identities, _overlaps(
        model.roster, sets, slides, identities, absent_patients, keys, independent=independent
    )


def _overlaps(
    roster: Roster,
    sets: Sequence[str],
    slides: Mapping[str, StoredSlide],
    identities: Mapping[str, Identity],
    absent_patients: Mapping[str, str],
    keys: Keys,
    *,
    independent: bool,
) -> dict[str, Overlap]:
    traces = roster.traces or [member.trace() for member in roster.slides]
    known = [_patient(m, absent_patients.get(m.id), keys) for m in roster.slides]
    known = known or [PatientIds()] * len(traces)
    first = len(traces)  # the training slides come first in each list, and those to score after
    people = [*known, *(identities[name].patient for name in slides)]
    groups: list[Hashable] = [("trained", m.cluster or m.id) for m in roster.slides] or [
        *range(-first, 0)
    ]
    groups += [("scored", identities[name].cluster) for name in slides]
    copies = _copies(traces, sets, slides, identities, keys)
    clusters = connected(
        [copy, *(ids.universal if independent else ids.tags()), group]
        for copy, ids, group in zip(copies, people, groups, strict=True)
    )

    of_copy, of_cluster = defaultdict(list), defaultdict(list)
    for at, trace in enumerate(traces):
        if trace.folds:
            of_copy[copies[at]].append(set(trace.folds))
            of_cluster[clusters[at]].append(set(trace.folds))
    named = {cluster for cluster, ids in zip(clusters, people, strict=True) if ids.named}
    unsure = (
        PACKED if not roster.slides else TRAINING_UNNAMED if of_cluster.keys() - named else None
    )

    def overlap(at: int) -> Overlap:
        if tested := of_copy.get(copies[at]) or of_cluster.get(clusters[at]):
            # After a split by slide, no fold may have been spared the whole patient.
            folds = sorted(set.intersection(*tested) or set.union(*tested))
            return Overlap("slide" if copies[at] in of_copy else "patient", folds)
        if independent or unsure or clusters[at] in named:
            return Overlap(unchecked=None if independent else unsure)
        return Overlap(unchecked=PSEUDONYM if people[at].tags() else NO_PATIENT)

    return {name: overlap(at) for at, name in enumerate(slides, start=first)}


def _patient(member: Member, listed: str | None, keys: Keys) -> PatientIds:
    """As training knew them, and as today's tables and keys do."""
    then = PatientIds(
        frozenset(member.universal_ids), frozenset(member.local_ids), bool(member.named)
    )
    return then | patient_ids(
        [own_id(p, member.origin) for p in (member.patient, listed) if p], keys
    )


def _copies(
    traces: Sequence[Trace],
    sets: Sequence[str],
    slides: Mapping[str, StoredSlide],
    identities: Mapping[str, Identity],
    keys: Keys,
) -> list[int]:
    """For the training slides and then those to score, the place of the first copy."""
    tags: list[list[Hashable]] = [[*trace.marks] for trace in traces]
    for name, slide in slides.items():
        marks = map(one_way, exact_marks(slide, sets, keys))
        tags.append([("copy", identities[name].original), *marks])
    sketches = [trace.sketch for trace in traces]
    if any(sketches):
        sketches += [sketch_of(slide, sets[-1]) for slide in slides.values()]
        for pair in similar_pairs(sketches, _MATCHING_TOKENS):
            for at in pair if pair[0] < len(traces) <= pair[1] else ():
                tags[at].append(pair)
    return connected(tags)
