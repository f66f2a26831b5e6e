"""What every step of one fit is given."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from neuroevo.cascade.certify import Budget, rare_classes
from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.progress import Progress
from neuroevo.core.ranks import Ranks
from neuroevo.data.inputs import InputProfile, profile_inputs
from neuroevo.data.pooling import Pooling
from neuroevo.data.rows import Rows
from neuroevo.data.splits import Splits
from neuroevo.evolve.conv.search import ConvSettings
from neuroevo.evolve.evaluator import Fitness
from neuroevo.evolve.fitness import Prices, make_goal
from neuroevo.evolve.neat.settings import NeatSettings
from neuroevo.pipeline.settings import Settings

History = list[dict[str, Any]]
SELECTING_COST = 2.0  # the coded designers' price of an input; a column of noise gains about 0.5 by chance
LAST_STAGE_SHARE = 0.05  # about this share of rows pays for the largest net, as smaller ones stand before it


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

    @cached_property
    def profile(self) -> InputProfile:
        return profile_inputs(self.pooled(self.splits.train).x, self.settings.search.min_significance)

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

    def goal(self, fallback_macs: int, fallback_error: float) -> Fitness:
        settings, n = self.settings, len(self.splits.train)
        selects = not (isinstance(settings.designer, NeatSettings | ConvSettings) or settings.has_fallback)
        input_cost = (
            SELECTING_COST * selects if settings.search.input_cost is None else settings.search.input_cost
        )
        mac_price = 1 / fallback_macs if settings.has_fallback else settings.search.edge_cost / n
        if settings.certified and settings.max_stages > 1:
            mac_price *= LAST_STAGE_SHARE
        # A stage's mistakes do no harm where the fallback errs too, as it does on about half of those rows.
        allowed = settings.max_added_error + fallback_error / 2 if settings.certified else None
        return make_goal(self.classes, settings.objective, Prices(mac_price, input_cost / n), allowed)
