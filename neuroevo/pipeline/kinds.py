"""Completing the `OutputSpec` of a run with what only its rows show."""

from dataclasses import replace
from typing import Any

import torch

from neuroevo.cascade.outputs import OutputSpec, Ranking, Regression, Tagging
from neuroevo.core.errors import InputError
from neuroevo.data.document_batches import MASK
from neuroevo.data.documents import documents_of, is_padded
from neuroevo.data.log import as_log
from neuroevo.data.rows import Rows
from neuroevo.data.splits import Splits
from neuroevo.train.lengths import fit_lengths

FLOAT_STEPS = 8  # a tolerance must span so many float32 values, as the order of a sum moves a result by a few


def with_spec(splits: Splits, spec: OutputSpec) -> Splits:
    """Return the split of a task that has this spec."""
    return replace(splits, task=replace(splits.task, spec=spec))


def for_the_models(splits: Splits) -> Splits:
    """Return the rows that the models score. In a ranking those are the documents, and otherwise the same."""
    if not isinstance(splits.task.spec, Ranking):
        return splits
    parts: dict[str, Any] = {name: documents_of(rows) for name, rows in splits.named().items() if len(rows)}
    return replace(splits, **parts)


def for_inputs(spec: OutputSpec, rows: Rows) -> OutputSpec:
    """Return the spec with the form of the inputs: how they are padded, and how many axes they have."""
    layout = as_log(rows.x).layout
    if isinstance(spec, Ranking):
        return replace(
            spec, padded=is_padded(rows.x), n_axes=1 + max(len(field.shape) for field in layout.fields)
        )
    if not isinstance(spec, Tagging):
        return spec
    for lengths in fit_lengths(rows.x, rows.cluster):
        names = [name for name, axis in lengths.axes if axis == 1 and name in lengths.padding]
        if names and not lengths.pads_left:
            name = MASK if MASK in names else names[0]
            return replace(spec, padding=(name, lengths.padding[name]))
    if any(field.name == MASK for field in layout.fields) and not any(
        own.pads_left for own in fit_lengths(rows.x)
    ):
        return replace(spec, padding=(MASK, 0))  # none of these rows is padded, but later ones may be
    if layout.is_ragged or any(field.name == MASK for field in layout.fields):
        raise InputError(
            "A tagger's inputs must be [N, tokens, ...], and padded on the right with one value or with a "
            "mask beside them. Change the collate_fn so that they are."
        )
    return spec


def with_scores_seen(spec: OutputSpec, train: Rows) -> OutputSpec:
    """Return the spec with what the fallback's scores for the training rows show, and check its settings."""
    scores = train.scores
    assert scores is not None
    if isinstance(spec, Tagging):
        usual = (spec.decode(scores).flatten() + 1).bincount(minlength=2)[1:].argmax()
        return replace(spec, usual=int(usual)).sized(spec.n_scores)
    if isinstance(spec, Regression):
        least = FLOAT_STEPS * torch.finfo(torch.float32).eps * scores.abs().median(0).values.max().item()
        if spec.tolerance < least:
            raise InputError(
                f"A cascade computes in float32, which cannot keep these values within {spec.tolerance:g}. "
                f"Raise the tolerance to {least:.1g}, or subtract a constant from the model's outputs."
            )
    if (
        isinstance(spec, Ranking)
        and train.queries
        and (train.queries.present.sum(1) <= spec.top_k).double().mean() > 0.5
    ):
        raise InputError(
            f"Most queries have no more than top_k={spec.top_k} documents, so there is nothing to choose. "
            "Lower top_k. In a table with one document in each row, keep the rows of a query together."
        )
    return spec
