"""The usual preprocessing of an image model, in Pillow and NumPy alone, for bundles."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from neuroevo.core.errors import InputError
from neuroevo.data.images import MAX_PIXELS


class ImageRecipe(NamedTuple):
    """Resizes an image, cuts out its centre, and normalises that.

    Attributes:
        input_size: the channels, height and width of the result.
        resized: the height and the width before the cut, or only the length of the shorter side.
        resample: the number of Pillow's filter.
        rounds_down: whether a margin that does not halve evenly is rounded down, or else to an even number.
        white: the pixels are divided by this.
        mean, std: then they are normalised with these, which have a value for each channel.
    """

    input_size: Sequence[int]
    resized: Sequence[int]
    resample: int
    rounds_down: bool
    white: float
    mean: Sequence[float]
    std: Sequence[float]

    def applied_to(self, image: Image.Image) -> np.ndarray:
        """Return the float32 input of the model, for an image that already has its number of channels."""
        _, height, width = self.input_size
        size = tuple(reversed(self.resized))
        if len(size) == 1:
            size = tuple(int(size[0] * side / min(image.size)) for side in image.size)
        if size[0] * size[1] > MAX_PIXELS:
            raise InputError(f"at {image.width} x {image.height} pixels, it is too narrow for this model")
        margins = size[0] - width, size[1] - height
        left, top = (margin // 2 if self.rounds_down else round(margin / 2) for margin in margins)
        centre = image.resize((size[0], size[1]), self.resample).crop((left, top, left + width, top + height))
        planes = np.asarray(centre).reshape(height, width, -1).transpose(2, 0, 1).astype(np.float32, "C")
        mean, std = (np.array(values, np.float32).reshape(-1, 1, 1) for values in (self.mean, self.std))
        return (planes / self.white - mean) / std
