"""Files of models on the Hugging Face hub."""

import re
from pathlib import Path

from featstore.encoders.checkpoints import SUFFIXES
from featstore.errors import FeatstoreError

WEIGHTS_FILE = "model.safetensors"


def is_hub_name(name: object) -> bool:
    """Whether it reads as `owner/model`, and as no file's name."""
    shaped = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)
    return bool(shaped) and not str(name).endswith(SUFFIXES)


def download(name: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    # The cache comes first: no waiting on the network, and no new weights between two runs.
    if isinstance(cached := try_to_load_from_cache(name, file), str):
        return Path(cached)
    try:
        return Path(hf_hub_download(name, file))
    except Exception as error:  # the types depend on the hub library's HTTP client
        raise FeatstoreError(
            f"Cannot download {file} of {name} from Hugging Face ({type(error).__name__}). Check "
            f"the name. Without a network, fetch https://huggingface.co/{name}/resolve/main/"
            f"{WEIGHTS_FILE} on another machine, and give that file to --encoder."
        ) from error
