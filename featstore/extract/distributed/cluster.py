"""Hands slides to the workers of a Dask cluster, big ones first."""

import logging
import queue
import threading
import time
import uuid
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial

import dask.config
from distributed import Client, Future, KilledWorker, LocalCluster

from featstore.encoders.device import worker_devices
from featstore.encoders.threads import allowed_cpus, usable_cores
from featstore.errors import FeatstoreError
from featstore.extract.distributed.worker import (
    SLIDES_PER_WORKER,
    ExtractionPlugin,
    Report,
    attempt,
)
from featstore.extract.extractor import RETRY_SECONDS
from featstore.extract.pipeline import Pipeline
from featstore.extract.progress import SlideOutcome, Tally
from featstore.extract.rules import Rules
from featstore.slides.discovery import SlideSource
from featstore.store import Store

_KILLER = (
    "The worker that read it died each time. The file may be corrupt, or the worker short of "
    "memory. Extract it alone, without --workers or --scheduler, to see the cause."
)


class Cluster:
    def __init__(self, client: Client, job: str, stop: threading.Event) -> None:
        self._client, self._job, self._stop = client, job, stop

    def run(self, sources: Sequence[SlideSource], store: Store, rules: Rules, tally: Tally) -> None:
        """Returns when each slide is in the store or has failed, whichever job wrote it."""
        # Dask blames both slides of a worker that died, so each is tried again alone.
        for suspect in self._hand_out(sources, rules, tally):
            if self._hand_out([suspect], rules, tally):
                store.note_failure(suspect.id, _KILLER)
                tally.finish(SlideOutcome(suspect.id, "failed", error=f"{suspect.path}: {_KILLER}"))

    def _hand_out(
        self, sources: Sequence[SlideSource], rules: Rules, tally: Tally
    ) -> list[SlideSource]:
        """Returns the slides that Dask gave up on, because their workers died."""
        waiting = deque((0.0, source) for source in sources)  # each with the earliest time
        running: dict[Future, tuple[SlideSource, str]] = {}  # each with its worker
        ended: queue.SimpleQueue[Future] = queue.SimpleQueue()
        suspects, had_workers = [], True
        try:
            while (waiting or running) and not self._stop.is_set():
                workers = list(self._client.nthreads())
                if had_workers and not workers:
                    tally.tell("Waiting for a worker to join the cluster.")
                had_workers = bool(workers)
                # From 20 workers on, Dask would deal slides in rotation, to busy workers too.
                held = Counter(worker for _, worker in running.values())
                free = (w for n in range(SLIDES_PER_WORKER) for w in workers if held[w] <= n)
                for worker in free:
                    if not waiting or waiting[0][0] > time.monotonic():
                        break
                    source = waiting.popleft()[1]
                    future = self._submit(source, rules, worker)
                    running[future] = source, worker
                    future.add_done_callback(ended.put)
                try:
                    future = ended.get(timeout=RETRY_SECONDS)
                except queue.Empty:
                    continue
                source, _ = running.pop(future)
                try:
                    if not self._count(future.result(), tally):
                        waiting.append((time.monotonic() + RETRY_SECONDS, source))
                except KilledWorker:
                    suspects.append(source)
        except (OSError, CancelledError) as error:
            raise FeatstoreError(
                f"The connection to the Dask scheduler was lost ({error}). "
                "Finished slides are safe: run the command again."
            ) from error
        return suspects

    def _submit(self, source: SlideSource, rules: Rules, worker: str) -> Future:
        anywhere = replace(
            source,
            path=source.path.absolute(),
            series=tuple(path.absolute() for path in source.series),
            annotation=source.annotation and source.annotation.absolute(),
        )
        # Inside a tuple or a dataclass Dask would look for its own tasks and keys.
        call = partial(attempt, self._job, anywhere, rules)
        return self._client.submit(
            call,
            key=f"extract-{uuid.uuid4().hex}",
            priority=source.size,
            workers=[worker],
            allow_other_workers=True,
        )

    def _count(self, report: Report, tally: Tally) -> bool:
        tally.workers[report.worker] = report.device
        tally.stopwatch.add(report.stages)
        if outcome := report.outcome:
            if outcome.status == "extracted":
                tally.expect(outcome.slide, outcome.embeddings)
                tally.advance(outcome.slide, outcome.embeddings)
            tally.finish(outcome)
        return outcome is not None


@contextmanager
def cluster_for(
    pipeline: Pipeline,
    store: Store,
    device: str,
    workers: int | None,
    scheduler: "str | Client | None",
    stop: threading.Event,
) -> Iterator[Cluster]:
    """A local cluster of `workers` processes, or the one at `scheduler`."""
    name = f"featstore-{uuid.uuid4().hex}"
    with ExitStack() as stack:
        if workers:
            client = stack.enter_context(local_client(workers))
            devices = worker_devices(device)
            cpus = allowed_cpus() if devices[0].startswith("cuda") else usable_cores()
            cores = max(1, cpus // workers)
            job = ExtractionPlugin(name, pipeline, store.location, devices, cores)
        else:
            client = stack.enter_context(_connect(scheduler))
            job = ExtractionPlugin(name, pipeline, store.location, [device], None)
        try:
            client.register_plugin(job)
        except (ImportError, AttributeError, RuntimeError) as error:
            raise FeatstoreError(
                f"The cluster cannot load this job ({error}). Install the same featstore version "
                "for the scheduler and every worker."
            ) from error
        try:
            yield Cluster(client, name, stop)
        finally:
            with suppress(Exception):  # the cluster may be gone
                client.unregister_worker_plugin(name)


@contextmanager
def local_client(workers: int) -> Iterator[Client]:
    """Workers run whatever they are sent. So: loopback only, and keys that other users lack."""
    with ExitStack() as stack:
        config = {
            "distributed.scheduler.allowed-failures": 1,
            "distributed.scheduler.http.routes": [],
            "distributed.worker.http.routes": [],
            "distributed.worker.profile.enabled": False,
            "distributed.nanny.pre-spawn-environ": {},
        }
        stack.enter_context(dask.config.set(config))
        cluster = LocalCluster(
            n_workers=workers,
            threads_per_worker=SLIDES_PER_WORKER,
            host="127.0.0.1",
            security=True,
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            memory_limit=0,
            silence_logs=logging.CRITICAL,
            preload=[_IGNORE_CTRL_C],
        )
        stack.enter_context(cluster)
        yield stack.enter_context(Client(cluster, set_as_default=False))


# A terminal sends Ctrl-C to the workers too, and it is the command that stops them in order.
_IGNORE_CTRL_C = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"


def _connect(address: "str | Client | None") -> AbstractContextManager[Client]:
    """TLS settings come from Dask's own configuration. A client of the caller's stays open."""
    if isinstance(address, Client):
        return nullcontext(address)
    try:
        return Client(address, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise FeatstoreError(
            f"Cannot reach a Dask scheduler at {address}: {error}. Check the address; for tls://, "
            "also the certificates under distributed.comm.tls in Dask's configuration."
        ) from error
