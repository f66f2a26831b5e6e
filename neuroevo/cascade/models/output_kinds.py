"""Refusing a model whose answer is not its top class, since the top class is all that a cascade keeps."""

import torch
from torch import Tensor

from neuroevo.cascade.models.frozen import Frozen
from neuroevo.cascade.models.settings import ModelSettings
from neuroevo.core.errors import InputError
from neuroevo.data.log import Inputs, as_log, collated, shortest_and_longest, typical

SUM_TOLERANCE = 0.02  # probabilities that were rounded to bfloat16 or int8 sum to 1 within this
MIN_ROWS = 8  # fewer rows could look like anything by chance
CONFIGURED_KINDS = {"regression": "a regressor", "multi_label_classification": "a multi-label model"}


def are_probabilities(outputs: Tensor) -> bool:
    """Return whether `[N, outputs]` look like the probabilities of exclusive classes, rather than logits."""
    sum_to_one = outputs.shape[1] == 1 or bool(((outputs.sum(1) - 1).abs() < SUM_TOLERANCE).all())
    return _in_unit_range(outputs) and sum_to_one


def check_one_class_each(frozen: Frozen, x: Inputs) -> None:
    """Refuse a model that scores each token or pixel of an input, as a tagger does."""
    noun = frozen.role.noun
    rows = [typical(x)]
    if as_log(x).layout.is_ragged:  # a tagger's outputs change their shape with the length of the row
        rows.append(collated(x[shortest_and_longest(x)[:1]]))
    shapes = [frozen.output_shape(row) for row in rows]
    if sum(size > 1 for size in shapes[0]) > 1 or len(set(shapes)) > 1:
        raise InputError(
            f"The {noun} must give scores of shape [N, classes], but gives {list(shapes[0])} for one input. "
            "A cascade gives each input one class, so it cannot serve a model that tags tokens or pixels."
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
        if not (described or n_labels == 2):
            raise InputError(
                f"The fallback has one output, here from {outputs.min():.3g} to {outputs.max():.3g}. "
                'If it is the logit or probability of a yes or no, set task.kind=binary (kind="binary" in '
                "Python). A regressor or a reranker is not supported: a cascade keeps a class, not the value."
            )
    elif stated_kind is None and (kind := _other_kind(frozen, outputs, settings)):
        raise InputError(
            f"The fallback looks like {kind}. A cascade keeps only the top class of each input. If that is "
            'all that you use, set task.kind=classification (kind="classification" in Python).'
        )


def _other_kind(frozen: Frozen, outputs: Tensor, settings: ModelSettings) -> str | None:
    """Return what the model's config or its outputs show it to be, if that is not a classifier."""
    for module in frozen.model.modules():  # a transformers model says what it was trained for
        problem = getattr(getattr(module, "config", None), "problem_type", None)
        if isinstance(problem, str) and problem in CONFIGURED_KINDS:
            return f"{CONFIGURED_KINDS[problem]}, as its config has problem_type={problem}"
    if len(outputs) < MIN_ROWS or settings.probabilities is not None or are_probabilities(outputs):
        return None
    if ((outputs.norm(dim=1) - 1).abs() < SUM_TOLERANCE).all():
        return "an embedding model, as each row of its outputs has length 1"
    if _in_unit_range(outputs):
        return "a multi-label model, as its outputs lie between 0 and 1 and do not sum to 1"
    return None


def _in_unit_range(outputs: Tensor) -> bool:
    return bool(((outputs >= 0) & (outputs <= 1)).all())
