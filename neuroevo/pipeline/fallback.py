"""Getting the fallback (the user's own, an earlier run's, or a new one) and the user's candidate stages."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from neuroevo.cascade.group import Member
from neuroevo.cascade.models import custom, vetting
from neuroevo.cascade.models.dense import DenseNetwork
from neuroevo.cascade.models.frozen import Frozen
from neuroevo.cascade.models.output_kinds import (
    check_follows_predict,
    check_kind_of_outputs,
    check_scores_singly,
)
from neuroevo.cascade.models.settings import FALLBACK, ModelSettings, Role
from neuroevo.cascade.models.vetting import digest_of
from neuroevo.cascade.outputs import Tagging
from neuroevo.cascade.outputs.choosing import to_json
from neuroevo.core.errors import InputError
from neuroevo.data.log import typical
from neuroevo.pipeline.agreement import check_same
from neuroevo.pipeline.answers import with_classes_of
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.kinds import for_inputs, for_the_models
from neuroevo.runs.storage import built_in_fallback
from neuroevo.runs.unfinished import pin
from neuroevo.runtimes.model import Model, run_batched


class Fallback(NamedTuple):
    """The model behind the stages. The default stands for a run that has none."""

    module: nn.Module | None = None
    macs: int = 0  # per row
    validation_error: float = 0.0  # 0 if its own answers are the labels
    history: tuple[dict[str, Any], ...] = ()  # of its training, if this run trained it


def with_own_classes(context: Context) -> Context:
    """Under `max_disagreement`, load the user's fallback and make its outputs the classes of the context."""
    settings = context.settings
    if not (settings.max_disagreement and settings.fallback.is_own):
        return context
    spec = context.spec and for_inputs(context.spec, context.splits.train)
    splits = for_the_models(context.splits)
    rows = splits.validation
    model = custom.prepare(
        settings.fallback,
        (),
        rows.x,
        (),
        context.progress.say,
        FALLBACK,
        rows.cluster,
        spec,
        _features(context),
    )
    if rows.queries:
        check_scores_singly(model, rows.queries.rows.x)
    if model.spec is None:
        _check_kind(context, model)
    else:
        _check_estimator(context, model)
    if isinstance(model.spec, Tagging) and not model.spec.padding:
        n_tokens = model.raw(typical(rows.x)).shape[1]
        model.spec = replace(model.spec, n_tokens=n_tokens).sized(model.spec.n_scores)
    width = len(model.reading.columns)
    outputs = f"output{'s' * (width > 1)} of the kind {spec.kind}" if spec else "classes"
    context.progress.say(f"The fallback: {width:,} {outputs}{_macs_clause(model)}.")
    return with_classes_of(model, replace(context, splits=splits))


def _check_kind(context: Context, model: Frozen) -> None:
    """Refuse a model whose outputs do not look like the scores of classes."""
    if context.settings.rivals and not model.reading.has_macs:
        raise InputError("rivals=true compares MACs, and the fallback's are unknown. Set fallback.macs.")
    task = context.splits.task
    rows = custom.tried_rows(context.splits.validation.x)
    # Where labels set the budget, the model is checked against them, so its top class is the answer.
    stated = task.stated_kind or (None if context.settings.max_disagreement else "classification")
    check_kind_of_outputs(model, rows, context.settings.fallback, stated, len(task.classes))
    _check_estimator(context, model)


def _check_estimator(context: Context, model: Frozen) -> None:
    if context.settings.fallback.threshold is None:
        check_follows_predict(model, context.splits.validation.x)


def _features(context: Context) -> Sequence[str]:
    return encoding.features if (encoding := context.splits.encoding) else ()


