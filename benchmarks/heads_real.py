"""Our heads beside the usual baselines on real features of TCGA slides, with CPU times.

python -m benchmarks.heads_real DATA WORK_DIR [--tasks A,B] [--heads A,B] [--repeats N] [--shuffle]

DATA has `tcga/` and `labels/`, as docs/head-speed.md describes. All share the folds of a task.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors.numpy import load_file
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import featstore
import featstore_heads
from featstore.store import Store

WORKBOOK = "labels/TCGA-STAD-DX_CLINI.xlsx"
LATE, EARLY = "Stage (III[ABC]?|IV)", "Stage II?[ABC]?"
TASKS = {
    # The cohort, the column, and patterns of the positive and negative labels. None is the median.
    "msi": ("stomach", "msi", "MSI", "MSS"),
    "lung": ("lung", "subtype", "LUSC", "LUAD"),
    "tp53": ("stomach", "TP53_anymut", "MUT", "WT"),
    "kmt2d": ("stomach", "KMT2D_anymut", "MUT", "WT"),
    "lauren": ("stomach", "GastricHistologicalClassification", "Diffuse", "Intestinal"),
    "gs": ("stomach", "TCGASubtype", "GI.GS", "GI.CIN"),
    "cimp": ("stomach", "HypermethylationCategory", "CIMP-H", "Non-CIMP"),
    "immune": ("stomach", "ImmuneSubtype", "C1", "C2"),
    "proliferation": ("stomach", "Proliferation", None, None),
    "tgf-beta": ("stomach", "TGF_betaResponse", None, None),
    "kidney-stage": ("kidney", "stage", LATE, EARLY),
    "kidney-sex": ("kidney", "sex", "MALE", "FEMALE"),
    # The blend's constants were chosen on the tasks above, and not on these.
    "ebv": ("stomach", "ebv", "EBV", "nonEBV"),
    "arid1a": ("stomach", "ARID1A_anymut", "MUT", "WT"),
    "pik3ca": ("stomach", "PIK3CA_anymut", "MUT", "WT"),
    "cd8": ("stomach", "TCellsCD8", None, None),
    "stemness": ("stomach", "StemnessRNABased", None, None),
    "lung-sex": ("lung", "sex", "MALE", "FEMALE"),
}
POOLINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "mean": lambda rows: rows.mean(axis=0),
    "mean+sd": lambda rows: np.r_[rows.mean(axis=0), rows.std(axis=0)],
    "max": lambda rows: rows.max(axis=0),
}
C = 0.01  # the best of 0.1, 0.03, 0.01 and 0.003 on the first twelve tasks
PLAIN_EPOCHS = 20


def cohort_store(data: Path, work: Path, cohort: str) -> Store:
    store = featstore.create_store(work / f"{cohort}.zarr", encoder="hipt", dims={"20x": 192})
    for slide, rows in load_file(data / f"tcga/{cohort}.safetensors").items():
        if slide not in store:
            store.add_slide(slide, centers=None, mpp=None, features={"20x": rows})
    return store


def labels_of(data: Path, task: str, shuffle: bool) -> pd.Series:
    """0 or 1, by patient."""
    cohort, column, positive, negative = TASKS[task]
    table = pd.read_csv(data / f"tcga/{cohort}.csv", index_col="patient")
    if column not in table:
        table = pd.read_excel(data / WORKBOOK, index_col="PATIENT")
    values = table[column].dropna()
    if positive is None:
        values = pd.to_numeric(values, errors="coerce").dropna()
        labels = values > values.median()
    else:
        labels = values[values.str.fullmatch(f"{positive}|{negative}")].str.fullmatch(positive)
    if shuffle:
        labels[:] = np.random.default_rng(list(task.encode())).permutation(labels)
    return labels.astype(int).rename("label").rename_axis("patient")


def logistic(pooling: str, bags: list[np.ndarray]) -> Callable:
    """Balanced logistic regression on standardised slide vectors, trained on four folds."""
    vectors = np.stack([POOLINGS[pooling](rows) for rows in bags])

    def scores(labels, test, validation):
        model = LogisticRegression(C=C, class_weight="balanced", max_iter=1000)
        fitted = make_pipeline(StandardScaler(), model).fit(vectors[~test], labels[~test])
        return fitted.decision_function(vectors[test])

    return scores


def plain_attention(bags: list[np.ndarray]) -> Callable:
    """Gated attention at CLAM's usual sizes: a slide a step, and the best validation loss."""
    import torch
    from torch import nn

    tensors = [torch.from_numpy(rows) for rows in bags]

    def scores(labels, test, validation):
        torch.manual_seed(0)
        embed = nn.Sequential(nn.Linear(bags[0].shape[1], 512), nn.ReLU(), nn.Dropout(0.25))
        value, gate, attend, output = (
            nn.Linear(*sizes) for sizes in [(512, 256), (512, 256), (256, 1), (512, 2)]
        )
        network = nn.ModuleList([embed, value, gate, attend, output])

        def logits(slides):
            hidden = [embed(tensors[slide]) for slide in slides]
            weights = [attend(value(h).tanh() * gate(h).sigmoid()).softmax(0) for h in hidden]
            return output(torch.cat([w.T @ h for w, h in zip(weights, hidden, strict=True)]))

        train, truth = np.flatnonzero(~test & ~validation), torch.tensor(labels)
        balance = torch.tensor(0.5 * len(train) / np.bincount(labels[train]), dtype=torch.float32)
        loss = nn.CrossEntropyLoss(balance, reduction="sum")
        optimiser = torch.optim.Adam(network.parameters(), lr=1e-4, weight_decay=1e-5)
        epochs = []
        for _ in range(PLAIN_EPOCHS):
            network.train()
            for slide in train[torch.randperm(len(train))]:
                optimiser.zero_grad()
                loss(logits([slide]), truth[[slide]]).backward()
                optimiser.step()
            network.eval()
            with torch.no_grad():
                held_out = loss(logits(np.flatnonzero(validation)), truth[validation]).item()
                epochs.append((held_out, logits(np.flatnonzero(test)).softmax(1)[:, 1].tolist()))
        return min(epochs)[1]

    return scores


