"""What every step of one fit is given."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from neuroevo.cascade.certify import Budget, rare_classes, with_coverage
from neuroevo.cascade.cost import MacCost, TimeCost
from neuroevo.cascade.models.frozen import Frozen
from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.progress import Progress
from neuroevo.core.ranks import Ranks
from neuroevo.data.featurizer import Featurizer
from neuroevo.data.inputs import InputProfile, profile_inputs
from neuroevo.data.log import Log, layout_of, typical
from neuroevo.data.pooling import Pooling
from neuroevo.data.ranges import without_outliers
from neuroevo.data.rows import Rows
from neuroevo.data.splits import Splits
from neuroevo.evolve.targets import TargetScale
from neuroevo.pipeline.settings import Settings
from neuroevo.runtimes.model import run_batched
from neuroevo.train.featurizers import is_signal

ROWS_PER_CLASS = 10
History = list[dict[str, Any]]


@dataclass(frozen=True)
class Context:
    splits: Splits
    settings: Settings
    progress: Progress = field(default_factory=Progress)
    checkpoints: Checkpoints = field(default_factory=Checkpoints)  # only rank 0 has a folder
    ranks: Ranks = field(default_factory=Ranks)
    notes: list[str] = field(default_factory=list)
    own: Frozen | None = None  # the user's fallback, where it was needed early, for its classes
    featurizer: Featurizer | None = None
    features: Rows | None = None  # what the evolved nets train on, if not the pooled training rows

    @property
    def classes(self) -> tuple[str, ...]:
        return self.splits.task.classes

    @property
    def class_weights(self) -> np.ndarray | None:
        named = self.settings.objective.class_weights
        return np.array([named.get(name, 1.0) for name in self.classes]) if named else None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.splits.train.x.shape[1:])

    @property
    def pooling(self) -> Pooling | None:
        return self.settings.pooling.for_shape(self.shape)

    def note(self, text: str) -> None:
        """Said now, and kept for the report."""
        self.progress.say(f"Note: {text}")
        self.notes.append(text)

    @property
    def wants_copies(self) -> bool:
        return self.settings.copies and self.settings.certified and self.settings.cost == "time"

    @property
    def has_rows_to_learn(self) -> bool:
        """Whether a model could learn the fallback's answers from the training rows, and be certified."""
        if self.settings.certified and self.budget.thin_classes:
            return False
        return len(self.splits.train) >= ROWS_PER_CLASS * len(self.splits.train.y.unique())

    @property
    def featurized(self) -> bool:
        """Whether the inputs need a featuriser. Spectra are for a processor, not for the C export."""
        timed = self.settings.fallback.is_own and self.settings.certified and self.settings.cost == "time"
        return layout_of(self.splits.train.x) is not None or (timed and is_signal(self.shape))

    @property
    def reader(self) -> Any:
        """From a batch to what the evolved nets read of it."""
        return self.featurizer.features if self.featurizer else self.pooling or (lambda x: x)

    def pooled(self, rows: Rows) -> Rows:
        """The rows as the evolved nets see them."""
        if rows is self.splits.train and self.features:
            return self.features
        if self.featurizer or isinstance(rows.x, Log):
            return replace(rows, x=run_batched(self.reader, rows.x))
        if rows is self.splits.train and self.settings.certified and rows.x.ndim != 4:
            # The saved weights and scaling must not show what only a few rows hold.
            return replace(rows, x=without_outliers(rows.x, rows.cluster))
        return replace(rows, x=self.pooling(rows.x)) if self.pooling else rows

    @property
    def level(self) -> int | None:
        """The input that holds a trending series' level, whose change the nets forecast."""
        return self.splits.encoding.level if self.splits.encoding else None

    @cached_property
    def readable(self) -> Rows:
        """The training rows without that level. What never varies is neither read by the nets nor guarded."""
        train = self.splits.train
        if self.level is None:
            return train
        return replace(train, x=train.x.index_fill(1, train.y.new_tensor([self.level]).long(), 0))

    @cached_property
    def profile(self) -> InputProfile:
        rows, least = self.pooled(self.readable), self.settings.search.min_significance
        return profile_inputs(rows.x, least, rows.cluster, derived=self.featurizer is not None)

    @cached_property
    def target_scale(self) -> TargetScale | None:
        return None if self.classes else TargetScale.fit(self.pooled(self.splits.train), self.level)

    @cached_property
    def cost(self) -> MacCost:
        if self.settings.cost == "macs":
            return MacCost()
        return TimeCost(self.settings.serve.batch_size, typical(self.splits.train.x))

    @property
    def budget(self) -> Budget:
        # Held-out rows may have other class shares than the training rows.
        parts = [self.splits.train, *[self.splits.validation] * (self.splits.task.held_out is not None)]
        # Copies hide how rare a class is.
        labels = [rows.y.cpu().numpy()[kept] for rows in parts for kept in (slice(None), rows.independent)]
        rare = {label for y in labels for label in rare_classes(y, len(self.classes))}
        settings = self.settings
        budget = Budget(
            max_added_error=settings.budget,
            max_class_loss=settings.max_class_loss,
            confidence=settings.confidence,
            disagreement=bool(settings.max_disagreement),
        )
        if settings.max_class_loss == 1:  # a class may lose all, so none needs protecting
            return budget
        budget = replace(budget, rare_classes=tuple(sorted(rare)))
        if not budget.disagreement:  # then a run is refused if a rare class has too few rows
            return budget
        return with_coverage(
            budget, self.class_counts(self.splits.train), self.class_counts(self.splits.calibration)
        )

    def class_counts(self, rows: Rows) -> np.ndarray:
        """Return how many distinct inputs or groups each class has among these rows."""
        return np.bincount(rows.y.cpu().numpy()[rows.independent], minlength=len(self.classes))
