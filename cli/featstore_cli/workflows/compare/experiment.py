"""`compare`: pretrain, extract, train and finetune for each method, then tabulate."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import featstore.extract
import featstore.pretrain
import featstore_heads
from featstore.encoders.device import pick_device
from featstore.encoders.resnet50.encoder import ResNet50
from featstore.encoders.resnet50.weights import load_resnets
from featstore.errors import FeatstoreError, SettingsError
from featstore.pixels.settings import StainChoice, choose_scales, stain_for
from featstore.pretrain.finetune import Finetuner
from featstore.pretrain.hyperparameters import RANDOM, Hyperparameters, choose_hyperparameters
from featstore.pretrain.output import check_output
from featstore.storage.checkpoints import Checkpoints
from featstore.storage.files import MANIFEST
from featstore.storage.folder import Folder
from featstore.storage.outputs import check_folder, sole_writer
from featstore.store import open_store
from featstore.store.documents import checksum, digest
from featstore_cli.workflows.compare.baseline import finetuned
from featstore_cli.workflows.compare.checks import CohortSlides, check_cohort, require_unseen
from featstore_cli.workflows.compare.plan import TITLES, CohortPlan, Method, Plan, read_plan
from featstore_heads.comparison.files import check_comparison_folder, write_comparison
from featstore_heads.comparison.models import cautions_of, held_out, merged_cautions
from featstore_heads.comparison.table import CohortTable, Comparison, MethodPredictions, tabulate
from featstore_heads.data.study import Study, assemble
from featstore_heads.settings import Log, PathLike, silent
from featstore_heads.training.draft import check_model_folder
from featstore_heads.training.fold_table import read_folds


def compare(
    experiment: PathLike,
    out: PathLike,
    *,
    log: Log = silent,
    pretraining: Callable[[featstore.pretrain.TrainingProgress], None] | None = None,
    extraction: Callable[[featstore.extract.Progress], None] | None = None,
) -> Comparison:
    """Run the experiment in a TOML file, with all its work and its tables in the folder `out`.

    The same call again resumes.

    Parameters
    ----------
    experiment
        The TOML file.
    out
        The folder for the encoders, stores, models and tables.
    log
        Is called with each message.
    pretraining, extraction
        Are called with the progress of those steps.
    """
    plan, root = read_plan(Path(experiment).expanduser()), Path(out).expanduser()
    if "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise SettingsError("compare is one process. Use torchrun for `featstore pretrain` alone.")
    scales = choose_scales(plan.scales)
    _check_outputs(plan, root, scales)
    pick_device(plan.device)
    for cohort in plan.cohorts.values():
        cohort.kind.head(plan.heads.head, plan.heads.preset, plan.heads.epochs)
    uses_imagenet = {"imagenet", "finetune"} & set(plan.methods)
    imagenet = load_resnets(plan.imagenet, scales) if uses_imagenet else {}
    starts = list(imagenet.values())
    if plan.pretrained:
        choose_hyperparameters(
            **{k: v for k, v in _pretraining(plan).items() if k in Hyperparameters.model_fields}
        )
        if (init := _pretraining(plan)["init"]) != RANDOM:
            starts += load_resnets(init, scales).values()
    earlier = [start.pretraining for start in starts if start.pretraining]
    stain = stain_for(plan.stain, plan.stain_target, earlier)
    checked = {name: check_cohort(name, cohort, log) for name, cohort in plan.cohorts.items()}
    if not plan.allow_overlap:
        require_unseen(plan, checked, earlier)

    with sole_writer(root, root / ".lock"):
        run = _Run(plan, root, scales, stain, imagenet, checked, log, pretraining, extraction)
        comparison = write_comparison(run.everything())
        shutil.rmtree(run.cache, ignore_errors=True)
    return comparison


def _check_outputs(plan: Plan, root: Path, scales: list[str]) -> None:
    """What a later step would refuse, hours into the experiment."""
    check_comparison_folder(root)
    for method in plan.methods:
        if method not in ("imagenet", "finetune"):
            check_output(root / "encoders" / method, scales)
        for name, cohort in plan.cohorts.items():
            if method == "finetune":
                check_folder(root / name / method, "--out")
            else:
                check_model_folder(root / name / method, cohort.kind.target, cohort.event)


def _pretraining(plan: Plan) -> dict[str, Any]:
    assert plan.pretrain
    init = plan.pretrain.init or (RANDOM if plan.pretrain.preset else plan.imagenet)
    return plan.pretrain.model_dump(exclude={"method"}) | {"init": init, "seed": plan.seed}


@dataclass
class _Run:
    plan: Plan
    root: Path
    scales: list[str]
    stain: StainChoice
    imagenet: dict[str, ResNet50]
    checked: dict[str, CohortSlides]
    log: Log
    pretraining: Callable[[featstore.pretrain.TrainingProgress], None] | None
    extraction: Callable[[featstore.extract.Progress], None] | None
    budget: dict[str, str] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)

    @property
    def cache(self) -> Path:
        return self.root / ".patches"

    @property
    def pixels(self) -> dict[str, Any]:
        """The options that pretraining and extraction share."""
        shared = self.plan.model_dump(include={"stain_target", "assume_he", "device"})
        return shared | {"scales": self.scales, "stain": self.stain.method}

    def everything(self) -> Comparison:
        plan = self.plan
        entries: dict[str, dict[str, MethodPredictions]] = {name: {} for name in plan.cohorts}
        # ImageNet goes first: it shows soonest whether the labels and folds will do.
        frozen = sorted((m for m in plan.methods if m != "finetune"), key=lambda m: m != "imagenet")
        for method in frozen:
            encoder = self._encoder(method)
            for name, cohort in plan.cohorts.items():
                self.log(f"{TITLES[method]}: embedding and training on {name}.")
                entries[name][method] = self._frozen(name, cohort, method, encoder)
        tables: dict[str, CohortTable] = {}
        for name, own in entries.items():
            if "finetune" in plan.methods:
                own["finetune"] = self._finetune(name, frozen[0], own[frozen[0]])
            cautions = [(TITLES[m], cautions_of(self.root / name / m)) for m in frozen]
            ordered: dict[str, MethodPredictions] = {method: own[method] for method in plan.methods}
            tables[name] = tabulate(name, ordered, plan.seed, merged_cautions(cautions))
        asked = plan.heads.head, plan.heads.preset, plan.heads.epochs
        names = " or ".join(dict.fromkeys(c.kind.head(*asked).name for c in plan.cohorts.values()))
        heads = f"the {names} head{' with the paper preset' if plan.heads.preset else ''}"
        budget = [f"{TITLES[method]}: {self.budget[method]}." for method in plan.methods]
        budget.append(
            f"Frozen encoders get {heads}. Stain: {self.stain.method}. Seed: {plan.seed}."
        )
        return Comparison(self.root, tables, budget, list(dict.fromkeys(self.errors)))

    def _encoder(self, method: Method) -> str | Path:
        if method == "imagenet":
            self.budget[method] = self._imagenet_name()
            return self.plan.imagenet
        self.log(f"{TITLES[method]}: preparing the encoders.")
        options = _pretraining(self.plan) | self.pixels
        options |= {"epochs": None, "steps": 0} if method == "start" else {"method": method}
        out = self.root / "encoders" / method
        result = featstore.pretrain.pretrain(
            out=out, cache=self.cache, log=self.log, progress=self.pretraining, **options
        )
        self.errors += result.errors.values()
        self.budget[method] = _describe(result.settings)
        return out

    def _imagenet_name(self) -> str:
        return ", ".join(dict.fromkeys(encoder.name for encoder in self.imagenet.values()))

    def _frozen(
        self, name: str, cohort: CohortPlan, method: Method, encoder: str | Path
    ) -> MethodPredictions:
        store, model = self.root / name / f"{method}.zarr", self.root / name / method
        summary = featstore.extract.extract(
            store=store,
            encoder=encoder,
            progress=self.extraction,
            **cohort.for_extract(),
            **self.pixels,
        )
        self.errors += summary.errors.values()
        study = self._study(name, method)
        options: dict[str, Any] = self.plan.heads.model_dump() | {"seed": self.plan.seed}
        subjects = [
            [
                s.id,
                s.label,
                *s.value,
                s.person,
                s.site,
                checksum(s.rows.of(self.scales[0]).tobytes()),
            ]
            + [s.slide.record.arrays[scale].checksum for scale in self.scales]
            for s in study.subjects
        ]
        asked = cohort.model_dump(include={"target", "split_by", "region", "min_region_fraction"})
        asked |= cohort.model_dump(include={"task", "time", "event"}, exclude_none=True)
        job = digest([options, asked, list(study.cohort.classes), subjects])
        # The folds depend only on the seed and the patients, so every method gets the same ones.
        checkpoints, manifest = Checkpoints(self.root / name), Folder(model).read(MANIFEST)
        if manifest is None or checkpoints.load(method, job) != manifest:
            featstore_heads.train(store, out=model, log=self.log, **cohort.for_train(), **options)
            checkpoints.save(method, job, (model / MANIFEST).read_bytes())
        return held_out(model, TITLES[method], study.stores)

    def _study(self, name: str, method: str) -> Study:
        cohort, store = self.plan.cohorts[name], open_store(self.root / name / f"{method}.zarr")
        rule = cohort.region, cohort.min_region_fraction
        study = assemble([store], self.scales, cohort.label_source, *rule, read=cohort.kind.read)
        if gone := [s.id for s in study.subjects if s.id not in self.checked[name].sources]:
            raise FeatstoreError(
                f"{store.name} has slides that the cohort no longer has, or that no longer open, "
                f"such as {gone[0]}. Put them back, remove their labels, or give another --out."
            )
        return study

    def _finetune(self, name: str, method: str, like: MethodPredictions) -> MethodPredictions:
        plan, study, recipe = self.plan, self._study(name, method), self.plan.finetune
        classes, split_by = study.cohort.classes, plan.cohorts[name].split_by
        folds = read_folds(self.root / name / method, study.subjects, like.task, split_by)
        shared = len(classes), self.stain, pick_device(plan.device), self.cache
        finetuners = {s: Finetuner(recipe, start, *shared) for s, start in self.imagenet.items()}
        self.budget["finetune"] = (
            f"from {self._imagenet_name()}; per scale and fold, {recipe.epochs} epoch(s) in "
            f"batches of {recipe.batch_size}, on {recipe.crop} px crops of at most "
            f"{recipe.max_patches} patches a slide"
        )
        sources, folder = self.checked[name].sources, self.root / name / "finetune"
        return finetuned(finetuners, study, folds, like, sources, folder, plan.seed, self.log)


def _describe(settings: dict[str, dict[str, Any]]) -> str:
    """A method's budget, from its encoders' records."""
    first = next(iter(settings.values()))
    start = "random weights" if first["init"] == RANDOM else first["init"]
    schedules = {scale.replace("x", "×"): own["schedule"] for scale, own in settings.items()}
    if not any(own["steps"] for own in schedules.values()):
        return f"{start}, with batch norm's statistics taken from the pretraining patches"
    runs = (
        f"{s['steps']:,} steps on {s['patches']:,} patches at {n}" for n, s in schedules.items()
    )
    return (
        f"from {start}{', with the paper preset' if first['preset'] else ''}; batches of "
        f"{first['batch_size']} crops of {first['crop']} px; {', '.join(runs)}"
    )
