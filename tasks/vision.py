"""Loading one of torchvision's image datasets as a task."""

from pathlib import Path
from typing import Any

import torch
from torch.utils.data import TensorDataset

from neuroevo.core.errors import InputError
from neuroevo.data.task import Task


def vision_task(name: str, source: Any, data_dir: str, download: bool) -> Task:
    """Load the dataset class `source`. Images are floats `[channels, height, width]` from 0 to 1."""
    root = Path(data_dir).expanduser()
    try:
        train, test = (source(root, train=part, download=download) for part in (True, False))
    except (RuntimeError, OSError, ValueError, TypeError, AssertionError) as error:
        cause = str(error).split(". You can use")[0].splitlines()[0] if str(error) else "damaged file"
        fix = "Check the network" if download else "Add task.download=true to fetch it"
        raise InputError(
            f"Could not read {name} from {root} ({cause.rstrip('.:')}). "
            f"{fix}, or set data_dir to a folder that holds it in torchvision's layout."
        ) from None
    classes = tuple(label.split(" - ")[0] for label in train.classes)  # MNIST has names such as "0 - zero"
    return Task(
        name=name, train=_tensors(train), test=_tensors(test), classes=classes, plain_images=True, public=True
    )


def _tensors(images: Any) -> TensorDataset:
    pixels = torch.as_tensor(images.data)
    pixels = pixels[:, None] if pixels.ndim == 3 else pixels.permute(0, 3, 1, 2).contiguous()
    return TensorDataset(pixels / 255, torch.as_tensor(images.targets))
