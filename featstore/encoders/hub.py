"""A model's files: on the Hugging Face hub, or in a local copy of its repository."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from featstore.encoders.catalogue import Entry
from featstore.encoders.checkpoints import SUFFIXES, read_tensors
from featstore.errors import FeatstoreError

CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
_WEIGHTS_FILES = (WEIGHTS_FILE, f"{WEIGHTS_FILE}.index.json", "pytorch_model.bin")


def is_hub_name(name: object) -> bool:
    """Whether it reads as `owner/model`, and as no file's name."""
    shaped = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)
    return bool(shaped) and not str(name).endswith(SUFFIXES)


@dataclass(frozen=True)
class Repository:
    """`place` is a hub name, or the `Path` of a folder."""

    place: str | Path
    entry: Entry | None = None

    def file(self, *names: str) -> Path:
        """The first of these files that it has."""
        if isinstance(self.place, str):
            return self._download(self.place, names)
        for name in names:
            if (self.place / name).is_file():
                return self.place / name
        raise FeatstoreError(
            f"The encoder folder {self.place} has no {names[0]}. Copy the model's whole repository."
        )

    def json(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads(self.file(name).read_bytes())
        except ValueError:
            content = None
        if not isinstance(content, dict):
            raise FeatstoreError(f"{name} of {self.place} is no JSON object. Fetch it again.")
        return content

    def tensors(self, file: str | None = None) -> dict[str, Tensor]:
        """From `file`, or from the usual file or shards."""
        path = self.file(file) if file else self.file(*_WEIGHTS_FILES)
        if path.suffix != ".json":
            return read_tensors(path)
        shards = {Path(shard).name for shard in self.json(path.name).get("weight_map", {}).values()}
        return {k: v for shard in sorted(shards) for k, v in read_tensors(self.file(shard)).items()}

    def _download(self, hub: str, names: tuple[str, ...]) -> Path:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import GatedRepoError

        # The cache comes first: no waiting on the network, and no new weights between two runs.
        for name in names:
            if isinstance(cached := try_to_load_from_cache(hub, name), str):
                return Path(cached)
        failures = []
        for name in names:
            try:
                return Path(hf_hub_download(hub, name))
            except GatedRepoError as error:
                raise FeatstoreError(
                    f"{hub} is a gated model, and the hub refused it. {_access(hub)}"
                ) from error
            except Exception as error:  # the types depend on the hub library's HTTP client
                failures.append(error)
        entry = self.entry
        advice = (
            f"It is a gated model. {_access(hub)}" if entry and entry.gated else "Check the name."
        )
        raise FeatstoreError(
            f"Cannot download {names[0]} of {hub} from Hugging Face "
            f"({type(failures[0]).__name__}). {advice} Without a network, run `hf download {hub} "
            "--local-dir DIR` on another machine, copy the folder, and give --encoder "
            f"{f'{entry.name}=' if entry else ''}DIR."
        ) from failures[0]


def _access(hub: str) -> str:
    return (
        f"To get access: (1) sign in at https://huggingface.co/{hub} and accept its terms; "
        "(2) wait for the maker's approval; (3) on this machine, run `hf auth login`, or set "
        "HF_TOKEN to a token that may read gated repositories."
    )
