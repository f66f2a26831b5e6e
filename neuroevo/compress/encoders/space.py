"""Pruned encoders: transformers with fewer and smaller heads, fewer neurons and fewer tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations, product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.compress.encoders.costs import LayerCosts
from neuroevo.compress.encoders.genes import KINDS, Genes
from neuroevo.compress.encoders.layers import EncoderLayer
from neuroevo.compress.encoders.model import Encoder
from neuroevo.compress.encoders.pruning import HeadLevels, NeuronLevels
from neuroevo.compress.encoders.recognise import recognised
from neuroevo.compress.encoders.recovery import Teacher
from neuroevo.compress.encoders.rows import TrainingRows
from neuroevo.compress.encoders.serving import served
from neuroevo.compress.encoders.statistics import layer_moments, metric_root
from neuroevo.compress.job import CompressionJob
from neuroevo.compress.plan import Plan, Transform
from neuroevo.compress.space import PlanSpace, Replace
from neuroevo.compress.trials import deferred_shares, margin_error
from neuroevo.core.seeds import generator
from neuroevo.runtimes.runtime import NotApplicable

SIZES = (0.03, 0.05, 0.08, 0.12, 0.18, 0.27, 0.4, 0.6)  # to choose from, as shares of the whole model's time
MAX_SIZES = 2  # a third would save less than its share of the training time loses
MIN_GAIN = 0.08  # the share of the time that each size must save, to be worth its training
TRAINING_SECONDS = 600.0  # of one core, for all the sizes
STATISTICS_TOKENS = 24_000
STATISTICS_SECONDS = 12.0  # for the forward pass
MIN_STATISTICS_ROWS = 48
SIZE_TRIAL_SHARE = 0.3  # of those rows, so many others judge each size
KEPT_SUBLAYERS = 6  # for each layer, so that most trials build no weights
N_UNIFORM = 6
TRIAL_OVERHEAD = 1.3  # a pruned model's products are less efficient than the whole model's


@dataclass(frozen=True)
class Recover(Transform):
    """Trains a pruned encoder for at most so many `seconds` of one core.

    Attributes:
        is_last: whether no other plan needs the teacher's hidden states, which are large.
    """

    teacher: Teacher
    seconds: float
    is_last: bool
    edits_model = False

    def apply(self, model: Encoder, job: CompressionJob, rng: np.random.Generator) -> Encoder:
        trained = self.teacher.train(model, self.seconds, rng)
        if self.is_last:
            self.teacher.free_states()
        return trained


class EncoderSpace(PlanSpace):
    """The pruned forms of a transformer encoder, of text or of images."""

    name = "pruned copy"
    error_after_recovery = (
        0.8  # training leaves less, but its errors have a longer tail than the model of flips
    )

    @torch.no_grad()
    def __init__(self, job: CompressionJob) -> None:
        super().__init__(job)
        self._whole = recognised(job.editable_model(), job)
        layers = self._whole.layers
        self._genes = Genes(layers)
        self.genes = self._genes.genes
        self._rows = TrainingRows(self._whole, job)
        self._costs = LayerCosts(self._whole, self._rows.n_tokens, job)
        self._whole_seconds = float(self.seconds(self._genes.highest))

        count = min(STATISTICS_TOKENS / self._rows.n_tokens, STATISTICS_SECONDS / self._rows.whole_seconds)
        count = max(int(count), MIN_STATISTICS_ROWS)
        order = generator(job.seed, "statistics rows").permutation(len(job.x))
        sample = order[:count]
        self._heads: list[HeadLevels] = []
        self._neurons: list[NeuronLevels] = []
        metrics = []
        with job.progress.waiting("Ranking neurons"):
            moments = layer_moments(self._whole, self._rows, sample, job.spec is None)
            for number, layer in enumerate(layers):
                sums = moments.pop(0)  # these are large, so each is freed once it has been used
                if any(part.is_empty for part in sums):
                    raise NotApplicable("its scores do not depend on all its layers")
                _, head_sizes, neurons, _ = self._genes.of_layer(number)
                self._heads.append(HeadLevels(layer.attention, sums, head_sizes.tolist()))
                self._neurons.append(NeuronLevels(layer.feed_forward, sums.neurons, int(neurons[-2])))
                metrics.append(metric_root(sums.outputs.gradients))
        self._teacher = Teacher(self._whole, metrics, self._rows, job)
        self._sublayer = lru_cache(KEPT_SUBLAYERS * len(layers))(_called)
        n_trial_rows = max(int(SIZE_TRIAL_SHARE * count), MIN_STATISTICS_ROWS)
        self.sizes = self._best_sizes(order[-n_trial_rows:])

    def _best_sizes(self, rows: np.ndarray) -> list[float]:
        """Return the sizes that give the fastest cascade in a row, by a trial of each on the `rows`."""
        deferred_share = deferred_shares(self.job)
        deferred = {}
        for share in SIZES:
            genome = self._best_widths(self._genes.highest, share * self._whole_seconds)
            error = margin_error(
                self.scores(genome, rows).float().cpu(), self.job.scores[rows].float().cpu(), self.job.spec
            )
            deferred[share] = deferred_share(error * self.error_after_recovery)

        def cost(shares: tuple[float, ...]) -> float:
            # A larger model defers mostly rows that a smaller one defers too.
            reaching = np.minimum.accumulate([1, *(deferred[share] for share in shares)])
            return float(reaching @ [*shares, 1]) * (1 + MIN_GAIN) ** len(shares)

        choices = (shares for count in range(MAX_SIZES + 1) for shares in combinations(SIZES, count))
        return [share * self._whole_seconds for share in reversed(min(choices, key=cost))]

    def seconds(self, genomes: np.ndarray) -> np.ndarray:
        shapes = self._genes.shapes(genomes)
        return self._costs.of_sizes(shapes.n_heads * shapes.head_size, shapes.n_neurons, shapes.keep).sum(-1)

    def trial_seconds(self, genome: np.ndarray) -> float:
        return TRIAL_OVERHEAD * self._rows.whole_seconds * float(self.seconds(genome)) / self._whole_seconds

    def pruned(self, genome: np.ndarray) -> Encoder:
        """Return the encoder of a genome. It shares its weights with others, so it must not be changed."""
        layers = []
        for number, (n_heads, head_size, n_neurons, keep) in enumerate(
            zip(*self._genes.shapes(genome), strict=True)
        ):
            whole = self._whole.layers[number]
            attention = self._sublayer(self._heads[number].with_heads, int(n_heads), int(head_size))
            feed_forward = self._sublayer(self._neurons[number].with_neurons, int(n_neurons))
            sublayers = attention, whole.attention_norm, feed_forward, whole.feed_forward_norm
            layers.append(EncoderLayer(*sublayers, whole.pre_norm, whole.n_leading, float(keep)))
        return Encoder(self._whole.embeddings, layers, self._whole.head)

    @torch.no_grad()
    def scores(self, genome: np.ndarray, rows: np.ndarray) -> Tensor:
        return self._rows.scores(self.pruned(genome), rows)

    def uniform(self, size: float | None) -> np.ndarray:
        """Return the plans nearest to this size, for several ways to divide it between heads and neurons."""
        heads, head_sizes, neurons, _ = (np.array(gene.levels) for gene in self.genes[: len(KINDS)])
        genomes = np.array(
            [self._genes.nearest([*shares, 1]) for shares in product(heads[1:], head_sizes, neurons[1:])]
        )
        assert size is not None
        return genomes[np.abs(np.log(self.seconds(genomes) / size)).argsort(kind="stable")[:N_UNIFORM]]

    def predicted(self, size: float | None) -> np.ndarray:
        """Return the plan of this size with the least predicted error, for several shares of tokens."""
        assert size is not None
        genomes = np.unique(
            [self._best_widths(start, size) for start in self._genes.with_late_drops()], axis=0
        )
        return genomes[self.seconds(genomes) <= size]

    def _best_widths(self, genome: np.ndarray, size: float) -> np.ndarray:
        """Return the genome with its tokens as they are, and the heads and neurons that suit this size."""
        keep = self._genes.shapes(genome).keep
        layers, levels, errors, seconds = [], [], [], []  # of every choice of widths, for every layer
        for number, share in enumerate(keep):
            *options, _ = self._genes.of_layer(number)
            choices = np.array(list(np.ndindex(*map(len, options))))
            if 0 < share < 1:  # it needs a head to rank its tokens
                choices = choices[choices[:, 0] > 0]
            n_heads, head_size, n_neurons = (
                values[at] for values, at in zip(options, choices.T, strict=True)
            )
            head_errors = np.vectorize(self._heads[number].error)(n_heads, head_size)
            errors.append(head_errors + np.vectorize(self._neurons[number].error)(n_neurons))
            seconds.append(
                self._costs.of_sizes((n_heads * head_size)[:, None], n_neurons[:, None], keep)[:, number]
            )
            layers.append(np.full(len(choices), number))
            levels.append(choices)
        chosen = _knapsack(np.concatenate(layers), np.concatenate(errors), np.concatenate(seconds), size)
        by_layer = genome.reshape(-1, len(KINDS)).copy()
        by_layer[:, :-1] = np.concatenate(levels)[chosen]
        return by_layer.flatten()

    def plans(self, genomes: Sequence[np.ndarray]) -> list[Plan]:
        plans = []
        for number, genome in enumerate(genomes, 1):
            recover = Recover(self._teacher, TRAINING_SECONDS / len(genomes), number == len(genomes))
            transforms = Replace(self.pruned(genome)), recover
            plans.append(served(f"{self.name} {number}", transforms, self.job))
        return plans


def _called(function: Callable[..., nn.Module], *arguments: int) -> Any:
    return function(*arguments)


def _knapsack(groups: np.ndarray, errors: np.ndarray, costs: np.ndarray, limit: float) -> np.ndarray:
    """Choose one item of each group, greedily, so that the sum of the errors is low and the costs fit.

    The items are sorted by group, and the first of a group is its cheapest. Returns their positions.
    """
    chosen = np.unique(groups, return_index=True)[1]
    while True:
        extra_costs = costs - costs[chosen][groups]
        gains = (errors[chosen][groups] - errors) * (extra_costs <= limit - costs[chosen].sum())
        best = (gains / extra_costs.clip(min=1e-9 * limit)).argmax()
        if gains[best] <= 0:
            return chosen
        chosen[groups[best]] = best
