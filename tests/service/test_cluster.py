import os
import shutil

import dask
import psutil
import pytest
import torch
from distributed import Client, LocalCluster
from distributed.security import Security
from PIL import Image

import featstore
from featstore.errors import FeatstoreError, FeatureSpaceError
from featstore.extract import extract
from featstore.extract.distributed.cluster import local_client
from tests import oracles, synthetic


@pytest.fixture(scope="module")
def outside(tmp_path_factory):
    """A cluster that featstore did not start, behind TLS, and the settings that reach it."""
    folder, security = tmp_path_factory.mktemp("keys"), Security.temporary()
    (folder / "cert.pem").write_text(security.tls_client_cert)
    (folder / "key.pem").write_text(security.tls_client_key)
    settings = {
        "distributed.comm.tls.ca-file": str(folder / "cert.pem"),
        "distributed.comm.tls.client.cert": str(folder / "cert.pem"),
        "distributed.comm.tls.client.key": str(folder / "key.pem"),
    }
    quiet = {"distributed.scheduler.allowed-failures": 0, "distributed.nanny.pre-spawn-environ": {}}
    with (
        dask.config.set(quiet),
        LocalCluster(
            n_workers=1,
            threads_per_worker=2,
            host="127.0.0.1",
            security=security,
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client, settings


def test_a_local_cluster_listens_on_loopback_only_and_asks_for_keys():
    with local_client(1) as client:
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        listening = [c for p in family for c in p.net_connections() if c.status == "LISTEN"]
        assert len(listening) >= 3
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
        assert client.scheduler.address.startswith("tls://")


def test_weights_and_stain_target_reach_workers_behind_tls(outside, archive, tmp_path, monkeypatch):
    client, settings = outside
    monkeypatch.chdir(tmp_path)  # the worker is in another folder
    for name in ("s00", "s01", "s02"):
        shutil.copy(archive / f"{name}.svs", tmp_path)
    torch.save(oracles.hub_tensors("timm/resnet50.a1_in1k"), "weights.pt")
    Image.fromarray(synthetic.tissue(200, 200)).save("target.png")
    recipe = {"scales": 10, "encoder": "weights.pt", "stain_target": "target.png", "device": "cpu"}
    extract(".", "here.zarr", **recipe)
    ended = []
    with dask.config.set(settings):
        address = client.scheduler.address
        summary = extract(".", "there.zarr", **recipe, scheduler=address, progress=ended.append)
    assert summary.extracted == ["s00", "s01", "s02"]
    assert next(now.finished.slide for now in ended if now.finished) != "s00"  # the smallest
    assert summary.stages["encoding"] > 0
    here, there = featstore.open_store("here.zarr"), featstore.open_store("there.zarr")
    for slide in summary.extracted:
        assert oracles.cosines(here[slide].features(10), there[slide].features(10)).min() >= 0.996


def test_a_worker_that_computes_other_features_adds_nothing(outside, archive, tmp_path):
    def skew(on):
        from featstore.encoders.resnet50 import network as resnet

        resnet._NORM_EPSILON = 1e-3 if on else 1e-5

    client, _ = outside
    client.run(skew, True)
    try:
        with pytest.raises(FeatureSpaceError, match="Worker 0 does not reproduce"):
            extract(archive, tmp_path, scales=10, device="cpu", scheduler=client)
    finally:
        client.run(skew, False)
    assert featstore.open_store(tmp_path).records() == []


def test_a_slide_that_kills_its_worker_fails_alone(outside, archive, tmp_path):
    from distributed import WorkerPlugin

    class Trap(WorkerPlugin):
        def setup(self, worker):
            from featstore.extract import task

            real = task.open_slide
            task.open_slide = lambda p, **k: os._exit(1) if p.stem == "s02" else real(p, **k)

    client, _ = outside
    client.register_plugin(Trap())
    slides = [archive / f"{name}.svs" for name in ("s00", "s01", "s02")]
    summary = extract(slides, tmp_path, scales=10, device="cpu", scheduler=client)
    assert summary.failed == ["s02"]
    assert featstore.open_store(tmp_path).slide_ids == ["s00", "s01"]
    assert "worker that read it died" in featstore.info(tmp_path).failed["s02"]


def test_a_scheduler_that_wants_keys_says_so(outside, archive, tmp_path):
    with pytest.raises(FeatstoreError, match=r"Cannot reach a Dask scheduler.*certificates"):
        extract(archive, tmp_path, scales=10, scheduler=outside[0].scheduler.address)
