"""Checks on a user's model: that its answers can be trusted, and that it is the one that was certified."""

import hashlib
import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from neuroevo.cascade.guard import made_up
from neuroevo.cascade.models.frozen import Feed, Frozen
from neuroevo.cascade.models.settings import FALLBACK, Role
from neuroevo.core.batches import take
from neuroevo.core.errors import InputError
from neuroevo.data.log import Inputs, Log, batch_size_for, collated, layout_of
from neuroevo.data.tables.names import listing

FIRST_ROWS, MORE_ROWS = 16, 512  # tried one by one; the more only if the first show a difference
# As shares of the scores' spread: what another kernel may change, and what no rounding to 8 bits does.
KERNEL_CHANGE, LARGE_CHANGE = 0.01, 0.25
PROBE_ROWS = 32  # a model is known again by its scores on made-up inputs, so that no real row is saved


def check_rows_apart(frozen: Frozen, x: Inputs) -> None:
    """Refuse a model whose label for a row depends on the rest of the batch, which routing changes."""
    for count in (FIRST_ROWS, MORE_ROWS):
        rows = x[:: -(-len(x) // count)]
        size = FIRST_ROWS if frozen.has_side_effects else batch_size_for(rows)
        batches = [rows[start : start + size] for start in range(0, len(rows), size)]
        together = torch.cat([frozen(collated(batch)) for batch in batches])
        alone = torch.stack([_alone(frozen, batch, row) for batch in batches for row in range(len(batch))])
        spread = (together - together.mean(1, keepdim=True)).std(correction=0)
        if not spread.isfinite() or (alone - together).abs().max() <= KERNEL_CHANGE * spread:
            return

    def relabelled(scores: Tensor) -> Tensor:
        change = scores - together
        small = change.amax(1) - change.amin(1) <= LARGE_CHANGE * spread
        return (scores.argmax(1) != together.argmax(1)) & ~small

    # It differs if a generator is not PyTorch's.
    again = torch.cat([frozen(collated(batch)) for batch in batches])
    by_batch, by_chance = relabelled(alone), relabelled(again)
    if by_batch.sum() - by_chance.sum() > (
        3 * (by_batch != by_chance).sum().sqrt() if by_chance.any() else 1
    ):
        fix = (
            "Make it ignore the padding, by a mask or by the lengths, or pad all inputs to one length."
            if (layout := layout_of(x)) and layout.is_ragged
            else "Call .eval() before exporting or tracing it, give its batch normalisation running "
            "statistics, and let neither it nor its transform mix the rows."
        )
        raise InputError(
            f"The {frozen.role.noun} labels {int(by_batch.sum())} of {len(rows)} rows differently alone than "
            f"in a batch, so no guarantee would hold. {fix}"
        )


def _alone(frozen: Frozen, batch: Inputs, row: int) -> Tensor:
    """A model that may draw random numbers gets copies of the row, so that it draws those of the batch."""
    if frozen.has_side_effects:
        return frozen.with_draws_of(whole := collated(batch), take(whole, [row] * len(batch)))[row]
    return frozen(collated(batch[[row]]))[0]


def check_scores(scores: Tensor, labels: Tensor | None, role: Role = FALLBACK) -> None:
    if broken := int((~scores.isfinite().all(1)).sum()):
        raise InputError(
            f"The {role.noun} gives NaN or infinite scores on {broken:,} validation rows. "
            f"Check {role.key}.weights and {role.key}.transform."
        )
    if labels is not None and (verdict := chance_verdict(scores, labels, role)):
        raise InputError(
            f"{verdict} Check {role.key}.weights, {role.key}.transform and the order in {role.key}.classes."
        )


def chance_verdict(scores: Tensor, labels: Tensor, role: Role = FALLBACK) -> str | None:
    """By mean recall, on which any guess scores 1 / classes, however uneven they are."""
    truth, counts = labels.cpu().numpy(), labels.bincount().cpu().numpy()
    recalls = np.bincount(truth, scores.argmax(1).cpu().numpy() == truth)[counts > 0] / counts[counts > 0]
    chance = 1 / len(recalls)
    doubt = math.sqrt(chance * (1 - chance) * np.sum(1 / counts[counts > 0])) / len(recalls)
    if len(recalls) == 1 or recalls.mean() > chance + 2 * doubt:
        return None
    return (
        f"The {role.noun} is no better than chance on the validation rows "
        f"(mean recall {recalls.mean():.1%}, chance {chance:.1%})."
    )


def order_note(scores: Tensor, labels: Tensor, classes: Sequence[str], role: Role = FALLBACK) -> str | None:
    """Two swapped classes out of ten leave a model far above chance, so the best order is looked for."""
    from scipy.optimize import linear_sum_assignment  # slow to import, and loading a model needs none of it

    predicted, truth = scores.argmax(1).cpu().numpy(), labels.cpu().numpy()
    confusion = np.zeros((len(classes), len(classes)))
    np.add.at(confusion, (predicted, truth), 1)
    _, meant = linear_sum_assignment(confusion + np.eye(len(classes)) / 2, maximize=True)
    before, after = predicted == truth, meant[predicted] == truth
    # A sign test at three standard deviations, as the order was picked on these same rows.
    if after.sum() - before.sum() <= 3 * math.sqrt((after != before).sum()):
        return None
    moves = [f"{classes[now]!r} as {classes[then]!r}" for now, then in enumerate(meant) if now != then]
    return (
        f"The {role.noun} would be {after.mean():.2%} right, not {before.mean():.2%}, if its outputs were "
        f"read in another order ({listing(moves, 4)}). List the class of each output in {role.key}.classes."
    )


def make_probe(frozen: Frozen, inputs: Inputs) -> dict[str, Tensor]:
    """The ranges of these rows, and the scores on inputs drawn within those.

    A model that fails on such inputs, or cannot tell them apart, is known by a digest of its weights.
    """
    if layout_of(inputs):
        return {"weights": _digest(frozen)}
    x = collated(inputs[: batch_size_for(inputs)] if isinstance(inputs, Log) else inputs).cpu()
    axes = (0, 2, 3) if x.ndim == 4 else (0,)
    whole, low, high = (x == x.round()).all(axes, True), x.amin(axes, True), x.amax(axes, True)
    spread, mean = torch.std_mean(x, axes, correction=0, keepdim=True)
    # Far outliers would leave all the other features without effect.
    low = torch.where(whole, low, low.maximum(mean - 3 * spread))
    high = torch.where(whole, high, high.minimum(mean + 3 * spread))
    probe = {"centre": (low + high) / 2, "reach": (high - low) / 2, "whole": whole}
    x = made_up(probe, (PROBE_ROWS, *x.shape[1:])).to(frozen.device or "cpu")
    with suppress(Exception):  # the user's code may check its inputs
        scores = frozen(x).cpu()
        # The second call shows up draws from a generator other than PyTorch's.
        if len(scores[scores.isfinite().all(1)].unique(dim=0)) > 1 and _alike(frozen(x).cpu(), scores):
            return probe | {"scores": scores}
    return probe | {"weights": _digest(frozen)}


def check_probe(frozen: Frozen, probe: dict[str, Tensor], shape: tuple[int, ...]) -> None:
    """Also adapts `frozen` to its model."""
    frozen.probe, expected = probe, probe.get("scores")
    if expected is None:
        frozen.feed, frozen.has_side_effects = Feed(*frozen.reading.feed), frozen.reading.side_effects
        same = torch.equal(_digest(frozen), probe["weights"])
    else:
        inputs = made_up(probe, (len(expected), *shape)).to(frozen.device or "cpu")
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


def digest_of(*tensors: Inputs) -> str:
    digest = hashlib.sha256()
    for one in tensors:
        array = one.hashes if isinstance(one, Log) else one.detach().cpu().float().numpy()
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _digest(frozen: Frozen) -> Tensor:
    return torch.tensor(list(bytes.fromhex(digest_of(*frozen.weights()))), dtype=torch.uint8, device="cpu")
