from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import TensorDataset

from neuroevo import InputError
from neuroevo.data.duplicates import Duplicates
from neuroevo.data.splits import Parts, SplitSettings
from neuroevo.data.splitter import Splitter
from neuroevo.data.tables.dataset import TableDataset
from neuroevo.data.task import Task


def dataset(x):
    x = torch.as_tensor(np.array(x), dtype=torch.float32)
    return TensorDataset(x, (x.sum(1) > x.sum(1).median()).long())


def split(train, calibrate=True, **others):
    others = {name: rows if name == "groups" else dataset(rows) for name, rows in others.items()}
    splitter = Splitter(Task(name="t", train=dataset(train), classes=("a", "b"), **others), SplitSettings())
    return splitter.splits(splitter.parts(calibrate=calibrate, test=True))


def shared_inputs(splits):
    inputs = [set(map(tuple, getattr(splits, name).x.tolist())) for name in Parts._fields]
    return sum(len(a & b) for a, b in combinations(inputs, 2))


def normal(rows, seed=0):
    return np.random.default_rng(seed).normal(size=(rows, 4))


def discrete(rows, seed=0, features=6):
    return np.random.default_rng(seed).integers(4, size=(rows, features))


def test_duplicates_are_found_across_sources_and_signs_of_zero():
    found = Duplicates.among([torch.tensor([[0.0], [1], [1]]), torch.tensor([[-0.0], [5], [1]])])
    assert found.first.tolist() == [0, 1, 1, 0, 4, 1]


@pytest.mark.parametrize("calibrate", [True, False])
@pytest.mark.parametrize("rows", [normal(150), discrete(150), normal(150)[:, :1], normal(25)])
def test_an_oversampled_file_has_each_input_in_one_part(rows, calibrate):
    splits = split(np.tile(rows, (16, 1)), calibrate)
    assert shared_inputs(splits) == 0 and "No input appears in two parts" in splits.notes[0]
    assert len(splits.test.independent) == pytest.approx(0.2 * len(rows), abs=1)


def test_a_tables_duplicates_stay_in_one_fold_even_with_gaps():
    frame = pd.DataFrame(normal(60)).assign(kind=["x", None] * 30).mask(lambda f: f == f.iloc[0, 0])
    task = Task(name="t", train=TableDataset(pd.concat([frame] * 5), np.arange(300) % 2), classes=("a", "b"))
    for fold in Splitter(task, SplitSettings(folds=3)).folds():
        assert sum(len(set(part % 60)) for part in fold) == 60


@pytest.mark.parametrize("cases", [list(product([0, 1], repeat=3)), np.eye(6)])
def test_a_model_on_its_own_learns_every_case_of_inputs_that_repeat_by_nature(cases):
    splits = split(np.tile(cases, (50, 1)) * np.arange(1, len(cases[0]) + 1), calibrate=False)
    assert len(splits.train.x.unique(dim=0)) == len(cases) and "so few values" in splits.notes[0]


def test_one_input_in_most_rows_does_not_fill_a_part():
    splits = split(np.concatenate([normal(500), np.zeros((2000, 4))]))
    assert [len(getattr(splits, name).independent) for name in Parts._fields[1:]] == [75, 100, 100]


@pytest.mark.parametrize("part", ["held_out", "test"])
def test_duplicates_of_training_rows_are_left_out_or_if_most_refused(part):
    splits = split(normal(300), **{part: np.concatenate([normal(300)[:40], normal(200, seed=1)])})
    assert shared_inputs(splits) == 0 and "Left out 40 of the 240" in splits.notes[1]
    for train in (normal(300), np.tile(normal(300), (3, 1)), discrete(300)):
        with pytest.raises(InputError, match=r"100% of the .* rows are duplicates"):
            split(train, **{part: train[:200]})


def test_an_oversampled_file_that_the_user_cut_in_two_is_refused():
    rows = np.random.default_rng(0).permutation(np.tile(normal(150), (16, 1)))
    with pytest.raises(InputError, match="near-duplicates of training rows"):
        split(rows[:1200], held_out=rows[1200:])


def test_held_out_rows_that_meet_training_rows_by_chance_are_kept():
    splits = split(discrete(5000), held_out=discrete(2000, seed=1))
    parts = (splits.validation, splits.calibration, splits.test, splits.repeats)
    assert len({row for part in parts for row in part.ids}) == 2000
    assert len(splits.repeats) < 200 < 400 < len(splits.validation)


def test_a_duplicate_under_another_groups_name_is_left_out():
    rows = np.concatenate([normal(900), normal(900)[:100]])
    assert shared_inputs(split(rows, groups=np.arange(1000) // 5)) == 0


def test_held_out_rows_of_a_training_group_are_left_out():
    splits = split(normal(300), held_out=normal(300, 1), groups=np.r_[np.arange(300), 250 + np.arange(300)])
    assert min(getattr(splits, name).ids.min() for name in Parts._fields[1:]) == 50


def test_a_series_keeps_its_repeats():
    task = Task(name="t", train=TensorDataset(torch.ones(100, 1), torch.rand(100)), kind="forecast")
    splitter = Splitter(task, SplitSettings())
    splits = splitter.splits(splitter.parts(calibrate=False, test=True))
    assert len(splits.test.independent) == 20 and not splits.notes
