"""`neuroevo serve`, in a process of its own on the loopback address."""

import asyncio
import base64
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from bundle_cases import first_input_cascade
from fastapi import Request
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from neuroevo import InputError, Predictor, export_bundle
from neuroevo.bundle.predictor import RequestPredictor
from neuroevo.cli.main import main
from neuroevo.server import app
from neuroevo.server.batching import Batcher
from neuroevo.server.launch import CONNECTION_SECONDS
from neuroevo.server.messages import Refusal, batch_in
from neuroevo.server.protocol import MAX_HEAD_BYTES
from neuroevo.server.settings import ServerSettings

SECRET = "confidential"
LIMITS = ServerSettings(bundle="", max_rows=5, max_body_bytes=100)


class Server:
    def __init__(self, process):
        self.process = process
        self.host, port = re.search(r"http://(.+):(\d+),", process.stdout.readline()).groups()
        self.port = int(port)

    def call(self, path, body=None, **options):
        with closing(HTTPConnection(self.host, self.port, timeout=60)) as connection:
            connection.request("GET" if body is None else "POST", path, body, **options)
            response = connection.getresponse()
            return response.status, response.read()

    def predict(self, inputs):
        status, body = self.call("/predict", json.dumps({"inputs": inputs}))
        return status, json.loads(body)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.call("/metrics")[1].decode())
        samples = (
            sample for family in families for sample in family.samples if sample.name == f"neuroevo_{name}"
        )
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def begun(self, body):
        """Return a connection whose request has a place in the queue, and still lacks its body."""
        connection = socket.create_connection((self.host, self.port), 60)
        head = b"POST /predict HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n"
        connection.sendall(head % len(body))
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
        return connection


@contextmanager
def running(bundle, *settings, **environment):
    command = [sys.executable, "-m", "neuroevo", "serve", f"bundle={bundle}", "port=0", *settings]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=os.environ | environment, **pipes) as process:
        try:
            yield Server(process)
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def server(text_bundle):
    with running(text_bundle, "max_body_bytes=2000", "max_rows=5", "max_queue=12") as server:
        yield server


def test_it_listens_on_loopback_and_answers_as_the_predictor_does(server, text_bundle):
    texts = ["good good", "good bad", "bad"]
    expected = Predictor(text_bundle).predict(texts)
    before = (
        [server.metric("rows_total", stage=stage) for stage in "01"],
        server.metric("request_seconds_count"),
    )
    status, answers = server.predict(texts)
    assert (server.host, status) == ("127.0.0.1", 200)
    for name in ("label", "stage", "margin", "answered"):
        assert [answer[name] for answer in answers] == getattr(expected, name).tolist()
    assert [answer["prediction"] for answer in answers] == ["positive", "negative", "negative"]
    assert [server.metric("rows_total", stage=stage) for stage in "01"] == [
        before[0][0] + 2,
        before[0][1] + 1,
    ]
    assert server.metric("request_seconds_count") == before[1] + 1
    assert server.metric("audit_state", state="off") == 1
    assert json.loads(server.call("/health")[1])["status"] == "ok"


def test_the_openapi_page_needs_no_other_host(server):
    paths = json.loads(server.call("/openapi.json")[1])["paths"]
    assert set(paths) == {"/predict", "/health", "/metrics"} and "inputs" in str(paths["/predict"])
    links = re.findall(r'(?:src|href)="([^"]+)"', server.call("/docs")[1].decode())
    assert links and all(link.startswith("/static") and server.call(link)[0] == 200 for link in links)


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "not JSON"),
        (b'{"inputs": ["\xff"]}', 400, "UTF-8"),
        (b'["good"]', 422, "no list of one or more inputs"),
        (b'{"inputs": "good"}', 422, "no list of one or more inputs"),
        (b'{"inputs": ["good"], "top": 1}', 422, "no field 'top'"),
        (b'{"inputs": [null]}', 422, "a text or a pair"),
        (b'{"inputs": [["a", "b", "c"]]}', 422, "a text or a pair"),
        (b'{"inputs": ["beyond"]}', 422, "cannot read these inputs"),
        (b'{"inputs": ["a", "a", "a", "a", "a", "a"]}', 413, "6 rows, and the limit is 5"),
        (b" " * 2001, 413, "limit of 2,000 bytes"),
        ([b" " * 1500] * 2, 413, "limit of 2,000 bytes"),  # in chunks, with no declared size
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_told_the_cause(server, body, status, cause):
    found, answer = server.call("/predict", body)
    assert found == status and cause in json.loads(answer)["detail"]


