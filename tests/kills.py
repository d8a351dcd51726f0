"""Stops a job at each of its writes to a folder in turn, as a kill would."""

import shutil
from itertools import count

import pytest

from featstore.storage.folder import Folder


class Killed(BaseException):
    pass


def killed_copies(store, job):
    """Yields copies of `store` on which `job(path)` died before its first, second, ... write."""
    for limit in count():
        copy, left = shutil.copytree(store, f"{store}-{limit}"), [limit]

        def dying(method, left=left):
            def write(*arguments):
                left[0] -= 1
                if left[0] < 0:
                    raise Killed
                return method(*arguments)

            return write

        with pytest.MonkeyPatch.context() as patch:
            for name in ("write", "replace", "create", "delete"):
                patch.setattr(Folder, name, dying(getattr(Folder, name)))
            try:
                job(copy)
            except Killed:
                pass
            else:
                assert limit > 2
                return
        yield copy
