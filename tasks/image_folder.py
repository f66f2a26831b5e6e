"""`task=image_folder`: a user's own images, in a folder for each class or, without labels, in any folders."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from neuroevo.core.errors import InputError
from neuroevo.data.datasets import task_from_datasets
from neuroevo.data.folders import Picture, find_pictures
from neuroevo.data.images import Shape, common_shape, read_image, read_shape
from neuroevo.data.input_shape import IMAGES_MEASURED
from neuroevo.data.task import TRAINING, Kind, Purpose, Task


class _Files(Dataset):
    """Image files with their labels. Without a `shape` it gives the paths, for a model's own transform."""

    def __init__(self, pictures: Sequence[Picture], shape: Shape | None) -> None:
        self.pictures = pictures
        self.shape = shape
        self.targets = [picture.label for picture in pictures]
        # This is torchvision's order of classes, which a user's own model will have too.
        self.classes = sorted(set(filter(None, self.targets)))

    def __len__(self) -> int:
        return len(self.pictures)

    def __getitem__(self, row: int) -> tuple[Tensor | Path, str | None]:
        path = self.pictures[row].path
        return read_image(path, self.shape) if self.shape else path, self.targets[row]


def load(
    path: str | Path,
    held_out: str | Path | None = None,
    kind: Kind | None = None,
    size: int | Sequence[int] | None = None,
    channels: int | None = None,
    max_gigabytes: float | None = None,
    seed: int = 0,
    purpose: Purpose = TRAINING,
) -> Task:
    """Build a task from a folder of images. conf/task/image_folder.yaml describes the arguments."""
    if not isinstance(held_out, str | Path | None):
        raise InputError("With task=image_folder, task.held_out is a folder: write task.held_out=DIR.")
    preprocessor = purpose.preprocessor
    if preprocessor and preprocessor.reads != "images":
        raise InputError(
            f"This fallback reads {preprocessor.reads}, not images. Use task=text, or another model."
        )
    if preprocessor and (size or channels):
        raise InputError("A hub model resizes images in its own way. Remove task.size and task.channels.")
    folder = Path(path).expanduser()
    found = find_pictures(folder, None if held_out is None else Path(held_out).expanduser(), purpose.is_log)
    parts = found.train, found.test, found.held_out
    measured = [picture for part in parts for picture in part[:: max(1, len(part) // IMAGES_MEASURED)]]
    shapes = (read_shape(picture.path) for picture in measured)
    shape, notes = (None, []) if preprocessor else common_shape(list(shapes), size, channels)
    task = task_from_datasets(
        _Files(found.train, shape),
        _Files(found.test, shape) if found.test else None,
        _Files(found.held_out, shape) if found.held_out else None,
        folder.resolve().name,
        kind=kind,
        max_gigabytes=max_gigabytes,
        seed=seed,
        purpose=purpose,
    )
    return replace(
        task,
        plain_images=not preprocessor,
        ids=_names(found.train, task.ids),
        test_ids=_names(found.test, task.test_ids),
        held_out_ids=_names(found.held_out, task.held_out_ids),
        notes=(*found.notes, *notes, *task.notes),
    )


def _names(pictures: Sequence[Picture], rows: np.ndarray | None) -> np.ndarray | None:
    return None if rows is None else np.array([pictures[row].name for row in rows])
