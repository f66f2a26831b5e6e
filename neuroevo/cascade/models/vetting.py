"""Checks that a user's model gives answers on which a certificate can rely."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from neuroevo.cascade.models.frozen import Frozen
from neuroevo.cascade.models.settings import FALLBACK, Role
from neuroevo.cascade.outputs import Ranking
from neuroevo.core.batches import mapped
from neuroevo.core.errors import InputError
from neuroevo.core.failures import tolerating_errors
from neuroevo.data.log import (
    Inputs,
    as_log,
    batch_size_for,
    collated,
    in_width,
    joined,
    layout_of,
    spread_sample,
)
from neuroevo.data.tables.names import listing
from neuroevo.runtimes.registry import as_exported

FIRST_ROWS = 16  # the rows that are run both alone and in a batch
MORE_ROWS = 512  # the rows that are run in that way if the first ones show a difference
KERNEL_CHANGE = 0.01  # another kernel may change a score by this share of the scores' spread
LARGE_CHANGE = 0.25  # not even rounding to 8 bits changes a score by this share of the spread
REPEATS = 16  # the calls in which a model that draws random numbers must give the same scores
CONVERTED_ROWS = 2000  # the rows on which an estimator is compared with its conversion to ONNX
CONVERTED_BATCH = 128  # nearest neighbours take memory for each pair of rows
CONVERTED_SHARE = 0.001  # the share of the answers that may change, as a row may lie on a boundary


def check_repeatable(frozen: Frozen, x: Inputs) -> None:
    """Refuse a model that gives one input different scores from call to call."""
    batch = collated(spread_sample(x, min(FIRST_ROWS, max(batch_size_for(x), 2))))
    first = frozen(batch)
    allowed = KERNEL_CHANGE * _spread(frozen, first)
    # `Frozen` seeds random draws by the input, so other seeds are tried. A rare effect may need several.
    for seed in range(REPEATS if frozen.has_side_effects else 1):
        if (frozen.with_draws_of(torch.tensor([seed]), batch) - first).abs().max() > allowed:
            raise InputError(
                f"The {frozen.role.noun} gives the same input different scores on each call, even in eval "
                "mode, so it has no single answer to keep. Remove the randomness: give F.dropout "
                "training=self.training, call .eval() before exporting, and drop random transforms."
            )


def check_rows_independent(frozen: Frozen, x: Inputs) -> None:
    """Refuse a model whose label for a row depends on the rest of the batch, as routing changes that."""
    for count in (FIRST_ROWS, MORE_ROWS):
        rows = spread_sample(x, count)
        together = joined([frozen(batch) for batch in rows.split(batch_size_for(rows))])
        alone = in_width(joined([frozen(row) for row in rows.split(1)]), together.shape[1])
        spread = _spread(frozen, together)
        if not spread.isfinite() or (alone - together).abs().max() <= KERNEL_CHANGE * spread:
            return
    change = alone - together
    if (spec := frozen.spec) is None:
        is_large = change.amax(1) - change.amin(1) > LARGE_CHANGE * spread
        differs = is_large & (alone.argmax(1) != together.argmax(1))
    elif isinstance(spec, Ranking):
        differs = change[:, 0].abs() > LARGE_CHANGE * spread
    else:
        is_large = change.flatten(1).abs().amax(1) > LARGE_CHANGE * spread * spec.has_margin
        differs = is_large & spec.differing(spec.decode(alone), together)
    relabelled = int(differs.sum())
    if relabelled > 1:
        fix = (
            "Make it ignore the padding, by a mask or by the lengths, or pad all inputs to one length."
            if as_log(x).layout.is_ragged
            else "Call .eval() before exporting or tracing it, give its batch normalisation running "
            "statistics, and let neither it nor its transform mix the rows."
        )
        raise InputError(
            f"The {frozen.role.noun} labels {relabelled} of {len(rows)} rows differently alone than "
            f"in a batch, so no guarantee would hold. {fix}"
        )


def needs_float64(frozen: Frozen, x: Inputs) -> bool:
    """Return whether an estimator changes its answers in ONNX, which computes it in float32."""
    batches = list(spread_sample(x, CONVERTED_ROWS).split(min(batch_size_for(x), CONVERTED_BATCH)))
    with tolerating_errors():  # one that cannot be converted is refused at its export
        example = mapped(collated(spread_sample(x, FIRST_ROWS)), Tensor.cpu)
        converted = as_exported(frozen, example, layout_of(x))
        found, exact = (joined([model(batch).cpu() for batch in batches]) for model in (converted, frozen))
        if (spec := frozen.spec) is None:
            differs = found.argmax(1) != exact.argmax(1)
        elif isinstance(spec, Ranking):
            differs = (found - exact)[:, 0].abs() > KERNEL_CHANGE * _spread(frozen, exact)
        else:
            differs = spec.differing(spec.decode(found), exact)
        return int(differs.sum()) > max(CONVERTED_SHARE * len(exact), 1)
    return False


def _spread(frozen: Frozen, scores: Tensor) -> Tensor:
    """Return the standard deviation of the scores. Logits are centred by row, and others by column."""
    return (scores - scores.mean(0 if frozen.spec else 1, keepdim=True)).std(correction=0)


def check_scores(scores: Tensor, labels: Tensor | None, role: Role = FALLBACK) -> None:
    """Refuse a model whose validation `scores` are not finite or, given `labels`, no better than chance."""
    if broken := int((~scores.flatten(1).isfinite().all(1)).sum()):
        raise InputError(
            f"The {role.noun} gives NaN or infinite scores on {broken:,} validation rows. "
            f"Check {role.key}.weights and {role.key}.transform."
        )
    if labels is not None and (verdict := chance_verdict(scores, labels, role)):
        raise InputError(
            f"{verdict} Check {role.key}.weights, {role.key}.transform and the order in {role.key}.classes."
        )


def chance_verdict(scores: Tensor, labels: Tensor, role: Role = FALLBACK) -> str | None:
    """Return a sentence that says so if `[N, classes]` scores are no better than chance, or else None.

    The measure is the mean recall of the classes. Any guess scores 1 / classes on it, however uneven they
    are.
    """
    truth = labels.cpu().numpy()
    counts = np.bincount(truth)
    recalls = np.bincount(truth, scores.argmax(1).cpu().numpy() == truth)[counts > 0] / counts[counts > 0]
    chance = 1 / len(recalls)
    deviation = math.sqrt(chance * (1 - chance) * np.sum(1 / counts[counts > 0])) / len(recalls)
    if len(recalls) == 1 or recalls.mean() > chance + 2 * deviation:
        return None
    return (
        f"The {role.noun} is no better than chance on the validation rows "
        f"(mean recall {recalls.mean():.1%}, chance {chance:.1%})."
    )


def order_note(scores: Tensor, labels: Tensor, classes: Sequence[str], role: Role = FALLBACK) -> str | None:
    """Return a note if the model would be clearly more accurate with its outputs in another order.

    A model with two of ten classes swapped is still far above chance, so `chance_verdict` would miss it.
    """
    from scipy.optimize import linear_sum_assignment  # slow to import, and loading a model needs none of it

    predicted = scores.argmax(1).cpu().numpy()
    truth = labels.cpu().numpy()
    confusion = np.zeros((len(classes), len(classes)))
    np.add.at(confusion, (predicted, truth), 1)
    _, meant = linear_sum_assignment(confusion + np.eye(len(classes)) / 2, maximize=True)
    before = predicted == truth
    after = meant[predicted] == truth
    # This sign test asks for three standard deviations, as the order was picked on these same rows.
    if after.sum() - before.sum() <= 3 * math.sqrt((after != before).sum()):
        return None
    moves = [f"{classes[now]!r} as {classes[then]!r}" for now, then in enumerate(meant) if now != then]
    return (
        f"The {role.noun} would be {after.mean():.2%} right, not {before.mean():.2%}, if its outputs were "
        f"read in another order ({listing(moves, 4)}). List the class of each output in {role.key}.classes."
    )


def digest_of(*tensors: Inputs) -> str:
    """Return the SHA-256 of some tensors or logs. Run folders store it, so it must not change."""
    digest = hashlib.sha256()
    for x in tensors:
        digest.update(np.ascontiguousarray(as_log(x).content()).data)
    return digest.hexdigest()
