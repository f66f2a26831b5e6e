from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.model_selection import StratifiedKFold
from torch.utils.data import TensorDataset

from neuroevo import InputError
from neuroevo.data.splits import SplitSettings
from neuroevo.data.splitter import Splitter
from neuroevo.data.tables.dataset import TableDataset
from neuroevo.data.task import Task


def parts(task, **settings):
    return Splitter(task, SplitSettings(**settings)).parts(calibrate=True, test=True)


def test_parts_are_disjoint_complete_and_keep_the_class_shares(blobs):
    task = blobs(1000, shares=(0.7, 0.27, 0.03))
    found, y = parts(task, validation=100), task.train.tensors[1].numpy()
    assert sorted(np.concatenate(found)) == list(range(1000))
    assert [len(part) for part in found] == [500, 100, 200, 200]
    for part in found:
        assert np.abs(np.bincount(y[part]) - len(part) * np.array([0.7, 0.27, 0.03])).max() <= 1
    assert not np.array_equal(found.test, parts(task, seed=1).test)


def test_a_group_stays_in_one_part(blobs):
    groups = np.arange(1500) % 70
    found = parts(replace(blobs(), groups=groups))
    assert sum(len(set(groups[part])) for part in found) == 70
    calibration = Splitter(replace(blobs(), groups=groups), SplitSettings()).splits(found).calibration
    assert sorted(groups[calibration.ids[calibration.independent]]) == sorted(set(groups[found.calibration]))
    assert sum(map(len, found)) == 1500  # a large group weighs in with all its rows too


def test_a_series_is_split_in_time_order_with_gaps():
    task = Task(
        name="series", train=TensorDataset(torch.rand(100, 1), torch.rand(100)), kind="forecast", gap=2
    )
    splitter = Splitter(task, SplitSettings(validation=10, folds=3))
    train, validation, _, test = splitter.parts(calibrate=False, test=True)
    assert [(part[0], part[-1]) for part in (train, validation, test)] == [(0, 65), (68, 77), (80, 99)]
    for fold in splitter.folds():
        assert fold.train.max() + 2 < fold.validation.min() <= fold.validation.max() < fold.test.min() - 2


def test_folds_are_scikit_learns(blobs):
    task = blobs(300)
    expected = StratifiedKFold(5, shuffle=True, random_state=0).split(*task.train.tensors)
    for fold, (rest, test) in zip(Splitter(task, SplitSettings(folds=5)).folds(), expected, strict=True):
        assert (sorted([*fold.train, *fold.validation]), list(fold.test)) == (list(rest), list(test))


def test_a_table_is_imputed_from_its_training_rows_only():
    y = np.arange(100) % 2
    column = np.full(100, 1000.0)
    found = parts(
        Task(name="t", train=TensorDataset(torch.arange(100.0)[:, None], torch.tensor(y)), classes=("a", "b"))
    )
    column[found.train], column[found.test[0]] = np.resize([4.0, 5.0, 6.0], len(found.train)), np.nan
    task = Task(name="t", train=TableDataset(pd.DataFrame({"x": column}), y), classes=("a", "b"))
    assert Splitter(task, SplitSettings()).splits(found).test.x[0, 0] == 5


def test_bad_data_is_named(blobs):
    with pytest.raises(InputError, match=r"split\.calibration=5000 takes"):
        parts(blobs(), calibration=5000)
    with pytest.raises(InputError, match="same class"):
        parts(blobs(shares=(1,)))
    task = blobs()
    task.train.tensors[0][17, 2] = torch.nan
    with pytest.raises(InputError, match="Row 17 has a NaN"):
        Splitter(task, SplitSettings()).splits(parts(task))


@pytest.mark.parametrize(
    ("own_test", "settings", "sizes"),
    [
        (False, {}, [300, 150, 200, 200]),
        (False, {"calibration": 480}, [300, 30, 480, 40]),
        (False, {"validation": 10, "calibration": 20, "test": 30}, [300, 10, 20, 30]),
        (True, {"validation": 0.05}, [300, 110, 440, 60]),
    ],
)
def test_held_out_rows_give_every_part_but_the_training_one(blobs, own_test, settings, sizes):
    held_out = TensorDataset(10 + torch.arange(550.0)[:, None].expand(-1, 8), torch.arange(550) % 3)
    task = replace(blobs(300), held_out=held_out, test=blobs(60).train if own_test else None)
    splits = Splitter(task, SplitSettings(**settings)).splits(parts(task, **settings))
    found = [splits.train, splits.validation, splits.calibration, splits.test]
    assert list(map(len, found)) == sizes and torch.equal(splits.train.x, task.train.tensors[0])
    held = found[1 : 3 if own_test else 4]
    assert len({row for part in held for row in part.ids}) == sum(map(len, held))
    for part in held:
        assert (part.x[:, 0] - 10).tolist() == part.ids.tolist()
        assert part.y.tolist() == (part.ids % 3).tolist()


def test_held_out_and_test_rows_are_checked_too(blobs):
    task, spoilt = replace(blobs(), held_out=blobs(90).train), blobs(90).train
    with pytest.raises(InputError, match=r"90 held-out rows are too few for split\.calibration=90"):
        parts(task, calibration=90)
    with pytest.raises(InputError, match=r"split\.folds"):
        parts(task, folds=3)
    spoilt.tensors[0][4, 0] = torch.inf
    for part, name in {"held_out": "Held-out", "test": "Test"}.items():
        bad = replace(task, **{part: spoilt})
        with pytest.raises(InputError, match=f"{name} row 4 has a NaN"):
            Splitter(bad, SplitSettings()).splits(parts(bad))


def test_a_class_of_one_row_is_trained_on(blobs):
    task = blobs(200, shares=(0.5, 0.495, 0.005))
    assert (task.train.tensors[1][parts(task).train] == 2).sum() == 1
