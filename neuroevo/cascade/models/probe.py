"""Knowing a user's model again by its scores on made-up inputs, so that a saved model holds no real row."""

import hashlib
from contextlib import suppress

import torch
from torch import Tensor

from neuroevo.cascade.guard import made_up
from neuroevo.cascade.models.frozen import Feed, Frozen
from neuroevo.core.errors import InputError

ROWS = 32


def make_probe(frozen: Frozen, x: Tensor) -> dict[str, Tensor]:
    """The ranges of the rows `x`, and the scores on inputs drawn within those.

    A model that fails on such inputs, or cannot tell them apart, is known by a digest of its weights.
    """
    x, axes = x.cpu(), (0, 2, 3) if x.ndim == 4 else (0,)
    whole, low, high = (x == x.round()).all(axes, True), x.amin(axes, True), x.amax(axes, True)
    spread, mean = torch.std_mean(x, axes, correction=0, keepdim=True)
    # Far outliers would leave all the other features without effect.
    low = torch.where(whole, low, low.maximum(mean - 3 * spread))
    high = torch.where(whole, high, high.minimum(mean + 3 * spread))
    probe = {"centre": (low + high) / 2, "reach": (high - low) / 2, "whole": whole}
    inputs = made_up(probe, (ROWS, *x.shape[1:])).to(frozen.device or "cpu")
    with suppress(Exception):  # the user's code may check its inputs
        scores = frozen(inputs).cpu()
        # The second call shows up draws from a generator other than PyTorch's.
        if len(scores[scores.isfinite().all(1)].unique(dim=0)) > 1 and _alike(frozen(inputs).cpu(), scores):
            return probe | {"scores": scores}
    return probe | {"weights": _digest(frozen)}


def check_probe(frozen: Frozen, probe: dict[str, Tensor], shape: tuple[int, ...]) -> None:
    """Also adapts `frozen` to its model."""
    frozen.probe, expected = probe, probe.get("scores")
    inputs = made_up(probe, (ROWS if expected is None else len(expected), *shape)).to(frozen.device or "cpu")
    if expected is None:
        frozen.feed, frozen.has_side_effects = Feed(*frozen.reading.feed), True
        same = torch.equal(_digest(frozen), probe["weights"])
    else:
        width = max(frozen.adapt(inputs).shape[1], 2)
        same = max(frozen.reading.columns) < width and _alike(frozen(inputs).cpu(), expected)
    if not same:
        raise InputError(
            f"This {frozen.role.noun} does not give the scores of the one that was certified. Pass the "
            "same model with the same weights and, if it had a transform, as nn.Sequential(transform, model)."
        )


def _alike(scores: Tensor, expected: Tensor) -> bool:
    """Within what another device or precision may change."""
    spread = float(expected[expected.isfinite()].std())
    return torch.allclose(scores, expected, atol=0.01 * spread, rtol=0.01, equal_nan=True)


def digest_of(*tensors: Tensor) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().float().contiguous().numpy().data)
    return digest.hexdigest()


def _digest(frozen: Frozen) -> Tensor:
    return torch.tensor(list(bytes.fromhex(digest_of(*frozen.weights()))), dtype=torch.uint8, device="cpu")
