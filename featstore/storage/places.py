"""From a path or URL to the files that are there."""

import os
import re
from pathlib import Path

from featstore.errors import StoreError
from featstore.storage.archive import Archive
from featstore.storage.files import Files
from featstore.storage.folder import Folder

Location = str | os.PathLike[str]


def files_at(location: Location) -> Files:
    """A folder, which need not exist yet, a zip, or an s3:// URL."""
    if str(location).startswith("s3://"):
        from featstore.storage.bucket import Bucket

        return Bucket(str(location))
    # pathlib turns s3://bucket into s3:/bucket, which must not become a local folder.
    if re.match(r"\w\w+:/", str(location)):
        raise StoreError(f"{location} is not a folder, a zip or an s3:// URL. Give one of those.")
    path = Path(location).expanduser()
    if path.is_file():
        return Archive(path)
    if path.suffix.lower() == ".zip" and not path.exists():
        raise StoreError(
            f"There is no {path}. Check the path. Only `featstore pack` makes a zip; "
            "other commands write to a folder."
        )
    return Folder(path)
