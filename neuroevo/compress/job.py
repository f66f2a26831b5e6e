"""What transforms work with: the model to compress, and the samples that it should keep its answers on."""

from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from torch import Tensor, nn

from neuroevo.cascade.outputs import Classification, OutputSpec
from neuroevo.core.batches import Batch
from neuroevo.core.failures import tolerating_errors
from neuroevo.core.progress import Progress
from neuroevo.data.inputs import subsample
from neuroevo.data.log import Inputs, batch_size_for, collated, without_long_rows
from neuroevo.nets.macs import counted
from neuroevo.runtimes.cost import Cost
from neuroevo.runtimes.latency import LatencyTable
from neuroevo.runtimes.model import TorchModel, run_batched, spread_of
from neuroevo.runtimes.model_timer import ModelTimer
from neuroevo.train.featurizers import padding_of
from neuroevo.train.trainer import Trainer

MIN_SAMPLE_ROWS = 16
MAX_SAMPLE_ROWS = 64
MAX_AVERAGED_ROWS = 32_768


@dataclass(frozen=True)
class CompressionJob:
    """One model to compress, with its training samples. Many plans can be built from one job.

    Attributes:
        model: the fallback. It is never changed.
        x: the training rows, perhaps followed by augmented samples. This is a tensor, or a `Log` from which
            `neuroevo.data.log.collated(x[positions])` makes a batch.
        known_scores: the fallback's scores for them, if they have been computed. Read `scores` instead.
        cluster: for each row, the number of its cluster of related rows.
        batch_size: the batch size at which the cascade will serve.
        budget: the share of the answers that the cascade may change.
        seed: the seed of the run.
        n_outputs: the outputs of an evolved net. Only the sparse runtime needs it.
        external: whether `x` is the task's raw input, and not its pooled features.
        trainer: the trainer of the sparse nets, on the same samples. Only the rivals' transforms need it.
        progress: where a slow transform shows how far it is.
        latency: the measured times from which every cost and every time limit is computed.
        runtime: the setting `serve.runtime`: "auto", or the runtime in which traced models must run.
        spec: the kind of the scores, unless the answer is the top class. Read `output` instead.
        present: in a ranking, the `[queries, documents]` mask of the documents with which `x` begins.
    """

    model: nn.Module
    x: Inputs
    known_scores: Tensor | None = None
    cluster: np.ndarray | None = None
    batch_size: int = 1
    budget: float = 0.0
    seed: int = 0
    n_outputs: int = 0
    external: bool = True
    trainer: Trainer | None = None
    progress: Progress = field(default_factory=Progress)
    latency: LatencyTable = field(default_factory=LatencyTable)
    runtime: str = "auto"
    spec: OutputSpec | None = None
    present: Tensor | None = None

    @cached_property
    def scores(self) -> Tensor:
        """The fallback's `[N, classes]` scores for `x`, on the device of `x`."""
        scores = run_batched(self.model, self.x) if self.known_scores is None else self.known_scores
        return scores.to(self.x.device)

    @property
    def output(self) -> OutputSpec:
        """The meaning of the scores."""
        return self.spec or Classification(self.scores.shape[1])

    @cached_property
    def spread(self) -> float:
        """The standard deviation of the scores."""
        return spread_of(self.scores)

    def loss(self, scores: Tensor, teacher: Tensor) -> Tensor:
        """Return the mean loss of a student. For any kind, that of always giving the mean is about 1."""
        return self.output.loss(scores, teacher).mean() / (self.loss_of_mean if self.spec else 1)

    @cached_property
    def loss_of_mean(self) -> float:
        """The mean of `OutputSpec.loss` for a student that gives every row the mean scores."""
        scores = self.scores[subsample(len(self.scores), MAX_AVERAGED_ROWS)]
        return max(self.output.loss(scores.mean(0).expand_as(scores), scores).mean().item(), 1e-30)

    @cached_property
    def tokens(self) -> tuple[str, int] | None:
        """For padded token sequences, the name of the input that holds them and the id of the padding."""
        return padding_of(self.x)

    @property
    def sample_size(self) -> int:
        """The number of rows in a batch that is small enough for training."""
        return min(MAX_SAMPLE_ROWS, max(batch_size_for(self.x), MIN_SAMPLE_ROWS))

    @cached_property
    def sample(self) -> Batch:
        """One such batch, on which a transform can try out its changes."""
        return collated(without_long_rows(self.x[subsample(len(self.x), self.sample_size)]))

    @cached_property
    def macs(self) -> float:
        """The fallback's MACs per row, as `count_macs` counts them."""
        return self.count_macs(self.model)

    def count_macs(self, model: nn.Module) -> float:
        """Return the MACs per row of `model` on the sample, or infinity if it fails on the sample."""
        with tolerating_errors():
            return counted(model, self.sample, 2).macs // 2
        return float("inf")

    @cached_property
    def timer(self) -> ModelTimer:
        """Times models on typical rows of `x`, at the batch size of serving."""
        return ModelTimer(self.latency, self.x, self.batch_size)

    def cost(self, model: nn.Module) -> Cost:
        """Return the measured seconds of a finished model or part of a chain, which reads batches of `x`."""
        return self.timer.cost(model)

    def row_seconds(self, model: nn.Module) -> float:
        """Return the measured seconds per row of such a model, at the batch size of serving."""
        return self.cost(model).mean(1, self.batch_size)

    def affordable_rows(self, model: nn.Module, limit: "SampleBudget") -> np.ndarray:
        """Return the positions of as many rows of `x` as a model can run within the limit."""
        count = np.clip(limit.seconds / self.cost(model).row, limit.min_rows, limit.max_rows)
        return subsample(len(self.x), int(count))

    def editable_model(self) -> nn.Module:
        """Return a duplicate of the fallback, in eval mode, that can be changed, trained and traced."""
        model = self.model.traceable(self.sample) if isinstance(self.model, TorchModel) else self.model
        duplicate = deepcopy(model).eval()
        for child in duplicate.children():  # the wrapper around a user's model ignores eval()
            child.eval()
        return duplicate


@dataclass(frozen=True)
class SampleBudget:
    """How many rows one pass may use: those that fit into the seconds, within the two limits."""

    seconds: float
    min_rows: int
    max_rows: int
