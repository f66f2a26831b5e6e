"""Augmented samples of the training rows, from which small models learn a user's heavy model."""

import numpy as np
import torch

from neuroevo.cascade.outputs import Ranking, Tagging
from neuroevo.compress.build import Compressed
from neuroevo.core.ranks import Ranks
from neuroevo.core.seeds import generator
from neuroevo.data.log import as_log, layout_of
from neuroevo.data.rows import Rows
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.fallback import Fallback
from neuroevo.pipeline.features import MAX_VALUES
from neuroevo.pipeline.plan_runner import is_worth_training
from neuroevo.pipeline.whole_models import standalone
from neuroevo.train.augmented import scored, with_default_augmentation, with_neighbours
from neuroevo.train.featurizers import is_signal

# Limits on the augmented samples.
SCORING_SECONDS = 30  # as estimated by the cost model
MAX_SAMPLES_PER_ROW = 64
MAX_SAMPLES = 100_000
MIN_SAMPLES_PER_ROW = 1.5  # fewer are not worth making
SCORING_PARTS = 20
MAX_VECTOR_VALUES = 2**22  # in all the training rows; more need no samples between them


def augmented_rows(context: Context, fallback: Fallback, whole: list[Compressed]) -> Rows | None:
    """Return the training rows and then augmented samples of them, which the fastest whole model scores.

    This is for a user's heavy model on images, signals or vectors. The setting `augment` replaces it.
    """
    train = context.splits.train
    settings = context.settings
    is_image_or_signal = not layout_of(train.x) and (len(context.shape) == 3 or is_signal(context.shape))
    layout = as_log(train.x).layout
    is_vector = (
        layout.container == "tensor" and layout.fields[0].is_float and len(layout.fields[0].shape) == 1
    )
    is_vector = is_vector and not layout.is_ragged and train.x.shape.numel() <= MAX_VECTOR_VALUES
    if not (is_image_or_signal or is_vector) or settings.augment.active or train.scores is None:
        return None
    if isinstance(context.spec, Tagging | Ranking):
        return None
    if not (context.wants_compression and is_worth_training(context, fallback)):
        return None
    assert fallback.module is not None
    teachers = [fallback.module, *standalone(whole).values()]
    # Measured times differ between the ranks, which must all make the same samples.
    row_seconds = context.ranks.first(
        lambda: [context.cost.of_model(teacher, fallback.macs).row for teacher in teachers]
    )
    affordable = len(train) + int(SCORING_SECONDS / min(row_seconds))
    count = min(affordable, MAX_SAMPLES_PER_ROW * len(train), MAX_SAMPLES)
    count = min(count, MAX_VALUES // context.shape[0]) if is_vector else count
    if count < MIN_SAMPLES_PER_ROW * len(train):
        return None
    # Seeds and checkpoints know augmented samples by the name "views".
    rng = generator(settings.seed, "views")
    samples = (
        with_neighbours(train.x, count, train.cluster, rng)
        if is_vector
        else with_default_augmentation(train.x, count, rng)
    )

    def new_scores() -> np.ndarray:
        if (state := context.checkpoints.load("views")) is None:
            positions = np.array_split(np.arange(len(train), count), SCORING_PARTS)
            parts = [samples[part] for part in positions if len(part)]
            state = {
                "scores": scored(teachers[np.argmin(row_seconds)], parts, context.progress, Ranks()).numpy()
            }
            context.checkpoints.save("views", state)
        return state["scores"]

    scores = torch.cat([train.scores, train.scores.new_tensor(context.ranks.first(new_scores))])
    if is_vector:  # the rows themselves have lost their outliers too, so their scores may be others
        samples, scores = samples[len(train) :], scores[len(train) :]
    return Rows(samples, scores.argmax(1), np.arange(len(scores)), scores=scores)