def test_concurrent_requests_get_the_answers_that_they_get_alone(server):
    requests = [["good bad" + " film good" * number] for number in range(8)] + [["beyond"], [3], ["good"]]
    alone = list(map(server.predict, requests))
    with ThreadPoolExecutor(11) as pool:
        assert list(pool.map(server.predict, requests * 8)) == alone * 8
    assert [status for status, _ in alone] == [200] * 8 + [422, 422, 200]


def test_a_full_queue_refuses_at_once_and_recovers(server):
    waiting = [server.begun(b"{}") for _ in range(12)]
    status, answer = server.predict(["good"])
    assert status == 503 and "queue is full" in answer["detail"]
    assert server.call("/health")[0] == 200
    for connection in waiting:
        connection.close()
    while server.metric("requests_total", status="408") < 12:
        time.sleep(0.01)
    assert server.predict(["good"])[0] == 200


def test_sigterm_finishes_the_open_request_and_no_input_is_logged(text_bundle, tmp_path):
    with running(text_bundle, TMPDIR=str(tmp_path)) as server:
        server.call(f"/predict?text={SECRET}", json.dumps({"inputs": [[SECRET] * 3]}))
        server.predict([f"{SECRET} beyond"])
        body = json.dumps({"inputs": [f"good {SECRET}"]}).encode()
        with server.begun(body) as connection:
            server.process.send_signal(signal.SIGTERM)
            time.sleep(0.3)
            connection.sendall(body)
            assert b'"positive"' in connection.makefile("rb").read()
        assert server.process.wait(60) == 0
        assert server.process.stdout.read() == ""
    assert not list(tmp_path.glob("neuroevo-serve-*"))


def test_two_workers_share_their_callers_their_metrics_and_the_audits_alarm(text_bundle):
    with running(text_bundle, "workers=2", "audit=1") as server, ThreadPoolExecutor(4) as pool:
        assert server.metric("audit_state", state="watching") == 1
        assert server.predict(["film " * count for count in range(1, 7)])[0] == 200
        answers = list(pool.map(server.predict, [["good"]] * 40))
        assert all(answer[0]["stage"] == 1 for _, answer in answers)
        assert server.metric("rows_total") == 46 and server.metric("audit_disagreements_total") == 6
        assert server.metric("audit_state", state="broken") == 1
        with closing(HTTPConnection(server.host, server.port, timeout=60)) as caller:
            caller.request("GET", "/health")
            assert caller.getresponse().read()
            time.sleep(CONNECTION_SECONDS)
            caller.request("GET", "/health")
            response = caller.getresponse()
            assert response.status == 200 and response.getheader("connection") == "close"
        with server.begun(b"{}") as connection:  # it keeps a worker running after SIGTERM
            server.process.terminate()
            with pytest.raises(ConnectionError):
                while True:
                    server.call("/health")
            connection.sendall(b"{}")
            assert b"HTTP/1.1 422" in connection.makefile("rb").read()
        assert server.process.wait(60) == 0


def test_waiting_requests_are_one_batch_and_a_fault_spoils_and_reveals_no_other(text_bundle, caplog):
    class Faulty(RequestPredictor):
        def predict_each(self, batches):
            sizes.append(len(batches))
            if len(sizes) == 1:
                queued.wait(60)
            if any(batch["input_ids"].shape[1] == 3 for batch in batches):
                raise RuntimeError(SECRET)
            return super().predict_each(batches)

    async def outcomes():
        batcher = Batcher(Faulty(text_bundle), LIMITS, lambda _: None)
        futures = [batcher.submit(b'{"inputs": ["bad"]}')]
        while not sizes:
            await asyncio.sleep(0.001)
        futures += [batcher.submit(b'{"inputs": ["%s"]}' % text) for text in (b"good", b"a b c", b"bad")]
        queued.set()
        return await asyncio.gather(*futures)

    sizes, queued = [], threading.Event()
    found = asyncio.run(outcomes())
    assert sizes[:2] == [1, 3] and [type(outcome) for outcome in found] == [bytes, bytes, Refusal, bytes]
    assert found[2].status == 500 and "RuntimeError" in caplog.text and SECRET not in caplog.text


