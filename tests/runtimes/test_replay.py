"""CUDA graphs. Their bookkeeping is tested on the CPU, with a capture that behaves like CUDA's."""

import pytest
import torch
from torch import nn

from neuroevo.runtimes import replay
from neuroevo.runtimes.replay import CapturedCall, Replayed, bucket_of, replayed


class CpuCapture:
    """Like a graph, its replay reads fixed buffers and overwrites fixed buffers."""

    def __init__(self):
        self.shapes = []

    def is_possible(self, x):
        return True

    def graph(self, function, inputs):
        self.shapes.append(tuple(inputs[0].shape))
        outputs = function(*inputs)

        def run():
            for buffer, result in zip(outputs, function(*inputs), strict=True):
                buffer.copy_(result)

        return CapturedCall(inputs, run, outputs)


@pytest.fixture
def capture(monkeypatch):
    capture = CpuCapture()
    monkeypatch.setattr(replay, "CudaCapture", lambda: capture)
    return capture


def sums(x, y):
    return x.sum(1) + y, 2 * x


def test_a_bucket_wastes_under_a_third_of_its_rows():
    assert list(map(bucket_of, range(1, 10))) == [1, 2, 3, 4, 6, 6, 8, 8, 12]
    assert all(2 / 3 < count / bucket_of(count) <= 1 for count in range(1, 1000))


def test_a_shape_is_captured_once_it_repeats_and_no_result_is_overwritten(capture):
    function = Replayed(sums, max_rows=8)
    shapes = [(5, 2), (6, 2), (5, 2), (5, 3), (9, 2), (9, 2), (0, 2), (6, 2), (1, 2), (1, 2)]
    calls = [(torch.randn(shape), torch.arange(shape[0])) for shape in shapes]
    with torch.inference_mode():  # buffers that are made in this mode could not be written outside it
        results = [function(*inputs) for inputs in calls[:2]]
    results += [function(*inputs) for inputs in calls[2:]]
    torch.testing.assert_close(results, [sums(*inputs) for inputs in calls])
    assert capture.shapes == [(6, 2), (1, 2)]


def test_the_number_of_graphs_is_limited(capture, monkeypatch):
    monkeypatch.setattr(replay, "MAX_GRAPHS", 2)
    function = Replayed(lambda x: (x + 1,), max_rows=8)
    for length in [1, 2, 3, 4] * 3:
        assert function(torch.zeros(2, length))[0].sum() == 2 * length
    assert len(capture.shapes) == 2


def test_after_a_failed_capture_the_function_is_called_directly(capture):
    tries = []

    def fail(*_):
        tries.append(1)
        raise RuntimeError("operation not permitted when stream is capturing")

    capture.graph = fail
    function = Replayed(lambda x: (x + 1,), max_rows=8)
    assert [function(torch.zeros(count))[0].sum() for count in (2, 2, 2, 3, 3)] == [2, 2, 2, 3, 3]
    assert len(tries) == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@torch.no_grad()
def test_on_a_gpu_a_graph_replaces_the_calls_and_a_function_that_waits_still_works():
    module = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)).cuda()
    batches = [torch.randn(count, 4, device="cuda") for count in (5, 6, 5, 6, 5, 6)]
    expected = list(map(module, batches))
    calls = []
    module.register_forward_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(list(map(replayed(module), batches)), expected)
    assert len(calls) == 3  # the first batch, the warm-up and the capture

    waits = Replayed(lambda x: (x * x[0, 0].item(),), max_rows=8)
    torch.testing.assert_close([waits(x)[0] for x in batches], [x * x[0, 0] for x in batches])
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
