"""What the training rows say about each input: its scale, its significance and its neighbours."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from neuroevo.core.batches import ONLY
from neuroevo.core.errors import InputError
from neuroevo.data.ranges import common_ranges

SAMPLE_ROWS = 10_000
NEIGHBOURS = 12


@dataclass(frozen=True)
class InputProfile:
    centre: np.ndarray  # [inputs]
    scale: np.ndarray  # [inputs]
    usable: np.ndarray  # the inputs that an evolved net may read
    chance: np.ndarray  # [usable]: how often a new edge picks each of them
    neighbours: np.ndarray  # [inputs, k]: the usable inputs most correlated with each, such as nearby pixels

    @classmethod
    def unknown(cls, n_inputs: int) -> "InputProfile":
        """Where there are no rows: all inputs are alike, and those that stand together are neighbours."""
        inputs, k = np.arange(n_inputs), min(NEIGHBOURS, n_inputs)
        neighbours = np.clip(inputs - k // 2, 0, n_inputs - k)[:, None] + np.arange(k)
        return cls(np.zeros(n_inputs), np.ones(n_inputs), inputs, np.full(n_inputs, 1 / n_inputs), neighbours)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.choice(self.usable, count, p=self.chance)

    def near(self, inputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.neighbours[inputs, rng.integers(self.neighbours.shape[1], size=len(inputs))]


def subsample(rows: int, most: int) -> np.ndarray:
    """At most `most` positions below `rows`, always the same. A stride would miss periodic inputs."""
    return np.sort(np.random.default_rng(0).permutation(rows)[:most])


def significance(x: Tensor) -> np.ndarray:
    """`[inputs]`, from 0 to 1.

    A pixel whose mean is v, on a scale of 0 to 255, scores 1 - |v - 128| / 128. A feature of a vector scores
    its standard deviation over half its range, which is 1 when it splits the rows into two equal halves.
    """
    flat, tiny = x.flatten(1).double(), torch.finfo(torch.float64).tiny
    if x.ndim == 4:
        mean = 255 * (flat.mean(0) - flat.min()) / (flat.max() - flat.min()).clamp(min=tiny)
        return (1 - (mean - 128).abs() / 128).cpu().numpy()
    half_range = (flat.amax(0) - flat.amin(0)) / 2
    return (flat.std(0, correction=0) / half_range.clamp(min=tiny)).cpu().numpy()


def profile_inputs(
    x: Tensor, min_significance: float = 0.0, cluster: np.ndarray | None = None, derived: bool = False
) -> InputProfile:
    """Profile the training rows. No net may read an input in which only a few clusters of rows differ.

    Features that are `derived` from the inputs may all be constant, as when no token is common.
    """
    common = common_ranges(x, cluster, axes=x.ndim - 1)[ONLY]
    varies = common.varies.flatten().numpy()
    if not varies.any():
        if derived:
            return InputProfile.unknown(len(varies))
        raise InputError(
            "Every input has the same value in all training rows, or in all but a few; "
            "there is nothing to learn from."
        )
    whole, x = x.flatten(1), x[subsample(len(x), SAMPLE_ROWS)]
    flat = x.flatten(1)
    spread, centre = torch.std_mean(flat.double(), dim=0, correction=0)
    is_varying = torch.as_tensor(varies, device=x.device)
    if (rare := (spread == 0) & is_varying).any():
        spread[rare] = whole[:, rare].double().std(0, correction=0)
    # The mean of an input that a single row sets would give that row's value away.
    centre = torch.where(is_varying, centre, common.low.flatten().to(centre))
    scores = significance(x)
    usable = np.flatnonzero(varies & (scores >= min_significance))
    if not len(usable):
        raise InputError(
            f"search.min_significance={min_significance} leaves no input; "
            f"the most significant scores {scores[varies].max():.3f}."
        )

    unit = ((flat - centre) / spread.clamp(min=1e-30)).float() * is_varying
    candidates, k = unit[:, usable], min(NEIGHBOURS, len(usable))
    nearest = torch.cat([(block.T @ candidates).abs().topk(k).indices for block in unit.split(1024, dim=1)])

    spreads = spread.cpu().numpy()
    if x.ndim == 4:
        # One scale for all pixels: each one's own would blow up those that are rarely lit.
        scale, chance = np.full(len(spreads), np.sqrt(np.mean(spreads[usable] ** 2))), spreads[usable]
    else:
        scale, chance = np.where(varies, spreads, 1.0), np.ones(len(usable))
    return InputProfile(
        centre.cpu().numpy(), scale, usable, chance / chance.sum(), usable[nearest.cpu().numpy()]
    )
