"""Identifiers that repeat keep their rows in one part of the split."""

import numpy as np
import pandas as pd
import pytest
from neuroevo.tasks import table
from sklearn import datasets

from neuroevo.data.splits import SplitSettings
from neuroevo.data.splitter import Splitter

PATIENT = np.arange(240) // 4


@pytest.fixture
def save(write):
    def save(name="table.csv", **columns):
        frame = pd.DataFrame(columns)
        frame = frame.assign(x=np.random.default_rng(len(name)).random(len(frame)), y=frame.index % 2)
        return write(frame.to_csv(index=False), name)

    return save


def partition(labels):
    return pd.factorize(np.asarray(labels))[0].tolist()


@pytest.mark.parametrize("settings", [{}, {"ignore": [0]}])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("patient_id", PATIENT),
        ("PATIENTID", PATIENT + 0.0),
        ("Subject", [f"S{n:02}" for n in PATIENT]),
        ("subject#", PATIENT),
        ("device_uuid", [f"{n * 7919:x}-a" for n in PATIENT]),
    ],
)
def test_an_identifier_that_repeats_groups_the_split(save, name, values, settings):
    task = table.load(save(**{name: values}), "y", **settings)
    parts = Splitter(task, SplitSettings()).parts(calibrate=True, test=True)
    patients = [set(PATIENT[part]) for part in parts]
    assert sum(map(len, patients)) == len(set.union(*patients)) == 60
    assert task.features == ("x",) and any("(60 groups)" in note for note in task.notes)


def test_several_identifiers_are_joined_where_groups_remain(save):
    rows = np.arange(240)
    path = save(id=rows, visit_id=rows // 2, patient_id=PATIENT, family_id=rows // 8, item_id=rows % 13)
    task = table.load(path, "y")
    assert partition(task.groups) == partition(rows // 8)
    assert any("'item_id' also repeats" in note for note in task.notes)
    assert partition(table.load(path, "y", group="visit_id").groups) == partition(rows // 2)


@pytest.mark.parametrize("gap", ["", "unknown"])
def test_a_row_without_an_identifier_is_its_own_group(save, gap):
    task = table.load(save(patient_id=[gap] * 4 + list(PATIENT[4:])), "y")
    assert partition(task.groups) == [0, 1, 2, 3, *(PATIENT[4:] + 3)]


def test_a_handful_of_values_is_a_category(save):
    task = table.load(save(store_id=PATIENT % 3), "y")
    assert task.groups is None and set(task.train.frame["store_id"]) == {"0", "1", "2"}


def test_a_kept_identifier_and_a_forecast_have_no_groups(save):
    path = save(batch_id=PATIENT)
    for task in (table.load(path, "y", keep=["batch_id"]), table.load(path, "x", "forecast")):
        assert task.groups is None and not any("groups" in note for note in task.notes)


@pytest.mark.parametrize("trained", [PATIENT, np.arange(60)])
def test_held_out_rows_of_a_training_patient_are_left_out(save, trained):
    held_out = save("held.csv", patient_id=[58, 70, 70, 59, 71, 72, 73, 74])
    task = table.load(save(patient_id=trained), "y", held_out=held_out)
    parts = Splitter(task, SplitSettings()).parts(calibrate=False, test=True)
    assert sorted(np.append(parts.validation, parts.test) - len(trained)) == [1, 2, 4, 5, 6, 7]
    assert "leaves out 2 held-out rows whose patient_id" in task.notes[-1]
    assert task.groups[len(trained) + 1] == task.groups[len(trained) + 2]


def test_files_that_each_number_their_rows_share_no_group(save):
    task = table.load(save(id=range(30)), "y", held_out=save("held.csv", id=range(10)))
    assert task.groups is None and len(task.held_out) == 10


def visits(seed=0, **columns):
    """Sixty patients with thirty similar rows each, in no order."""
    rng = np.random.default_rng(seed)
    patient = rng.permutation(1800) // 30
    frame = pd.DataFrame(rng.normal(size=(60, 4))[patient] + rng.normal(0, 0.2, (1800, 4)), columns=[*"abcd"])
    frame = frame.assign(noise=rng.random(1800), height=rng.integers(150, 200, 60)[patient], y=patient % 2)
    return patient, frame.assign(**{name: list(map(make, patient)) for name, make in columns.items()})


@pytest.mark.parametrize("ignored", [False, True])
@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("patient_nbr", lambda n: 10_000 + 37 * n),
        ("pid", int),
        ("person", int),
        ("device_id", int),
        ("Proband", int),
        ("email", "u{}@example.org".format),
        ("recording", "rec{}.wav".format),
    ],
)
def test_a_column_within_whose_values_the_rows_are_alike_groups_them(write, name, make, ignored):
    patient, frame = visits(**{name: make})
    task = table.load(write(frame.to_csv(index=False)), "y", ignore=[name] * ignored)
    assert partition(task.groups) == partition(patient)
    assert task.features == (*"abcd", "noise", "height")


@pytest.mark.parametrize(
    ("name", "values"),
    [("household", 7), ("person", 6), ("passenger_number", 9), ("user", 100), ("store_id", 12)],
)
def test_counts_and_a_few_stores_among_independent_rows_are_features(save, name, values):
    rng = np.random.default_rng(0)
    task = table.load(save(**{name: rng.integers(1, values + 1, 600)}, z=rng.random(600)), "y")
    assert task.groups is None and name in task.features


@pytest.mark.parametrize("noise", [0, 0.3, 5])
def test_a_measurement_that_the_features_follow_is_no_identifier(save, noise):
    rng = np.random.default_rng(0)
    size = rng.integers(0, 50, 900)
    followers = {name: size**power + rng.normal(0, noise, 900) for power, name in enumerate("abc", 1)}
    task = table.load(save(size=size, **followers), "y")
    assert task.groups is None and "size" in task.features


@pytest.mark.parametrize("name", ["digits", "breast_cancer"])
def test_real_measurements_group_nothing(write, name):
    frame = getattr(datasets, f"load_{name}")(as_frame=True).frame
    task = table.load(write(frame.to_csv(index=False)), "target", "classification")
    assert task.groups is None and len(task.features) == frame.shape[1] - 1
