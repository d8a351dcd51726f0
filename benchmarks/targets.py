"""Survival, regression and screens on real features of TCGA slides, beside other libraries.

    python -m benchmarks.targets DATA WORK_DIR [--parts survival,regression,screen,coverage]

DATA has `tcga/` and `labels/`, as docs/head-speed.md describes. Times are CPU seconds on one
thread. `coverage` uses synthetic cohorts, where the truth is known.
"""

import argparse
import json
import os
import resource
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors.numpy import load_file
from scipy.stats import pearsonr
from sklearn.linear_model import RidgeCV
from sklearn.preprocessing import StandardScaler
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.metrics import concordance_index_censored
from sksurv.util import Surv
from threadpoolctl import threadpool_limits

from benchmarks.heads_real import POOLINGS, WORKBOOK, cohort_store
from benchmarks.process import FEATSTORE, timed
from featstore_heads.evaluation.intervals import Bootstrap
from featstore_heads.evaluation.measure import Items
from featstore_heads.evaluation.regression import error_sizes
from featstore_heads.tasks import Regression, Survival
from featstore_heads.trainers.losses import CoxLoss
from featstore_heads.trainers.penalised import INNER_FOLDS, STRENGTHS, fit_penalised, inner_folds

MEASUREMENTS = ("Proliferation", "TGF_betaResponse", "StemnessRNABased", "TCellsCD8")
TARGETS = 50
COHORTS = 200


def train(data: Path, work: Path, cohort: str, *options: object) -> tuple[dict, float]:
    """The command's JSON and CPU time, from the start of Python to the report."""
    store = cohort_store(data, work, cohort).name
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    printed = timed(FEATSTORE, "train", store, *options, "--json").stdout
    return json.loads(printed), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def patients(data: Path, cohort: str, model: Path) -> tuple[pd.DataFrame, np.ndarray]:
    """The model's folds and targets by patient, and their slides' means and deviations."""
    slides, rows = (
        pd.read_csv(model / "predictions.csv"),
        load_file(data / f"tcga/{cohort}.safetensors"),
    )
    vectors = pd.DataFrame([POOLINGS["mean+sd"](rows[s].astype(float)) for s in slides.slide])
    return slides.groupby("patient").first(), vectors.groupby(slides.patient).mean().to_numpy()


def their_cox(features: np.ndarray, targets: np.ndarray) -> CoxPHSurvivalAnalysis:
    """scikit-survival's ridge Cox, with our strengths, inner folds and criterion."""
    loss, outcomes = CoxLoss(targets), Surv.from_arrays(targets[:, 1] > 0, targets[:, 0])
    dealt, unit = inner_folds(loss), loss.curvature * features.shape[1]

    def fitted(strength: float, used: np.ndarray) -> CoxPHSurvivalAnalysis:
        model = CoxPHSurvivalAnalysis(strength * unit * used.sum())
        return model.fit(features[used], outcomes[used])

    def held_out_loss(strength: float, used: np.ndarray) -> float:
        scores = np.tile(fitted(strength, used).predict(features), (2, 1, 1))
        everyone, without = loss(scores, np.stack([np.ones(len(used)), used]))[0]
        return everyone - without

    losses = [sum(held_out_loss(s, dealt != k) for k in range(INNER_FOLDS)) for s in STRENGTHS]
    return fitted(STRENGTHS[np.argmin(losses)], dealt >= 0)


def survival(data: Path, work: Path) -> None:
    options = ["--time", "os_days", "--event", "os_event"]
    for cohort in ("stomach", "kidney"):
        asked = ["--labels", data / f"tcga/{cohort}.csv", *options, "--out", work / f"{cohort}-os"]
        five = train(data, work, cohort, *asked, "--repeats", 5)[0]["metrics"]["c_index"]
        print(f"{cohort}, five repeats: {json.dumps(five['ensemble']['patient'] | {'folds': 25})}")
    ours, seconds = train(data, work, "kidney", *asked)
    table, features = patients(data, "kidney", work / "kidney-os")
    targets, found, times = table[["time", "event"]].to_numpy(float), [], defaultdict(float)
    for test in (table.fold.to_numpy() == fold for fold in range(1, 6)):
        start = time.process_time()
        fit_penalised(features[~test], CoxLoss(targets[~test]))
        times["ours"] += (middle := time.process_time()) - start
        standard = StandardScaler().fit(features[~test]).transform(features)
        risks = their_cox(standard[~test], targets[~test]).predict(standard[test])
        times["theirs"] += time.process_time() - middle
        found.append(concordance_index_censored(targets[test, 1] > 0, targets[test, 0], risks)[0])
    print(
        f"kidney, one repeat: ours {ours['c_index']['ensemble']['patient']:.3f}, with the search "
        f"in {times['ours']:.2f} s and the whole command in {seconds:.1f} s; scikit-survival "
        f"{np.mean(found):.3f}, with the search in {times['theirs']:.1f} s"
    )


