"""The benchmark scripts are not run by the tests, so this checks that they keep up with the package."""

import importlib.util
import runpy
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch

FOLDER = Path(__file__).parents[1] / "benchmarks"
SCRIPTS = sorted(path.stem for path in FOLDER.glob("*.py"))
WITHOUT_COMMAND_LINE = {
    "ars",
    "common",
    "neat_python",
    "kind_jobs",
    "openvino_rival",
    "plain_server",
    "poles",
    "queries",
}
# The modules of the `benchmark` extra that the scripts import.
PEERS = ("gplearn", "gplearn.fitness", "gplearn.genetic", "minionpy", "neat", "neat.activations", "neat.nn")


@pytest.fixture(autouse=True)
def as_if_run_from_the_folder(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    missing = [name for name in PEERS if not importlib.util.find_spec(name.partition(".")[0])]
    for name in missing:
        monkeypatch.setitem(sys.modules, name, MagicMock())
    yield
    for name in SCRIPTS:
        sys.modules.pop(name, None)


@pytest.mark.parametrize("name", sorted(set(SCRIPTS) - WITHOUT_COMMAND_LINE))
def test_a_script_imports_and_prints_its_help(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    with pytest.raises(SystemExit) as stopped:
        runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
    assert stopped.value.code == 0
    assert capsys.readouterr().out.startswith(f"usage: {name}.py")
