"""The choices that each layer of an encoder offers, and the layers that a genome describes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from neuroevo.compress.encoders.layers import EncoderLayer
from neuroevo.compress.space import Gene

NEURON_SHARES = (0, 1 / 48, 1 / 24, 1 / 16, 1 / 12, 1 / 8, 1 / 6, 1 / 4, 1 / 3, 5 / 12, 1 / 2, 2 / 3, 1)
MULTIPLE = 32  # of the neurons and of the size of a head, because kernels compute so many outputs at once
HEAD_SHARES = (0, 1 / 12, 1 / 6, 1 / 4, 1 / 3, 1 / 2, 2 / 3, 5 / 6, 1)
TOKEN_SHARES = (0, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 5 / 8, 3 / 4, 7 / 8, 1)
LATE_DROPS = ((), (1 / 2,), (1 / 4,), (0,), (1 / 2, 0), (1 / 2, 1 / 4, 0))
KINDS = ("heads", "head size", "neurons", "tokens")


class Shapes(NamedTuple):
    """The layers of genomes. Each field is `[..., layers]`. `keep` is that of `EncoderLayer`."""

    n_heads: np.ndarray
    head_size: np.ndarray
    n_neurons: np.ndarray
    keep: np.ndarray


class Genes:
    """Four genes for each layer, in the order of `KINDS`.

    Attributes:
        options: for each gene, the counts, sizes or shares that its levels stand for.
        genes: the same as shares of the whole layer.
        highest: the genome of the whole model.
    """

    def __init__(self, layers: Sequence[EncoderLayer]) -> None:
        self.options = [np.unique(options) for layer in layers for options in _options_of(layer)]
        self.genes = [
            Gene(
                f"layer {number // len(KINDS) + 1}",
                KINDS[number % len(KINDS)],
                tuple((options / (options[-1] or 1)).tolist()),
            )
            for number, options in enumerate(self.options)
        ]
        self.highest = np.array([len(options) - 1 for options in self.options])
        self._starts = np.cumsum([0, *(self.highest[:-1] + 1)])
        self._values = np.concatenate(self.options)

    def of_layer(self, number: int) -> list[np.ndarray]:
        """Return the options of one layer's genes."""
        return self.options[number * len(KINDS) : (number + 1) * len(KINDS)]

    def with_late_drops(self) -> np.ndarray:
        """Return the whole model's genome, and others that drop tokens only in the layers before the last."""
        genomes = np.tile(self.highest, (len(LATE_DROPS), 1))
        token_genes = np.flatnonzero([gene.kind == "tokens" and len(gene.levels) > 1 for gene in self.genes])
        for genome, shares in zip(genomes, LATE_DROPS, strict=True):
            for gene, share in zip(token_genes[::-1], shares[::-1], strict=False):
                genome[gene] = TOKEN_SHARES.index(share)
        return np.unique(genomes, axis=0)

    def shapes(self, genomes: np.ndarray) -> Shapes:
        """Return the layers of `[..., genes]` genomes."""
        values = self._values[self._starts + genomes].reshape(*genomes.shape[:-1], -1, len(KINDS))
        n_heads, head_size, n_neurons, keep = np.moveaxis(values, -1, 0)
        keep = np.where((n_heads == 0) & (keep > 0), 1.0, keep)  # without heads, tokens cannot be ranked
        return Shapes(n_heads.astype(int), head_size.astype(int), n_neurons.astype(int), keep)

    def nearest(self, shares: Sequence[float]) -> np.ndarray:
        """Return the genome in which every layer keeps about these shares, one for each of `KINDS`."""
        wanted = np.tile(shares, len(self.genes) // len(KINDS))
        return np.array(
            [
                np.abs(np.array(gene.levels) - share).argmin()
                for gene, share in zip(self.genes, wanted, strict=True)
            ]
        )


def _options_of(layer: EncoderLayer) -> tuple[Sequence[float], ...]:
    attention = layer.attention
    n_neurons = layer.feed_forward.n_neurons
    heads = [round(share * attention.n_heads) for share in HEAD_SHARES]
    head_sizes = [*range(MULTIPLE, attention.head_size, MULTIPLE), attention.head_size]
    neurons = [min(round(share * n_neurons / MULTIPLE) * MULTIPLE, n_neurons) for share in NEURON_SHARES[:-1]]
    # Dropping tokens would change their mean, so only a model that reads its first tokens may drop any.
    can_drop = layer.n_leading and layer.keep
    return heads, head_sizes, [*neurons, n_neurons], TOKEN_SHARES if can_drop else [layer.keep]
