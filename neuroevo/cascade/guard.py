"""The range of inputs on which the stages may answer."""

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.core.batches import ONLY
from neuroevo.data.featurizer import INSIDE
from neuroevo.data.log import Inputs
from neuroevo.data.ranges import REACH, common_ranges


class Guard(nn.Module):
    """`[N, ...]` to `[N]`: whether a row is finite and not far outside the training range."""

    low: Tensor
    high: Tensor

    def __init__(self, low: Tensor, high: Tensor) -> None:
        super().__init__()
        self.register_buffer("low", low)
        self.register_buffer("high", high)

    @classmethod
    def around(cls, x: Inputs, cluster: np.ndarray | None = None) -> "Guard":
        """Fit one range for all the pixels of an image, or one for each feature of a vector.

        It leaves out the extremes that only a few clusters of rows reach, so that it gives none away.
        """
        common = common_ranges(x, cluster, axes=0 if x.ndim == 4 else x.ndim - 1)[ONLY]
        dtype = x.dtype if isinstance(x, Tensor) else torch.float32
        largest = torch.finfo(dtype).max
        # No net reads a feature that does not vary, so any finite value will do there.
        low, high = common.widened()
        low = torch.where(common.varies, low, -largest).clamp(min=-largest)
        high = torch.where(common.varies, high, largest).clamp(max=largest)
        return cls(low.flatten().to(x.device, dtype), high.flatten().to(x.device, dtype))

    @classmethod
    def behind_featurizer(cls, device: torch.device) -> "Guard":
        """That has looked at the raw values already, and has marked the rows to stop."""
        return cls(*(torch.tensor([bound], device=device) for bound in (-INSIDE, INSIDE)))

    def ranges(self) -> dict[str, Tensor]:
        """The training range, as `made_up` takes it."""
        low, high = self.low.cpu(), self.high.cpu()
        reach = ((high - low) / (2 + 4 * REACH)).nan_to_num(posinf=0)
        return {"centre": (low + high) / 2, "reach": reach, "whole": torch.tensor(False)}

    def admits_all(self, x: Tensor) -> bool:
        if (low := self.low).numel() > 1 or not x.numel():
            return bool(self(x).all())
        least, most = x.aminmax()
        return low.item() <= least.item() and most.item() <= self.high.item()

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        if len(self.low) == 1:
            return (x.amin(1) >= self.low) & (x.amax(1) <= self.high)
        return ((x >= self.low) & (x <= self.high)).all(1)


def made_up(ranges: dict[str, Tensor], shape: tuple[int, ...]) -> Tensor:
    """Inputs within `reach` of `centre`, and rounded where `whole`."""
    rng = np.random.RandomState(0)  # unlike a Generator, it gives the same stream in every NumPy version
    draws = rng.uniform(-1, 1, shape)
    # Rows of different level and contrast, as plain noise looks all alike to a network that pools.
    level, contrast = (rng.uniform(low, 1, (shape[0], *[1] * len(shape[1:]))) for low in (-1, 0.2))
    places = torch.from_numpy(contrast * draws + (1 - contrast) * level).float()
    x = ranges["centre"] + ranges["reach"] * places
    return torch.where(ranges["whole"], x.round(), x)
