"""`task=torch`: a user's own PyTorch dataset, or one of torchvision's."""

from collections.abc import Sequence

from torch.utils.data import Dataset

from neuroevo.core.errors import InputError
from neuroevo.data.datasets import task_from_datasets
from neuroevo.data.items import Collate
from neuroevo.data.task import TRAINING, Kind, Purpose, Task


def load(
    dataset: Dataset,
    test: Dataset | None = None,
    held_out: Dataset | None = None,
    kind: Kind | None = None,
    size: int | Sequence[int] | None = None,
    channels: int | None = None,
    max_gigabytes: float | None = None,
    seed: int = 0,
    collate_fn: Collate | None = None,
    purpose: Purpose = TRAINING,
) -> Task:
    """Build a task from datasets. conf/task/torch.yaml describes the arguments."""
    for key, given in {"dataset": dataset, "test": test, "held_out": held_out}.items():
        if isinstance(given, str):
            raise InputError(
                f"With task=torch, task.{key} is a dataset: write task.{key}._target_=my_module.MyDataset, "
                f"and its arguments as +task.{key}.root=DIR."
            )
    return task_from_datasets(
        dataset,
        test,
        held_out,
        type(dataset).__name__,
        kind=kind,
        size=size,
        channels=channels,
        max_gigabytes=max_gigabytes,
        seed=seed,
        collate_fn=collate_fn,
        purpose=purpose,
    )
