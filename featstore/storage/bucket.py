"""A store's files in S3, which has a conditional write but neither a rename nor a lock."""

import os
import posixpath
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import S3Store

from featstore.errors import StoreError
from featstore.storage.lease import Lease, Sightings
from featstore.storage.retries import retried

_T = TypeVar("_T")

_DOWNLOADS = ThreadPoolExecutor(32, "s3-get")
_UPLOADS = ThreadPoolExecutor(8, "s3-put")  # on a slow line, each one more slows all the others
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_TIMEOUT = 30  # seconds for a request that carries no file


class Bucket:
    """The `Files` at an s3:// URL. The AWS_* environment variables give the endpoint and keys."""

    def __init__(self, url: str) -> None:
        self.name = self.location = url.rstrip("/")
        self._patience = float(os.environ.get("FEATSTORE_S3_PATIENCE", 60))
        with self._requesting():
            self._s3 = self._client(_TIMEOUT)
            # A timeout covers the whole transfer, however steadily it moves.
            self._transfers = self._client(max(_TIMEOUT, 10 * self._patience))
        self._leases: dict[str, Lease] = {}  # by the folder that each guards
        self._sightings: Sightings = {}

    def _client(self, timeout: float) -> S3Store:
        bucket, _, prefix = self.name.removeprefix("s3://").partition("/")
        endpoint = next(filter(None, map(os.environ.get, _ENDPOINTS)), "")
        return S3Store(
            bucket,
            prefix=prefix or None,
            config={"endpoint": endpoint} if endpoint else None,
            client_options={
                "allow_http": endpoint.startswith("http://"),
                "timeout": timedelta(seconds=timeout),
            },
            retry_config={"max_retries": 20, "retry_timeout": timedelta(seconds=self._patience)},
        )

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Bucket, (self.location,)

    def read(self, key: str) -> bytes | None:
        return self._if_found(lambda: bytes(self._transfers.get(key).bytes()))

    def read_many(self, keys: Sequence[str]) -> Iterable[bytes | None]:
        return _DOWNLOADS.map(self.read, keys)

    def exists(self, key: str) -> bool:
        return bool(self._if_found(lambda: self._s3.head(key)))

    def children(self, key: str = "") -> list[str]:
        found = self._send(lambda: self._s3.list_with_delimiter(key or None))
        paths = [*found["common_prefixes"], *(file["path"] for file in found["objects"])]
        names = {posixpath.basename(path) for path in paths if path != key}
        return sorted(name for name in names if name and not name.startswith("."))

    def modified(self, folder: str, names: Sequence[str]) -> list[float | None]:
        found = self._send(lambda: self._s3.list(folder).collect())
        times = {file["path"]: file["last_modified"].timestamp() for file in found}
        return [times.get(f"{folder}/{name}") for name in names]

    def write(self, files: Mapping[str, bytes | memoryview]) -> None:
        # Never over a file, so a job that wakes after losing its claim cannot harm a slide.
        list(_UPLOADS.map(self.create, files, files.values()))

    def replace(self, key: str, data: bytes) -> None:
        self._change(key, lambda: self._transfers.put(key, data, use_multipart=False))

    def create(self, key: str, data: bytes | memoryview) -> None:
        def put() -> None:
            try:
                self._transfers.put(key, data, mode="create")
            except AlreadyExistsError:
                if self.read(key) != data:  # or it is our own request, which was sent again
                    raise

        self._change(key, put)

    def delete(self, key: str) -> None:
        below = [file["path"] for file in self._send(lambda: self._s3.list(key).collect())]
        self._change(key, lambda: self._s3.delete([key, *below]))

    @contextmanager
    def lock(self, key: str, *, wait: bool, until: str) -> Iterator[bool]:
        lease, folder = Lease(self._s3, key, self._patience), posixpath.dirname(until)
        with self._requesting():
            while not (won := lease.take(self._sightings)) and wait:
                time.sleep(self._patience / 60)
        if not won:
            yield False
            return
        self._leases[folder] = lease
        try:
            yield True
        finally:
            del self._leases[folder]
            lease.release()

    def _send(self, request: Callable[[], _T]) -> _T:
        with self._requesting():
            return retried(request, self._patience)

    def _if_found(self, request: Callable[[], _T]) -> _T | None:
        with self._requesting():
            try:
                return retried(request, self._patience)
            except FileNotFoundError:
                return None

    def _change(self, key: str, request: Callable[[], object]) -> None:
        """The claim may be lost between two tries, so each one checks it."""

        def fenced() -> None:
            self._fence(key)
            request()

        self._send(fenced)

    def _fence(self, key: str) -> None:
        lease = self._leases.get("/".join(key.split("/")[:2]))
        with self._requesting():
            if lease and not lease.is_held():
                raise StoreError(
                    f"This job was silent for too long, and another took over its work in "
                    f"{self.name}. Nothing is lost: run the command again."
                )

    @contextmanager
    def _requesting(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            unsigned = os.environ.keys().isdisjoint(["AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE"])
            raise StoreError(
                f"A request to {self.name} failed: {cause}\nFinished slides are safe. Check the "
                "bucket, the server and the AWS_* variables, then run the command again."
                + unsigned
                * " To read a public bucket without keys, set AWS_SKIP_SIGNATURE=true."
            ) from error
