"""An interrupted run goes on, and ends with the model of an unbroken one."""

import errno
import os
import signal
import sys
import time

import pandas as pd
import pytest
import torch

from neuroevo.cli.main import main
from neuroevo.core import checkpoints


@pytest.fixture(scope="module")
def command(quick):
    return ["run", *quick, "tuner.polish=2", "tuner.cma_evaluations=32", "tuner.steps=5"]


def outcome(folder):
    return [(folder / name).read_bytes() for name in ("model.json", "history.csv", "test_results.csv")]


@pytest.fixture(scope="module")
def unbroken(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert main([*command, f"run_dir={folder}"]) == 0
    return folder


def fail_on(monkeypatch, name, count, error):
    """Raise `error` instead of the `count`th write of a checkpoint, and list all that were written."""
    write, written = checkpoints.write_whole, []

    def failing(path, content):
        if path.stem == name and written.count(name) + 1 == count and error:
            raise error
        written.append(path.stem)
        write(path, content)

    monkeypatch.setattr(checkpoints, "write_whole", failing)
    return written


def test_ctrl_c_and_a_full_disk_lose_at_most_one_step(command, unbroken, tmp_path, capsys):
    command, steps = [*command, f"run_dir={tmp_path}"], []
    rows = [{"fallback": 3}, {"fallback": 6, "neat 1": 3, "neat 2": 1}]
    stops = [("fallback", 4, KeyboardInterrupt(), 130), ("search2", 2, OSError(errno.ENOSPC, "No space"), 2)]
    for name, count, error, status in [*stops, ("", 0, None, 0)]:
        with pytest.MonkeyPatch.context() as patch:
            written = fail_on(patch, name, count, error)
            assert main(command) == status
        steps += written
        so_far = pd.read_csv(tmp_path / "history.csv").groupby("part").size().to_dict()
        assert not status or so_far == rows.pop(0)
        assert (tmp_path / "report.json").exists() != bool(status)
        assert (f"To continue: neuroevo {' '.join(command)}" in capsys.readouterr().err) == bool(status)
    assert outcome(tmp_path) == outcome(unbroken)
    # A search saves after 3 generations, after 4 pruning steps, and at its end.
    assert [steps.count(name) for name in ("fallback", "search1", "search2")] == [6, 8, 8]
    assert not (tmp_path / "unfinished").exists()


def as_a_process(command):
    torch.set_num_threads(1)
    sys.exit(main(command))


@pytest.mark.parametrize(("stop", "after"), [(signal.SIGKILL, "search1"), (signal.SIGTERM, "fallback")])
def test_a_killed_process_leaves_a_run_that_continues(command, unbroken, tmp_path, stop, after, forkserver):
    command = [*command, f"run_dir={tmp_path}"]
    process = forkserver.Process(target=as_a_process, args=(command,))
    process.start()
    while process.is_alive() and not (tmp_path / "unfinished" / f"{after}.safetensors").exists():
        time.sleep(0.005)
    assert process.is_alive()
    os.kill(process.pid, stop)
    process.join()
    assert process.exitcode != 0
    assert main(command) == 0
    assert outcome(tmp_path) == outcome(unbroken)


def test_other_settings_or_data_are_refused_and_the_progress_stays(quick, tmp_path, monkeypatch, capsys):
    table, folder = tmp_path / "table.csv", tmp_path / "run"
    table.write_text("u,y\n" + "".join(f"{row % 7},{'ab'[row % 7 > 3]}\n" for row in range(60)))
    command = ["run", *quick, "task=table", f"task.path={table}", "task.target=y", f"run_dir={folder}"]
    fail_on(monkeypatch, "search1", 2, KeyboardInterrupt())
    assert main(command) == 130
    before = {path: path.read_bytes() for path in folder.rglob("*.*")}

    assert main([*command, "seed=5"]) == 2
    assert "seed was 0, and is now 5" in capsys.readouterr().err
    table.write_text(table.read_text().replace("6,", "9,"))
    assert main(command) == 2
    assert "has changed" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in folder.rglob("*.*")} == before


def test_a_fallback_is_reused_on_the_same_training_rows_only(command, unbroken, tmp_path, capsys):
    again = [*command, f"fallback.reuse={unbroken}"]
    assert main([*again, f"run_dir={tmp_path / 'second'}"]) == 0
    model, history, _ = outcome(tmp_path / "second")
    assert model == outcome(unbroken)[0] and b"fallback," not in history
    assert main([*again, "split.seed=1", f"run_dir={tmp_path / 'third'}"]) == 2
    assert "trained on other rows" in capsys.readouterr().err
    assert not (tmp_path / "third").exists()
