"""Where a store keeps its search index, which readers ignore and which may be deleted."""

from contextlib import AbstractContextManager

from featstore.storage.files import Files

FOLDER = ".search"


def claim(files: Files) -> AbstractContextManager[bool]:
    """The sole right to change the index."""
    return files.lock("claims/.search.lock", wait=True, until=f"{FOLDER}/claimed")


def clear(files: Files) -> None:
    """Delete all of it, since its axes are made from every slide. Waits for a build to end."""
    with claim(files):
        files.delete(FOLDER)
