"""The range of inputs on which the stages may answer."""

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.data.featurizer import INSIDE
from neuroevo.data.log import BATCH_ROWS, Inputs, Log

REACH = 3.0  # how many times the training range a value may lie outside it


class Guard(nn.Module):
    """`[N, ...]` to `[N]`: whether a row is finite and not far outside the training range."""

    low: Tensor
    high: Tensor

    def __init__(self, low: Tensor, high: Tensor) -> None:
        super().__init__()
        self.register_buffer("low", low)
        self.register_buffer("high", high)

    @classmethod
    def around(cls, x: Inputs) -> "Guard":
        """One range for all the pixels of an image; one for each feature of a vector."""
        if isinstance(x, Log):
            x = torch.cat([torch.stack(batch.aminmax(dim=0)) for batch in x.split(BATCH_ROWS)])
        low, high = (x.min()[None], x.max()[None]) if x.ndim == 4 else x.flatten(1).aminmax(dim=0)
        # No net reads a feature that never varied, so any finite value will do there.
        largest = torch.finfo(x.dtype).max
        reach = torch.where(high > low, REACH * (high - low), torch.inf)
        return cls((low - reach).clamp(min=-largest), (high + reach).clamp(max=largest))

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
