"""Shortcuts: an encoder's own layers on fewer and fewer tokens, as an early exit of the whole model.

Merging tokens needs no training, so it also suits a short log. The layers before the first merge are those of
the whole model. A row that the shortcut defers goes on from there.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from neuroevo.compress.encoders.costs import LayerCosts
from neuroevo.compress.encoders.layers import EncoderLayer
from neuroevo.compress.encoders.model import Encoder, Shortcut
from neuroevo.compress.encoders.recognise import recognised
from neuroevo.compress.encoders.rows import TrainingRows
from neuroevo.compress.encoders.serving import kernel_pays, served
from neuroevo.compress.job import CompressionJob
from neuroevo.compress.plan import Plan
from neuroevo.compress.space import Gene, PlanSpace, Replace
from neuroevo.runtimes.runtime import NotApplicable, TorchRuntime

TOKEN_SHARES = (1 / 4, 3 / 8, 1 / 2, 5 / 8, 3 / 4, 7 / 8, 1)
MIN_TOKENS = 48  # in a typical row; a shorter one has too few tokens that are alike
HALVING_GAP = 3  # the predicted plans halve the tokens once in so many layers


class ShortcutSpace(PlanSpace):
    """A gene for the share of the tokens that each layer keeps, apart from the first and the last."""

    name = "merging copy"
    sizes = (None,)

    @torch.no_grad()
    def __init__(self, job: CompressionJob) -> None:
        super().__init__(job)
        self._whole = recognised(job.editable_model(), job)
        layers = self._whole.layers
        self._rows = TrainingRows(self._whole, job)
        if len(layers) < 3 or not layers[0].n_leading or self._rows.n_tokens < MIN_TOKENS:
            raise NotApplicable
        self.genes = [Gene(f"layer {number}", "tokens", TOKEN_SHARES) for number in range(2, len(layers))]
        self._costs = LayerCosts(self._whole, self._rows.n_tokens, job)
        self._can_resume = kernel_pays(job) or job.runtime == TorchRuntime.name  # others have no exits
        self._whole_by_layer = self._by_layer(self.highest)

    def _shares(self, genomes: np.ndarray) -> np.ndarray:
        """Return the `[..., layers]` share of its tokens that each layer keeps."""
        shares = np.tile([layer.keep for layer in self._whole.layers], (*genomes.shape[:-1], 1)).astype(float)
        shares[..., 1:-1] = np.array(TOKEN_SHARES)[genomes]
        return shares

    def _by_layer(self, genomes: np.ndarray) -> np.ndarray:
        widths = [
            (layer.attention.query.out_features, layer.feed_forward.n_neurons) for layer in self._whole.layers
        ]
        inner, n_neurons = np.array(widths).T
        return self._costs.of_sizes(inner, n_neurons, self._shares(genomes))

    def _n_shared(self, genomes: np.ndarray) -> np.ndarray:
        """Return the number of layers before the first merge."""
        return 1 + (genomes == self.highest).cumprod(-1).sum(-1)

    def seconds(self, genomes: np.ndarray) -> np.ndarray:
        return self._by_layer(genomes).sum(-1)

    def deferral_seconds(self, genomes: np.ndarray) -> np.ndarray:
        from_layer = self._whole_by_layer[::-1].cumsum()[::-1]
        return from_layer[self._n_shared(genomes) * self._can_resume]

    def trial_seconds(self, genome: np.ndarray) -> float:
        return self._rows.whole_seconds * float(self.seconds(genome) / self._whole_by_layer.sum())

    def _layers(self, genome: np.ndarray) -> list[EncoderLayer]:
        layers = list(map(copy, self._whole.layers))
        for layer, share in zip(layers, self._shares(genome), strict=True):
            layer.keep = float(share)
        return layers

    def _merging(self, genome: np.ndarray) -> Encoder:
        return Encoder(self._whole.embeddings, self._layers(genome), self._whole.head)

    def scores(self, genome: np.ndarray, rows: np.ndarray) -> Tensor:
        return self._rows.scores(self._merging(genome), rows)

    def predicted(self, size: float | None) -> np.ndarray:
        """Return plans that halve the tokens at even steps, from each layer on."""
        places = np.arange(len(self.genes))
        after_first = places - places[:, None]
        halves = (after_first >= 0) & (after_first % HALVING_GAP == 0)
        return np.where(halves, TOKEN_SHARES.index(1 / 2), self.highest)

    def plans(self, genomes: Sequence[np.ndarray]) -> list[Plan]:
        (genome,) = genomes
        if (genome == self.highest).all():
            return []
        if not self._can_resume:
            return [served(self.name, [Replace(self._merging(genome))], self.job)]
        whole = self._merging(self.highest)
        n_shared = int(self._n_shared(genome))
        whole.exits[str(n_shared)] = Shortcut(self._layers(genome)[n_shared:], whole.head)
        plan = served(self.name, [Replace(whole, only_rounds=True)], self.job)
        return [replace(plan, exit_name="merging exit")]
