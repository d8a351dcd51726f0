"""Real processes meet real faults, and a rerun must end in the store of an undisturbed run.

FEATSTORE_KILLS=50 gives the long version.
"""

import os
import random
import shlex
import signal
import subprocess
import time

import psutil
import pytest

import featstore
from featstore.extract import extract
from tests.service.jobs import FEATSTORE, QUICK, Job, assert_equal_stores

KILLS = int(os.environ.get("FEATSTORE_KILLS", 3))


def rerun(archive, store, undisturbed):
    summary = extract(archive, store, scales=10, device="cpu")
    assert summary.ok
    assert_equal_stores(store, undisturbed)
    return summary


def until(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.001)
    return found


@pytest.mark.parametrize("seed", range(KILLS))
def test_a_job_killed_at_a_random_moment(archive, undisturbed, tmp_path, seed):
    store, chance = tmp_path / "s", random.Random(seed)
    with Job(archive, store) as job:
        until(store.exists)
        # One in five dies while it makes the store, and the others between or inside slides.
        for _ in range(0 if seed % 5 == 2 else chance.randrange(1, 16)):
            job.wait_for(event="slide")
        time.sleep(chance.uniform(0, 0.02 if seed % 5 == 2 else 0.08))
        job.signal(signal.SIGKILL)
        assert job.process.wait() == -signal.SIGKILL
    if (store / "zarr.json").exists():
        assert featstore.verify(store).ok
    summary = rerun(archive, store, undisturbed)
    assert {event["slide"] for event in job.events if "slide" in event} <= set(summary.skipped)
    assert summary.extracted


def test_a_job_killed_on_s3_loses_its_claims_to_the_next(archive, undisturbed, s3):
    with Job(archive, s3.url) as job:
        job.wait_for(event="slide")
    claims = s3.client.list_objects_v2(Bucket=s3.bucket, Prefix="cohort.zarr/claims/s")
    assert claims["KeyCount"] > 0
    rerun(archive, s3.url, undisturbed)


def test_a_worker_killed_in_the_middle_of_a_slide(archive, undisturbed, tmp_path):
    def reading():
        for child in psutil.Process(job.process.pid).children():
            if any(file.path.endswith(".svs") for file in child.open_files()):
                return child

    with Job(archive, tmp_path / "s", "--workers", 2) as job:
        job.wait_for(event="slide")
        until(reading).kill()
        status, summary = job.result()
    assert (status, summary["failed"]) == (0, [])
    assert_equal_stores(tmp_path / "s", undisturbed)


def test_a_disk_that_fills_up(archive, undisturbed, tmp_path):
    (tmp_path / "disk").mkdir()
    mount = "mount -t tmpfs -o size=1m small disk"
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if subprocess.run(shlex.join([*private, mount]), shell=True, cwd=tmp_path).returncode:
        pytest.skip("this system cannot mount a small private disk")
    job = shlex.join([FEATSTORE, "extract", str(archive), "--store", "disk/s", *QUICK])
    script = f"{mount}; {job}; status=$?; cp -a disk/s s; exit $status"
    full = subprocess.run([*private, script], cwd=tmp_path, capture_output=True, text=True)
    assert full.returncode == 1
    assert "No space left" in full.stderr and "Traceback" not in full.stderr
    assert featstore.verify(tmp_path / "s").ok
    summary = rerun(archive, tmp_path / "s", undisturbed)
    assert summary.skipped and summary.extracted


def test_an_s3_server_that_stops(archive, undisturbed, s3):
    with Job(archive, s3.url) as job:
        job.wait_for(event="slide")
        s3.stop()
        try:
            assert s3.url in job.wait_for(event="error")["message"]
            assert job.process.wait() == 1
        finally:
            s3.start()
    assert featstore.verify(s3.url).ok
    assert rerun(archive, s3.url, undisturbed).extracted


@pytest.mark.parametrize("place", ["disk", "s3"])
def test_two_jobs_race_and_no_slide_is_done_twice(archive, undisturbed, tmp_path, request, place):
    store = request.getfixturevalue("s3").url if place == "s3" else tmp_path / "s"
    with Job(archive, store) as one, Job(archive, store) as other:
        one.wait_for(event="slide")
        growing = featstore.open_store(store)
        while one.process.poll() is None:  # a reader sees whole slides only
            assert all(growing[slide].features(10).any() for slide in growing.slide_ids[-2:])
            time.sleep(0.1)
        (status, first), (other_status, second) = one.result(), other.result()
    assert status == other_status == 0
    assert sorted(first["extracted"] + second["extracted"]) == [f"s{n:02}" for n in range(20)]
    assert_equal_stores(store, undisturbed)


@pytest.mark.parametrize(
    ("number", "options"), [(signal.SIGTERM, ()), (signal.SIGINT, ("--workers", 1))]
)
def test_a_signal_stops_the_job_in_order(archive, undisturbed, tmp_path, number, options):
    with Job(archive, tmp_path / "s", *options) as job:
        job.wait_for(event="slide")
        job.signal(number)
        status, summary = job.result()
        assert job.process.stderr.read() == ""
    assert status == 1 and summary["unfinished"] and not summary["failed"]
    assert not list((tmp_path / "s").rglob("pending"))
    rerun(archive, tmp_path / "s", undisturbed)
