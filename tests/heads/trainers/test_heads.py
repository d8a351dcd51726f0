from functools import partial

import numpy as np
import pytest
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import featstore_heads
from featstore.errors import SettingsError
from featstore_heads import Fit, ModelError, Prediction
from featstore_heads.trainers import networks
from featstore_heads.trainers.attention import Attention
from featstore_heads.trainers.linear import RIDGES, ridge_path
from featstore_heads.trainers.mlp import Mlp, MlpNetwork
from featstore_heads.trainers.paper import MomentumSgd, PaperMlp, learning_rate
from tests.heads import cohorts
from tests.heads.cohorts import DIM, column

HEADS = {
    "blend": "blend",
    "linear": "linear",
    "mlp": Mlp(width=64, rate=3e-3),
    "paper": PaperMlp(width=64, epochs=10),
    "attention": Attention(width=32, patience=2),
    "forest": RandomForestClassifier(10),
}
every_head = pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
one_scale = partial(cohorts.make, scales=["10x"])


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Tiny networks gain nothing from more, and crawl when the machine is busy."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def patients_only(tmp_path_factory):
    def draw(rng, rows, label, patient):
        own = np.random.default_rng(patient).normal(size=128)
        return 3 * own + 0.3 * rng.normal(size=(rows, 128))

    return one_scale(tmp_path_factory.mktemp("own"), [0, 1] * 40, draw=draw, slides=3, rows=4)


@every_head
def test_features_that_identify_only_the_patient_score_chance(patients_only, head, tmp_path):
    found = patients_only.train(tmp_path / "model", head=head).auc["ensemble"]
    assert all(abs(area - 0.5) < 0.17 for area in found.values())


def test_those_features_would_leak_through_a_split_by_slide(patients_only, tmp_path):
    result = patients_only.train(tmp_path / "model", split_by="slide")
    assert result.auc["ensemble"]["slide"] > 0.8
    assert "both sides" in " ".join(result.results.cautions)


@every_head
def test_a_fold_is_blind_to_its_test_labels_and_repeats_itself(cohort, trained, head, tmp_path):
    tested = {row["slide"] for row in trained.predictions if row["fold"] == 1}
    flipped = [r | {"label": 1 - r["label"]} if r["slide"] in tested else r for r in cohort.table]
    options = {"head": head, "folds_from": trained.model, "scales": 10}
    first, second = (
        cohort.train(tmp_path / "model", labels=labels, **options).predictions
        for labels in (cohort.labels, cohorts.write_csv(tmp_path / "flipped.csv", flipped))
    )
    same = {a["slide"] for a, b in zip(first, second, strict=True) if a["10x"] == b["10x"]}
    assert tested <= same
    assert len(same) < len(first)


@every_head
def test_three_classes_are_learnt_and_scored_as_in_training(head, tmp_path):
    def draw(rng, rows, label, patient):
        return rng.normal(size=(rows, DIM)) + 8 * np.eye(DIM)[label]

    made = one_scale(tmp_path, [0, 1, 2] * 5, draw=draw, rows=160, classes="abc")
    result = made.train(tmp_path / "model", head=head)
    assert result.auc["ensemble"]["slide"] > 0.9
    rows = featstore_heads.score(result, made.path, out=tmp_path / "scores.csv").rows
    for name in ("probability_a", "probability_b", "probability_c"):
        assert column(rows, name) == pytest.approx(column(result.predictions, name), abs=1e-6)


@pytest.mark.parametrize("name", ["blend", "linear", "mlp", "attention"])
def test_rare_classes_and_huge_slides_do_not_skew_training(name, tmp_path):
    """Ten negatives hold nine rows in ten, and look like positives on an axis of their own."""

    def draw(rng, rows, label, patient):
        return cohorts.shifted(rng, rows, label, patient) + 2 * np.eye(DIM)[1] * (rows > 100)

    made = one_scale(
        tmp_path, [0] * 92 + [1] * 8, draw=draw, rows=lambda patient: 900 if patient < 10 else 12
    )
    rows = made.train(tmp_path / "model", head=HEADS[name]).predictions[10:]
    labels, found = column(rows, "label"), column(rows, "probability")
    assert roc_auc_score(labels, found) > 0.97
    assert found[labels == 1].mean() > 0.55 > 0.45 > found[labels == 0].mean()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_mlp_learns_what_no_line_can(dtype, tmp_path, monkeypatch):
    def draw(rng, rows, label, patient):
        values, signs = rng.normal(size=(rows, DIM)), rng.choice([-3, 3], rows)
        values[:, :2] += signs[:, None] * [1, 2 * label - 1]
        return values

    monkeypatch.setattr(networks, "fast_dtype", lambda: dtype)
    made = one_scale(tmp_path, [0, 1] * 10, draw=draw, rows=100)
    assert made.train(tmp_path / "line").auc["10x"]["patch"] < 0.6
    assert made.train(tmp_path / "mlp", head=HEADS["mlp"]).auc["10x"]["patch"] > 0.95