def get_fallback(context: Context) -> Fallback:
    """Load, reuse or train the fallback, check it, and tie the run's checkpoints to it."""
    settings = context.settings.fallback
    train = context.splits.train
    validation = context.splits.validation
    trained_on = digest_of(train.x, train.y)
    history: list[dict[str, Any]] = []
    module: Any = None
    if own := context.own:  # its answers will be the labels, so there is nothing to check it against
        _pin(context, trained_on + digest_of(*own.identity()) + (str(to_json(own.spec)) if own.spec else ""))
        return Fallback(own, context.ranks.first(lambda: own.macs))
    if settings.is_own:
        module = _prepared(context, settings, FALLBACK)
        _check_kind(context, module)
    elif settings.reuse:
        run_dir = settings.reuse
        kind = settings.kind_for(len(context.shape))
        module = context.ranks.first(lambda: _reused(run_dir, kind, trained_on)).to(train.x.device)
    elif context.settings.has_fallback:
        from neuroevo.train.fallback import train_fallback  # Lightning takes seconds to import

        _pin(context, trained_on)
        augment = context.settings.augment
        seed = context.settings.seed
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
        _pin(context, trained_on + digest_of(*(module.identity() if settings.is_own else module.weights())))
    elif verdict := vetting.chance_verdict(scores, validation.y):
        context.progress.say(f"Note: {verdict} Check the labels, or bring more rows.")
    if context.settings.max_disagreement:
        error = 0.0
    return Fallback(module, *context.ranks.first(lambda: (module.macs, error)), tuple(history))


def get_candidates(context: Context) -> list[Member]:
    """Return the user's candidate stages, prepared and checked like a custom fallback."""
    members = []
    for name, settings in context.settings.candidates.items():
        role = Role.candidate(name)
        model = _prepared(context, settings, role)
        _vet(context, model, run_batched(model, context.splits.validation.x), role, settings.classes is None)
        check_same(f"weights of the {role.noun}", digest_of(*model.weights()), context.ranks)
        members.append(Member(name, model))
    return members


def _prepared(context: Context, settings: ModelSettings, role: Role) -> Frozen:
    validation = context.splits.validation
    present = {*context.splits.train.y.unique().tolist(), *validation.y.unique().tolist()}
    present |= set(range(len(context.classes)) if context.own else ())
    empty = [name for number, name in enumerate(context.classes) if number not in present]
    return custom.prepare(
        settings,
        context.classes,
        validation.x,
        empty,
        context.progress.say,
        role,
        validation.cluster,
        context.spec,
        _features(context),
    )


def _vet(context: Context, model: Model, scores: Tensor, role: Role, guessed_order: bool) -> None:
    """Check a model's validation scores. If we guessed the order of its classes, a wrong one is an error."""
    labels = context.splits.validation.y
    say = context.progress.say
    if context.own:  # the labels, if there are any, must not influence the run
        return vetting.check_scores(scores, None, role)
    right = (scores.argmax(1) == labels).double().mean()
    say(f"The {role.noun}: {right:.2%} right on the validation rows{_macs_clause(model)}.")
    if note := vetting.order_note(scores, labels, context.classes, role):
        if guessed_order:
            raise InputError(f"{vetting.chance_verdict(scores, labels, role) or ''} {note}".lstrip())
        say(f"Note: {note}")
    vetting.check_scores(scores, labels, role)


def _macs_clause(model: Model) -> str:
    is_counted = not isinstance(model, Frozen) or model.reading.has_macs
    return f", {model.macs:,} MACs per sample" * is_counted


def _reused(run_dir: str, kind: str, trained_on: str) -> DenseNetwork:
    module = built_in_fallback(run_dir)
    if module is None or module.kind != kind:
        raise InputError(f"fallback.reuse={run_dir} holds no built-in fallback of kind {kind}.")
    if module.trained_on != trained_on:
        raise InputError(
            f"The fallback in {run_dir} trained on other rows, which would make the guarantee false. "
            "Use that run's task, split and certify settings, or drop fallback.reuse."
        )
    return module


def _pin(context: Context, digest: str) -> None:
    """Tie the checkpoints to these rows and this fallback, so that a run cannot resume with others."""
    for rows in (context.splits.validation, context.splits.calibration):
        digest += digest_of(rows.x, rows.y)
    check_same("rows or fallback weights", digest, context.ranks)
    if message := pin(context.checkpoints, digest, context.splits.encoding is not None):
        context.progress.say(message)
