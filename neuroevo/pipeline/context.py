"""What every step of one fit is given."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from neuroevo.cascade.certify import Budget, rare_classes
from neuroevo.cascade.cost import MacCost, TimeCost
from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.progress import Progress
from neuroevo.core.ranks import Ranks
from neuroevo.data.inputs import InputProfile, profile_inputs
from neuroevo.data.pooling import Pooling
from neuroevo.data.rows import Rows
from neuroevo.data.splits import Splits
from neuroevo.evolve.targets import TargetScale
from neuroevo.pipeline.settings import Settings

History = list[dict[str, Any]]


@dataclass(frozen=True)
class Context:
    splits: Splits
    settings: Settings
    progress: Progress = field(default_factory=Progress)
    checkpoints: Checkpoints = field(default_factory=Checkpoints)  # only rank 0 has a folder
    ranks: Ranks = field(default_factory=Ranks)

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

    def pooled(self, rows: Rows) -> Rows:
        """The rows as the evolved nets see them."""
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
        return profile_inputs(self.pooled(self.readable).x, self.settings.search.min_significance)

    @cached_property
    def target_scale(self) -> TargetScale | None:
        return None if self.classes else TargetScale.fit(self.pooled(self.splits.train), self.level)

    @cached_property
    def cost(self) -> MacCost:
        if self.settings.cost == "macs":
            return MacCost()
        return TimeCost(self.settings.serve.batch_size, self.splits.train.x[0])

    @property
    def budget(self) -> Budget:
        # Held-out rows may have other class shares than the training rows.
        parts = [self.splits.train, *[self.splits.validation] * (self.splits.task.held_out is not None)]
        # Copies hide how rare a class is.
        labels = [rows.y.cpu().numpy()[kept] for rows in parts for kept in (slice(None), rows.independent)]
        rare = {label for y in labels for label in rare_classes(y, len(self.classes))}
        return Budget(
            max_added_error=self.settings.max_added_error,
            max_class_loss=self.settings.max_class_loss,
            confidence=self.settings.confidence,
            rare_classes=tuple(sorted(rare)),
        )
