"""Sends an S3 request again when its connection broke."""

import time
from collections.abc import Callable
from typing import TypeVar

from obstore.exceptions import GenericError

_T = TypeVar("_T")


def retried(request: Callable[[], _T], seconds: float) -> _T:
    """Tries for `seconds` after the first failure. An answer from the server is final.

    obstore does not repeat a conditional put or a delete, which may have been carried out. So the
    caller has to expect the effect of its own earlier try.
    """
    deadline, pause = None, 0.05
    while True:
        try:
            return request()
        except GenericError as error:
            # obstore has one class for all of these, and says in words what it has already tried.
            summary = str(error).partition("\n")[0]
            settled = any(words in summary for words in ("status code", "max_retries"))
            deadline = deadline or time.monotonic() + seconds
            if settled or time.monotonic() + pause > deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, 5)
