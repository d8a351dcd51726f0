"""Whole runs, and what extraction makes of their encoders."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from click.testing import CliRunner

import featstore
from featstore.encoders.device import pick_device
from featstore.encoders.resnet50.weights import load_resnets
from featstore.errors import FeatstoreError
from featstore.extract import extract
from featstore.patient_ids import patient_digest
from featstore.pretrain import pretrain
from featstore.pretrain.loop import collapse
from featstore.pretrain.network import Network
from featstore_cli.commands import main
from tests import synthetic
from tests.extract.test_tissue_rules import restained
from tests.pretrain.runs import QUICK, arguments

FEATSTORE = Path(sys.executable).with_name("featstore")
FILE = "10x.safetensors"


def curves(folder):
    return np.loadtxt(folder / "10x.csv", delimiter=",", skiprows=1)[:, 1:]


def test_a_run_leaves_a_trained_encoder_and_its_curves(trained):
    assert sorted(path.name for path in trained.iterdir()) == ["10x.csv", "10x.png", FILE]
    assert curves(trained).shape == (4, 3) and (curves(trained)[1:, 0] > 0).all()
    start = Network([], None, pick_device("cpu"), 0, quick_start=True).backbone_tensors()
    moved = safetensors.torch.load_file(trained / FILE)["conv1.weight"] - start["conv1.weight"]
    assert 0.001 < moved.norm() / start["conv1.weight"].norm() < 1


def test_a_store_takes_the_encoders_stain_and_carries_its_record(slides, trained, tmp_path):
    assert extract(slides, tmp_path / "s", encoder=trained, scales="10").ok
    store = featstore.open_store(tmp_path / "s")
    record = store.header.pretraining["10x"]
    assert store.space.sets["10x"].stain == "none"
    assert record.fingerprints == sorted(slide.fingerprint for slide in store.records())
    assert record.patients == [patient_digest("tcga-aa-0001")]
    assert record.settings["method"] == "neighbor"
    assert "TCGA" not in record.model_dump_json() and str(slides) not in record.model_dump_json()
    for wrong, message in [
        ({"stain": "vahadane"}, "--stain none"),
        ({"scales": "5"}, "not for 5x"),
    ]:
        with pytest.raises(FeatstoreError, match=message):
            extract(slides, tmp_path / "t", encoder=trained / FILE, **{"scales": "10"} | wrong)


def test_batch_norm_has_the_statistics_of_the_patches_that_extraction_sees(slides, trained):
    tensors = safetensors.torch.load_file(trained / FILE)
    network = torchvision.models.resnet50()
    assert network.load_state_dict(tensors, strict=False).missing_keys == ["fc.weight", "fc.bias"]
    scaled = torchvision.models.ResNet50_Weights.IMAGENET1K_V1.transforms(
        crop_size=448, resize_size=448
    )
    pixels = [
        scaled(torch.from_numpy(synthetic.tissue(448, 672, n)).permute(2, 0, 1)) for n in (0, 1)
    ]
    means = network.conv1(torch.stack(pixels)).mean((0, 2, 3))
    assert (means - tensors["bn1.running_mean"]).norm() < 0.1 * means.norm()


def test_official_checkpoints_load_with_or_without_their_prefix_but_never_in_part(
    trained, tmp_path
):
    tensors, ours = safetensors.torch.load_file(trained / FILE), load_resnets(trained, ["10x"])
    official = {f"module.encoder_q.{name}": value for name, value in tensors.items()}
    official |= {f"module.encoder_k.{name}": value + 1 for name, value in tensors.items()}
    for content in (tensors, {"state_dict": official, "epoch": 200}):
        torch.save(content, tmp_path / "moco.pth.tar")
        assert load_resnets(tmp_path / "moco.pth.tar", ["10x"])["10x"].digest == ours["10x"].digest
    del official["module.encoder_q.layer2.0.conv1.weight"]
    torch.save({"state_dict": official}, tmp_path / "moco.pth.tar")
    with pytest.raises(FeatstoreError, match=r"lacks the tensor layer2\.0\.conv1"):
        pretrain(tmp_path / "moco.pth.tar", tmp_path / "out", init=tmp_path / "moco.pth.tar")


def test_a_killed_run_resumes_to_the_same_bytes(slides, trained, tmp_path):
    script = (
        "import os, sys; from featstore.pretrain import pretrain; "
        f"pretrain(*sys.argv[1:], **{QUICK}, checkpoint_every=0, "
        "progress=lambda now: now.step == 2 and os._exit(9))"
    )
    assert subprocess.run([sys.executable, "-c", script, slides, tmp_path]).returncode == 9
    with pytest.raises(FeatstoreError, match=r"another run \(seed 0, not 1\)"):
        pretrain(slides, tmp_path, **QUICK, seed=1)
    steps = []
    pretrain(slides, tmp_path, **QUICK, progress=lambda now: steps.append(now.step))
    assert steps == [3, 4]
    for name in (FILE, "10x.csv"):
        assert (tmp_path / name).read_bytes() == (trained / name).read_bytes()
    assert not (tmp_path / "unfinished").exists()


def test_a_damaged_checkpoint_is_refused(slides, tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pretrain(slides, tmp_path, **QUICK, checkpoint_every=0, progress=interrupt)
    with (tmp_path / "unfinished" / FILE).open("r+b") as file:
        file.seek(50_000_000)
        file.write(b"flipped!")
    with pytest.raises(FeatstoreError, match=r"checkpoint .* is damaged"):
        pretrain(slides, tmp_path, **QUICK)


def test_finished_work_is_skipped_and_never_replaced_by_another_run(slides, trained):
    before = (trained / FILE).stat().st_mtime_ns
    assert pretrain(slides, trained, **QUICK).skipped == ["10x"]
    with pytest.raises(FeatstoreError, match="method neighbor, not mocov1"):
        pretrain(slides, trained, **QUICK, method="mocov1")
    with pytest.raises(FeatstoreError, match="other slides"):
        pretrain(slides / "b.svs", trained, **QUICK)
    assert (trained / FILE).stat().st_mtime_ns == before
    assert not (trained / "unfinished").exists()


def test_a_second_run_on_one_folder_is_refused(slides, tmp_path):
    def intrude(_):
        pretrain(slides, tmp_path, **QUICK)

    with pytest.raises(FeatstoreError, match="Another run is writing"):
        pretrain(slides, tmp_path, **QUICK, log=lambda line: "Disk" in line and intrude(line))


def test_two_processes_train_what_one_does(slides, trained, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [FEATSTORE, "pretrain", slides, "--out", tmp_path, "--json", *arguments()]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    done = subprocess.run(
        [*launch, *local, *command], capture_output=True, text=True, env=os.environ | loopback
    )
    assert done.returncode == 0, done.stderr
    assert "2 processes" in done.stderr and list(json.loads(done.stdout)["encoders"]) == ["10x"]
    # Groups of two magnify rounding errors with each step, so the later steps drift apart.
    np.testing.assert_allclose(curves(tmp_path)[:3, ::2], curves(trained)[:3, ::2], atol=5e-3)
    ours, theirs = (safetensors.torch.load_file(folder / FILE) for folder in (tmp_path, trained))
    torch.testing.assert_close(ours["conv1.weight"], theirs["conv1.weight"], atol=1e-3, rtol=0)


def test_a_collapse_stops_the_run_and_leaves_no_encoder(slides, trained, tmp_path):
    dead = {k: v * 0 for k, v in safetensors.torch.load_file(trained / FILE).items()}
    safetensors.torch.save_file(dead, tmp_path / "dead.safetensors")
    with pytest.raises(FeatstoreError, match=r"collapsed .* nearly the same embedding"):
        pretrain(slides, tmp_path, **QUICK | {"init": tmp_path / "dead.safetensors", "epochs": 1})
    assert not (tmp_path / FILE).exists() and (tmp_path / "10x.png").exists()
    assert "not finite" in collapse(np.array([[np.nan, 0, 1]]), 1000)
    assert collapse(np.array([[5, 0, 0.0]]), 1000) is None


def test_the_command_goes_on_past_bad_slides_and_inherits_what_its_start_saw(trained, tmp_path):
    folder = tmp_path / "slides"
    synthetic.write_svs(folder / "new.svs", synthetic.tissue(224, 448, 7), 1.0)
    synthetic.write_svs(folder / "test.svs", synthetic.tissue(224, 448, 8), 1.0)
    synthetic.write_svs(folder / "blank.svs", synthetic.glass(448, 448), 1.0)
    synthetic.write_svs(folder / "unscaled.svs", synthetic.tissue(224, 224), None)
    shutil.copy(folder / "new.svs", folder / "copy.svs")
    (tmp_path / "test.csv").write_text("slide\ntest\n")
    options = arguments(init=trained, method="mocov1", batch_size=3, precision="auto")
    command = ["pretrain", folder, "--out", tmp_path / "out", "--exclude", tmp_path / "test.csv"]
    done = CliRunner().invoke(main, [*map(str, command), *options, "--json"])
    result = json.loads(done.stdout)
    assert done.exit_code == 1 and "--mpp" in result["errors"]["unscaled"]
    assert (result["excluded"], result["empty"]) == (["test"], ["blank"])
    assert done.stderr.index("Disk:") < done.stderr.index("Time:") < done.stderr.index("2 patches")
    before, after = (
        load_resnets(f, ["10x"])["10x"].pretraining for f in (trained, tmp_path / "out")
    )
    assert len(after.fingerprints) == 3 and set(before.fingerprints) < set(after.fingerprints)
    assert after.patients == before.patients


@pytest.mark.parametrize(
    "wrong", ["--epochs=-1", "--steps=3", "--crop=300", "--learning-rate=nan", "--scales=20"]
)
def test_wrong_usage_exits_with_2_and_writes_nothing(slides, tmp_path, wrong):
    command = ["pretrain", str(slides), "--out", str(tmp_path / "out"), *arguments(), wrong]
    assert CliRunner().invoke(main, command).exit_code == 2
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_gpu_trains_what_a_cpu_does_and_repeats_itself(slides, trained, tmp_path):
    for name in "ab":
        pretrain(slides, tmp_path / name, **QUICK | {"device": "cuda", "precision": "auto"})
    np.testing.assert_allclose(curves(tmp_path / "a")[:, 0], curves(trained)[:, 0], atol=0.3)
    assert (tmp_path / "a" / FILE).read_bytes() == (tmp_path / "b" / FILE).read_bytes()


def test_a_slide_that_is_not_he_is_not_repainted_unless_it_is_declared_he(tmp_path):
    counterstained = restained((0.65, 0.7, 0.29), (0.2, 0.21, 0.09), 224)
    path = synthetic.write_svs(tmp_path / "ihc.svs", counterstained, 1)
    options = arguments(stain="vahadane")
    command = ["pretrain", str(path), "--out", str(tmp_path / "encoder"), *options]
    refused = CliRunner().invoke(main, command)
    assert refused.exit_code == 1
    assert "--stain none" in refused.output and "--assume-he" in refused.output
    assert not list(tmp_path.rglob("*.rgb"))
    declared = CliRunner().invoke(main, [*command, "--assume-he"])
    assert "give 1 patch(es) of tissue" in declared.output  # cut, and too few to train on
