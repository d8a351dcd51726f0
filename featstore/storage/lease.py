"""A lock in S3: an object that its holder keeps rewriting.

Others take it once they have seen it unchanged for long enough, so no two clocks are compared.
"""

import threading
import time
import uuid
from contextlib import suppress
from typing import Any

from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError
from obstore.store import S3Store

Sightings = dict[str, tuple[str | None, float]]
"""For each lock that another job holds: its ETag, and when that was first seen."""


class Lease:
    def __init__(self, s3: S3Store, key: str, seconds: float) -> None:
        self._s3, self._key, self._seconds = s3, key, seconds
        self._tag: str | None = None
        self._renewed = 0.0
        self._renewing = threading.Lock()
        self._released = threading.Event()

    def take(self, sightings: Sightings) -> bool:
        if not self._put("create"):
            try:
                tag = self._s3.head(self._key)["e_tag"]
            except FileNotFoundError:
                return False
            if self._key not in sightings or sightings[self._key][0] != tag:
                sightings[self._key] = tag, time.monotonic()
            expired = time.monotonic() - sightings[self._key][1] > self._seconds
            if not (expired and self._put({"e_tag": tag})):
                return False
        sightings.pop(self._key, None)
        threading.Thread(target=self._keep, name="lease", daemon=True).start()
        return True

    def is_held(self) -> bool:
        """Whether no other job can take the lock for half a term from now."""
        return self._is_fresh() or self._renew()

    def release(self) -> None:
        self._released.set()
        if self._is_fresh():  # otherwise it may be another job's by now, and is left to expire
            with self._renewing, suppress(BaseError, OSError):
                self._s3.delete(self._key)

    def _is_fresh(self) -> bool:
        return self._tag is not None and time.time() - self._renewed < self._seconds / 2

    def _keep(self) -> None:
        while not self._released.wait(self._seconds / 6):
            with suppress(BaseError, OSError):  # the next write finds out
                self._renew()

    def _renew(self) -> bool:
        with self._renewing:
            live = self._tag is not None and not self._released.is_set()
            return live and self._put({"e_tag": self._tag})

    def _put(self, mode: Any) -> bool:
        sent = time.time()  # unlike the monotonic clock, this runs on while a laptop sleeps
        try:
            self._tag = self._s3.put(self._key, uuid.uuid4().hex.encode(), mode=mode)["e_tag"]
        except (AlreadyExistsError, PreconditionError, FileNotFoundError):
            self._tag = None
        self._renewed = sent
        return self._tag is not None
