import numpy as np
import torch

from neuroevo.data.duplicates import copied_share, count_duplicates, duplicates_note
from neuroevo.data.rows import Rows
from neuroevo.data.splits import Splits


def splits(*parts):
    rows = (Rows(torch.tensor(x).float()[:, None], torch.zeros(len(x)), np.arange(len(x))) for x in parts)
    return Splits(None, *rows)


def test_only_repeats_of_an_earlier_part_count():
    found = splits([0.0, 1, 1], [-0.0, 5, 5], [], [5, 1, 1, 7])
    assert count_duplicates(found) == {"validation": 1, "calibration": 0, "test": 3}
    assert "1 of 3 validation rows, 3 of 4 test rows" in duplicates_note(found)
    assert duplicates_note(splits([1, 1], [2], [3], [4, 4])) is None


def test_rows_that_repeat_by_nature_are_not_copies():
    assert copied_share(splits([1, 2, 3, 4], [1, 2], [3, 9], [])) == 0.75
    assert copied_share(splits([0, 1, 0, 1], [1, 0], [0, 0], [])) < 0.1


def test_oversampled_training_rows_do_not_hide_copies():
    rows = list(range(200))
    assert copied_share(splits(rows * 3, rows[:100], rows[100:], [])) > 0.95
