"""The viewer's server, without a browser."""

import http.client
import io
import json
import shutil
import signal
import subprocess
import sys
import time
from urllib.parse import urlencode, urlsplit

import numpy as np
import psutil
import pytest
import tifffile
from openslide import OpenSlide
from PIL import Image

from featstore import create_store, open_store
from featstore.edit import remove
from featstore.exchange import pack
from featstore.slides.discovery import SlideSource
from featstore.tables.csv_files import read_csv
from featstore_cli.workflows.viewer import view
from featstore_heads import score, train
from tests import synthetic
from tests.explore.lab import ODD, centers, commit, is_marked
from tests.stores import make_store, run


class Client:
    def __init__(self, url):
        self.port, self.token = urlsplit(url).port, url.partition("token=")[2]

    def get(self, path, method="GET", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        response.data = response.read()
        connection.close()
        return response

    def api(self, route, status=200, **parameters):
        response = self.get(f"/{self.token}/api/{route}?{urlencode(parameters)}")
        assert response.status == status, response.data
        kind = response.headers.get_content_type()
        if kind == "image/jpeg":
            return np.asarray(Image.open(io.BytesIO(response.data)))
        if kind == "application/octet-stream":
            return np.frombuffer(response.data, "<f4")
        return json.loads(response.data) if kind == "application/json" else response.data.decode()

    def slides(self):
        while (cohort := self.api("cohort"))["status"]:
            time.sleep(0.05)
        assert not cohort["problems"]
        return {entry["id"]: entry for entry in cohort["slides"]}


@pytest.fixture(scope="module")
def client(lab, model):
    with view(lab / "lab.zarr", model=model, slides=lab / "scans") as viewer:
        yield Client(viewer.url)


def test_nothing_is_served_without_the_token(client):
    assert client.get(f"/?token={client.token}").status == 200
    for path in ("/", "/?token=", "/?token=%C3%A4", "/api/cohort", "/main.js", "//api/cohort"):
        assert client.get(path).status == 403, path
    wrong = client.get(f"/{client.token[:-1]}/api/cohort?token={client.token}")
    assert wrong.status == 403 and client.token.encode() not in wrong.data
    assert client.get(f"/{client.token}/api/cohort", "POST").status == 405


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:9999", 200), ("lab.example", 400), ("127.0.0.1.lab.example", 400), ("", 400)],
)
def test_the_host_header_is_checked(client, host, status):
    for path in (f"/?token={client.token}", f"/{client.token}/api/cohort"):
        assert client.get(path, Host=host).status == status


def test_it_listens_on_loopback_alone_and_leaves_no_trace(client):
    own = psutil.Process().net_connections()
    assert {c.laddr.ip for c in own if c.laddr.port == client.port} == {"127.0.0.1"}
    page = client.get(f"/?token={client.token}")
    assert page.headers["Content-Security-Policy"].startswith(
        "default-src 'none'; script-src 'self';"
    )
    assert page.headers["Cache-Control"] == "no-store" and "Set-Cookie" not in page.headers


def test_only_the_stores_own_slides_are_served(client, lab):
    for name in ("0", "../scans/0.svs", str(lab / "scans/0.svs"), "..", " "):
        client.api("tile", 404, slide=name, level=0, x=0, y=0)
    for name in ("page.html", "..%2Fserver.py", "../server.py", "leaflet-src.js"):
        assert client.get(f"/{client.token}/{name}").status == 404
    for wrong in ({"x": 4}, {"y": -1}, {"level": 99}, {"level": "label"}):
        client.api("tile", 404, **{"slide": "s00", "level": 0, "x": 0, "y": 0} | wrong)
    for wrong in ({"row": 12}, {"row": -1}, {"set": "thumbnail"}, {"scale": "mask"}):
        client.api("patch", 404, **{"slide": "s00", "set": "10x", "row": 0, "scale": "5x"} | wrong)


