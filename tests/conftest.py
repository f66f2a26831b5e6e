import gc
import multiprocessing
import os
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from neuroevo.core.torch_state import overridden
from neuroevo.data.task import Task

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import onnxruntime themselves
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # for the test workers and the processes that they start
torch.set_num_threads(1)  # the tensors here are small, and threads only get in each other's way
gc.set_threshold(50_000)  # or the collector would keep walking the many objects of the libraries

# The latency table counts work instead of timing it, here and in the processes that tests start.
COUNTED = str(Path(__file__).parent / "counted")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [COUNTED, os.environ.get("PYTHONPATH")]))
os.environ["NEUROEVO_CACHE_DIR"] = os.devnull  # so that not even a process without it uses the user's cache
sys.path.append(COUNTED)
import_module("counted_clock").install()
# By that clock, a pruned model would train for minutes.
import_module("neuroevo.compress.convolutions.space").MAX_TRAINING_SECONDS = 1.0
import_module("neuroevo.compress.encoders.space").TRAINING_SECONDS = 2.0

SLOW_IMPORTS = [
    *("neuroevo.cli.run", "neuroevo.train.fallback", "neuroevo.report.page.document"),
    *("cma", "numba", "pytest", "sklearn.datasets", "sklearn.linear_model", "torch._dynamo"),
]


def shorten_timing_in_reports():
    """Time the model of each run only briefly. tests/measure checks the full effort, on a fake clock."""
    latency = import_module("neuroevo.measure.latency")

    def briefly(cascade, rows, effort, *others):
        with overridden(latency, MAX_NEEDED_ROWS=32):
            return latency.measure_latency(cascade, rows, effort._replace(rounds=2, turn=1e-4), *others)

    import_module("neuroevo.report.figures").measure_latency = briefly


def reuse_exporter_tables():
    """Let PyTorch's ONNX exporter list its operators once. That is half of the time of a small trace."""
    with suppress(ImportError, AttributeError):  # the names are private, and the tests also pass without this
        registry = import_module("torch.onnx._internal.exporter._registration").ONNXRegistry
        registry.from_torchlib = staticmethod(cache(registry.from_torchlib))
        utils = import_module("torch._export.utils")
        utils._materialize_cpp_cia_ops = cache(utils._materialize_cpp_cia_ops)


shorten_timing_in_reports()
reuse_exporter_tables()


def pytest_collection_finish():
    """Hide all that the imports made from the collector, which the code under test also calls."""
    gc.freeze()


@pytest.fixture
def forkserver(monkeypatch):
    """A multiprocessing context whose processes are forked from one that has made the slow imports."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1])  # for the processes to import a test module
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(SLOW_IMPORTS)
    return context


@pytest.fixture(scope="session")
def real_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the real data sets in ../shared/data, beside the checkout")
    return folder


@pytest.fixture(scope="session")
def blobs():
    """Three classes of eight-dimensional vectors; most rows are easy."""

    def make(rows=1500, shares=(1 / 3, 1 / 3, 1 / 3), classes=("a", "b", "c"), spread=0.7, seed=0):
        rng = np.random.default_rng(seed)
        y = rng.permutation(
            np.repeat(np.arange(len(shares)), np.round(np.multiply(shares, rows)).astype(int))
        )
        x = 2 * np.eye(8)[y] + spread * rng.normal(size=(len(y), 8))
        return Task(
            name="blobs", train=TensorDataset(torch.tensor(x).float(), torch.tensor(y)), classes=classes
        )

    return make


@pytest.fixture(scope="session")
def quick():
    """Overrides that make a run take about a second."""
    return [
        "device=cpu",
        "search.generations=3",
        "search.population=4",
        "search.restarts=2",
        "fallback.epochs=6",
        "ensemble.generations=2",
        "ensemble.gp.population_size=8",
    ]
