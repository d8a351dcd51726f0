import logging
import os
import uuid
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """Only a power cut could tell, and a store syncs some twenty times per slide.

    `fstat` still refuses a closed descriptor. Commands that run as processes do sync.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)
        yield


@pytest.fixture(scope="session")
def samples():
    """The folder of real sample data. Tests that ask for it skip when there is none."""
    folder = os.environ.get("FEATSTORE_SAMPLES")
    if not folder or not Path(folder).is_dir():
        pytest.skip("FEATSTORE_SAMPLES does not name a folder of sample data")
    return Path(folder)


class S3Server:
    """moto's S3 server on loopback. It keeps its objects across a stop and a start."""

    def __init__(self):
        self.port = 0
        self.start()

    def start(self):
        from moto.server import ThreadedMotoServer

        self.server = ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
        self.server.start()
        self.port = self.server.get_host_and_port()[1]

    def stop(self):
        self.server.stop()
        self.server._server.server_close()


@pytest.fixture
def s3(monkeypatch):
    """A running server, whose `url` is a place for a store in a new bucket."""
    import boto3

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server, bucket = S3Server(), f"lab-{uuid.uuid4().hex}"
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "FEATSTORE_S3_PATIENCE": "3",
    }.items():
        monkeypatch.setenv(name, value)
    server.client = boto3.session.Session().client("s3")
    server.client.create_bucket(Bucket=bucket)
    server.bucket, server.url = bucket, f"s3://{bucket}/cohort.zarr"
    yield server
    server.stop()
