"""How many processes a job gets when the user names no number."""

from unittest.mock import Mock

import pytest
import torch
from click.testing import CliRunner

from featstore.errors import SettingsError
from featstore.extract.distributed import sizing
from featstore_cli.commands import main

USUAL = {
    "workers": "auto",
    "scheduler": None,
    "device": "auto",
    "sizes": [10**9] * 100,
    "gpus": 1,
    "cpus": 16,
    "memory": 128 * 10**9,
    "table": "Default, Disabled, 81000\n",
}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, 4),
        ({"cpus": 8}, 2),
        ({"cpus": 128}, 4),
        ({"gpus": 2}, 4),
        ({"gpus": 8}, 8),
        ({"gpus": 8, "device": "cuda:2"}, 4),
        ({"gpus": 0}, None),
        ({"device": "cpu"}, None),
        ({"scheduler": "elsewhere"}, None),
        ({"memory": 8 * 10**9}, None),
        ({"sizes": [10**10] * 3}, None),
        ({"sizes": [10**6] * 100}, None),
        ({"table": "Default, [N/A], 40000\n"}, 2),
        ({"table": "Default, [N/A], 15000\n"}, None),
        ({"table": "Exclusive_Process, Disabled, 81000\n"}, None),
        ({"table": "Default, Enabled, 81000\n"}, None),
        ({"table": "Default, Disabled, [N/A]\n"}, None),
        ({"table": FileNotFoundError()}, None),
        ({"workers": 3}, 3),
        ({"workers": None}, None),
        ({"workers": None, "gpus": 4, "cpus": 128}, 4),
        ({"workers": None, "gpus": 4, "device": "cuda:2"}, None),
    ],
)
def test_a_gpu_gets_the_processes_that_it_and_the_job_have_room_for(monkeypatch, changes, expected):
    case = USUAL | changes
    monkeypatch.setattr(torch.cuda, "device_count", Mock(return_value=case.pop("gpus")))
    monkeypatch.setattr(sizing, "allowed_cpus", Mock(return_value=case.pop("cpus")))
    monkeypatch.setattr(sizing, "allowed_memory", Mock(return_value=case.pop("memory")))
    monkeypatch.setattr("subprocess.check_output", Mock(side_effect=[case.pop("table")]))
    assert sizing.local_workers(**case) == expected


@pytest.mark.parametrize("workers", [0, "many"])
def test_other_counts_are_refused(workers):
    with pytest.raises(SettingsError, match="number from 1"):
        sizing.local_workers(workers, None, "cpu", [])


@pytest.mark.parametrize(("typed", "workers"), [([], "auto"), (["--workers", "2"], 2)])
def test_the_command_asks_for_auto(monkeypatch, tmp_path, typed, workers):
    extract = Mock(side_effect=SettingsError("Enough."))
    monkeypatch.setattr("featstore.extract.extract", extract)
    CliRunner().invoke(main, ["extract", str(tmp_path), "--store", str(tmp_path / "s"), *typed])
    assert extract.call_args.kwargs["workers"] == workers
