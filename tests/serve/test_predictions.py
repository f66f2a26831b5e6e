"""The CSV file of answers, and the warning about drift."""

import numpy as np
import pytest
import torch
from scipy.stats import fisher_exact

from neuroevo import Cascade, Graph
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.group import Member
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import StageSpec
from neuroevo.data.featurizer import Featurizer
from neuroevo.data.layout import Field, Layout
from neuroevo.data.lengths import Lengths
from neuroevo.serve.inputs import InputBatch
from neuroevo.serve.predictions import range_warnings, smaller_tail, write_predictions


def test_an_array_gets_names_stages_and_margins_and_nan_no_answer(save_run, predict, written, capsys):
    save_run(fallback=True)
    assert predict(np.array([[1.1, 0], [-2, 0], [0.25, 0], [3, np.nan], [255, 0]])) == 0
    assert written() == ["0,up,0,1.1", "1,down,0,2.0", "2,down,1,7.0", "3,,1,", "4,down,1,7.0"]
    out, err = capsys.readouterr()
    assert out == "Wrote 5 rows to out.csv: 2 by stage 0, 2 by the fallback, 1 unanswered.\n"
    assert "2 of the rows held values far outside" in err


def test_texts_of_an_unusual_length_are_not_blamed_on_their_units(tmp_path):
    featurizer = Featurizer({}, {"x": (0, 100)}, [Lengths([("x", 1)], 2, 3, {"x": 0})])
    layout = Layout("tensor", (Field("x", "int64", (None,)),))
    cascade = Cascade(
        Signature(shape=(3,), classes=("a", "b"), n_outputs=2, layout=layout, featurizer=featurizer),
        Guard.behind_featurizer(torch.device("cpu")),
        [Member("net", Graph.from_edges(1, 2, [0], [1], [1.0], bias=[1.0, 0.0]))],
        [StageSpec("net", Combination((0,)), 0.5)],
        None,
    )

    def warnings_for(*rows):
        batch = InputBatch(range(len(rows)), torch.tensor(rows))
        return list(range_warnings(write_predictions(cascade, [batch], tmp_path / "out.csv")))

    usual, short, long, huge = [5, 6, 0, 0], [5, 0, 0, 0], [5, 6, 7, 8], [5, 999, 0, 0]
    assert warnings_for(usual) == []
    (warning,) = warnings_for(usual, short, long)
    assert warning.startswith("2 of the rows were shorter or longer") and "units" not in warning
    lengths, values = warnings_for(usual, short, huge)
    assert lengths.startswith("1 of the rows were shorter") and values.startswith("1 of the rows held values")


def test_regression_writes_values(save_run, predict, written):
    save_run(classes=())
    assert predict(np.array([[-0.1, 0], [np.inf, 0]])) == 0
    assert written() == ["0,-0.1,0,", "1,,1,"]


@pytest.mark.parametrize(
    ("share", "deferred", "rows", "warns"),
    [
        (0.02, 1, 1, False),
        (0.02, 30, 1000, False),
        (0.02, 100, 1000, True),
        (0.2, 20, 1000, True),
        (0.0, 5, 1000, False),  # none of 500 is quite likely at this rate
        (None, 1000, 1000, False),
    ],
)
def test_a_share_deferred_beyond_sampling_noise_is_reported(
    save_run, predict, share, deferred, rows, warns, capsys
):
    save_run(fallback=True, guarantee={"deferred_share": share, "calibration_samples": 500})
    assert predict(np.repeat([[0, 0], [1, 0]], [deferred, rows - deferred], axis=0)) == 0
    assert (f"{deferred / rows:.1%} of these rows went to the fallback" in capsys.readouterr().err) == warns


@pytest.mark.parametrize(
    "counts", [(3, 10, 20, 500), (0, 40, 90, 300), (7, 7, 9, 9), (900, 50_000, 200, 9000)]
)
def test_the_tail_is_fishers(counts):
    table = [[counts[0], counts[1] - counts[0]], [counts[2], counts[3] - counts[2]]]
    tails = [fisher_exact(table, side).pvalue for side in ("less", "greater")]
    assert smaller_tail(*counts) == pytest.approx(min(tails))