def test_no_level_shows_the_label_image(tmp_path):
    path = synthetic.write_svs(tmp_path / "a.svs", synthetic.tissue(896, 896), 0.5)
    for name in ("thumbnail", "label", "macro"):
        green = synthetic.glass(224, 224, (0, 200, 0))
        text = f"Aperio Image Library\n{name} 224x224"
        tifffile.imwrite(path, green, append=True, description=text, metadata=None, subfiletype=1)
    assert "label" in OpenSlide(path).associated_images
    store = create_store(tmp_path / "s", encoder="e", dims={"10x": 2})
    fingerprint = SlideSource("a", path).fingerprint()
    commit(store, "a", {"10x": np.eye(2)}, centers(2, 1), size=(896, 896), fingerprint=fingerprint)
    with view(store, slides=tmp_path) as viewer:
        own = Client(viewer.url)
        for level in range(5):
            tile = own.api("tile", slide="a", level=level, x=0, y=0)
            assert tile[:20, :20].mean() < 230 and not is_marked(tile).any()
        assert "SCANNERTEXT" not in (said := json.dumps(own.api("slide", slide="a")))
        assert str(tmp_path) not in said


def test_tiles_and_patches_are_where_openslide_has_them(client, lab):
    slide = OpenSlide(lab / "scans/6.svs")
    for level, x, y in ((0, 2, 1), (1, 1, 0)):
        side = 512 << level
        theirs = slide.read_region((x * side, y * side), 0, (side, side)).convert("RGB")
        ours = client.api("tile", slide="s06", level=level, x=x, y=y)
        assert np.abs(np.asarray(theirs.reduce(1 << level), float) - ours)[:, :380].mean() < 5
    for scale, share in (("10x", 1 / 4), ("5x", 1 / 16)):
        patch = is_marked(client.api("patch", slide="s06", set="10x", row=6, scale=scale))
        assert patch[112, 112] and patch.mean() == pytest.approx(share, rel=0.06)


def test_scores_and_heatmaps_are_those_of_score(client, lab, model, tmp_path):
    table = score(
        model, lab / "lab.zarr", out=tmp_path / "s.csv", locations=tmp_path / "l.csv"
    ).rows
    slides = client.slides()
    for row in table:
        entry = slides[row["slide"]]
        assert (entry["score"], entry["call"]) == (pytest.approx(row["probability"]), row["call"])
        assert entry["wrong"] == (entry["label"] != row["call"]) and entry["seen"] == "slide"
    assert (slides[ODD]["label"], slides["s11"]["site"]) == ("<b>sick</b>", "B")
    assert slides[ODD]["error"] == pytest.approx(1 - slides[ODD]["score"])
    rows = [row for row in read_csv(tmp_path / "l.csv") if row["slide"] == ODD]
    names = [layer["name"] for layer in client.api("layers", slide=ODD)["layers"]]
    assert names == ["Ensemble", "5×", "10×"]
    clicked = client.api("location", slide=ODD, set="5x", row=7)["values"]
    for at, column in enumerate(("probability", "5x", "10x")):
        expected = [float(row[column]) for row in rows]
        assert client.api("values", slide=ODD, layer=at) == pytest.approx(expected, abs=1e-5)
        assert clicked[at]["value"] == pytest.approx(expected[7], abs=1e-5)


def test_a_pack_is_shown_from_its_thumbnails(lab, model, tmp_path):
    table = {"labels": lab / "labels.csv", "columns": "site,diagnosis"}
    pack(lab / "lab.zarr", tmp_path / "p.zip", thumbnails=True, **table)
    pack(model, tmp_path / "m.zip")
    with view(tmp_path / "p.zip", model=tmp_path / "m.zip") as viewer:
        own = Client(viewer.url)
        assert (
            own.slides()["s02"].items()
            >= {"label": "healthy", "seen": "slide", "site": "A"}.items()
        )
        info = own.api("slide", slide="s02")
        assert info["source"] == "thumbnail" and "--slides" in info["notice"]
        assert is_marked(own.api("patch", slide="s02", set="10x", row=2, scale="10x")[112, 112])
        assert is_marked(own.api("tile", slide="s02", level=2, x=0, y=0)[56, 280])


def test_removed_and_damaged_slides_are_not_served(lab, model, tmp_path):
    store = shutil.copytree(lab / "lab.zarr", tmp_path / "s.zarr")
    with view(store, model=model, slides=lab / "scans") as viewer:
        own = Client(viewer.url)
        own.slides()
        own.api("tile", slide="s03", level=0, x=0, y=0)
        remove(store, slides="s03")
        own.api("tile", 404, slide="s03", level=0, x=0, y=0)
        hits = own.api("similar", slide="s00", set="10x", row=0, others=1)["hits"]
        assert "s03" not in {*own.slides(), *(hit["slide"] for hit in hits)}
        (store / "slides/s04/centers/c/0/0").write_bytes(b"")
        assert "is damaged" in own.api("slide", 409, slide="s04")


