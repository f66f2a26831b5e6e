"""Statistics of each input of the evolved nets: its scale, its significance and its neighbours.

Here an *input* is one value of a row, such as one pixel or one feature.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from neuroevo.core.batches import ONLY
from neuroevo.core.errors import InputError
from neuroevo.data.ranges import common_ranges

SAMPLE_ROWS = 10_000  # the most rows from which the statistics are estimated
NEIGHBOURS = 12  # the neighbours that are kept for each input


@dataclass(frozen=True)
class InputProfile:
    """What a search knows about the inputs, by which it scales them and picks the ends of new edges."""

    centre: np.ndarray  # [inputs]: a net reads (x - centre) / scale
    scale: np.ndarray  # [inputs]
    usable: np.ndarray  # the indices of the inputs that an evolved net may read
    chance: np.ndarray  # [usable]: the probability that a new edge picks each of them
    neighbours: np.ndarray  # [inputs, k]: the usable inputs most correlated with each, such as nearby pixels

    @classmethod
    def unknown(cls, n_inputs: int) -> "InputProfile":
        """Return the profile to use without data: inputs are alike, and adjacent ones are neighbours."""
        inputs = np.arange(n_inputs)
        k = min(NEIGHBOURS, n_inputs)
        neighbours = np.clip(inputs - k // 2, 0, n_inputs - k)[:, None] + np.arange(k)
        return cls(np.zeros(n_inputs), np.ones(n_inputs), inputs, np.full(n_inputs, 1 / n_inputs), neighbours)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return `count` random usable inputs."""
        return rng.choice(self.usable, count, p=self.chance)

    def near(self, inputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a random neighbour of each of the `inputs`."""
        return self.neighbours[inputs, rng.integers(self.neighbours.shape[1], size=len(inputs))]


def subsample(rows: int, most: int) -> np.ndarray:
    """Return up to `most` sorted random positions below `rows`. They are the same on every call.

    Evenly spaced positions could miss a part of the data that recurs periodically.
    """
    return np.sort(np.random.default_rng(0).permutation(rows)[:most])


def significance(x: Tensor) -> np.ndarray:
    """Return `[inputs]` scores from 0 to 1, which say how informative each input of the rows `x` is.

    A pixel whose mean is v, on a scale of 0 to 255, scores 1 - |v - 128| / 128. A feature of a vector scores
    its standard deviation divided by half its range, which is 1 if it splits the rows into two equal halves.
    """
    flat = x.flatten(1).double()
    tiny = torch.finfo(torch.float64).tiny
    if x.ndim == 4:
        mean = 255 * (flat.mean(0) - flat.min()) / (flat.max() - flat.min()).clamp(min=tiny)
        return (1 - (mean - 128).abs() / 128).cpu().numpy()
    half_range = (flat.amax(0) - flat.amin(0)) / 2
    return (flat.std(0, correction=0) / half_range.clamp(min=tiny)).cpu().numpy()


def profile_inputs(
    x: Tensor, min_significance: float = 0.0, cluster: np.ndarray | None = None, derived: bool = False
) -> InputProfile:
    """Profile the training rows. An input in which only a few clusters of rows differ is not usable.

    Args:
        x: `[N, ...]` training rows, as the evolved nets read them.
        min_significance: Inputs with a lower `significance` are not usable.
        cluster: `[N]` labels of the rows that count once.
        derived: Whether `x` holds a featuriser's features. Those may all be constant, as when no token is
            common, and that is not an error.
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
    all_rows = x.flatten(1)
    x = x[subsample(len(x), SAMPLE_ROWS)]
    flat = x.flatten(1)
    spread, centre = torch.std_mean(flat.double(), dim=0, correction=0)
    is_varying = torch.as_tensor(varies, device=x.device)
    if (rare := (spread == 0) & is_varying).any():
        spread[rare] = all_rows[:, rare].double().std(0, correction=0)
    # The mean of an input that a single row sets would reveal that row's value.
    centre = torch.where(is_varying, centre, common.low.flatten().to(centre))
    scores = significance(x)
    usable = np.flatnonzero(varies & (scores >= min_significance))
    if not len(usable):
        raise InputError(
            f"search.min_significance={min_significance} leaves no input; "
            f"the most significant scores {scores[varies].max():.3f}."
        )

    standardised = ((flat - centre) / spread.clamp(min=1e-30)).float() * is_varying
    candidates = standardised[:, usable]
    k = min(NEIGHBOURS, len(usable))
    blocks = standardised.split(1024, dim=1)  # the whole correlation matrix may not fit in memory
    nearest = torch.cat([(block.T @ candidates).abs().topk(k).indices for block in blocks])

    spreads = spread.cpu().numpy()
    if x.ndim == 4:
        # All pixels share one scale. A scale for each would magnify those that are rarely lit.
        scale = np.full(len(spreads), np.sqrt(np.mean(spreads[usable] ** 2)))
        chance = spreads[usable]
    else:
        scale = np.where(varies, spreads, 1.0)
        chance = np.ones(len(usable))
    return InputProfile(
        centre.cpu().numpy(), scale, usable, chance / chance.sum(), usable[nearest.cpu().numpy()]
    )
