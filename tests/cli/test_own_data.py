"""Datasets and task files in the user's working folder."""

import sys
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

import neuroevo
from neuroevo.cli.config import composed, task_of
from neuroevo.cli.main import main
from neuroevo.cli.overrides import quoted

MODULE = """
from pathlib import Path

class Parts:
    def __init__(self, root, start=0, note=None):
        self.rows, self.start = int((Path(root) / "count").read_text()), start
    def __len__(self):
        return self.rows
    def __getitem__(self, row):
        return [row % 2, self.start + row / 100], (3, 7)[row % 2]
"""
TORCH = ["task=torch", "task.dataset._target_=my_parts.Parts"]


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "my_parts", raising=False)
    save("my_parts.py", MODULE)
    save("parts/count", "10")
    save("t.csv", "x,y\n1,a\n3,b\n2,a\n")


def save(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")


@pytest.mark.parametrize("root", ["données (1), it's", "epoch=3", "2024", "a,b", "~/parts"])
def test_a_datasets_path_is_taken_as_typed(root, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save(Path(root, "count").expanduser(), "4")
    task = task_of(composed([*TORCH, f"+task.dataset.root={root}", "task.dataset.note=é (2)"]))
    assert (task.name, task.classes, len(task.train), task.test) == ("Parts", ("3", "7"), 4, None)


def test_other_parts_inherit_the_dataset_unless_they_have_a_target():
    save("more/count", "6")
    arguments = [*TORCH, "+task.dataset.root=parts", "+task.dataset.start=1", "+task.test.start=5"]
    task = task_of(composed([*arguments, "task.held_out={_target_:my_parts.Parts,root:more}"]))
    found = [(len(part), part.tensors[0][0, 1]) for part in (task.train, task.test, task.held_out)]
    assert found == [(10, 1), (10, 5), (6, 0)]


@pytest.mark.parametrize(
    ("name", "option", "text"),
    [
        ("conf/task/mine.yaml", "mine", "defaults: [table, _self_]\ntask: {path: t.csv, target: y}"),
        ("my tâche.yaml", "my tâche.yaml", "defaults: [table, _self_]\npath: t.csv\ntarget: y"),
        ("mnist.yml", "mnist.yml", "_target_: neuroevo.tasks.table.load\npath: t.csv\ntarget: y"),
    ],
)
def test_a_task_file(name, option, text):
    save(name, text)
    assert task_of(composed([f"task={option}"])).train.frame["x"].tolist() == [1, 3, 2]


def test_a_task_file_sets_other_settings_and_the_command_line_wins():
    save("mine.yaml", "defaults: [table, _self_]\ntask: {path: t.csv, target: x}\nseed: 4\nconfidence: 0.9")
    config = composed(["task=mine.yaml", "task.target=y", "seed=5"])
    assert (config.task.target, config.seed, config.confidence, config.fallback.kind) == ("y", 5, 0.9, "none")


@pytest.mark.parametrize("typed", ["[âge (ans), 2]", "['âge (ans)',2]"])
def test_names_in_a_list_are_taken_as_typed(typed):
    save("t.csv", "x,âge (ans),z,y\n1,5,4,a\n3,7,1,b\n2,4,9,a\n")
    task = task_of(composed(["task=table", "task.path=t.csv", "task.target=y", f"task.ignore={typed}"]))
    assert task.features == ("x",)


def test_a_run_notes_duplicates_and_a_fallback_that_only_guesses(quick, capsys):
    save("t.csv", "x,y\n" + "1,a\n1,b\n3,a\n3,b\n" * 5)
    arguments = "task=table task.path=t.csv task.target=y fallback=mlp certify=false tuner.polish=1"
    assert main(["run", *quick, *arguments.split(), "tuner.cma_evaluations=0"]) == 0
    printed = capsys.readouterr().err
    assert "18 of the 20 rows repeat the input of another. The inputs take so few values" in printed
    assert "Note: The fallback is no better than chance" in printed


def test_a_shadowed_name_is_refused_in_any_config_folder():
    save("other/task/wdbc.yaml", "defaults: [table]")
    with pytest.raises(neuroevo.InputError, match="Rename it, or write task=other/task/wdbc"):
        quoted(["-m", "--config-dir", "other", "task=digits,wdbc"], sweep=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["task=torch"], "task.dataset._target_ has no value"),
        (["task=torch", "task.dataset._target_=nowhere.Parts"], "No module named 'nowhere'"),
        (["task=torch", "task.dataset._target_=my_parts.Prats"], "Cannot import my_parts.Prats"),
        (["task=torch", "task.dataset._target_=faulty.Parts"], "division by zero (faulty.py, line 1)"),
        (TORCH, "missing 1 required positional argument: 'root'"),
        ([*TORCH, "+task.dataset.roots=parts"], "unexpected keyword argument 'roots'"),
        ([*TORCH, "+task.dataset.root=none"], "'none/count' (my_parts.py, line 6)"),
        ([*TORCH, "+task.dataset.root=parts", "task.held_out=parts"], "task.held_out._target_="),
        ([*TORCH, "+task.dataset.root=parts", "task.size=8"], "apply to PIL images"),
        (["task=torch", "task.dataset._target_=builtins.object"], "must be a Dataset"),
        (["task=image_folder", "task.path=none"], "no folder none"),
        (["task=mnist"], "has the name of a built-in task"),
        (["task=none.yaml"], "Cannot read the task in none.yaml"),
        (["task=conf/task/mnist.yaml"], "must return a Task"),
        (["-m"], "belongs to run"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message, capsys):
    save("faulty.py", "1 / 0")
    save("conf/task/mnist.yaml", "_target_: my_parts.Parts\nroot: parts")
    assert main(["inspect", *arguments]) == 2
    printed = capsys.readouterr().err
    assert message in printed and printed.count("\n") == 1


def test_ten_images_train_and_are_reported_by_file_name(quick):
    for number in range(10):
        (folder := Path("photos", ("dark", "light")[number % 2])).mkdir(parents=True, exist_ok=True)
        Image.new("L", (8 + number, 9), 200 * (number % 2) + number).save(folder / f"{number}.png")
    arguments = ["task=image_folder", "task.path=photos", "fallback=none", "keep_rows=true", "run_dir=run"]
    assert main(["run", *quick, "tuner.polish=2", "tuner.cma_evaluations=0", *arguments]) == 0
    rows = pd.read_csv("run/test_results.csv")
    assert [name.split("/")[0] for name in rows["id"]] == rows["target"].tolist() == ["dark", "light"]
    assert neuroevo.load("run").classes == ("dark", "light")
