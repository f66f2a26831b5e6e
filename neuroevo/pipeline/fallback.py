"""Getting the fallback: the user's own, an earlier run's, or one trained now. And the user's candidates."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from neuroevo.cascade.group import Member
from neuroevo.cascade.models import custom, vetting
from neuroevo.cascade.models.dense import DenseNetwork
from neuroevo.cascade.models.frozen import Frozen
from neuroevo.cascade.models.output_kinds import check_kind_of_outputs
from neuroevo.cascade.models.settings import FALLBACK, ModelSettings, Role
from neuroevo.cascade.models.vetting import digest_of
from neuroevo.core.errors import InputError
from neuroevo.pipeline.agreement import check_same
from neuroevo.pipeline.answers import with_classes_of
from neuroevo.pipeline.context import Context
from neuroevo.runs.storage import built_in_fallback
from neuroevo.runs.unfinished import pin
from neuroevo.runtimes.model import Model, run_batched


class Fallback(NamedTuple):
    module: nn.Module | None = None
    macs: int = 0
    validation_error: float = 0.0
    history: tuple[dict[str, Any], ...] = ()


def with_own_classes(context: Context) -> Context:
    """Under `max_disagreement`, the classes are those of the user's fallback."""
    settings = context.settings
    if not (settings.max_disagreement and settings.fallback.is_own):
        return context
    rows = context.splits.validation
    model = custom.prepare(settings.fallback, (), rows.x, say=context.progress.say, cluster=rows.cluster)
    _check_kind(context, model)
    context.progress.say(
        f"The fallback: {len(model.reading.columns):,} classes, {model.macs:,} MACs per sample."
    )
    return with_classes_of(model, context)


def _check_kind(context: Context, model: Frozen) -> None:
    task, rows = context.splits.task, custom.tried_rows(context.splits.validation.x)
    # Where labels set the budget, the model is checked against them, so its top class is the answer.
    stated = task.stated_kind or (None if context.settings.max_disagreement else "classification")
    check_kind_of_outputs(model, rows, context.settings.fallback, stated, len(task.classes))


def get_fallback(context: Context) -> Fallback:
    settings, train, validation = context.settings.fallback, context.splits.train, context.splits.validation
    trained_on = digest_of(train.x, train.y)
    history: list[dict[str, Any]] = []
    module: Any = None
    if own := context.own:  # its answers will be the labels, so there is nothing to hold it against
        _pin(context, trained_on + digest_of(*own.weights()))
        return Fallback(own, context.ranks.first(lambda: own.macs))
    if settings.is_own:
        module = _prepared(context, settings, FALLBACK)
        _check_kind(context, module)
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
    if not history:
        _vet(context, module, scores, FALLBACK, guessed_order=module.external and settings.classes is None)
        _pin(context, trained_on + digest_of(*module.weights()))
    elif verdict := vetting.chance_verdict(scores, validation.y):
        context.progress.say(f"Note: {verdict} Check the labels, or bring more rows.")
    error *= not context.settings.max_disagreement
    return Fallback(module, *context.ranks.first(lambda: (module.macs, error)), tuple(history))


def get_candidates(context: Context) -> list[Member]:
    """The user's own, prepared and checked like a custom fallback."""
    members = []
    for name, settings in context.settings.candidates.items():
        model = _prepared(context, settings, role := Role.candidate(name))
        _vet(context, model, run_batched(model, context.splits.validation.x), role, settings.classes is None)
        check_same(f"weights of the {role.noun}", digest_of(*model.weights()), context.ranks)
        members.append(Member(name, model))
    return members


def _prepared(context: Context, settings: ModelSettings, role: Role) -> Frozen:
    train, validation = context.splits.train, context.splits.validation
    present = {*train.y.unique().tolist(), *validation.y.unique().tolist()}
    present |= set(range(len(context.classes)) if context.own else ())
    empty = [name for number, name in enumerate(context.classes) if number not in present]
    return custom.prepare(
        settings, context.classes, validation.x, empty, context.progress.say, role, validation.cluster
    )


def _vet(context: Context, model: Model, scores: Tensor, role: Role, guessed_order: bool) -> None:
    labels, say = context.splits.validation.y, context.progress.say
    if context.own:  # the labels, if there are any, steer nothing
        return vetting.check_scores(scores, None, role)
    right = (scores.argmax(1) == labels).double().mean()
    say(f"The {role.noun}: {right:.2%} right on the validation rows, {model.macs:,} MACs per sample.")
    if note := vetting.order_note(scores, labels, context.classes, role):
        if guessed_order:
            raise InputError(f"{vetting.chance_verdict(scores, labels, role) or ''} {note}".lstrip())
        say(f"Note: {note}")
    vetting.check_scores(scores, labels, role)


def _reused(run_dir: str, kind: str, trained_on: str) -> DenseNetwork:
    if (module := built_in_fallback(run_dir)) is None or module.kind != kind:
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
