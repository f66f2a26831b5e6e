"""ONNX graphs in OpenVINO, against the same arithmetic in NumPy."""

import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

from neuroevo.runtimes.model import Saved
from neuroevo.runtimes.onnx.model import OnnxModel
from neuroevo.runtimes.onnx.options import RunOptions
from neuroevo.runtimes.openvino import session
from neuroevo.runtimes.registry import RUNTIMES

pytestmark = pytest.mark.skipif(not RUNTIMES["openvino"].is_available(), reason="needs OpenVINO")
OPENVINO = RunOptions("openvino")
RNG = np.random.default_rng(0)
X, FIRST, LAST = (RNG.normal(size=shape).astype(np.float32) for shape in ((40, 64), (64, 64), (64, 3)))


def parsed(text, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants.items())
    return model.SerializeToString()


def perceptron(options=OPENVINO, slope=1 / 6, first=FIRST):
    """Return a model with a hard swish between two layers, and its scores for `X`."""
    text = f"""g (float[N, 64] x) => (float[N, 3] y) {{
        a = MatMul(x, first) gate = HardSigmoid<alpha={slope}, beta=0.5>(a)
        b = Mul(a, gate) y = MatMul(b, last)
    }}"""
    hidden = X @ first
    expected = (hidden * (hidden * slope + 0.5).clip(0, 1)) @ LAST
    return OnnxModel(parsed(text, first=first, last=LAST), 1, options=options), expected


def scores(model, x=X):
    return model(torch.from_numpy(x)).numpy()


@pytest.mark.parametrize("slope", [1 / 6, 0.2])
@pytest.mark.parametrize("call_rows", [None, 1, 3])
def test_a_row_gets_the_right_scores_in_any_batch(slope, call_rows):
    model, expected = perceptron(RunOptions("openvino", call_rows=call_rows), slope)
    for count in (40, 1, 7, 0):
        np.testing.assert_allclose(scores(model, X[:count]), expected[:count], atol=1e-3)


@pytest.mark.skipif("bfloat16" not in RUNTIMES["openvino"].precisions(), reason="needs bfloat16")
def test_bfloat16_rounds_the_layers_but_not_the_scores_and_has_a_portable_form():
    model, expected = perceptron(RunOptions("openvino", "bfloat16"))
    found = torch.from_numpy(scores(model))
    assert 1e-4 < np.abs(found.numpy() - expected).mean() / expected.std() < 0.02
    assert (found != found.bfloat16().float()).float().mean() > 0.9
    assert model.portable().runtime == "onnxruntime"
    np.testing.assert_allclose(scores(model.portable()), expected, atol=1e-3)


def test_options_survive_saving_and_pickling():
    model, expected = perceptron(RunOptions("openvino", call_rows=2))
    scores(model)
    data, tensors = model.saved()
    for again in (pickle.loads(pickle.dumps(model)), OnnxModel.restored(Saved(data | {"macs": 1}, tensors))):
        assert again.options == model.options and again.runtime == "openvino"
        np.testing.assert_allclose(scores(again), expected, atol=1e-3)
    with pytest.raises(ValueError, match="unknown options"):
        OnnxModel.restored(Saved(data | {"macs": 1, "options": {"runtime": "other"}}, tensors))


def test_the_structure_tells_forms_apart_but_not_weights():
    model, _ = perceptron()
    assert model.structure == perceptron(first=2 * FIRST)[0].structure != model.portable().structure


def test_an_unknown_token_is_an_error_and_a_stage_defers_it():
    text = "g (int64[N] x) => (float[N, 3] y) { y = Gather(table, x) }"
    model = OnnxModel(parsed(text, table=LAST), 1, options=OPENVINO)
    np.testing.assert_array_equal(scores(model, np.array([0, 63, -1])), LAST[[0, 63, -1]])
    with pytest.raises(IndexError):
        scores(model, np.array([0, 64]))
    model.serve_in_stage(3)
    assert np.isnan(scores(model, np.array([64]))).all()


def test_threads_may_share_a_model():
    model, expected = perceptron()
    spans = [slice(start, start + 1 + start % 3) for start in range(38)] * 5
    with ThreadPoolExecutor(4) as pool:
        for span, found in zip(spans, pool.map(lambda span: scores(model, X[span]), spans), strict=True):
            np.testing.assert_allclose(found, expected[span], atol=1e-3)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("threads", [1, 2])
def test_a_forked_worker_can_run_compile_and_free_models(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    model, expected = perceptron()
    scores(model)
    scores(perceptron()[0])  # this one is freed before the fork
    if not (child := os.fork()):
        same = False
        try:
            signal.alarm(20)
            found = [scores(model), scores(model, X[:1]), scores(perceptron()[0])]
            del model
            same = all(np.allclose(part, expected[: len(part)], atol=1e-3) for part in found)
        finally:
            os._exit(not same)
    assert os.waitpid(child, 0)[1] == 0


def test_without_openvino_a_model_loads_and_its_portable_form_serves(monkeypatch):
    def missing():
        raise ModuleNotFoundError("No module named 'openvino'")

    monkeypatch.setattr(session, "openvino", missing)
    model, expected = perceptron()
    model.serve_in_stage(3)
    with pytest.raises(ImportError):
        scores(model)
    np.testing.assert_allclose(scores(model.portable()), expected, atol=1e-3)


MOCK_TELEMETRY = """
events = []
class Telemetry:
    def __init__(self, **settings): ...
    def send_event(self, *event): events.append(event)
"""
USES_OPENVINO = """
import sys, numpy
from neuroevo.runtimes.openvino.library import openvino
op = openvino().opset13
x = op.parameter([1], numpy.float32)
openvino().Core().compile_model(openvino().Model([op.relu(x)], [x]), "CPU")([numpy.ones(1, "f")])
assert "openvino_telemetry" not in sys.modules

from openvino import convert_model  # the user's own code gets the library as it is
assert callable(convert_model) and sys.modules["openvino_telemetry"].events
"""


def test_no_telemetry_is_sent_and_nothing_is_written_even_if_its_package_is_installed(tmp_path):
    package = tmp_path / "openvino_telemetry"
    home = tmp_path / "home"
    package.mkdir()
    home.mkdir()
    (package / "__init__.py").write_text(MOCK_TELEMETRY)
    (package / "backend.py").write_text("backend_ga4 = None")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    environment = os.environ | {"PYTHONPATH": path, "HOME": str(home)}
    subprocess.run([sys.executable, "-c", USES_OPENVINO], env=environment, check=True)
    assert not list(home.iterdir())
