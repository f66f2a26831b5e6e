"""Saved runs that are built by hand, so that their answers are known."""

import csv
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from neuroevo import Cascade, Graph
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.group import Member
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.models.dense import DenseNetwork
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import StageSpec
from neuroevo.cli.main import main
from neuroevo.data.tables.encoding import TableEncoding
from neuroevo.data.tables.source import Source
from neuroevo.runs.storage import model_files


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def save_run():
    """A function that saves a run in the folder `run`."""

    def save_run(shape=(2,), classes=("up", "down"), fallback=False, guarantee=None, **signature):
        """Its stage scores the first class with the first input, and answers from a margin of 0.5."""
        n_inputs, n_outputs = int(np.prod(shape)), len(classes) or 1
        network = DenseNetwork.built_in("mlp", shape, 2).requires_grad_(False) if fallback else None
        if network:  # it always says the second class, by 7
            network.layers[-1].weight.zero_()
            network.layers[-1].bias.copy_(torch.tensor([0, 7]))
        cascade = Cascade(
            Signature(shape=shape, classes=classes, n_outputs=n_outputs, **signature),
            Guard.around(torch.stack([torch.full(shape, -3.0), torch.full(shape, 3.0)])),
            [Member("net", Graph.from_edges(n_inputs, n_outputs, [0], [n_inputs], [1.0]))],
            [StageSpec("net", Combination((0,)), 0.5)],
            network,
        )
        Path("run").mkdir()
        report = json.dumps({"guarantee": guarantee}).encode()
        for name, content in {**model_files(cascade), "report.json": report}.items():
            Path("run", name).write_bytes(content)

    return save_run


@pytest.fixture
def save_table_run(save_run):
    """A function that saves a run for a table with the columns id, a and b."""

    def save_table_run(**settings):
        frame = Source(names=("id", "a", "b"), identifier="id").attach(
            pd.DataFrame({"a": [0, 2.0], "b": [1, 3.0]})
        )
        save_run(encoding=TableEncoding.fit(frame), **settings)

    return save_table_run


@pytest.fixture
def predict():
    """A function that runs `neuroevo predict` on a path or an array, and returns the exit status."""

    def predict(source, *settings, output="out.csv"):
        if isinstance(source, np.ndarray):
            np.save("x.npy", source)
            source = "x.npy"
        return main(["predict", "run_dir=run", f"input={source}", f"output={output}", *settings])

    return predict


@pytest.fixture
def written():
    """A function that returns the lines of the output, without its header."""

    def written(path="out.csv"):
        with Path(path).open(encoding="utf-8", newline="") as file:
            header, *rows = csv.reader(file)
        assert header == ["id", "prediction", "stage", "margin"]
        return [",".join(row) for row in rows]

    return written
