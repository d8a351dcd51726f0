"""Which slides may be of one person."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from featstore.identity.copies import find_copies
from featstore.identity.groups import connected
from featstore.identity.keys import Keys
from featstore.patient_ids import is_universal, own_id, patient_digest, patient_key, pseudonym_stem
from featstore.store import StoredSlide
from featstore.text import normalise

_SLIDE_PSEUDONYM = re.compile(r"s-[0-9a-f]{12}")  # a table may give it as the patient


@dataclass(frozen=True)
class PatientIds:
    """Digests of all the ids that a slide's patient is known by.

    `universal` ones mean one person everywhere. `local` ones may mean another person in another
    lab. `named` says that an id is a real one, which could be compared with other real ones.
    """

    universal: frozenset[str] = frozenset()
    local: frozenset[str] = frozenset()
    named: bool = False

    def __or__(self, other: "PatientIds") -> "PatientIds":
        both = self.universal | other.universal, self.local | other.local
        return PatientIds(*both, self.named or other.named)

    def tags(self, scope: Hashable = None) -> list[Hashable]:
        """Local ids match only those of the same `scope`."""
        return [*self.universal, *((scope, digest) for digest in self.local)]


def patient_ids(patients: Iterable[str | None], keys: Keys) -> PatientIds:
    """From the ids that one patient has in their own lab. Pseudonyms are looked up in `keys`."""
    chains = [keys.patients(patient) for patient in patients if patient]
    ids = {name for chain in chains for name in chain}
    local = {pseudonym_stem(name) or ("" if is_universal(name) else name) for name in ids} - {""}
    hidden = any(pseudonym_stem(c[-1]) or _SLIDE_PSEUDONYM.fullmatch(c[-1]) for c in chains)
    return PatientIds(
        frozenset(map(patient_digest, filter(is_universal, ids))),
        frozenset(map(patient_digest, local)),
        named=bool(chains) and not hidden,
    )


@dataclass(frozen=True)
class Identity:
    """`original` is the first id among a slide's copies.

    `cluster` names all the slides that copies and patient ids link it to. They may be of one
    person, so they share a fold and are resampled together.
    """

    original: str
    cluster: str
    patient: PatientIds


def identify(
    slides: Mapping[str, StoredSlide],
    sets: Sequence[str],
    patients: Mapping[str, str],
    origins: Mapping[str, str],
    keys: Keys,
    *,
    independent: bool = False,
) -> dict[str, Identity]:
    """Each slide's identity. With `independent`, one id under two origins is two people."""
    names = sorted(slides)
    copies = find_copies([slides[name] for name in names], sets, keys)
    ids, tags = [], []
    for name, copy in zip(names, copies, strict=True):
        origin, recorded = origins.get(name), slides[name].record.patient or ""
        # A table may correct a recorded id, but a pseudonym still says who was packed.
        stated = own_id(patients.get(name, ""), origin), pseudonym_stem(recorded) and recorded
        own = patient_ids(stated, keys)
        tags.append([copy, *own.tags(normalise(origin or "") if independent else None)])
        # Another study's table may have other ids for the people whom both stores record.
        ids.append(own | replace(patient_ids([recorded], keys), named=False))
    clusters, labels = connected(tags), dict[int, str]()
    for name, cluster in zip(names, clusters, strict=True):
        label = f"patient {patient_key(patients[name])}" if name in patients else f"slide {name}"
        labels[cluster] = min(label, labels.get(cluster, label))
    return {
        name: Identity(names[copies[at]], labels[clusters[at]], ids[at])
        for at, name in enumerate(names)
    }
