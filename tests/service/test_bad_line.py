"""S3 over a line that is slow or breaks, which a relay on loopback stands for."""

import http.client
import json
import socket
import struct
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import featstore
from featstore.storage import bucket
from tests.store.test_store import add, make


class Relay(BaseHTTPRequestHandler):
    """The server's `fault` sees each request, and may say "before" or "after" to reset it."""

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self)
        if fault != "before":
            onward = http.client.HTTPConnection("127.0.0.1", self.server.onward)
            onward.request(self.command, self.path, body, dict(self.headers))
            answer = onward.getresponse()
            data = answer.read()
            onward.close()
        if fault:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
            return
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


class Line(ThreadingHTTPServer):
    request_queue_size = 64

    def shutdown_request(self, request):
        request.close()  # the usual shutdown would announce the end, and spoil a reset


@pytest.fixture
def line(s3, monkeypatch):
    with Line(("127.0.0.1", 0), Relay) as server:
        server.onward, server.fault = s3.port, lambda request: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def assert_arrived(url, features):
    slide = featstore.open_store(url)["a"]
    np.testing.assert_array_equal(slide.features(10), features["10x"].astype(np.float16))


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_slide_arrives_though_each_request_is_reset_once(s3, line, monkeypatch, when):
    monkeypatch.setenv("FEATSTORE_S3_PATIENCE", "60")
    store, seen = make(s3.url), set()

    def first_time(request):
        new = (request.command, request.path) not in seen
        seen.add((request.command, request.path))
        return when if new else None

    line.fault = first_time
    assert_arrived(s3.url, add(store, "a"))
    assert {"GET", "HEAD", "PUT"} < {command for command, _ in seen}
    assert store._files.children("claims") == ["zarr.json"]


def test_a_claim_is_kept_when_the_answer_to_its_renewal_is_lost(s3, line):
    store, renewed, tries = make(s3.url), threading.Event(), []

    def lose_an_answer(request):
        if "If-Match" in request.headers:
            tries.append(request.headers["If-Match"])
            if len(set(tries)) > 1:
                renewed.set()
            return "after" if len(tries) == 1 else None

    line.fault = lose_an_answer
    with store.claim("a"):
        assert renewed.wait(20)


def test_a_transfer_may_take_longer_than_other_requests(s3, line, monkeypatch):
    make(s3.url)
    monkeypatch.setattr(bucket, "_TIMEOUT", 0.5)
    transfers = []

    def crawl(request):
        if "/10x/c/" in request.path:
            transfers.append(request.command)
            time.sleep(0.8)

    line.fault = crawl
    assert_arrived(s3.url, add(featstore.open_store(s3.url), "a"))
    assert transfers == ["PUT", "GET"]


def test_the_endpoint_for_s3_alone_comes_first_and_may_be_plain_http(s3, line, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", line.url)
    monkeypatch.setenv("AWS_ENDPOINT_URL", line.url.replace("http", "https"))
    assert_arrived(s3.url, add(make(s3.url), "a"))


def test_a_public_bucket_is_read_without_keys(s3, line, monkeypatch):
    features, signed = add(make(s3.url), "a"), set()
    everything = [f"arn:aws:s3:::{s3.bucket}", f"arn:aws:s3:::{s3.bucket}/*"]
    rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": everything}
    s3.client.put_bucket_policy(Bucket=s3.bucket, Policy=json.dumps({"Statement": [rule]}))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", line.url)  # no test may ask for a real role
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    line.fault = lambda request: signed.add("Authorization" in request.headers)
    assert_arrived(s3.url, features)
    assert featstore.open_store(s3.url).slide_ids == ["a"]
    assert signed == {False}
