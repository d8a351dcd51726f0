"""Records as checksummed JSON, in the form of a Zarr group's metadata."""

import json
from collections.abc import Sequence
from typing import Any, TypeVar

import xxhash
from pydantic import BaseModel, ValidationError

from featstore.errors import DamagedStoreError, FeatureSpaceError, StoreError
from featstore.store.records import FORMAT_VERSION, Outline
from featstore.text import some

Record = TypeVar("Record", bound=BaseModel)

_CANONICAL = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False)


def checksum(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def digest(value: Any) -> str:
    """A checksum of a JSON value that does not depend on spacing or on the order of keys."""
    return checksum(_CANONICAL.encode(value).encode())


def outlines_digest(outlines: Sequence[Outline]) -> str:
    """Identifies a set of outlines, in whatever order they come."""
    areas = (outline.model_dump(mode="json", include={"name", "geometry"}) for outline in outlines)
    return digest(sorted(map(digest, areas)))


def encode(record: BaseModel | None = None) -> bytes:
    """A group's `zarr.json`, with the record and its checksum as attributes."""
    attributes: dict[str, Any] = {}
    if record is not None:
        content = record.model_dump(mode="json")
        attributes = {"featstore": content, "checksum": digest(content)}
    return json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes}).encode()


def decode(data: bytes, kind: type[Record], where: str) -> Record:
    """The record in a `zarr.json`. `where` names the file in errors."""
    try:
        group = json.loads(data)
        attributes = group["attributes"]
        content = attributes["featstore"]
        # Before the checksum, which a later format may compute in another way.
        field = kind.model_fields.get("format_version")
        latest = field.default if field else FORMAT_VERSION
        if (version := content.get("format_version", latest)) > latest:
            raise StoreError(
                f"{where} has format version {version}, and this release reads up to "
                f"version {latest}. Upgrade featstore to open it."
            )
        is_group = group["zarr_format"] == 3 and group["node_type"] == "group"
        if not is_group or attributes["checksum"] != digest(content):
            raise DamagedStoreError(f"{where} fails its checksum")
        return kind.model_validate(content)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        refuse_unknown_fields(error, where)
        raise DamagedStoreError(f"{where} is not a readable featstore record") from error


def refuse_unknown_fields(error: Exception, where: str) -> None:
    """Says so if a record failed to load because a later release wrote its recipe."""
    problems = error.errors() if isinstance(error, ValidationError) else []
    if names := {str(p["loc"][-1]) for p in problems if p["type"] == "extra_forbidden"}:
        raise FeatureSpaceError(
            f"The feature space of {where} has a field that this release does not know "
            f"({some(sorted(names))}), and which may change the features. Upgrade featstore."
        ) from error
