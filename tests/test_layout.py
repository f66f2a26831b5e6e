import ast
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = [
    *(
        "errors",
        "targets",
        "seeds",
        "torch_state",
        "progress",
        "files",
        "checkpoints",
        "torchrun",
        "ranks",
        "joining",
        "nets",
        "optim",
        "gp",
        "data",
        "evolve",
        "ensemble",
        "baselines",
    ),
    *("cascade", "measure", "runs", "settings", "steps", "pipeline", "api", "estimators", "cli", "__main__"),
]


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("neuroevo/**/*.py")}
    assert set(listed) == found | {"neuroevo.conf", "neuroevo.tasks"}


def test_a_package_imports_only_those_before_it_and_only_the_cli_knows_hydra():
    for path in set(ROOT.glob("neuroevo/**/*.py")) - {ROOT / "neuroevo/__init__.py"}:
        own = Path(path.relative_to(ROOT).parts[1]).stem
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ImportFrom):
                top, *inner = node.module.split(".")
                assert own == "cli" or top not in ("hydra", "omegaconf"), path
                if top == "neuroevo":
                    assert LAYERS.index(inner[0] if inner else node.names[0].name) <= LAYERS.index(own), path


def test_help_does_not_import_torch():
    code = (
        "import sys; from neuroevo.cli.main import main; main(['--help']); sys.exit('torch' in sys.modules)"
    )
    assert "neuroevo run" in subprocess.check_output([sys.executable, "-c", code], text=True)
