"""What one would write without featstore's heads. Each runs as a process and prints JSON.

python -m benchmarks.heads_baselines logistic|loop STORE MODEL [--fits N] [--steps N]

They use the folds and labels in MODEL's predictions.csv, and load one scale into memory at a time.
"""

import argparse
import csv
import json
import time
from itertools import islice
from pathlib import Path

import numpy as np

import featstore


def load(store, scale, slides):
    """All rows as float32, with each row's slide, label and fold."""
    sizes = [len(store[row["slide"]]) for row in slides]
    rows = np.empty((sum(sizes), store.space.sets[scale].dim), np.float32)
    for row, end, size in zip(slides, np.cumsum(sizes), sizes, strict=True):
        rows[end - size : end] = store[row["slide"]].features(scale, np.float16)
    columns = ([int(row[name]) for row in slides] for name in ("label", "fold"))
    return rows, *(np.repeat(values, sizes) for values in (range(len(slides)), *columns))


def training_rows(folds, fold):
    return (folds != fold) & (folds != fold % 5 + 1)


def logistic(store, slides, fits):
    """LogisticRegression with its defaults, on standardised rows with balanced classes."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import roc_auc_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    scores, loading, fitting = {}, [], []
    for scale in store.scales[: -(-fits // 5)]:
        start = time.perf_counter()
        rows, owners, labels, folds = load(store, scale, slides)
        loading.append(time.perf_counter() - start)
        for fold in range(1, 1 + min(5, fits - len(fitting))):
            start = time.perf_counter()
            train = training_rows(folds, fold)
            model = make_pipeline(
                StandardScaler(copy=False), LogisticRegression(class_weight="balanced")
            ).fit(rows[train], labels[train])
            scores.setdefault(fold, {})[scale] = model.predict_proba(rows[folds == fold])[:, 1]
            fitting.append(time.perf_counter() - start)
        del rows

    areas = {}
    for fold, by_scale in scores.items():
        truth, slide = labels[folds == fold], owners[folds == fold]
        if len(by_scale) == len(store.scales):
            by_scale["ensemble"] = np.mean(list(by_scale.values()), axis=0)
        for name, found in by_scale.items():
            means = [[values[slide == s].mean() for s in set(slide)] for values in (truth, found)]
            own = areas.setdefault(name, {"patch": [], "slide": []})
            own["patch"].append(roc_auc_score(truth, found))
            own["slide"].append(roc_auc_score(*means))
    return {"auc": areas, "loading": loading, "fitting": fitting}


def loop(store, slides, steps):
    """The paper's recipe in float32 with a DataLoader, for `steps` steps of the first fold."""
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    rows, _, labels, folds = load(store, store.scales[-1], slides)
    train = training_rows(folds, 1)
    data = TensorDataset(torch.from_numpy(rows[train]), torch.from_numpy(labels[train]))
    hidden = [nn.Linear(rows.shape[1], 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU()]
    network = nn.Sequential(*hidden, nn.Linear(2048, 2))
    optimiser = torch.optim.SGD(network.parameters(), lr=0.001, momentum=0.9)
    stamps = []
    for batch, truth in islice(DataLoader(data, batch_size=256, shuffle=True), steps):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(batch), truth).backward()
        optimiser.step()
        stamps.append(time.perf_counter())
    steady = stamps[10:]  # start-up is not held against it
    rate = 256 * (len(steady) - 1) / (steady[-1] - steady[0])
    return {"rows_per_second": rate, "rows": 256 * len(stamps)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", choices=["logistic", "loop"])
    parser.add_argument("store", type=featstore.open_store)
    parser.add_argument("model", type=Path)
    parser.add_argument("--fits", type=int, default=15)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    with (options.model / "predictions.csv").open() as file:
        table = list(csv.DictReader(file))
    if options.baseline == "logistic":
        print(json.dumps(logistic(options.store, table, options.fits)))
    else:
        print(json.dumps(loop(options.store, table, options.steps)))