def test_an_image_comes_in_base64_and_no_path_is_opened():
    predictor = Predictor(export_bundle(first_input_cascade((3, 2, 2), plain_images=True), "bundle"))
    Image.new("RGB", (4, 4), "red").save("red.png")
    text = base64.b64encode(Path("red.png").read_bytes()).decode()
    for item in (text, f"data:image/png;base64,{text}"):
        batch = batch_in(json.dumps({"inputs": [item]}).encode(), predictor, LIMITS)
        np.testing.assert_array_equal(batch, predictor.encode(["red.png"]))
    for item in ("red.png", str(Path("red.png").resolve()), ["red.png"], {"path": "red.png"}):
        with pytest.raises(InputError, match="opens no path"):
            batch_in(json.dumps({"inputs": [item]}).encode(), predictor, LIMITS)


def test_a_small_body_may_not_stand_for_much_work():
    predictor = Predictor(export_bundle(first_input_cascade((3, 2, 2), plain_images=True), "bundle"))
    Image.new("1", (40, 25)).save("blank.png")
    image = base64.b64encode(Path("blank.png").read_bytes()).decode()
    assert len(batch_in(json.dumps({"inputs": [image] * 2}).encode(), predictor, LIMITS)) == 2
    with pytest.raises(Refusal, match="3,000 pixels, and the limit is 2,000"):
        batch_in(json.dumps({"inputs": [image] * 3}).encode(), predictor, LIMITS)

    reranker = SimpleNamespace(reader=SimpleNamespace(reads="queries", preprocessor=None))
    with pytest.raises(Refusal, match="120 characters, and the limit is 100"):
        batch_in(json.dumps({"inputs": [["a" * 30, list("abcd")]]}).encode(), reranker, LIMITS)


def test_deep_nesting_is_the_callers_fault(text_bundle):
    async def outcome():
        batcher = Batcher(RequestPredictor(text_bundle), LIMITS, lambda _: None)
        return await batcher.submit(b'{"inputs": [%s]}' % (b"[" * 1020 + b"]" * 1020))

    assert asyncio.run(outcome()).status == 422


def test_endless_headers_are_refused(server):
    with socket.create_connection((server.host, server.port), 60) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nLong: ".ljust(MAX_HEAD_BYTES + 1, b"a"))
        assert b"headers are over the limit" in connection.makefile("rb").read()
    with closing(HTTPConnection(server.host, server.port, timeout=60)) as connection:
        for _ in range(3):  # the limit is for each request
            connection.request("GET", "/health", headers={"Long": "a" * (MAX_HEAD_BYTES // 2)})
            assert b'"ok"' in connection.getresponse().read()


def test_a_request_whose_caller_has_left_is_not_computed(text_bundle, tmp_path, monkeypatch):
    class Slow(RequestPredictor):
        def predict_each(self, batches):
            widths.extend(batch["input_ids"].shape[1] for batch in batches)
            released.wait(60)
            return super().predict_each(batches)

    def call(text, has_left=False):
        messages = [{"type": "http.request", "body": json.dumps({"inputs": [text]}).encode()}]
        messages += [{"type": "http.disconnect"}] * has_left

        async def receive():
            return messages.pop(0) if messages else await asyncio.Future()

        return asyncio.create_task(service.predict(Request({"type": "http", "headers": []}, receive)))

    async def statuses():
        first = call("good")
        while not widths:
            await asyncio.sleep(0.001)
        left = await call("good good", has_left=True)
        released.set()
        return [response.status_code for response in (await first, left, await call("good good good"))]

    monkeypatch.setattr(app, "CALLER_CHECK_SECONDS", 0.01)
    widths, released = [], threading.Event()
    service = app.Service(Slow(text_bundle), LIMITS, tmp_path)
    assert asyncio.run(statuses()) == [200, 408, 200] and widths == [1, 3]


def test_a_wrong_setting_or_a_taken_port_is_reported(server, text_bundle, capsys):
    for settings, cause in [
        ([f"port={server.port}"], "Cannot listen on 127.0.0.1"),
        (["workers=0"], "workers must be at least 1"),
        (["max_disagreement=0.1"], "Add audit"),
        (["prot=1"], "Did you mean port"),
    ]:
        assert main(["serve", f"bundle={text_bundle}", *settings]) == 2 and cause in capsys.readouterr().err