def baseline_auc(name: str, store: Store, model: Path) -> float:
    """The mean over the test folds of a trained model."""
    folds = pd.read_csv(model / "folds.csv")
    labels = pd.read_csv(model / "predictions.csv", index_col="slide").label
    bags = [store[slide].features("20x") for slide in labels.index]
    scores = plain_attention(bags) if name == "plain-attention" else logistic(name, bags)
    areas, truth = [], labels.to_numpy()
    for _, repeat in folds.groupby("repeat"):
        dealt = repeat.set_index("slide").fold[labels.index].to_numpy()
        for fold in np.unique(dealt):
            test, validation = dealt == fold, dealt == fold % dealt.max() + 1
            areas.append(roc_auc_score(truth[test], scores(truth, test, validation)))
    return float(np.mean(areas))


def run_task(task: str, names: list[str], options: argparse.Namespace) -> dict[str, tuple]:
    """The slide AUC and the CPU seconds of each head and baseline."""
    store = cohort_store(options.data, options.work, TASKS[task][0])
    table, model, found = options.work / "labels.csv", options.work / "model", {}
    labels_of(options.data, task, options.shuffle).to_csv(table)
    for name in names:
        start = time.process_time()
        if name in (*POOLINGS, "plain-attention"):
            area = baseline_auc(name, store, model)
        else:
            asked = {"head": name, "repeats": options.repeats}
            result = featstore_heads.train(store, labels=table, target="label", out=model, **asked)
            area = result.auc["ensemble"]["slide"]
        found[name] = area, time.process_time() - start
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--tasks", default=",".join(TASKS))
    parser.add_argument("--heads", default="blend,linear", help="also mlp and attention")
    parser.add_argument("--baselines", default=",".join(POOLINGS), help="also plain-attention")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--shuffle", action="store_true", help="permute the patients' labels")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    names = [name for name in f"{options.heads},{options.baselines}".split(",") if name]

    def show(title: str, cells: list[str]) -> None:
        print(f"| {' | '.join([title, *cells])} |", flush=True)

    show("Task", names)
    show("---", ["---"] * len(names))
    rows = []
    for task in options.tasks.split(","):
        rows.append(list(run_task(task, names, options).values()))
        show(task, [f"{area:.3f}" for area, _ in rows[-1]])
    areas, seconds = np.mean(rows, axis=0).T
    show("Mean", [f"{area:.3f}" for area in areas])
    show("CPU seconds a task", [f"{own:.1f}" for own in seconds])


if __name__ == "__main__":
    main()
