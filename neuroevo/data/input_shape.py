"""Choosing the one shape in which all rows of a task are read, from a sample of them."""

import copy
from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor

from neuroevo.core.errors import InputError
from neuroevo.data.images import MAX_ROW_VALUES, Shape, check_values, common_shape, shape_of, to_tensor
from neuroevo.data.labels import origin
from neuroevo.data.loading import Loader, channels_last, evenly_spaced

MAX_OWN_VALUES = 16_000_000  # the most values in one input of the user's own model
IMAGES_MEASURED = 200  # the images of each dataset from which the common shape is chosen
IMAGES_COMPARED = 16  # the images that are read both with and without the dataset's transform
RESAMPLING_GAP = 0.02  # two ways of resizing an image differ by less than this, on a scale of 0 to 1
PRECISION_ROWS = 32  # the rows on which float64 inputs are checked


def input_shape(
    loaders: Sequence[Loader], size: int | Sequence[int] | None, channels: int | None
) -> tuple[tuple[int, ...], bool, list[str]]:
    """Return the shape of a row, `Task.plain_images`, and notes for the user.

    `size` and `channels` are the user's choices for images, or None.
    """
    first, *others = (next(loader.sample_inputs(1)) for loader in loaders)
    if any(isinstance(other, Image.Image) != isinstance(first, Image.Image) for other in others):
        raise InputError("One dataset yields images and another tensors. Give them all the same transform.")
    if not isinstance(first, Image.Image):
        if size is not None or channels is not None:
            raise InputError("task.size and task.channels apply to PIL images, but the inputs are arrays.")
        check_values(first.shape, MAX_OWN_VALUES if loaders[0].purpose.own_model else MAX_ROW_VALUES)
        if first.dtype == torch.float64:
            _check_precision(loaders[0], first.shape)
        note = f"Inputs of shape {list(first.shape)} are read as channels, height, width. Are channels last?"
        return tuple(first.shape), False, [note] if channels_last(first.shape) else []
    inputs = (x for loader in loaders for x in loader.sample_inputs(IMAGES_MEASURED))
    shape, notes = common_shape([shape_of(x) for x in inputs if isinstance(x, Image.Image)], size, channels)
    plain_images = _transform_only_resizes(loaders[-1], shape)
    if not plain_images:
        notes.append("The dataset's transform is not saved, so `neuroevo predict` takes .npy files only.")
    return shape, plain_images, notes


@torch.random.fork_rng(devices=[])
def _check_precision(loader: Loader, shape: torch.Size) -> None:
    """Refuse inputs that vary only a little, far from zero, as float32 would lose the variation."""
    rows = [x for x in loader.sample_inputs(PRECISION_ROWS) if isinstance(x, Tensor) and x.shape == shape]
    x = torch.stack(rows).flatten(1).double()
    spread = x.std(0, correction=0)
    rounding = (x - x.float()).std(0, correction=0)
    is_blurred = (rounding > 0.01 * spread) & (spread > 1e-12 * x[0].abs())
    if is_blurred.any():
        index = int(is_blurred.int().argmax())
        raise InputError(
            f"Input {index} of {loader.part} varies by {spread[index]:.3g} around {x[:, index].mean():.9g}, "
            "which float32 cannot hold. Subtract that offset in the dataset, and from new inputs."
        )


@torch.random.fork_rng(devices=[])
def _transform_only_resizes(loader: Loader, shape: Shape) -> bool:
    """Return whether `neuroevo predict` would read an image file as the same pixels as the dataset does."""
    if loader.streams or loader.items is not loader.dataset:
        return getattr(loader.dataset, "transform", None) is None
    for row in evenly_spaced(loader.size, IMAGES_COMPARED):
        source, index = origin(loader.dataset, row)
        if getattr(source, "transform", None) is None:
            continue
        try:
            untransformed = copy.copy(source)
            untransformed.transform = None
            pixels = to_tensor(loader.input_and_label(source[index])[0], shape)
            raw_pixels = to_tensor(loader.input_and_label(untransformed[index])[0], shape)
        except Exception:  # the user's code may need its transform
            return False
        if (pixels - raw_pixels).abs().mean() > RESAMPLING_GAP:
            return False
    return True
