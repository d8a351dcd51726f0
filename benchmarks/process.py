"""Times a command as a whole process."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

FEATSTORE = str(Path(sys.executable).with_name("featstore"))


class Run(NamedTuple):
    seconds: float
    peak_gb: float
    stdout: str
    cpu_seconds: float = 0

    def json(self) -> Any:
        return json.loads(self.stdout)


def timed(*command: object) -> Run:
    """`peak_gb` is the largest resident size that the process reached."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as messages:
        started = time.perf_counter()
        process = subprocess.Popen([str(part) for part in command], stdout=out, stderr=messages)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        messages.seek(0)
        if process.returncode:
            raise SystemExit(f"{command} failed:\n{messages.read()}")
        cpu_seconds = usage.ru_utime + usage.ru_stime
        return Run(seconds, usage.ru_maxrss * 1024 / 1e9, out.read(), cpu_seconds)
