"""A store's files in S3, which has a conditional write but neither a rename nor a lock."""

import os
import posixpath
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import S3Store

from featstore.errors import StoreError
from featstore.storage.lease import Lease, Sightings

_REQUESTS = ThreadPoolExecutor(32, "s3")


class Bucket:
    """The `Files` at an s3:// URL. The AWS_* environment variables give the endpoint and keys."""

    def __init__(self, url: str) -> None:
        self.name = self.location = url.rstrip("/")
        bucket, _, prefix = self.name.removeprefix("s3://").partition("/")
        endpoint = os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT", "")
        self._patience = float(os.environ.get("FEATSTORE_S3_PATIENCE", 60))
        with self._requesting():
            self._s3 = S3Store(
                bucket,
                prefix=prefix or None,
                client_options={"allow_http": endpoint.startswith("http://")},
                retry_config={
                    "max_retries": 20,
                    "retry_timeout": timedelta(seconds=self._patience),
                },
            )
        self._leases: dict[str, Lease] = {}  # by the folder that each guards
        self._sightings: Sightings = {}

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Bucket, (self.location,)

    def read(self, key: str) -> bytes | None:
        with self._requesting():
            try:
                return bytes(self._s3.get(key).bytes())
            except FileNotFoundError:
                return None

    def read_many(self, keys: Sequence[str]) -> Iterable[bytes | None]:
        return _REQUESTS.map(self.read, keys)

    def exists(self, key: str) -> bool:
        with self._requesting():
            try:
                return bool(self._s3.head(key))
            except FileNotFoundError:
                return False

    def children(self, key: str = "") -> list[str]:
        with self._requesting():
            found = self._s3.list_with_delimiter(key or None)
        paths = [*found["common_prefixes"], *(file["path"] for file in found["objects"])]
        names = {posixpath.basename(path) for path in paths if path != key}
        return sorted(name for name in names if name and not name.startswith("."))

    def modified(self, folder: str, names: Sequence[str]) -> list[float | None]:
        with self._requesting():
            times = {
                f["path"]: f["last_modified"].timestamp() for f in self._s3.list(folder).collect()
            }
        return [times.get(f"{folder}/{name}") for name in names]

    def write(self, files: Mapping[str, bytes | memoryview]) -> None:
        # Never over a file, so a job that wakes after losing its claim cannot harm a slide.
        list(_REQUESTS.map(self.create, files, files.values()))

    def replace(self, key: str, data: bytes) -> None:
        self._fence(key)
        with self._requesting():
            self._s3.put(key, data, use_multipart=False)

    def create(self, key: str, data: bytes | memoryview) -> None:
        self._fence(key)
        with self._requesting():
            try:
                self._s3.put(key, data, mode="create")
            except AlreadyExistsError:
                if self.read(key) != data:  # or it is our own request, which was sent again
                    raise

    def delete(self, key: str) -> None:
        with self._requesting():
            below = [file["path"] for file in self._s3.list(key).collect()]
            self._fence(key)
            self._s3.delete([key, *below])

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
            raise StoreError(
                f"A request to {self.name} failed: {cause}\nFinished slides are safe. Check the "
                "bucket, the server and the AWS_* variables, then run the command again."
            ) from error