def regression(data: Path, work: Path) -> None:
    for name in MEASUREMENTS:
        asked = ["--labels", data / WORKBOOK, "--target", name, "--task", "regression"]
        ours = train(data, work, "stomach", *asked, "--out", work / name)[0]
        table, features = patients(data, "stomach", work / name)
        found = []
        for test in (table.fold.to_numpy() == fold for fold in range(1, 6)):
            standard = StandardScaler().fit(features[~test]).transform(features)
            model = RidgeCV(np.logspace(-1, 6, 15)).fit(standard[~test], table.label[~test])
            found.append(pearsonr(table.label[test], model.predict(standard[test]))[0])
        own = ours["metrics"]["pearson"]["ensemble"]["patient"]
        print(
            f"{name}: ours {own['value']:.3f} ({own['low']:.3f} to {own['high']:.3f}), "
            f"scikit-learn's RidgeCV {np.mean(found):.3f}"
        )


def screen(data: Path, work: Path) -> None:
    table = pd.read_excel(data / WORKBOOK, index_col="PATIENT").filter(like="_anymut")
    table = table[(table == "MUT").sum().nlargest(TARGETS).index]
    table.to_csv(work / "mutations.csv")
    asked = ["--labels", work / "mutations.csv", "--positive", "MUT"]
    one = train(data, work, "stomach", *asked, "--target", "TP53_anymut", "--out", work / "one")[1]
    found, all_ = train(data, work, "stomach", *asked, "--target", "*", "--out", work / "fifty")
    print(
        f"{len(found['targets'])} targets in {all_:.1f} s and one in {one:.1f} s: "
        f"{all_ / one:.1f} times. {sum(row['discovery'] for row in found['targets'])} discoveries"
    )
    rng = np.random.default_rng(0)
    shuffled = {f"{n}-{k}": rng.permutation(table[n]) for n in table for k in range(4)}
    pd.DataFrame(shuffled, table.index).to_csv(work / "mutations.csv")
    found = train(data, work, "stomach", *asked, "--target", "*", "--out", work / "shuffled")[0]
    rows = pd.DataFrame(found["targets"])
    print(
        f"{len(rows)} shuffled targets: mean AUC {rows.auc.mean():.3f}, p below 0.05 for "
        f"{(rows.p < 0.05).mean():.1%}, {rows.discovery.sum()} discoveries"
    )


def coverage(data: Path, work: Path) -> None:
    """The truth is the mean of the five fitted heads' figures on 1,500 other patients."""
    rng = np.random.default_rng(0)

    def draw(task: Survival | Regression, count: int, signal: float) -> tuple[np.ndarray, ...]:
        features = rng.normal(size=(count, 20))
        if isinstance(task, Regression):
            return features, signal * features[:, :1] + rng.standard_t(6, (count, 1))
        ends, lost = rng.exponential(np.exp(-signal * features[:, 0])), rng.exponential(0.8, count)
        return features, np.c_[np.minimum(ends, lost), ends < lost]

    for task in (Survival(""), Regression("")):
        for count, signal in ((60, 1.0), (200, 0.5), (150, 0.0)):
            covered = defaultdict(list)
            for seed in range(COHORTS):
                (x, y), (others, truth) = draw(task, count, signal), draw(task, 1500, signal)
                dealt, folds, theirs = np.argsort(task.loss(y).order) % 5, [], []
                for test in (dealt == fold for fold in range(5)):
                    model = fit_penalised(x[~test], task.loss(y[~test]))
                    folds.append(Items(y[test], model(x[test]), np.flatnonzero(test)))
                    theirs.append(model(others))
                bootstrap = Bootstrap(map(str, range(count)), seed, cross_validated=True)
                found = {task.measure.name: task.measure.statistic(folds, bootstrap).estimate()}
                true = [np.mean([task.measure.exact(truth, own) for own in theirs])]
                if isinstance(task, Regression):
                    pooled = Items(*map(np.concatenate, zip(*folds, strict=True)))
                    found["error"], found["R²"] = error_sizes([pooled], bootstrap)
                    errors = np.array(theirs) - truth
                    true += [np.abs(errors).mean(), 1 - (errors**2).mean() / truth.var()]
                for (name, own), value in zip(found.items(), true, strict=True):
                    covered[name].append(own.low <= value <= own.high)
            shares = ", ".join(f"{name} {np.mean(own):.1%}" for name, own in covered.items())
            print(f"{task.name}, {count} patients, signal {signal}: {shares}", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (survival, regression, screen, coverage)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--parts", default=",".join(parts))
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = "1"
    with threadpool_limits(1):
        for name in options.parts.split(","):
            parts[name](options.data, options.work)


if __name__ == "__main__":
    main()
