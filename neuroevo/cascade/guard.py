"""The range check: the stages may answer only inputs that lie near the range of the training rows."""

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.core.batches import ONLY
from neuroevo.data.featurizer import INSIDE
from neuroevo.data.log import Inputs, typical
from neuroevo.data.ranges import REACH, common_ranges


class Guard(nn.Module):
    """Maps `[N, ...]` rows to a `[N]` mask: whether all the values of a row lie between `low` and `high`.

    The bounds have one element for each value of a row, or a single element for all. NaN is never inside.
    """

    low: Tensor
    high: Tensor

    def __init__(self, low: Tensor, high: Tensor) -> None:
        super().__init__()
        self.register_buffer("low", low)
        self.register_buffer("high", high)

    @classmethod
    def around(cls, x: Inputs, cluster: np.ndarray | None = None, has_fallback: bool = False) -> "Guard":
        """Fit one range for all the pixels of an image, or one for each feature of a vector.

        The bounds are saved with the run. So they ignore extreme values that only a few clusters of related
        rows reach, and reveal nothing about those rows. `cluster` is the `[N]` cluster of each row.
        """
        common = common_ranges(x, cluster, axes=0 if x.ndim == 4 else x.ndim - 1)[ONLY]
        dtype = typical(x).dtype
        largest = torch.finfo(dtype).max
        low, high = common.widened()
        # No net reads a feature that seldom or never varies, so any finite value will do there. A fallback
        # may read it, and gets the rows in which it is outside the range of all the features.
        low = torch.where(common.varies, low, low.min() if has_fallback else -largest).clamp(min=-largest)
        high = torch.where(common.varies, high, high.max() if has_fallback else largest).clamp(max=largest)
        return cls(low.flatten().to(x.device, dtype), high.flatten().to(x.device, dtype))

    @classmethod
    def behind_featurizer(cls, device: torch.device) -> "Guard":
        """Return the check for a featuriser's output, which marks the rows that fail its own checks."""
        return cls(*(torch.tensor([bound], device=device) for bound in (-INSIDE, INSIDE)))

    def ranges(self) -> dict[str, Tensor]:
        """Return the training range, in the form that `made_up` takes."""
        low = self.low.cpu()
        high = self.high.cpu()
        reach = ((high - low) / (2 + 4 * REACH)).nan_to_num(posinf=0)
        return {"centre": (low + high) / 2, "reach": reach, "whole": torch.tensor(False)}

    def admits_all(self, x: Tensor) -> bool:
        """Return whether every row is inside. For a single range, this is faster than calling the module."""
        low = self.low
        if low.numel() > 1 or not x.numel():
            return bool(self(x).all())
        lowest, highest = x.aminmax()
        return low.item() <= lowest.item() and highest.item() <= self.high.item()

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        if len(self.low) == 1:
            return (x.amin(1) >= self.low) & (x.amax(1) <= self.high)
        return ((x >= self.low) & (x <= self.high)).all(1)


def made_up(ranges: dict[str, Tensor], shape: tuple[int, ...]) -> Tensor:
    """Return synthetic inputs of this shape, which are the same on every call.

    They lie within `ranges["reach"]` of `ranges["centre"]`, and are integers where `ranges["whole"]` is true.
    """
    rng = np.random.RandomState(0)  # unlike a Generator, it gives the same stream in every NumPy version
    draws = rng.uniform(-1, 1, shape)
    # The rows differ in level and contrast, because all plain noise looks the same to a network that pools.
    level, contrast = (rng.uniform(low, 1, (shape[0], *[1] * len(shape[1:]))) for low in (-1, 0.2))
    places = torch.from_numpy(contrast * draws + (1 - contrast) * level).float()
    x = ranges["centre"] + ranges["reach"] * places
    return torch.where(ranges["whole"], x.round(), x)
