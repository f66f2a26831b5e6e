"""Checks that the answers of a user's model can be trusted."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from neuroevo.cascade.models.frozen import Frozen
from neuroevo.cascade.models.settings import FALLBACK, Role
from neuroevo.core.errors import InputError
from neuroevo.data.log import Inputs, Log, batch_size_for, collated, layout_of, without_long_rows
from neuroevo.data.tables.names import listing

FIRST_ROWS, MORE_ROWS = 16, 512  # tried one by one; the more only if the first show a difference
# As shares of the scores' spread: what another kernel may change, and what no rounding to 8 bits does.
KERNEL_CHANGE, LARGE_CHANGE = 0.01, 0.25
REPEATS = 16  # calls in which a model that draws random numbers must give the same scores


def spread_sample(x: Inputs, count: int) -> Inputs:
    """Return up to `count` evenly spaced rows, without any that are so long as to blow up the padding."""
    return without_long_rows(x[:: -(-len(x) // count)])


def check_repeatable(frozen: Frozen, x: Inputs) -> None:
    """Refuse a model that gives one input different scores from call to call."""
    batch = collated(spread_sample(x, min(FIRST_ROWS, max(batch_size_for(x), 2))))
    first = frozen(batch)
    allowed = KERNEL_CHANGE * _spread(first)
    # PyTorch's draws are seeded by the rows, and a layer that is dropped at random may take a few tries.
    for seed in range(REPEATS if frozen.has_side_effects else 1):
        if (frozen.with_draws_of(torch.tensor([seed]), batch) - first).abs().max() > allowed:
            raise InputError(
                f"The {frozen.role.noun} gives the same input other scores on each call, even in eval mode, "
                "so it has no one answer to keep. Remove the randomness: give F.dropout "
                "training=self.training, call .eval() before exporting, and drop random transforms."
            )


def check_rows_apart(frozen: Frozen, x: Inputs) -> None:
    """Refuse a model whose label for a row depends on the rest of the batch, which routing changes."""
    for count in (FIRST_ROWS, MORE_ROWS):
        rows = spread_sample(x, count)
        size = batch_size_for(rows)
        together = torch.cat([frozen(collated(rows[at : at + size])) for at in range(0, len(rows), size)])
        alone = torch.cat([frozen(collated(rows[[row]])) for row in range(len(rows))])
        spread = _spread(together)
        if not spread.isfinite() or (alone - together).abs().max() <= KERNEL_CHANGE * spread:
            return
    change = alone - together
    is_large = change.amax(1) - change.amin(1) > LARGE_CHANGE * spread
    relabelled = int((is_large & (alone.argmax(1) != together.argmax(1))).sum())
    if relabelled > 1:
        fix = (
            "Make it ignore the padding, by a mask or by the lengths, or pad all inputs to one length."
            if (layout := layout_of(x)) and layout.is_ragged
            else "Call .eval() before exporting or tracing it, give its batch normalisation running "
            "statistics, and let neither it nor its transform mix the rows."
        )
        raise InputError(
            f"The {frozen.role.noun} labels {relabelled} of {len(rows)} rows differently alone than "
            f"in a batch, so no guarantee would hold. {fix}"
        )


def _spread(scores: Tensor) -> Tensor:
    return (scores - scores.mean(1, keepdim=True)).std(correction=0)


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


def digest_of(*tensors: Inputs) -> str:
    digest = hashlib.sha256()
    for one in tensors:
        array = one.hashes if isinstance(one, Log) else one.detach().cpu().float().numpy()
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
