import io
import subprocess
import sys

import pandas as pd
import pytest

from neuroevo.core.errors import InputError
from neuroevo.pipeline import flow, settings
from neuroevo.runs.history import CSV, EVENTS, HistoryLog, history_files

HISTORY = [
    {"part": "fallback", "step": 1, "validation_error": 0.25},
    {"part": "neat 1", "step": 1, "fitness": 0.5, "phase": "grow"},
    {"part": "neat 1", "step": 2, "fitness": 0.125, "phase": "prune"},
]


def test_the_csv_holds_every_row():
    files = history_files(HISTORY, "csv")
    assert list(files) == [CSV]
    pd.testing.assert_frame_equal(pd.read_csv(io.BytesIO(files[CSV])), pd.DataFrame(HISTORY), check_like=True)


def test_a_run_without_a_fallback_never_imports_lightning(tmp_path):
    code = (
        "import sys; from neuroevo.cli.main import main; assert not main(sys.argv[1:]); print(*sys.modules)"
    )
    tiny = ["search.generations=1", "search.population=4", "search.restarts=1", "tuner.cma_evaluations=0"]
    tiny += ["tuner.polish=1"]
    command = [sys.executable, "-c", code, "run", "task=wdbc", "device=cpu", *tiny, "run_dir=run"]
    loaded = subprocess.check_output(command, text=True, cwd=tmp_path).split()
    assert (tmp_path / "run" / CSV).exists() and not {"lightning_fabric", "pytorch_lightning"} & set(loaded)


def test_tensorboard_reads_the_events(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    (tmp_path / EVENTS).parent.mkdir()
    (tmp_path / EVENTS).write_bytes(history_files(HISTORY, "tensorboard")[EVENTS])
    events = reader.EventAccumulator(str((tmp_path / EVENTS).parent)).Reload()
    assert [(event.step, event.value) for event in events.Scalars("neat 1/fitness")] == [(1, 0.5), (2, 0.125)]


def test_the_files_grow_row_by_row_and_a_continued_run_doubles_none(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    for sitting in range(2):
        log = HistoryLog(tmp_path, "tensorboard")
        log(HISTORY[:1])
        for end in (2, 2, 3):
            log(HISTORY[1:end])
            assert (tmp_path / CSV).read_bytes() == history_files(HISTORY[:end], "csv")[CSV]
        events = reader.EventAccumulator(str((tmp_path / EVENTS).parent)).Reload()
        assert [event.step for event in events.Scalars("neat 1/fitness")] == [1, 2], sitting
        for name in (CSV, EVENTS):  # as a kill in the middle of a row leaves them
            (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-3])


def test_tensorboard_without_the_package_or_a_folder_is_refused_early(monkeypatch, blobs):
    monkeypatch.setattr("neuroevo.runs.history.find_spec", lambda _: None)
    with pytest.raises(InputError, match="pip install tensorboard"):
        settings.Settings(logger="tensorboard")
    monkeypatch.setattr("neuroevo.runs.history.find_spec", bool)
    with pytest.raises(InputError, match="Set run_dir"):
        flow.run(blobs(), settings.Settings(logger="tensorboard"))
