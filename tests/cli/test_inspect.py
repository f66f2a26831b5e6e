import subprocess
import sys

import pytest

from neuroevo.cli.main import main


@pytest.fixture
def shop(tmp_path):
    rows = [f"{n};{n % 50},5;{'north' if n % 2 else '?'};{'no' if n % 4 else 'yes'}" for n in range(100)]
    (path := tmp_path / "données (1).csv").write_text("\n".join(["id;price;shop;sold", *rows]))
    return ["inspect", "task=table", f"task.path={path}", "task.target=sold"]


def lines(capsys):
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_a_table(shop, capsys):
    assert main(shop) == 0
    printed = lines(capsys)
    assert {"train validation test", "Rows 64 16 20", "no 47 13 15", "yes 17 3 5"} <= set(printed)
    for start in (
        "Note: Left out column 'id'",
        "données (1): classification, 100 rows",
        "price number 0 0.5 to 49.5",
        "shop category 50 north",
        "50 of the 100 rows repeat the input of another",
    ):
        assert any(line.startswith(start) for line in printed), start


def test_a_cross_validated_regression(shop, capsys):
    assert main([*shop, "task.target=price", "task.kind=regression", "split.folds=4"]) == 0
    assert {"target max 49.5 49.5", "Tested by cross-validation: 4 folds of 25 to 25 rows."} <= set(
        lines(capsys)
    )


def test_whether_the_budget_can_be_certified(capsys):
    assert main(["inspect"]) == 0
    # No harm in 359 rows has a chance of 0.05 at a rate of 1 - 0.05^(1/359) = 0.00831.
    assert "can be certified: 348 calibration rows allow as little as 0.0086" in lines(capsys)[-1]
    assert main(["inspect", "max_added_error=0.005"]) == 0
    assert "needs 598 calibration rows, not 348" in lines(capsys)[-1]


def test_a_table_needs_none_of_the_slow_imports(shop):
    slow = {"sklearn", "torchvision", "pytorch_lightning", "cma", "onnx"}
    code = f"import sys, neuroevo.cli.main as m; m.main(sys.argv[1:]); print(set(sys.modules) & {slow})"
    printed = subprocess.check_output([sys.executable, "-c", code, *shop], text=True)
    assert printed.splitlines()[-2:] == ["Nothing is certified, as fallback=none.", "set()"]
