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

from featstore.storage.retries import retried

Sightings = dict[str, tuple[str | None, float]]
"""For each lock that another job holds: its ETag, and when that was first seen."""


class Lease:
    def __init__(self, s3: S3Store, key: str, seconds: float) -> None:
        self._s3, self._key, self._seconds = s3, key, seconds
        self._tag: str | None = None
        self._seen: str | None = None  # the ETag that stood in the way of the last put
        self._renewed = 0.0
        self._renewing = threading.Lock()
        self._released = threading.Event()

    def take(self, sightings: Sightings) -> bool:
        if not self._put("create"):
            if (tag := self._seen) is None:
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
        if self._is_fresh():
            with self._renewing, suppress(BaseError, OSError):
                retried(self._delete, self._seconds / 6)

    def _delete(self) -> None:
        # A lock that may be another job's by now is left to expire.
        if self._s3.head(self._key)["e_tag"] == self._tag and self._is_fresh():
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
        token = uuid.uuid4().hex.encode()
        self._tag = retried(lambda: self._try_put(token, mode), self._seconds / 2)
        self._renewed = sent
        return self._tag is not None

    def _try_put(self, token: bytes, mode: Any) -> str | None:
        """The lock's ETag, if it now holds `token`."""
        with suppress(AlreadyExistsError, PreconditionError, FileNotFoundError):
            return self._s3.put(self._key, token, mode=mode)["e_tag"]
        self._seen = None
        with suppress(FileNotFoundError):
            found = self._s3.get(self._key)
            self._seen = found.meta["e_tag"]
            if bytes(found.bytes()) == token:  # an earlier try arrived, and its answer was lost
                return self._seen
        return None
