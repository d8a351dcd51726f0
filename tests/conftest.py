import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def samples():
    """The folder of real sample data. Tests that ask for it skip when there is none."""
    folder = os.environ.get("FEATSTORE_SAMPLES")
    if not folder or not Path(folder).is_dir():
        pytest.skip("FEATSTORE_SAMPLES does not name a folder of sample data")
    return Path(folder)
