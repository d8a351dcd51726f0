import queue
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import featstore
from featstore.extract import extract
from tests import synthetic
from tests.service.jobs import Job


@contextmanager
def watching(folder, store, settle):
    """Yields a function that waits for the next slide to end."""
    ended, stop = queue.SimpleQueue(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        options = {"scales": 10, "watch": True, "settle": settle, "stop": stop}
        job = pool.submit(extract, folder, store, **options, progress=ended.put)

        def next_outcome():
            while not (outcome := ended.get(timeout=120).finished):
                pass
            return outcome

        try:
            assert "Watching" in ended.get(timeout=120).message
            yield next_outcome
        finally:
            stop.set()
            job.result()


def test_a_slide_is_read_once_it_is_fully_written_and_sigterm_ends_the_watch(archive, tmp_path):
    (tmp_path / "inbox").mkdir()
    data = (archive / "s02.svs").read_bytes()
    with Job(tmp_path / "inbox", tmp_path / "s", "--watch", "--settle", 2) as job:
        job.wait_for(event="message")
        with (tmp_path / "inbox/new.svs").open("wb", buffering=0) as file:
            for start in range(0, len(data), len(data) // 30):
                file.write(data[start : start + len(data) // 30])
                time.sleep(0.1)
        assert job.wait_for(event="slide")["status"] == "extracted"
        assert featstore.info(tmp_path / "s").rows == {"new": 3}
        job.signal(signal.SIGTERM)
        status, summary = job.result()
    assert (status, summary["extracted"]) == (0, ["new"])


def test_a_failed_slide_is_tried_again_when_its_file_changes(archive, tmp_path):
    (tmp_path / "inbox").mkdir()
    with watching(tmp_path / "inbox", tmp_path / "s", 0.1) as next_outcome:
        (tmp_path / "inbox/a.svs").write_bytes((archive / "s02.svs").read_bytes()[:9000])
        assert "truncated" in next_outcome().error
        assert list(featstore.info(tmp_path / "s").failed) == ["a"]
        shutil.copy(archive / "s02.svs", tmp_path / "inbox/a.svs")
        assert next_outcome().status == "extracted"
        assert featstore.info(tmp_path / "s").failed == {}
        shutil.copy(archive / "s05.svs", tmp_path / "inbox/a.svs")
        assert "different file" in next_outcome().error
        shutil.copy(archive / "s00.svs", tmp_path / "inbox/a.tif")
        assert "more than one file" in next_outcome().error
        shutil.copy(archive / "s00.svs", tmp_path / "inbox/b.svs")
        assert next_outcome().status == "extracted"


def test_a_slide_whose_writer_only_paused_is_redone(tmp_path):
    whole = synthetic.write_svs(tmp_path / "whole.svs", synthetic.tissue(224, 1344), 1).read_bytes()
    (tmp_path / "inbox").mkdir()
    with watching(tmp_path / "inbox", tmp_path / "s", 0.1) as next_outcome:
        written = len(whole) * 3 // 4  # a copy that reserves the file's full size first
        (tmp_path / "inbox/a.svs").write_bytes(whole[:written].ljust(len(whole), b"\0"))
        assert 0 < next_outcome().rows < 6
        (tmp_path / "inbox/a.svs").write_bytes(whole)
        assert next_outcome().rows == 6
    assert featstore.open_store(tmp_path / "s")["a"].record.dropped == 0
