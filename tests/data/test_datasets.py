import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset

from neuroevo import InputError
from neuroevo.data.datasets import task_from_datasets


class Pairs(list):
    """Row i has the input [i, i], and counts how often it is read."""

    def __init__(self, labels, **attributes):
        super().__init__((np.full(2, row), label) for row, label in enumerate(labels))
        self.reads = 0
        vars(self).update(attributes)

    def __getitem__(self, row):
        self.reads += 1
        return super().__getitem__(row)


def names(task, dataset):
    return [task.classes[label] for label in dataset.tensors[1]]


@pytest.mark.parametrize(
    ("labels", "classes", "y"),
    [
        ([10, -1, 2, 10], ("-1", "2", "10"), [2, 0, 1, 2]),
        (["dog", "cat", np.str_("dog")], ("cat", "dog"), [1, 0, 1]),
        ([torch.tensor([7]), np.int8(3)], ("3", "7"), [1, 0]),
        ([True, False], ("0", "1"), [1, 0]),
    ],
)
def test_labels_become_indices(labels, classes, y):
    task = task_from_datasets(Pairs(labels))
    assert (task.classes, task.train.tensors[1].tolist(), task.plain_images) == (classes, y, False)


def test_classes_are_matched_by_name_and_keep_their_order():
    train = Subset(Pairs([0, 1, 2, 0], classes=["c", "a", "b"]), [2, 1, 0])
    test = ConcatDataset([Pairs([0, 1], classes=["b", "c"]), Pairs([0], classes=["a"])])
    task = task_from_datasets(train, test, Pairs([1, 2]))
    assert task.classes == ("c", "a", "b")
    assert [names(task, part) for part in (task.train, task.test, task.held_out)] == [
        list(letters) for letters in ("bac", "bca", "ab")
    ]


def test_names_that_do_not_describe_the_labels_are_not_used():
    assert task_from_datasets(Pairs([3, 7], classes=[7, 3])).classes == ("7", "3")
    assert task_from_datasets(Pairs([1, 2], classes=["a", "b"])).classes == ("1", "2")
    assert task_from_datasets(Pairs([0, 1], classes=list("abc"), target_transform=bool)).classes == ("0", "1")


def test_floats_are_a_quantity_unless_told_otherwise():
    task = task_from_datasets(Pairs([0.0, 1.0, 1.0]))
    assert task.kind == "regression" and "task.kind=classification" in task.notes[0]
    assert task_from_datasets(Pairs([0.0, 1.0]), kind="classification").classes == ("0", "1")
    assert task_from_datasets(Pairs([5, 9]), kind="regression").train.tensors[1].tolist() == [5.0, 9.0]


def test_images_of_mixed_sizes_and_modes_get_one_shape():
    green = np.full((6, 8, 3), (0, 255, 0), dtype=np.uint8)
    rows = [(Image.new("L", (4, 4), 51), 0), (Image.new("RGB", (20, 9), "red"), 1), (green, 1)]
    task = task_from_datasets(rows)
    expected = torch.tensor([[0.2, 0.2, 0.2], [1, 0, 0], [0, 1, 0]])[..., None, None].expand(3, 3, 6, 8)
    torch.testing.assert_close(task.train.tensors[0], expected)
    assert task.plain_images


@pytest.mark.parametrize("listed", [True, False])
def test_a_large_dataset_is_sampled_by_class(listed):
    labels = [0] * 900 + [1] * 100
    data, test = Pairs(labels, targets=labels if listed else None), Pairs([0, 1] * 10)
    task = task_from_datasets(data, test, max_gigabytes=120.5 * 8e-9)
    x, y = task.train.tensors
    assert y.bincount().tolist() == [90, 10] and len(task.test) == 20
    assert x[:, 0].tolist() == task.ids.tolist()
    assert "100 of the 1,000 rows" in task.notes[0]
    assert (data.reads < 140) == listed
    again, other = (task_from_datasets(data, test, max_gigabytes=120.5 * 8e-9, seed=n).ids for n in (0, 1))
    assert task.ids.tolist() == again.tolist() != other.tolist()


def test_a_stream_is_sampled_from_end_to_end():
    class Stream(IterableDataset):
        def __iter__(self):
            return (([row], row // 500) for row in range(1000))

    assert len(task_from_datasets(Stream()).train) == 1000
    task = task_from_datasets(Stream(), max_gigabytes=100.5 * 4e-9)
    assert len(task.train) == 100 and 35 <= task.train.tensors[1].sum() <= 65


def test_random_transforms_repeat_and_leave_the_generator_alone():
    class Noisy(Pairs):
        def __getitem__(self, row):
            return torch.rand(2), row

    state = torch.get_rng_state()
    first, second = (task_from_datasets(Noisy([0, 1])).train.tensors[0] for _ in range(2))
    assert torch.equal(first, second) and torch.equal(state, torch.get_rng_state())


class Broken(Pairs):
    def __getitem__(self, row):
        return {0: ([1], 0)}[row]


@pytest.mark.parametrize(
    ("datasets", "message"),
    [
        ([[]], "no rows in the training data"),
        ([Pairs([1, 1])], "class '1'; a classifier needs two"),
        ([Pairs("ab"), Pairs("aB")], "'B' is in the test data but not"),
        ([[([1, 2], 0), ([1], 1)]], r"Row 1 .* shape \[1\], but others have \[2\]"),
        ([Pairs("ab"), [([1, 2], "a"), ([1, np.inf], "b")]], "Row 1 of the test data: it has a NaN"),
        ([Pairs([0.5, np.nan])], "Row 1 .* label is nan"),
        ([Pairs([0, None])], "Row 1 .* label is None"),
        ([Pairs(np.eye(3))], "one-hot"),
        ([Pairs(range(50))], "task.kind=regression"),
        ([[("a.png", 0)]], "not an image"),
        ([[{"x": 1, "y": 2}]], "pairs"),
        ([Broken("ab")], "row 1 of the training data failed with KeyError"),
        ([[(torch.zeros(1_000_001), 0)]], "limit is 1,000,000"),
        ([TensorDataset(*torch.zeros(2, 1).expand(2, 10_000_001))], "over 10,000,000 rows"),
    ],
)
def test_bad_data_is_named(datasets, message):
    with pytest.raises(InputError, match=message):
        task_from_datasets(*datasets)


@pytest.mark.parametrize(
    ("transform", "plain"),
    [(lambda image: image.resize((8, 8)), True), (lambda image: image.crop((0, 0, 8, 8)), False)],
)
def test_image_files_can_be_predicted_only_if_the_transform_does_no_more_than_resize(transform, plain):
    class Gradients(Dataset):
        def __len__(self):
            return 20

        def __getitem__(self, row):
            image = Image.linear_gradient("L").resize((32, 32)).rotate(90 * row)
            return self.transform(image) if self.transform else image, row % 2

    (dataset := Gradients()).transform = transform
    assert task_from_datasets(dataset).plain_images == plain and dataset.transform is transform
