"""Computing the features that the evolved nets train on, unless those are simply the pooled rows."""

from dataclasses import replace
from typing import Any

import torch.nn.functional as F

from neuroevo.data.inputs import subsample
from neuroevo.data.log import as_log
from neuroevo.data.rows import Rows
from neuroevo.pipeline.context import Context
from neuroevo.runtimes.model import run_batched
from neuroevo.train.featurizers import fit_featurizer

MAX_VALUES = 2**26  # of the features that are held in memory


def with_features(context: Context, samples: Rows | None = None) -> Context:
    """Return the context with its `featurizer` and its `features`, if the task needs them.

    `samples` are the training rows and then augmented samples of them, with the fallback's scores.
    """
    train = context.splits.train
    rows = samples or train
    if context.featurized:
        assert train.scores is not None
        scores: Any = train.scores
        if context.spec:  # a bag of tokens learns the differences between the columns
            scores = None if context.why_no_nets else F.pad(context.for_nets(train).y, (0, 1))
        featurizer, features = fit_featurizer(train.x, scores, context.settings.pooling, train.cluster)
        context = replace(context, featurizer=featurizer)
        if samples is None:
            return replace(context, features=replace(train, x=features))
    elif samples is None and as_log(train.x).in_memory:
        return context
    kept = subsample(len(rows), MAX_VALUES // run_batched(context.reader, rows.x[:1]).numel())
    x = run_batched(context.reader, rows.x[kept])
    scores = None if rows.scores is None else rows.scores[kept]
    return replace(context, features=Rows(x, rows.y[kept], kept, scores=scores))
