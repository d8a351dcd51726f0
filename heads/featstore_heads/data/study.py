"""The slides, rows and labels of one experiment."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from featstore.errors import FeatstoreError, SettingsError
from featstore.identity.keys import KeyFiles, Keys
from featstore.identity.origins import slide_origins
from featstore.identity.people import Identity, identify
from featstore.identity.pretraining import seen_in_pretraining
from featstore.patient_ids import own_id
from featstore.store import Store, StoredSlide
from featstore.store.compatibility import require_same_features
from featstore.store.regions import TISSUE, resolve_region
from featstore.tables.label_tables import TableFiles, table_paths
from featstore.text import normalise, some
from featstore_heads.data.bags import Bag
from featstore_heads.data.selection import Selection, select_rows, why_incomplete
from featstore_heads.data.sources import gather_slides, recorded_patients
from featstore_heads.labels import Cohort, LabelSource, patient_key
from featstore_heads.labels.rows import LabelRows, label_rows
from featstore_heads.settings import AUTO, as_texts


@dataclass(frozen=True, eq=False)
class Subject:
    """A labelled slide, and its `rows` that lie in the region."""

    slide: StoredSlide
    rows: Selection
    label: int
    patient: str | None
    site: str | None
    origin: str | None
    identity: Identity
    value: tuple[float, ...] = ()

    @property
    def id(self) -> str:
        return self.slide.id

    @property
    def person(self) -> str:
        """The patient, or the slide and its copies where no patient is known."""
        if self.patient:
            return f"patient {patient_key(self.patient)}"
        return f"slide {self.identity.original}"

    @property
    def cluster(self) -> str:
        """Shared by the slides that may be of one person. Intervals resample clusters."""
        return self.identity.cluster

    def bag(self, set_name: str) -> Bag:
        return Bag(self.slide, self.rows.of(set_name), self.label, self.person, self.value)

    @property
    def has_all_tissue(self) -> bool:
        return isinstance(select_rows(self.slide, self.rows.sets, TISSUE, 0), Selection)


def targets_of(subjects: Iterable[Subject]) -> np.ndarray:
    """(N,) classes, (N, 1) measurements, or (N, 2) times and events."""
    return np.array([subject.value or subject.label for subject in subjects])


@dataclass(frozen=True)
class Study:
    """`slides`, `patients` and `identities` cover the unlabelled slides too."""

    stores: Sequence[Store]
    sets: list[str]
    region: str
    cohort: Cohort
    subjects: list[Subject]
    slides: dict[str, StoredSlide]
    patients: dict[str, str]
    origins: dict[str, str]
    identities: dict[str, Identity]
    keys: Keys
    table: LabelRows


def label_source(
    labels: TableFiles,
    target: str | None,
    slide_table: TableFiles | None,
    columns: tuple[str | None, str | None, str | None],
    positive: str | Iterable[str] | None,
    ignore_label: str | Iterable[str],
    sheet: str | None,
    event: str | None = None,
    others: Iterable[str] = (),
) -> LabelSource:
    """From the options that `train` and `score` share. `columns` are of slides, patients, sites."""
    if not (tables := table_paths(labels)):
        raise SettingsError("Give a label table with --labels.")
    return LabelSource(
        table=tables,
        target=target,
        sheet=sheet,
        slide_table=table_paths(slide_table),
        slide_column=columns[0],
        patient_column=columns[1],
        site_column=columns[2],
        positive=as_texts(positive),
        ignore_labels=as_texts(ignore_label),
        event=event,
        others=as_texts(others),
    )


def subjects_of(
    cohort: Cohort,
    slides: Mapping[str, StoredSlide],
    rows: Mapping[str, Selection],
    origins: Mapping[str, str],
    sites: Mapping[str, str],
    identities: Mapping[str, Identity],
) -> list[Subject]:
    """The cohort's slides in the order of their ids. `sites` stand in where it gives none."""
    return [
        Subject(
            slides[slide],
            rows[slide],
            found.label,
            found.patient,
            found.site or sites.get(slide),
            origins.get(slide),
            identities[slide],
            found.value,
        )
        for slide, found in sorted(cohort.slides.items())
    ]