def test_attention_finds_the_few_rows_that_a_mean_drowns(tmp_path):
    def draw(rng, rows, label, patient):
        values = rng.normal(size=(rows, DIM)) + 0.3 * rng.normal(size=DIM)
        values[0, 0] += 8 * label
        return values

    made = one_scale(tmp_path, [0, 1] * 50, draw=draw, rows=60)
    assert made.train(tmp_path / "line").auc["10x"]["slide"] < 0.75
    result = made.train(tmp_path / "model", head="attention")
    assert result.auc["10x"]["slide"] > 0.9
    featstore_heads.score(result, made.path, out=tmp_path / "o.csv", locations=tmp_path / "l.csv")
    weights = column(cohorts.read_csv(tmp_path / "l.csv"), "attention").reshape(100, 60)
    assert weights.sum(axis=1) == pytest.approx(1, abs=1e-4)
    assert (weights[1::2].argmax(axis=1) == 0).mean() > 0.9


def test_the_ridge_path_is_the_direct_solution():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(900, 300)) / np.arange(1, 301) ** 0.5
    matrix, target = (rows.T @ rows / 90).astype(np.float32), rng.normal(size=300)
    path = ridge_path(lambda v: matrix @ v, target.astype(np.float32))
    for ridge, found in zip(RIDGES, path, strict=True):
        expected = np.linalg.solve(matrix + ridge * np.eye(300), target)
        assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.05)])
def test_the_papers_step_is_torchs_sgd(dtype, tolerance):
    start = MlpNetwork(DIM, 200, 3).randomise(0).state_dict()
    ours = {name: values.clone() for name, values in start.items()}
    theirs = {name: v.clone().requires_grad_() for name, v in start.items() if "." in name}
    fast, plain = MomentumSgd(ours, dtype), torch.optim.SGD(theirs.values(), 0.01, momentum=0.9)
    generator = torch.Generator().manual_seed(0)
    for _ in range(25):
        rows = torch.randn(256, DIM, generator=generator)
        labels, hidden = rows[:, :3].argmax(dim=1), rows
        for name in ("hidden1", "hidden2", "output"):
            logits = hidden @ theirs[f"{name}.weight"].T + theirs[f"{name}.bias"]
            hidden = logits.relu()
        plain.zero_grad()
        (loss := torch.nn.functional.cross_entropy(logits, labels)).backward()
        plain.step()
        assert fast.step(rows, labels, 0.01) == pytest.approx(loss.item(), rel=tolerance)
    for name, expected in theirs.items():
        assert (ours[name] - expected).norm() < tolerance * (expected - start[name]).norm()


def test_the_papers_rate_warms_up_for_20_steps_then_follows_a_cosine():
    rates = [learning_rate(step, 220) for step in (0, 9, 19, 20, 120, 220)]
    assert rates == pytest.approx([5e-5, 5e-4, 1e-3, 1e-3, 5e-4, 0])


def test_features_that_never_vary_give_chance_and_no_error(tmp_path):
    made = one_scale(tmp_path, [0, 1] * 5, draw=lambda rng, rows, *_: np.ones((rows, DIM)),
                     rows=lambda patient: patient + 1)  # fmt: skip
    for name in ("blend", "linear", "mlp", "attention"):
        assert made.train(tmp_path / name, head=HEADS[name]).auc["10x"]["slide"] == 0.5


@pytest.mark.parametrize("classifier", [LogisticRegression(), LinearSVC()])
def test_a_linear_scikit_learn_classifier_is_saved(cohort, classifier, tmp_path):
    result = cohort.train(tmp_path / "model", head=make_pipeline(StandardScaler(), classifier))
    assert result.auc["ensemble"]["slide"] > 0.8
    rows = featstore_heads.score(tmp_path / "model", cohort.path, out=tmp_path / "s.csv").rows
    assert column(rows, "probability") == pytest.approx(column(result.predictions, "probability"))


def test_a_classifier_that_needs_a_pickle_is_not_saved_and_says_so(cohort, tmp_path):
    result = cohort.train(tmp_path / "model", head=HEADS["forest"])
    assert "cannot be saved" in " ".join(result.results.cautions)
    with pytest.raises(ModelError, match="the result of `train`"):
        featstore_heads.score(tmp_path / "model", cohort.path, out=tmp_path / "s.csv")


class NearestMean:
    name = "nearest mean"

    def fit(self, train, validation, job):
        means = np.stack([rows.mean(axis=0) for rows in train])
        classes = [means[train.labels == label].mean(axis=0) for label in range(train.classes)]
        return Fit({"means": np.stack(classes)})

    def load(self, tensors):
        def predictor(rows):
            nearness = 1 / np.linalg.norm(rows[:, None] - tensors["means"], axis=2)
            return Prediction(nearness / nearness.sum(axis=1, keepdims=True))

        return predictor


def test_a_head_of_ones_own_trains_and_scores(cohort, newcomers, tmp_path):
    cohort.train(tmp_path / "model", head=NearestMean())
    score = partial(featstore_heads.score, tmp_path / "model", newcomers.path, out=tmp_path / "s")
    assert score(head=NearestMean(), labels=newcomers.labels).auc["ensemble"]["slide"] > 0.8
    with pytest.raises(ModelError, match="head="):
        score()


@pytest.mark.parametrize("head", ["forest", LinearRegression(), LogisticRegression, 7])
def test_what_is_not_a_head_is_refused(cohort, head, tmp_path):
    with pytest.raises(SettingsError, match="is not a head"):
        cohort.train(tmp_path / "model", head=head)
