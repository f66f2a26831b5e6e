"""Reading inputs for a user's own model."""

import random

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, SubsetRandomSampler, TensorDataset

from neuroevo import InputError
from neuroevo.data.datasets import task_from_datasets
from neuroevo.data.log import Log, collated
from neuroevo.data.rows import stack
from neuroevo.data.task import Purpose

LOG, LABELLED = Purpose(own_model=True, is_log=True), Purpose(own_model=True)
X = torch.arange(120.0).view(20, 2, 3)
TOKENS = [torch.arange(row, row + 2 + row % 5) + 1 for row in range(20)]
Y = [row % 3 for row in range(20)]
PADDED, LENGTHS = pad_sequence(TOKENS, batch_first=True), torch.tensor(list(map(len, TOKENS)))


def read(data, purpose=LOG, **options):
    """All rows as one batch, and their labels by name."""
    task = task_from_datasets(data, purpose=purpose, **options)
    x, y = stack(task.train)
    return collated(x), [task.classes[one] for one in y] if task.labelled else None


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)  # of dtypes and keys too


class Stream(IterableDataset):
    def __iter__(self):
        buffer = torch.empty(2, 3)
        return (buffer.copy_(row) for row in X)


@pytest.mark.parametrize("gigabytes", [None, 1e-7])
@pytest.mark.parametrize(
    "make",
    [
        lambda: X,
        X.numpy,
        lambda: list(X),
        X.tolist,
        lambda: TensorDataset(X),
        Stream,
        lambda: iter(X),
        lambda: DataLoader(TensorDataset(X), 4, shuffle=True),
    ],
)
def test_unlabelled_rows_come_in_many_containers(make, gigabytes):
    x, labels = read(make(), max_gigabytes=gigabytes)
    same(x, X)
    assert labels is None


@pytest.mark.parametrize("dtype", [np.int64, np.uint8, np.float64, np.float16])
def test_a_mapped_array_keeps_its_dtype(dtype, tmp_path):
    np.save(tmp_path / "x.npy", expected := X.numpy().astype(dtype))
    same(read(np.load(tmp_path / "x.npy", mmap_mode="r"))[0], torch.from_numpy(expected))


def test_a_loader_gives_the_rows_of_its_sampler():
    same(read(DataLoader(X, sampler=SubsetRandomSampler([3, 7])))[0], X[[3, 7]])


@pytest.mark.parametrize("purpose", [LOG, LABELLED])
def test_several_tensors_are_collated_without_their_labels(purpose):
    named, labels = {"ids": PADDED, "mask": PADDED > 0}, list(map(str, Y))
    rows = [{name: one[row] for name, one in named.items()} for row in range(20)]
    for data, expected in [
        (list(zip(rows, Y, strict=True)), named),
        ([row | {"labels": y} for row, y in zip(rows, Y, strict=True)], named),
        (named | {"label": Y}, named),
        (TensorDataset(*named.values(), torch.tensor(Y)), tuple(named.values())),
    ]:
        x, found = read(data, purpose)
        same(x, expected)
        assert found == labels


def padded(items):
    return pad_sequence([item[0] for item in items], batch_first=True)


def lengths(items):
    return torch.tensor([len(item[0]) for item in items])


def labels_of(items):
    return torch.tensor([item[1] for item in items])


@pytest.mark.parametrize(
    ("collate_fn", "expected"),
    [
        (padded, PADDED),
        (lambda items: (padded(items), labels_of(items)), PADDED),
        (lambda items: [padded(items), lengths(items), labels_of(items)], (PADDED, LENGTHS)),
        (lambda items: (padded(items), lengths(items)), (PADDED, LENGTHS)),
        (lambda items: ({"ids": padded(items)}, labels_of(items).tolist()), {"ids": PADDED}),
        (lambda items: {"ids": padded(items), "labels": labels_of(items)}, {"ids": PADDED}),
    ],
)
def test_a_collate_fn_may_return_the_labels_too(collate_fn, expected):
    x, labels = read(DataLoader(list(zip(TOKENS, Y, strict=True)), collate_fn=collate_fn))
    same(x, expected)
    assert labels == list(map(str, Y))


def test_lengths_that_the_items_bring_are_still_an_input():
    items = list(zip(TOKENS, LENGTHS, strict=True))
    same(read(items, collate_fn=lambda items: (padded(items), labels_of(items)))[0], (PADDED, LENGTHS))


def test_a_collate_fn_may_number_the_labels_and_change_its_items():
    def collate_fn(items):
        y = [("no", "yes").index(item.pop("label")) for item in items]
        return pad_sequence([torch.tensor(list(item["text"].encode())) for item in items], True), y

    x, labels = read([{"text": "ab", "label": "yes"}, {"text": "c", "label": "no"}], collate_fn=collate_fn)
    assert (x.tolist(), labels) == ([[97, 98], [99, 0]], ["1", "0"])


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (TOKENS, {}, r"Row 1 .* shape \[3\], but others have \[2\]. Give a collate_fn"),
        (["a", "b"], {}, "is text. Give a collate_fn"),
        (TOKENS, {"collate_fn": lambda rows: pad_sequence(sorted(rows, key=len), True)}, "sorts its batch"),
        (TOKENS, {"collate_fn": pad_sequence}, "batch_first=True"),
        (TOKENS, {"collate_fn": lambda rows: rows.x}, "collate_fn failed with AttributeError"),
        (X, {"purpose": LABELLED}, "max_disagreement"),
        (X, {"purpose": Purpose()}, "max_disagreement"),
        (X.double().log(), {}, "Row 0 has a NaN or infinite"),
    ],
)
def test_what_cannot_work_is_refused(data, options, message):
    with pytest.raises(InputError, match=message):
        read(data, **options)


@pytest.mark.parametrize(
    ("labels", "used"),
    [([1] * 20, True), (range(20), True), ([0.5] * 20, False), ([None, *Y[1:]], False)],
)
def test_no_labels_refuse_a_log(labels, used):
    task = task_from_datasets(list(zip(X, labels, strict=True)), [(-X[1], 77)], purpose=LOG)
    assert task.labelled == used == (not task.notes)


class Made(Dataset):
    def __init__(self, noise):
        self.noise = noise

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return X[row] + self.noise(), Y[row]


@pytest.mark.parametrize(
    "noise",
    [lambda: torch.rand(1), random.random, np.random.default_rng(0).random, lambda: random.random() < 0.02],
)
def test_past_the_memory_limit_a_random_row_stays_one_input_and_no_file_shows(noise, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    log = task_from_datasets(Made(noise), purpose=LABELLED, max_gigabytes=2e-7).train.tensors[0]
    assert isinstance(log, Log) and log.layout.is_plain and len(log) == 20
    first = collated(log)
    assert all(torch.equal(collated(log), first) for _ in range(10)) and not any(tmp_path.iterdir())


def test_past_the_memory_limit_rows_that_repeat_are_read_again_and_must_not_change():
    data = Made(lambda: 0)
    log = task_from_datasets(data, purpose=LOG, max_gigabytes=2e-7).train.tensors[0]
    same(collated(log), X)
    data.noise = lambda: 1
    with pytest.raises(InputError, match="has changed since it was first read"):
        collated(log)
