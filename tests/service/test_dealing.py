"""How slides are dealt to the workers of a large cluster."""

import threading
import time
from pathlib import Path
from types import SimpleNamespace

import dask.config
from distributed import Client, get_worker

from featstore.extract.distributed import cluster
from featstore.extract.distributed.worker import SLIDES_PER_WORKER, Report
from featstore.extract.progress import SlideOutcome, Tally


def test_no_slide_waits_at_a_busy_worker_among_twenty(monkeypatch):
    def attempt(job, source, rules):
        started = time.monotonic()
        time.sleep(1.5 if source.size < 40 and source.size % 20 < 10 else 0.01)
        notes = get_worker().address, started, time.monotonic()
        return Report(SlideOutcome(source.id, "empty", notes=notes), "", ("cpu", 1), {})

    monkeypatch.setattr(cluster, "attempt", attempt)
    monkeypatch.setattr(cluster, "replace", lambda source, **_: source)
    slides = [
        SimpleNamespace(id=str(n), size=n, path=Path(), series=(), annotation=None)
        for n in range(120)
    ]
    tally = Tally()
    local = {
        "processes": False,
        "memory_limit": 0,  # or each takes all of pytest's memory for its own, and pauses
        "protocol": "tcp://",
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with (
        dask.config.set({"distributed.worker.profile.enabled": False}),  # 20 would take minutes
        Client(n_workers=20, threads_per_worker=16, set_as_default=False, **local) as client,
    ):
        cluster.Cluster(client, "job", threading.Event()).run(slides, None, None, tally)
    turns = [tally.outcomes[slide.id].notes for slide in slides]
    assert len({worker for worker, *_ in turns[:20]}) == 20
    for worker, now, _ in turns:
        assert (
            sum(w == worker and start <= now < end for w, start, end in turns) <= SLIDES_PER_WORKER
        )