def assemble(
    stores: Sequence[Store],
    sets: list[str],
    source: LabelSource,
    region: str | None,
    min_fraction: float,
    *,
    read: Callable[[LabelRows], Cohort],
    key: KeyFiles | None = None,
    independent: bool = False,
    sets_named: bool = False,
) -> Study:
    """Labelled slides that lack one of `sets` are left out only if the user named the sets.

    `read` is the task's way to read the target.
    """
    first, *others = stores
    for store in others:
        require_same_features(first, store, sets)
    slides, rowless = gather_slides(stores)
    recorded = recorded_patients(slides.values())
    origins, sites = slide_origins(stores)
    table = label_rows(slides, source, recorded, origins)
    cohort, patients = read(table), table.patients
    keys = Keys(key, (store.location for store in stores))
    identities = identify(slides, sets, patients, origins, keys, independent=independent)
    refuse_relabelled_copies(cohort, identities)

    if region is not None and normalise(region) == AUTO:
        raise SettingsError(
            f"--region {AUTO} is for scoring. Train on an outlined region, which also trains the "
            "detector that it uses."
        )
    region = resolve_region(slides.values(), region)
    if not sets_named:
        _refuse_partial_sets([slides[slide] for slide in cohort.slides], sets)
    found = {
        slide: why_incomplete(slides[slide], sets)
        or select_rows(slides[slide], sets, region, min_fraction)
        for slide in cohort.slides
    }
    cohort = cohort.without(rowless | {s: why for s, why in found.items() if isinstance(why, str)})
    rows = {slide: rows for slide, rows in found.items() if not isinstance(rows, str)}
    subjects = subjects_of(cohort, slides, rows, origins, sites, identities)
    return Study(
        stores, sets, region, cohort, subjects, slides, patients, origins, identities, keys, table
    )


def _refuse_partial_sets(slides: Sequence[StoredSlide], sets: Sequence[str]) -> None:
    if not (lacking := [slide.id for slide in slides if why_incomplete(slide, sets)]):
        return
    partial = [name for name in sets if any(why_incomplete(slide, [name]) for slide in slides)]
    whole = ",".join(name for name in sets if name not in partial)
    raise SettingsError(
        f"{len(lacking):,} of the {len(slides):,} labelled slides ({some(lacking, 3)}) lack the "
        f"feature set(s) {', '.join(partial)}. Complete them with `featstore extract --add`, "
        + (f"train on all slides with --sets {whole}, " if whole else "")
        + f"or leave those slides out with --sets {','.join(sets)}."
    )


def refuse_relabelled_copies(cohort: Cohort, identities: Mapping[str, Identity]) -> None:
    copies = defaultdict(list)
    for slide in cohort.slides:
        copies[identities[slide].original].append(slide)
    for names in copies.values():
        found = {slide: cohort.slides[slide] for slide in names}
        if len({(own.label, own.value) for own in found.values()}) > 1:
            labels = some(
                f"{slide} ({some(own.value) or cohort.classes[own.label]})"
                for slide, own in found.items()
            )
            raise FeatstoreError(
                f"One slide is stored under several names with different labels: {labels}. "
                "Correct the label table, or remove the wrong name from it."
            )


def pretraining_overlap(study: Study) -> list[str]:
    """The labelled slides that a self-trained encoder saw, or whose patient it saw."""
    tests = [seen_in_pretraining(store.header) for store in study.stores]
    own = {name: own_id(found, study.origins.get(name)) for name, found in study.patients.items()}
    slides = {
        name
        for name, slide in study.slides.items()
        if any(was_seen(slide.record, own.get(name)) for was_seen in tests)
    }
    clusters = {study.identities[slide].cluster for slide in slides}
    return [subject.id for subject in study.subjects if subject.cluster in clusters]
