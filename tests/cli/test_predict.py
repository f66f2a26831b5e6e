"""The arguments and the output path of `neuroevo predict`. tests/serve covers the inputs and the answers."""

import csv
import subprocess
import sys
from dataclasses import fields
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
from neuroevo.cli.predict import READING
from neuroevo.data.tables.encoding import TableEncoding
from neuroevo.data.tables.options import ReadOptions
from neuroevo.data.tables.source import Source
from neuroevo.runs.storage import model_files


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_run(encoding=None, fallback=None):
    """Save a run of two inputs. Its stage scores the class "up" with the first input."""
    cascade = Cascade(
        Signature(shape=(2,), classes=("up", "down"), n_outputs=2, encoding=encoding),
        Guard.around(torch.tensor([[-3.0, -3.0], [3.0, 3.0]])),
        [Member("net", Graph.from_edges(2, 2, [0], [2], [1.0]))],
        [StageSpec("net", Combination((0,)), 0.5)],
        fallback,
    )
    Path("run").mkdir()
    for name, content in {**model_files(cascade), "report.json": b'{"guarantee": null}'}.items():
        Path("run", name).write_bytes(content)


def save_table_run():
    frame = Source(names=("id", "a", "b"), identifier="id").attach(
        pd.DataFrame({"a": [0, 2.0], "b": [1, 3.0]})
    )
    save_run(encoding=TableEncoding.fit(frame))


def predict(source, *settings, output="out.csv"):
    if isinstance(source, np.ndarray):
        np.save("x.npy", source)
        source = "x.npy"
    return main(["predict", "run_dir=run", f"input={source}", f"output={output}", *settings])


def written(path="out.csv"):
    with Path(path).open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["id", "prediction", "stage", "margin"]
    return [",".join(row) for row in rows]


def test_the_reading_settings_that_messages_name_are_accepted():
    assert set(READING) - {"task.column"} == {f"task.{field.name}" for field in fields(ReadOptions)}
    save_table_run()
    Path("in.txt").write_bytes("a;b\né|-999|0\nf|-1,250|0\n".encode("cp1252"))
    settings = (
        "header=false skip_rows=1 separator=| encoding=cp1252 decimal=comma missing=[-999,'a,b'] sheet=null"
    )
    assert predict("in.txt", *(f"task.{setting}" for setting in settings.split())) == 0
    assert written() == ["é,up,0,1.0", "f,down,0,1.25"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("ouput=a.csv", "There is no setting ouput. Did you mean output?"),
        ("header=true", "Did you mean task.header?"),
        ("trust_code=1", "trust_code must be true or false, not '1'."),
        ("task.header=true", "task.header is for tables only."),
        ("a.csv", "Usage: neuroevo predict"),
        ("input=", "input has no value."),
        ("input=~nobody-at-all.npy", "There is no file or folder input=~nobody-at-all.npy."),
        ("output=x.npy/a.csv", "lies inside x.npy, which is a file."),
        ("output=run/model.json", "output must end in .csv"),
    ],
)
def test_a_mistyped_command_gets_one_line(setting, message, capsys):
    save_run()
    assert predict(np.ones(2), setting) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_it_replaces_only_its_own_earlier_output():
    save_table_run()
    kept = {
        "in.csv": "id,prediction,stage,margin\n",
        "run/history.csv": "part,step\n",
        "train.csv": "a,b\n1,2\n",
    }
    for name, text in kept.items():
        Path(name).write_text(text)
    Path("link.csv").symlink_to("in.csv")
    assert predict("in.csv", output="link.csv") == 2
    assert predict(np.ones(2), output="run/history.csv") == predict(np.ones(2), output="train.csv") == 2
    assert {name: Path(name).read_text() for name in kept} == kept
    assert predict(np.ones(2), output="run/out.csv") == predict(-np.ones(2), output="run/out.csv") == 0
    assert written("run/out.csv") == ["0,down,0,1.0"]


def test_it_gives_the_answers_of_the_runs_own_test(quick):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"id": [f"r{row}" for row in range(300)], "size": rng.normal(size=300).round(3)})
    table["colour"] = rng.choice(["red", "blue", "?"], 300)
    table["kind"] = np.where(table["size"] + (table["colour"] == "red") > 0.4, "big", "small")
    table.to_csv("all.csv", index=False)
    task = [
        "task=table",
        "task.path=all.csv",
        "task.target=kind",
        "tuner.polish=3",
        "tuner.cma_evaluations=32",
    ]
    assert main(["run", *task, *quick, "search.restarts=1", "run_dir=run"]) == predict("all.csv") == 0
    tested = pd.read_csv("run/test_results.csv", index_col="row")[["prediction", "stage", "margin"]]
    answers = pd.read_csv("out.csv").drop(columns="id").rename_axis("row")
    pd.testing.assert_frame_equal(answers.loc[tested.index], tested, atol=1e-4)


def test_the_commands_import_only_what_they_use():
    save_run(fallback=DenseNetwork.built_in("mlp", (2,), 2).requires_grad_(False))
    np.save("x.npy", np.ones(2))
    assert predict("x.npy") == 0  # which leaves the compiled code in numba's cache
    code = """if True:
        import sys
        from neuroevo.cli.main import main
        assert main(["predict", "inptu=x.npy"]) == main(["export", "output=a.c"]) == 2
        assert "torch" not in sys.modules
        assert main(["export", "run_dir=run", "output=a.c"]) == 0
        assert main(["predict", "run_dir=run", "input=x.npy", "output=out.csv"]) == 0
        print(*sys.modules)
    """
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    slow = {
        "pytorch_lightning",
        "hydra",
        "omegaconf",
        "torchvision",
        "sklearn",
        "scipy.linalg",
        "scipy.stats",
        "cma",
        "onnx",
        "PIL",
    }
    assert not loaded & slow
