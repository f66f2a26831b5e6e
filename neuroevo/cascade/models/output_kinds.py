"""Checking that a model's outputs suit their kind, and asking for the kind where it is not clear."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from neuroevo.cascade.models.frozen import Frozen
from neuroevo.cascade.models.hub_kinds import ASK_ONE_OUTPUT, PROBLEM_KINDS
from neuroevo.cascade.models.settings import ModelSettings
from neuroevo.cascade.models.vetting import LARGE_CHANGE
from neuroevo.cascade.outputs import Embedding, Ranking, Tagging
from neuroevo.core.errors import InputError
from neuroevo.core.failures import tolerating_errors
from neuroevo.data.log import Inputs, as_log, collated, shortest_and_longest, spread_sample, typical
from neuroevo.nets.margin import margin
from neuroevo.runtimes.functions import Estimator

SUM_TOLERANCE = 0.02  # probabilities that were rounded to bfloat16 or int8 sum to 1 within this
MIN_ROWS = 8  # fewer rows could look like anything by chance
NOUNS = {"regression": "a regressor", "multilabel": "a multi-label model", "embedding": "an embedding model"}
MAX_OUTPUTS = 65_536
PREDICTED_ROWS = 2048  # on which the answers of an estimator are compared with its scores


def are_probabilities(outputs: Tensor, kind: str = "classification") -> bool:
    """Return whether the outputs of this kind look like probabilities, rather than logits."""
    if kind not in ("classification", "tagging"):
        return kind == "multilabel" and _in_unit_range(outputs)
    sum_to_one = outputs.shape[-1] == 1 or bool(((outputs.sum(-1) - 1).abs() < SUM_TOLERANCE).all())
    return _in_unit_range(outputs) and sum_to_one


def gives_logits(model: nn.Module) -> bool:
    """Return whether the model is known to give no probabilities, whatever its outputs look like."""
    return isinstance(model, Estimator) and model.method == "decision_function"


def check_shape_of_outputs(frozen: Frozen, x: Inputs, n_outputs: int) -> None:
    """Refuse a model whose outputs for one input cannot be those of its kind."""
    noun = frozen.role.noun
    spec = frozen.spec
    if spec and spec.n_scores not in (0, n_outputs):
        raise InputError(f"The {noun} has {n_outputs:,} outputs, and this run is for {spec.n_scores:,}.")
    if n_outputs > MAX_OUTPUTS:
        raise InputError(f"The {noun} has {n_outputs:,} outputs, and the limit is {MAX_OUTPUTS:,}.")
    if isinstance(spec, Ranking) and n_outputs > 1:
        raise InputError(
            f"In a ranking the {noun} must give each document one score, and it gives {n_outputs}."
        )
    if isinstance(spec, Tagging | Embedding) and n_outputs < 2:
        raise InputError(f"The kind {spec.kind} needs at least two outputs, and the {noun} has one.")
    if isinstance(spec, Tagging):
        return
    rows = [typical(x)]
    if as_log(x).layout.is_ragged:  # a tagger's outputs change their shape with the length of the row
        rows.append(collated(x[shortest_and_longest(x)[:1]]))
    shapes = [frozen.output_shape(row) for row in rows]
    if sum(size > 1 for size in shapes[0]) > 1 or len(set(shapes)) > 1:
        raise InputError(
            f"The {noun} must give scores of shape [N, outputs], but gives {list(shapes[0])} for one input. "
            "If it tags tokens, return [N, tokens, tags], and set task.kind=tagging (kind= in Python)."
        )


def check_scores_singly(frozen: Frozen, queries: Inputs) -> None:
    """Refuse a ranking model whose score for a document depends on the other documents of its query."""
    batch = collated(spread_sample(queries, 2))
    singly = frozen(batch)
    together = None
    with tolerating_errors(), torch.no_grad(), frozen.eval_mode:  # most models take only single documents
        together = frozen.call(batch).reshape(singly.shape).to(singly)
    present = singly > -torch.inf
    if (
        together is not None
        and (together - singly)[present].abs().max() > LARGE_CHANGE * singly[present].std()
    ):
        raise InputError(
            f"The {frozen.role.noun} scores a document differently among the others of its query than alone. "
            "Only the documents near the cut reach it, so it must score each by itself. Leave out any "
            "softmax or attention over the documents."
        )


def check_follows_predict(frozen: Frozen, x: Inputs) -> None:
    """Refuse a classifier, such as one with a tuned threshold, whose `predict` differs from its scores."""
    model = frozen.model
    if not (isinstance(model, Estimator) and model.follows_predict) or frozen.transform:
        return
    if not frozen.reading.kind == model.kind in ("classification", "multilabel"):
        return
    batch = collated(spread_sample(x, PREDICTED_ROWS))
    predicted = model.predicted(batch)
    if frozen.spec:
        scores = frozen(batch).numpy(force=True)
        differs = (((scores > 0) != (predicted > 0)) & (scores != 0)).any(1)
    else:
        top = replace(frozen.reading, columns=list(range(len(model.classes)))).logits(frozen.raw(batch)).cpu()
        is_clear = margin(top, top.shape[1]).numpy() > 0
        differs = (model.estimator.classes_[top.argmax(1).numpy()] != predicted[:, 0]) & is_clear
    if differs.any():
        raise InputError(
            f"The {frozen.role.noun}'s predict differs from what its {model.method} gives on "
            f"{differs.sum():,} of {len(differs):,} rows. Pass the method that gives your answer, as "
            "in fallback=model.decision_function, or set its threshold."
        )


def check_kind_of_outputs(
    frozen: Frozen, x: Inputs, settings: ModelSettings, stated_kind: str | None, n_labels: int
) -> None:
    """Refuse a fallback whose outputs may not be class scores, unless the user has said that they are.

    `n_labels` counts the classes among the rows' labels, and is 0 for a log without any.
    """
    with torch.no_grad():
        outputs = frozen.raw(collated(x))
    width = outputs.shape[1]
    if stated_kind == "binary":
        if width > 1:
            raise InputError(f"The kind binary is for a model with one output, and the fallback has {width}.")
        return
    if width == 1:
        described = settings.threshold or settings.classes or settings.probabilities
        has_classes = isinstance(frozen.model, Estimator) and frozen.model.classes
        if not (described or has_classes or n_labels == 2):
            raise InputError(
                f"The fallback has one output, here from {outputs.min():.3g} to {outputs.max():.3g}. "
                f"{ASK_ONE_OUTPUT}"
            )
    elif stated_kind is None and (found := _other_kind(frozen, outputs, settings)):
        kind, reason = found
        raise InputError(
            f"The fallback looks like {NOUNS[kind]}, as {reason}. If so, set task.kind={kind} "
            f'(kind="{kind}" in Python). If you use only its top class, set task.kind=classification.'
        )


def _other_kind(frozen: Frozen, outputs: Tensor, settings: ModelSettings) -> tuple[str, str] | None:
    """Return the kind that the model or its outputs show, with the reason, if that is not classification."""
    model = frozen.model
    if isinstance(model, Estimator) and model.kind:
        return (model.kind, f"it is a {type(model.estimator).__name__}") if model.kind in NOUNS else None
    for module in model.modules():  # a transformers model says what it was trained for
        problem = getattr(getattr(module, "config", None), "problem_type", None)
        if isinstance(problem, str) and problem in PROBLEM_KINDS:
            return PROBLEM_KINDS[problem], f"its config has problem_type={problem}"
    if len(outputs) < MIN_ROWS or settings.probabilities is not None or are_probabilities(outputs):
        return None
    if ((outputs.norm(dim=1) - 1).abs() < SUM_TOLERANCE).all():
        return "embedding", "each row of its outputs has length 1"
    if _in_unit_range(outputs):
        return "multilabel", "its outputs lie between 0 and 1 and do not sum to 1"
    return None


def _in_unit_range(outputs: Tensor) -> bool:
    return bool(((outputs >= 0) & (outputs <= 1)).all())
