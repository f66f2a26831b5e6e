"""The context that every step of a fit is given."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from neuroevo.cascade.certify import Budget, rare_classes, rarely_held, with_coverage
from neuroevo.cascade.cost import MacCost, TimeCost
from neuroevo.cascade.models.frozen import Frozen
from neuroevo.cascade.outputs import OutputSpec, Ranking
from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.progress import Progress
from neuroevo.core.ranks import Ranks
from neuroevo.data.featurizer import Featurizer
from neuroevo.data.inputs import InputProfile, profile_inputs
from neuroevo.data.layout import holds_tokens
from neuroevo.data.log import as_log, layout_of
from neuroevo.data.pooling import Pooling
from neuroevo.data.ranges import without_outliers
from neuroevo.data.rows import Rows
from neuroevo.data.splits import Splits
from neuroevo.evolve.targets import TargetScale
from neuroevo.pipeline.settings import Settings
from neuroevo.runtimes.latency import LatencyTable
from neuroevo.runtimes.model import run_batched
from neuroevo.train.featurizers import is_signal

MAX_NET_OUTPUTS = 65  # in front of a model that is no classifier: 64 scores, and a predicted error
ROWS_PER_CLASS = 10  # with fewer training rows on average, no model is trained to imitate the fallback
History = list[dict[str, Any]]


@dataclass(frozen=True)
class Context:
    """The rows and settings of one fit, and what follows from them. A step returns a changed context."""

    splits: Splits
    settings: Settings
    progress: Progress = field(default_factory=Progress)
    checkpoints: Checkpoints = field(default_factory=Checkpoints)  # only rank 0 has a folder
    ranks: Ranks = field(default_factory=Ranks)
    notes: list[str] = field(default_factory=list)  # for the report; all versions of a context share them
    own: Frozen | None = None  # the user's fallback, if it was loaded early because it defines the classes
    featurizer: Featurizer | None = None
    features: Rows | None = None  # what the evolved nets train on, unless that is the pooled training rows
    latency: LatencyTable = field(default_factory=LatencyTable)  # all versions of a context share it

    @property
    def classes(self) -> tuple[str, ...]:
        return self.splits.task.classes

    @property
    def spec(self) -> OutputSpec | None:
        """The kind of the fallback's outputs, unless its answer is its top class."""
        return self.splits.task.spec

    @property
    def batch_size(self) -> int:
        """The rows that the models get in one call of the cascade. In a ranking, those are documents."""
        rows = self.splits.validation
        return round(
            self.settings.serve.batch_size * (len(rows) / len(rows.queries.rows) if rows.queries else 1)
        )

    @property
    def why_no_nets(self) -> str | None:
        """The reason why evolved nets cannot learn this kind of output from these inputs, if there is one."""
        if (spec := self.spec) and spec.n_net_outputs > MAX_NET_OUTPUTS:
            return f"An evolved net has at most {MAX_NET_OUTPUTS} outputs"
        if isinstance(spec, Ranking) and any(map(holds_tokens, as_log(self.splits.train.x).layout.fields)):
            return (
                "An evolved net reads a bag of tokens, which does not show how well a document fits its query"
            )
        return None

    def for_nets(self, rows: Rows) -> Rows:
        """Return the rows with the targets of the evolved nets as `y`."""
        return (
            rows
            if self.spec is None or rows.scores is None
            else replace(rows, y=self.spec.for_nets(rows.scores)[1])
        )

    @property
    def class_weights(self) -> np.ndarray | None:
        """The `[classes]` weights of the objective, or None if they are all equal."""
        named = self.settings.objective.class_weights
        return np.array([named.get(name, 1.0) for name in self.classes]) if named else None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one input row."""
        return tuple(self.splits.train.x.shape[1:])

    @property
    def pooling(self) -> Pooling | None:
        """How images are shrunk for the evolved nets, if they are."""
        return self.settings.pooling.for_shape(self.shape)

    def note(self, text: str) -> None:
        """Show a note to the user, and keep it for the report."""
        self.progress.say(f"Note: {text}")
        self.notes.append(text)

    @property
    def wants_compression(self) -> bool:
        """Whether the built-in compressed models compete as stages."""
        return self.settings.copies and self.settings.certified and self.settings.cost == "time"

    @property
    def has_rows_to_learn(self) -> bool:
        """Whether a model could learn the fallback's answers from the training rows, and be certified."""
        if self.settings.certified and self.budget.thin_classes:
            return False
        return len(self.splits.train) >= ROWS_PER_CLASS * len(self.splits.train.y.unique())

    @property
    def featurized(self) -> bool:
        """Whether the inputs need a featuriser. With cost=macs a signal gets none, as C cannot export it."""
        timed = self.settings.fallback.is_own and self.settings.certified and self.settings.cost == "time"
        return layout_of(self.splits.train.x) is not None or (timed and is_signal(self.shape))

    @property
    def reader(self) -> Any:
        """The function from a batch to the features that the evolved nets read."""
        return self.featurizer.features if self.featurizer else self.pooling or (lambda x: x)

    def pooled(self, rows: Rows) -> Rows:
        """Return the rows with their inputs replaced by the features that the evolved nets read."""
        if rows is self.splits.train and self.features:
            return self.features
        if self.featurizer or not as_log(rows.x).in_memory:
            return replace(rows, x=run_batched(self.reader, rows.x))
        if rows is self.splits.train and self.settings.certified and rows.x.ndim != 4:
            # The saved weights and scaling must not reveal values that only a few rows have.
            return replace(rows, x=without_outliers(rows.x, rows.cluster))
        return replace(rows, x=self.pooling(rows.x)) if self.pooling else rows

    @property
    def level(self) -> int | None:
        """For a time series with a trend, the input that holds its level. The nets forecast the change."""
        return self.splits.encoding.level if self.splits.encoding else None

    @cached_property
    def readable(self) -> Rows:
        """The training rows with `level` set to zero, so that no net or range check reads it."""
        train = self.splits.train
        if self.level is None:
            return train
        return replace(train, x=train.x.index_fill(1, train.y.new_tensor([self.level]).long(), 0))

    @cached_property
    def profile(self) -> InputProfile:
        """The scale and the significance of each input of the evolved nets."""
        rows = self.pooled(self.readable)
        least = self.settings.search.min_significance
        return profile_inputs(rows.x, least, rows.cluster, derived=self.featurizer is not None)

    @cached_property
    def target_scale(self) -> TargetScale | None:
        """How the targets of a regression are standardised; None in classification."""
        return (
            None if self.classes or self.spec else TargetScale.fit(self.pooled(self.splits.train), self.level)
        )

    @cached_property
    def time_cost(self) -> TimeCost:
        """The expected latency of models and cascades, on typical training rows."""
        return TimeCost(self.batch_size, self.splits.train.x, self.latency)

    @property
    def cost(self) -> MacCost:
        """The cost model by which stages are chosen."""
        return MacCost() if self.settings.cost == "macs" else self.time_cost

    @property
    def budget(self) -> Budget:
        """What the certificate must guarantee, including the protection of rare classes."""
        # Held-out rows may have other class shares than the training rows.
        parts = [self.splits.train, *[self.splits.validation] * (self.splits.task.held_out is not None)]
        # Duplicates can hide how rare a class is, so the distinct rows are counted too.
        labels = [
            rows.y.long().cpu().numpy()[kept] for rows in parts for kept in (slice(None), rows.independent)
        ]
        rare = {label for y in labels for label in rare_classes(y, len(self.classes))}
        if (holds := self.splits.train.holds) is not None:
            rare = {*rarely_held(holds), *rarely_held(holds[:, self.splits.train.independent])}
        settings = self.settings
        budget = Budget(
            max_added_error=settings.budget,
            max_class_loss=settings.max_class_loss,
            confidence=settings.confidence,
            disagreement=bool(settings.max_disagreement),
        )
        if settings.max_class_loss == 1 or (self.spec and holds is None):  # then no class needs protecting
            return budget
        budget = replace(budget, rare_classes=tuple(sorted(rare)))
        if not budget.disagreement:  # then a run is refused if a rare class has too few rows
            return budget
        return with_coverage(
            budget, self.class_counts(self.splits.train), self.class_counts(self.splits.calibration)
        )

    def class_counts(self, rows: Rows) -> np.ndarray:
        """Return how many distinct inputs or groups each class has among these rows."""
        if rows.holds is not None:
            return rows.holds[:, rows.independent].sum(1)
        return np.bincount(rows.y.long().cpu().numpy()[rows.independent], minlength=len(self.classes))
