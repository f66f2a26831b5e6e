"""Warnings about what a new table holds and the training table did not."""

from pathlib import Path

import pandas as pd
from neuroevo.tasks.table import load

from neuroevo.data.tables.encoding import TableEncoding
from neuroevo.data.tables.source import Source


def test_a_row_without_a_forecast_gets_its_cause(save_run, predict, written, capsys):
    Path("in.csv").write_text("y\n" + "".join(f"{row % 3}\n" for row in range(20)) + "NA\n")
    encoding = TableEncoding.fit(load("in.csv", "y", "forecast", lags=2).train.frame)
    save_run(classes=(), encoding=encoding)
    assert predict("in.csv") == 0
    assert written()[-2:] == ["19,1.0,0,", "20,,1,"]
    assert "1 of the rows got no forecast: 'y' has no value" in capsys.readouterr().err


def test_new_categories_new_gaps_and_absent_ids_are_reported(save_run, predict, capsys):
    frame = pd.DataFrame({"a": [0, 2.0, 1] * 2, "b": ["red", "blue", None] * 2})
    encoding = TableEncoding.fit(Source(names=("id", "a", "b"), identifier="id").attach(frame))
    save_run(shape=(4,), encoding=encoding)
    Path("in.csv").write_text("id,a,b\nx,1,RED\ny,2,\n")
    assert predict("in.csv") == 0
    assert capsys.readouterr().err == ""
    Path("in.csv").write_text("a,b\n1,rouge\n?,red\n2,bleu\n")
    assert predict("in.csv") == 0
    unseen, gaps, ids = capsys.readouterr().err.splitlines()
    assert "such as 'rouge', in 2 of the rows" in unseen and "1 in a." in gaps and "no column 'id'" in ids
