import os
import subprocess
import sys

import pytest

from featstore import resources
from featstore.encoders.device import pick_device
from featstore_heads.data.rows import GB, memory_budget
from tests.heads import cohorts

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these limits are Linux's")

JOB = "slurm/uid_1000/job_7"
NO_LIMIT_V1 = 9223372036854771712
TREES = {
    "v2 container": ("0::/", {"memory.max": GB, "cpu.max": "250000 100000"}),
    "v2 SLURM step": (
        f"0::/{JOB}/step_0/task_0",
        {
            f"{JOB}/step_0/task_0/memory.max": "max",
            f"{JOB}/step_0/task_0/cpu.max": "max 100000",
            f"{JOB}/step_0/memory.max": 2 * GB,
            f"{JOB}/memory.max": GB,
            f"{JOB}/cpu.max": "300000 100000",
            "slurm/uid_1000/job_8/memory.max": 1000,
        },
    ),
    "v2 systemd scope": (
        "0::/user.slice/a:b.scope",
        {"user.slice/a:b.scope/memory.high": GB, "user.slice/cpu.max": "150000 50000"},
    ),
    "v1 container that sees only its own folder": (
        "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n1:name=systemd:/docker/abc",
        {
            "memory/memory.limit_in_bytes": GB,
            "cpu/cpu.cfs_quota_us": 300000,
            "cpu/cpu.cfs_period_us": 100000,
        },
    ),
    "v1 SLURM step": (
        f"5:memory:/{JOB}/step_0\n4:cpuset:/other\n3:cpuacct,cpu:/{JOB}/step_0\n0::/",
        {
            "memory/memory.limit_in_bytes": NO_LIMIT_V1,
            f"memory/{JOB}/memory.limit_in_bytes": GB,
            f"memory/{JOB}/step_0/memory.limit_in_bytes": NO_LIMIT_V1,
            f"cpu/{JOB}/cpu.cfs_quota_us": 300000,
            f"cpu/{JOB}/cpu.cfs_period_us": 100000,
            f"cpu/{JOB}/step_0/cpu.cfs_quota_us": -1,
            f"cpu/{JOB}/step_0/cpu.cfs_period_us": 100000,
            "cpu/other/cpu.cfs_quota_us": 100000,
            "cpu/other/cpu.cfs_period_us": 100000,
        },
    ),
}


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A machine of 64 CPUs. Call it with /proc/self/cgroup and the files of /sys/fs/cgroup."""
    monkeypatch.setattr(resources, "_PROC", tmp_path)
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path / "fs")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))

    def write(membership, files):
        (tmp_path / "cgroup").write_text(f"{membership}\n")
        for name, value in files.items():
            (tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "fs" / name).write_text(f"{value}\n")

    return write


@pytest.mark.parametrize("tree", TREES.values(), ids=TREES)
def test_the_tightest_cgroup_above_the_process_sets_the_limits(host, tree):
    host(*tree)
    assert resources.allowed_cpus() == 3
    assert memory_budget(None) == GB // 2
    assert memory_budget("100GB") == GB
    assert memory_budget("700MB") == 700_000_000


def test_without_cgroups_the_machine_is_the_limit(host):
    psutil = pytest.importorskip("psutil")
    assert resources.allowed_cpus() == 64
    assert resources.allowed_memory() == psutil.virtual_memory().total


def test_extraction_runs_one_stream_under_a_quota_of_half_a_cpu(host):
    host("0::/", {"cpu.max": "50000 100000"})
    assert pick_device("cpu").streams == 1


@pytest.mark.parametrize("flag", ["-v", "-d"])
def test_train_keeps_within_ulimit(tmp_path, flag):
    made = cohorts.make(tmp_path, [0, 1] * 5, scales=["10x"])
    script = (
        "import sys, featstore_heads as heads; from featstore_heads.data.rows import memory_budget;"
        "print(memory_budget(None)); store, labels, out = sys.argv[1:];"
        "heads.train(store, labels=labels, target='label', head='linear', out=out)"
    )
    limited = ["sh", "-c", f'ulimit {flag} 3000000 && exec "$@"', "sh", sys.executable, "-c"]
    ran = subprocess.run(
        [*limited, script, made.path, made.labels, tmp_path / "model"],
        env=os.environ | {"OMP_NUM_THREADS": "2", "MALLOC_ARENA_MAX": "2"},
        stdout=subprocess.PIPE,
        check=True,
    )
    assert 0.5 * GB < int(ran.stdout) < 3_000_000 * 1024 // 2
    assert (tmp_path / "model/report.html").exists()
