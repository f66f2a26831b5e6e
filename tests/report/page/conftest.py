from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import TensorDataset

from neuroevo.cascade.combination import Combination
from neuroevo.cascade.group import Member
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.stage import StageSpec
from neuroevo.cli.config import composed, settings_of, task_of
from neuroevo.data.task import Task
from neuroevo.nets.graph import Graph
from neuroevo.pipeline import flow
from neuroevo.report.files import render

BRIEF = ["search.generations=2", "search.restarts=1", "tuner.polish=1", "fallback.epochs=2", "keep_rows=true"]
BRIEF += ["copies=false"]
UNAUGMENTED = ["augment.shift=0", "augment.rotate=0", "augment.stretch=0"]


@pytest.fixture(scope="session")
def names():
    """Text that HTML, a template or TeX would read as its own. Markup would make an element `<q>`."""
    return {
        "classes": ("<q>a</q>", '"><q>&lt;', "$x^$ {{7*7}} 猫"),
        "columns": ("</text><q>", "</title><q>", "' id='q"),
        "task": "</title><q>t",
        "file": '"><q>.png',
    }


@pytest.fixture(scope="session")
def random_graph():
    def make(n_inputs, n_outputs, n_hidden, n_edges, levels=3):
        """Every hidden node feeds an output, so all the edges are live."""
        rng, first = np.random.default_rng(0), n_inputs + n_outputs
        level = np.r_[np.zeros(n_inputs), np.full(n_outputs, levels + 1), 1 + np.arange(n_hidden) % levels]
        allowed, hidden = level[:, None] < level, first + np.arange(n_hidden)
        fed = n_inputs + np.arange(n_hidden) % n_outputs
        allowed[hidden, fed] = False
        source, target = rng.permutation(np.argwhere(allowed))[: n_edges - n_hidden].T
        activations = rng.choice(["relu", "tanh", "sine"], n_hidden).tolist()
        weight = rng.normal(size=n_edges)
        return Graph.from_edges(
            n_inputs, n_outputs, np.r_[source, hidden], np.r_[target, fed], weight, activations
        )

    return make


@pytest.fixture(scope="session")
def results(tmp_path_factory, quick, blobs, names, random_graph):
    """A run of every kind that the page draws differently."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("tables")

    def run(overrides, task=None):
        config = composed([*quick, *BRIEF, *overrides.split(), *UNAUGMENTED])
        return flow.run(task or task_of(config), settings_of(config))

    y = np.arange(600) % 3
    x = torch.tensor(0.3 * rng.random((600, 3, 8, 8)) + 0.6 * np.eye(3)[y][..., None, None]).float()
    images = Task(
        name=names["task"],
        train=TensorDataset(x, torch.tensor(y)),
        classes=names["classes"],
        ids=np.array([f"{row}{names['file']}" for row in range(600)]),
        notes=(f"left out {names['file']}\udcff",),
    )
    vectors = replace(
        blobs(600, classes=names["classes"]),
        features=(*names["columns"], "MEAN_WINDOW_TEMPERATURE_" * 3, *"efgh"),
    )
    table = pd.DataFrame(np.eye(3)[y[:150]] + 0.5 * rng.normal(size=(150, 3)), columns=names["columns"])
    table.assign(y=np.array(names["classes"])[y[:150]]).to_csv(folder / "classes.csv", index=False)
    table.assign(y=np.sin(np.arange(150) / 3)).to_csv(folder / "values.csv", index=False)
    values = f"task=table task.path={folder / 'values.csv'} task.target=y"

    made = {
        "images": run("max_added_error=0.1", images),
        "uncertified": run("certify=false", vectors),
        "fallback only": run(
            "max_added_error=0.1 designer.initial_hidden=1000 search.generations=1 search.halvings=0", vectors
        ),
        "folds": run(f"task=table task.path={folder / 'classes.csv'} task.target=y split.folds=2"),
        "regression": run(f"{values} task.kind=regression ensemble.families=[linear,neighbours]"),
        "forecast": run(f"{values} task.kind=forecast task.lags=3 designer=ga_gp"),
    }
    for name, kind, shape in (
        ("20 edges", "uncertified", (4, 20)),
        ("20,000 edges", "images", (300, 20_000)),
    ):
        old = made[kind].cascade
        member = Member("net1", random_graph(old.signature.n_inputs, old.signature.n_outputs, *shape))
        cascade = Cascade(
            old.signature, old.guard, [member], [StageSpec("net1", Combination((0,)))], old.fallback
        )
        made[name] = made[kind]._replace(cascade=cascade)
    return made


@pytest.fixture(scope="session")
def pages(results):
    return {name: render(result) for name, result in results.items()}
