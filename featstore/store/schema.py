"""Prints the JSON Schema of a store's documents: `python -m featstore.store.schema`."""

import json
from typing import Any

from pydantic.json_schema import models_json_schema

from featstore.store.records import FORMAT_VERSION, Failure, Header, Outlines, Renaming, SlideRecord

_DOCUMENTS = (Header, SlideRecord, Outlines, Failure, Renaming)


def json_schema() -> dict[str, Any]:
    """Validates the `featstore` attribute of any document. Each kind is also under `$defs`."""
    kinds, schema = models_json_schema([(kind, "validation") for kind in _DOCUMENTS])
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"featstore store format, version {FORMAT_VERSION}",
        "anyOf": list(kinds.values()),
        **schema,
    }


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=1))
