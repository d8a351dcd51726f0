"""Jobs that are called from a notebook, whose process has settings of its own."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info

import featstore
import featstore_heads
from featstore import resources
from featstore.extract import extract, preview
from featstore.pretrain import pretrain
from featstore.runtime import overridden, torch_defaults
from featstore_cli.commands import main
from featstore_heads.trainers.attention import Attention
from featstore_heads.trainers.mlp import Mlp
from featstore_heads.trainers.paper import PaperMlp
from tests import synthetic
from tests.heads import cohorts
from tests.pretrain.runs import QUICK

backends = torch.backends
EXTRACTION = {"scales": "10", "device": "cpu", "precision": "float32"}


def settings():
    with ThreadPoolExecutor(1) as pool:
        in_a_new_thread = pool.submit(torch.get_num_threads).result()
    levels = backends, backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.matmul
    return {
        "threads": (torch.get_num_threads(), in_a_new_thread),
        "blas": {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"},
        "precision": [level.fp32_precision for level in levels],
        "cudnn": (backends.cudnn.deterministic, backends.cudnn.benchmark),
        "modes": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "types": (torch.get_default_dtype(), torch.is_autocast_enabled("cpu")),
        "random": torch.get_rng_state().tolist(),
    }


@contextmanager
def notebook():
    """Every setting is unusual at once, and must be the same at the end."""
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(3)
        stack.callback(torch.set_default_dtype, torch.float32)
        torch.set_default_dtype(torch.float64)
        for context in (
            overridden(backends.mkldnn.matmul, "fp32_precision", "bf16"),
            overridden(backends, "fp32_precision", "tf32"),
            overridden(backends.cudnn, "benchmark", True),
            torch.set_grad_enabled(False),
            torch.inference_mode(),
            torch.autocast("cpu"),
        ):
            stack.enter_context(context)
        before = settings()
        yield
        assert settings() == before


@pytest.fixture
def slide(tmp_path):
    return synthetic.write_svs(tmp_path / "a.svs", synthetic.tissue(448, 448), 1.0)


def rows(store):
    return featstore.open_store(store)["a"].features("10x")


def test_extract_and_preview_ignore_the_callers_settings(slide, tmp_path):
    extract(slide, tmp_path / "plain.zarr", **EXTRACTION)
    with notebook():
        extract(slide, tmp_path / "odd.zarr", **EXTRACTION)
        assert preview(slide, tmp_path / "preview").slides[0].locations == 4
    np.testing.assert_array_equal(rows(tmp_path / "odd.zarr"), rows(tmp_path / "plain.zarr"))


def test_two_extractions_overlap_and_the_first_to_start_ends_first(slide, tmp_path):
    first_runs, second_runs, blas = threading.Event(), threading.Event(), []

    def hold_first(progress):
        if (tmp_path / "1.zarr").exists():
            first_runs.set()
            assert second_runs.wait(120)

    def hold_second(progress):
        if (tmp_path / "2.zarr").exists():
            second_runs.set()
            first.result(120)
            blas.append(settings()["blas"])

    with notebook(), ThreadPoolExecutor(2) as pool:
        first = pool.submit(extract, slide, tmp_path / "1.zarr", progress=hold_first, **EXTRACTION)
        assert first_runs.wait(120)
        pool.submit(
            extract, slide, tmp_path / "2.zarr", progress=hold_second, **EXTRACTION
        ).result()
    assert blas[0] == {1}
    np.testing.assert_array_equal(rows(tmp_path / "1.zarr"), rows(tmp_path / "2.zarr"))


def test_pretrain_ignores_the_callers_settings(slide, tmp_path):
    options = QUICK | {"epochs": 1, "batch_size": 4}
    pretrain(slide, tmp_path / "plain", **options)
    with notebook():
        pretrain(slide, tmp_path / "odd", **options)
    plain, odd = (
        np.loadtxt(tmp_path / name / "10x.csv", delimiter=",", skiprows=1)
        for name in ("plain", "odd")
    )
    np.testing.assert_allclose(odd, plain, atol=1e-3)


@pytest.mark.parametrize(
    "head", [Mlp(2, width=16), PaperMlp(2, width=16), Attention(1, width=16)], ids=repr
)
def test_train_and_score_ignore_the_callers_settings(head, tmp_path):
    made = cohorts.make(tmp_path, [0, 1] * 3, scales=["10x"])
    plain = made.train(tmp_path / "plain", head=head, folds=3).predictions
    with notebook():
        odd = made.train(tmp_path / "odd", head=head, folds=3).predictions
        scored = featstore_heads.score(tmp_path / "odd", made.path, out=tmp_path / "o.csv").rows
    for found in (odd, scored):
        expected = cohorts.column(plain, "probability")
        assert cohorts.column(found, "probability") == pytest.approx(expected, abs=1e-4)


def test_a_precision_that_was_inherited_still_is():
    with overridden(backends, "fp32_precision", "tf32"), torch_defaults():
        assert backends.cuda.matmul.fp32_precision == backends.cudnn.conv.fp32_precision == "ieee"
    assert backends.cuda.matmul.fp32_precision == "none"
    assert backends.cudnn.allow_tf32  # raises if the old and the new flags disagree


@pytest.mark.skipif(sys.platform != "linux", reason="only glibc is tuned")
def test_only_the_command_line_tunes_malloc(slide, tmp_path, monkeypatch):
    ctypes = Mock()
    monkeypatch.setattr(resources, "ctypes", ctypes)
    monkeypatch.setattr(resources, "_may_tune_malloc", False)
    preview(slide, tmp_path / "preview")
    extract(slide, tmp_path / "1.zarr", **EXTRACTION)
    assert not ctypes.CDLL().mallopt.called
    options = [f"--{name}={value}" for name, value in EXTRACTION.items()]
    main(["extract", str(slide), f"--store={tmp_path}/2.zarr", *options], standalone_mode=False)
    assert ctypes.CDLL().mallopt.called


@pytest.mark.parametrize("limit", [{"ONEDNN_MAX_CPU_ISA": "AVX2"}, {"ATEN_CPU_CAPABILITY": "avx2"}])
def test_a_cpu_held_to_avx2_has_no_bfloat16(limit):
    if backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("this CPU has no AVX-512")
    script = "from featstore.runtime import *; print(has_bfloat16())"
    found = subprocess.check_output([sys.executable, "-c", script], env=os.environ | limit)
    assert found.split() == [b"False"]
