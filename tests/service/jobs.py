"""`featstore extract` as a real process."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np

import featstore
from tests import oracles

FEATSTORE = str(Path(sys.executable).with_name("featstore"))
QUICK = ["--scales", "10", "--device", "cpu", "--log-format", "json", "--json"]


class Job:
    def __init__(self, slides, store, *options):
        command = [FEATSTORE, "extract", slides, "--store", store, *QUICK, *options]
        self.process = subprocess.Popen(
            [str(part) for part in command],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.events = []

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self.signal(signal.SIGKILL)
        self.process.__exit__(*details)

    def signal(self, number):
        """To the whole process group, as a terminal does."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def wait_for(self, **fields):
        """The next line of the log that has these fields. Every line must be JSON."""
        for line in self.process.stderr:
            assert line.startswith("{"), line + self.process.stderr.read()
            self.events.append(json.loads(line))
            if fields.items() <= self.events[-1].items():
                return self.events[-1]
        raise AssertionError(f"the job ended without {fields}: {self.events}")

    def result(self):
        """The exit status and the summary."""
        self.wait_for(event="summary")
        return self.process.wait(), json.loads(self.process.stdout.read())


def assert_equal_stores(store, expected):
    assert featstore.verify(store).ok
    assert featstore.info(store).failed == {}
    ours, theirs = featstore.open_store(store), featstore.open_store(expected)
    assert [r.id for r in ours.records()] == [r.id for r in theirs.records()]
    for slide in theirs.slide_ids:
        np.testing.assert_array_equal(ours[slide].centers, theirs[slide].centers)
        assert oracles.cosines(ours[slide].features(10), theirs[slide].features(10)).min() >= 0.996
