"""The rows that the evolved nets train on, where those are not simply the task's."""

from dataclasses import replace

from neuroevo.data.inputs import subsample
from neuroevo.data.log import Log
from neuroevo.data.rows import Rows
from neuroevo.pipeline.context import Context
from neuroevo.runtimes.model import run_batched
from neuroevo.train.featurizers import fit_featurizer

MAX_VALUES = 2**26  # of the features that are held in memory


def with_features(context: Context, views: Rows | None = None) -> Context:
    """`views` are the training rows and then altered copies of them, with scores."""
    train, rows = context.splits.train, views or context.splits.train
    if context.featurized:
        assert train.scores is not None
        featurizer, features = fit_featurizer(train.x, train.scores, context.settings.pooling, train.cluster)
        context = replace(context, featurizer=featurizer)
        if views is None:
            return replace(context, features=replace(train, x=features))
    elif views is None and not isinstance(train.x, Log):
        return context
    kept = subsample(len(rows), MAX_VALUES // run_batched(context.reader, rows.x[:1]).numel())
    x, scores = run_batched(context.reader, rows.x[kept]), None if rows.scores is None else rows.scores[kept]
    return replace(context, features=Rows(x, rows.y[kept], kept, scores=scores))