def test_the_command(lab, model, tmp_path):
    program = "from featstore_cli.commands import main; main()"
    command = [sys.executable, "-c", program, "view", lab / "lab.zarr", "--json"]
    restore = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, preexec_fn=restore, **pipes) as process:
        try:
            url = json.loads(process.stdout.readline())["url"]
            assert len(Client(url).api("cohort")["slides"]) == len(open_store(lab / "lab.zarr"))
            taken = run("view", lab / "lab.zarr", "--port", Client(url).port, status=1)
        finally:
            process.send_signal(signal.SIGINT)
        said = process.stderr.read()
    assert process.returncode == 0 and url in said and "Traceback" not in said
    assert "another --port" in taken.stderr
    make_store(tmp_path / "other", {"a": 1})
    assert "differs" in run("view", tmp_path / "other", "--model", model, status=1).stderr


@pytest.mark.parametrize(
    ("options", "column", "label"),
    [
        ({"target": "age", "task": "regression"}, "prediction", 45),
        ({"time": "age", "event": "dead"}, "risk", 1),
        ({"target": "grade", "head": "attention", "epochs": 1}, "probability", 3),
        ({"target": "grade", "positive": ["2", "3"]}, "probability", 3),
    ],
)
def test_other_kinds_of_model(lab, tmp_path, options, column, label):
    ids = sorted(open_store(lab / "lab.zarr"), key=lambda name: "s01" if name == ODD else name)
    lines = [f"{name},p{n},{40 + n},{int(n % 4 > 0)},{n % 3 + 1}" for n, name in enumerate(ids)]
    (tmp_path / "t.csv").write_text("\n".join(["slide,patient,age,dead,grade", *lines]))
    table = {"labels": tmp_path / "t.csv"}
    model = train(lab / "lab.zarr", out=tmp_path / "m", folds=3, **table, **options).model
    expected = next(
        r
        for r in score(model, lab / "lab.zarr", out=tmp_path / "s.csv").rows
        if r["slide"] == "s05"
    )
    with view(lab / "lab.zarr", model=model, **table) as viewer:
        own = Client(viewer.url)
        entry, layers = own.slides()["s05"], own.api("layers", slide="s05")["layers"]
    assert entry["score"] == pytest.approx(expected[column]) and float(entry["label"]) == label
    assert ("Attention, 10×" in [layer["name"] for layer in layers]) == ("head" in options)
    if column == "probability":
        assert entry["wrong"] == ("3" not in expected["call"])
    else:
        assert entry["error"] == (abs(entry["score"] - 45) if column == "prediction" else None)


def test_sets_on_two_grids(tmp_path):
    store, rng = (
        create_store(tmp_path / "s", encoder="e", dims={"10x": 4, "20x": 4}),
        np.random.default_rng(0),
    )
    for n in range(6):
        features = {"10x": rng.normal(size=(12, 4)) + n % 2, "20x": rng.normal(size=(48, 4))}
        commit(store, f"s{n}", features, centers(), size=(1792, 1344))
    (tmp_path / "t.csv").write_text(
        "slide,patient,y\n" + "".join(f"s{n},{n},{n % 2}\n" for n in range(6))
    )
    options = {"labels": tmp_path / "t.csv", "target": "y", "folds": 3, "head": "linear"}
    with view(store, model=train(store, out=tmp_path / "m", **options).model) as viewer:
        own = Client(viewer.url)
        names = [layer["name"] for layer in own.api("layers", slide="s0")["layers"]]
        values = {name: own.api("values", slide="s0", layer=at) for at, name in enumerate(names)}
        clicked = own.api("location", slide="s0", set="20x", row=23)["values"]
        assert own.api("centers", slide="s0", set="20x")[:4].tolist() == [224, 224, 112, 112]
        assert own.api("similar", slide="s0", set="20x", row=47, others=1)["searched"] == 5 * 48
    expected = {"10×": values["10×"][5], "20×": values["20×"][23]}  # row 5 is the parent
    assert {found["name"]: found["value"] for found in clicked} == pytest.approx(expected)
