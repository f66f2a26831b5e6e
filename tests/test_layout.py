import ast
import subprocess
import sys
import tomllib
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    "core",
    "nets",
    "optim",
    "gp",
    "kernels",
    "data",
    "runtimes",
    "cascade",
    "bundle",
    "server",
    "train",
    "evolve",
    "control",
    "candidates",
    "backends",
    "compress",
    "serve",
    "measure",
    "runs",
    "report",
    "pipeline",
    "estimators",
    "cli",
    "__main__",
]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in ROOT.glob("neuroevo/**/*.py")
}


def imports_of(tree):
    """Wherever they stand: in a function, or under TYPE_CHECKING."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            named = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in named)


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("neuroevo/**/*.py")}
    assert set(listed) == found | {"neuroevo.conf", "neuroevo.tasks"}


def test_a_package_imports_only_those_before_it_and_only_the_cli_knows_hydra():
    for name in set(MODULES) - {"neuroevo"}:
        own = name.split(".")[1]
        for imported in imports_of(MODULES[name]):
            top, *inner = imported.split(".")
            assert own == "cli" or top not in ("hydra", "omegaconf"), name
            assert top != "neuroevo" or LAYERS.index(inner[0]) <= LAYERS.index(own), (name, imported)


def test_the_cascade_imports_no_particular_runtime():
    general = {
        "model",
        "registry",
        "cost",
        "chains",
        "latency",
        "model_timer",
        "timing",
        "replay",
        "functions",
        "relay",
    }
    for name, tree in MODULES.items():
        if name.startswith("neuroevo.cascade"):
            own = [one for one in imports_of(tree) if one.startswith("neuroevo.runtimes.")]
            assert {one.split(".")[2] for one in own} <= general, name


def test_no_modules_import_each_other_in_a_circle():
    TopologicalSorter({name: set(imports_of(tree)) for name, tree in MODULES.items()}).prepare()


def test_no_name_is_that_of_two_classes():
    names = Counter(
        node.name for tree in MODULES.values() for node in tree.body if type(node) is ast.ClassDef
    )
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize("folder", ["cascade", "table"])
def test_loading_and_serving_import_nothing_that_trains_or_searches(folder, tmp_path):
    code = """
import sys, numpy, neuroevo
from neuroevo.cli.main import main
numpy.save("x.npy", numpy.zeros((2, *neuroevo.load(sys.argv[1]).signature.shape)))
assert not main(["predict", f"run_dir={sys.argv[1]}", "input=x.npy", "output=y.csv"])
print(*sys.modules)
"""
    command = [sys.executable, "-c", code, ROOT / "tests/runs/format_1" / folder]
    loaded = subprocess.check_output(command, text=True, cwd=tmp_path).split()
    ours = ("train", "evolve", "optim", "candidates", "pipeline", "report")
    others = ("pytorch_lightning", "lightning_fabric", "hydra", "omegaconf", "cma", "matplotlib", "sklearn")
    assert not {*others, *(f"neuroevo.{name}" for name in ours)} & set(loaded)


def test_help_does_not_import_torch():
    code = (
        "import sys; from neuroevo.cli.main import main; main(['--help']); sys.exit('torch' in sys.modules)"
    )
    assert "neuroevo run" in subprocess.check_output([sys.executable, "-c", code], text=True)
