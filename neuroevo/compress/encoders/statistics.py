"""Statistics of an encoder's inner values, from which its heads and neurons are ranked.

They come from one forward and one backward pass over a sample. The gradient is that of the lead of the best
class over a close rival, so it shows which tokens and which directions can change an answer. For
any other kind of output, it is that of a random sum of the scores.
"""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.compress.encoders.model import Encoder, first_tensor
from neuroevo.compress.encoders.rows import TrainingRows

RIVALS = 3  # the rows take turns in which of the next best classes they compare the best with
MIN_FAST_TOKENS = 256
GRADIENT_FLOOR = 0.02  # every direction counts at least this share of the mean, as the sample is small


class WeightedMoments:
    """Sums over tokens of some values, and of the gradient at the output that they lead to.

    A token counts with the length of its gradient. With the square, a few tokens would decide everything.
    """

    def __init__(self) -> None:
        self._origin: Any = None
        self._weight: Any = 0
        self._sum: Any = 0
        self._products: Any = 0
        self._gradient_products: Any = 0
        self._squared_gradients: Any = 0

    def add(self, values: Tensor, gradients: Tensor) -> None:
        """Add `[tokens, features]` values and their `[tokens, outputs]` gradients."""
        lengths = gradients.float().norm(dim=1)
        counts = lengths > 0  # padding has no gradient
        if not counts.any():
            return
        values = values[counts].float()
        weights = lengths[counts, None]
        if self._origin is None:
            self._origin = values.mean(0)  # products of centred values keep their precision in bfloat16
        scaled = values.sub_(self._origin).mul_(weights.sqrt())
        self._weight += weights.sum()
        self._sum += (scaled * weights.sqrt()).sum(0)
        self._products = _plus_products(self._products, scaled)
        self._gradient_products = _plus_products(self._gradient_products, gradients[counts] / weights.sqrt())
        self._squared_gradients += weights.square().sum()

    @property
    def is_empty(self) -> bool:
        """Whether no token had a gradient."""
        return self._origin is None

    @property
    def mean(self) -> Tensor:
        """The `[features]` mean of the values."""
        return self._origin + self._sum / self._weight

    @property
    def covariance(self) -> Tensor:
        """The `[features, features]` covariance of the values."""
        offset = self._sum / self._weight
        return (self._products / self._weight).addr_(offset, offset, alpha=-1)

    @property
    def gradients(self) -> Tensor:
        """`[outputs, outputs]`: an error `e` in every token changes the leads by `e @ this @ e`, squared."""
        return self._gradient_products * (self._squared_gradients / self._weight)


def _plus_products(total: Tensor | int, values: Tensor) -> Tensor:
    # With few tokens, float32 is cheap, and the rounding errors of bfloat16 would hide the small variances.
    is_fast = len(values) >= MIN_FAST_TOKENS
    with nullcontext() if is_fast else torch.autocast(values.device.type, enabled=False):
        products = values.T @ values
    return total.add_(products) if isinstance(total, Tensor) else products.float()


def metric_root(gradients: Tensor) -> Tensor:
    """Return `R`, for which `|error @ R|` is an error's effect on the scores. Its first columns matter most.

    `gradients` is `WeightedMoments.gradients`, or several blocks of it, and `R` has the same shape.
    """
    scale = gradients.diagonal(0, -2, -1).mean(-1)[..., None, None].clamp(min=1e-30)
    values, vectors = torch.linalg.eigh(gradients / scale)
    return (vectors * (scale * (values.clamp(min=0) + GRADIENT_FLOOR)[..., None, :]).sqrt()).flip(-1)


class LayerMoments(NamedTuple):
    """The statistics of one encoder layer.

    Attributes:
        queries: of the queries, and of the gradient at them.
        heads: of the heads' results, and of the gradient at the attention's output.
        neurons: of the neurons' activations, and of the gradient at the feed-forward output.
        outputs: of the gradient at the layer's output, with no values.
    """

    queries: WeightedMoments
    heads: WeightedMoments
    neurons: WeightedMoments
    outputs: WeightedMoments


def layer_moments(
    encoder: Encoder, rows: TrainingRows, sample: np.ndarray, of_classes: bool = True
) -> list[LayerMoments]:
    """Return the statistics of each layer, on the rows at the positions in `sample`."""
    moments = [
        LayerMoments(WeightedMoments(), WeightedMoments(), WeightedMoments(), WeightedMoments())
        for _ in encoder.layers
    ]
    watched: list[tuple[WeightedMoments, Tensor, Tensor]] = []

    def watch(
        into: WeightedMoments, values_of: Callable, module: nn.Module, inputs: tuple, output: Any
    ) -> None:
        output = first_tensor(output)
        watched.append((into, values_of(inputs[0], output).detach(), output))

    with ExitStack() as stack:
        for layer, sums in zip(encoder.layers, moments, strict=True):
            for module, into, values_of in (
                (layer.attention.query, sums.queries, lambda _, output: output),
                (layer.attention.output, sums.heads, lambda heads, _: heads),
                (layer.feed_forward.down, sums.neurons, lambda neurons, _: neurons),
                (layer, sums.outputs, lambda _, output: output[..., :0]),
            ):
                stack.enter_context(module.register_forward_hook(partial(watch, into, values_of)))
        for batch in rows.batches(sample):
            x, mask = rows.embedded(sample[batch])
            with torch.enable_grad(), rows.fast():
                scores = encoder.scores_from(x.requires_grad_(), mask)
                lead = (_leads if of_classes else _random_sums)(scores, batch).sum()
            gradients = torch.autograd.grad(lead, [output for _, _, output in watched])
            with torch.no_grad(), rows.fast():
                for (into, values, _), gradient in zip(watched, gradients, strict=True):
                    into.add(values.flatten(0, 1), gradient.flatten(0, 1))
            watched.clear()
    return moments


def _leads(scores: Tensor, numbers: np.ndarray) -> Tensor:
    """Return each row's lead over the rival whose turn it is, given the rows' `numbers`."""
    best = scores.float().topk(min(RIVALS + 1, scores.shape[1])).values
    return best[:, 0] - best[np.arange(len(best)), 1 + numbers % (best.shape[1] - 1)]


def _random_sums(scores: Tensor, numbers: np.ndarray) -> Tensor:
    """Return the scores with random signs, which depend only on the rows' `numbers`."""
    signs = np.random.default_rng(numbers).choice([-1.0, 1.0], scores.shape)
    return scores.float() * torch.tensor(signs, dtype=torch.float32, device=scores.device)
