"""Getting the fallback: the user's own, an earlier run's, or one trained now."""

from typing import Any, NamedTuple

from torch import nn

from neuroevo.cascade.models import custom
from neuroevo.cascade.models.built_in import Conventional, run_batched
from neuroevo.cascade.models.frozen import Frozen
from neuroevo.core.errors import InputError
from neuroevo.pipeline.agreement import check_same, digest_of
from neuroevo.pipeline.context import Context
from neuroevo.runs.storage import load
from neuroevo.runs.unfinished import pin


class Fallback(NamedTuple):
    module: nn.Module | None = None
    macs: int = 0
    validation_error: float = 0.0
    history: tuple[dict[str, Any], ...] = ()


def get_fallback(context: Context) -> Fallback:
    settings, train, validation = context.settings.fallback, context.splits.train, context.splits.validation
    trained_on = digest_of(train.x, train.y)
    history: list[dict[str, Any]] = []
    module: Any = None
    if settings.kind == "custom":
        present = {*train.y.unique().tolist(), *validation.y.unique().tolist()}
        empty = [name for number, name in enumerate(context.classes) if number not in present]
        module = custom.prepare(settings, context.classes, validation.x, empty, context.progress.say)
    elif settings.reuse:
        run_dir, kind = settings.reuse, settings.kind_for(len(context.shape))
        module = context.ranks.first(lambda: _reused(run_dir, kind, trained_on)).to(train.x.device)
    elif context.settings.has_fallback:
        from neuroevo.train.fallback import train_fallback  # Lightning takes seconds to import

        _pin(context, trained_on)
        augment, seed = context.settings.augment, context.settings.seed
        module, history = train_fallback(
            context.splits, settings, augment, seed, context.progress, context.checkpoints, context.ranks
        )
        module.trained_on = trained_on
    else:
        _pin(context, trained_on)
        return Fallback()

    scores = run_batched(module, validation.x)
    error = (scores.argmax(1) != validation.y).double().mean().item()
    macs, doubt = (settings.macs, None) if settings.macs else custom.cost_of(module, train.x)
    if doubt:
        context.progress.say(f"Note: {doubt}")
    if not history:
        context.progress.say(
            f"The fallback: {1 - error:.2%} right on the validation rows, {macs:,} MACs per sample."
        )
        if note := custom.order_note(scores, validation.y, context.classes):
            if settings.kind == "custom" and settings.classes is None:  # the order was only our guess
                raise InputError(f"{custom.chance_verdict(scores, validation.y) or ''} {note}".lstrip())
            context.progress.say(f"Note: {note}")
        custom.check_scores(scores, validation.y)
        weights = module.weights() if isinstance(module, Frozen) else module.state_dict().values()
        _pin(context, trained_on + digest_of(*weights))
    elif verdict := custom.chance_verdict(scores, validation.y):
        context.progress.say(f"Note: {verdict} Check the labels, or bring more rows.")
    return Fallback(module, *context.ranks.first(lambda: (macs, error)), tuple(history))


def _reused(run_dir: str, kind: str, trained_on: str) -> Conventional:
    try:
        module = load(run_dir).fallback
    except custom.NeedsModelError:
        module = None
    if not isinstance(module, Conventional) or module.kind != kind:
        raise InputError(f"fallback.reuse={run_dir} holds no built-in fallback of kind {kind}.")
    if module.trained_on != trained_on:
        raise InputError(
            f"The fallback in {run_dir} trained on other rows, which would make the guarantee false. "
            "Use that run's task, split and certify settings, or drop fallback.reuse."
        )
    return module


def _pin(context: Context, digest: str) -> None:
    """From here on there is progress to keep, and it is good for these rows and this fallback alone."""
    for rows in (context.splits.validation, context.splits.calibration):
        digest += digest_of(rows.x, rows.y)
    check_same("rows or fallback weights", digest, context.ranks)
    if message := pin(context.checkpoints, digest, context.splits.encoding is not None):
        context.progress.say(message)
