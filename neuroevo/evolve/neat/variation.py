"""Crossover, and the mutations that delete or change genes.

In each mutation, `counts[g]` is the number of genes of genome g that it affects.
"""

from dataclasses import replace

import numpy as np

from neuroevo.evolve.neat.genomes import Genomes, Table, find, genome_of, key_of, lowest, merge, pick


def crossover(fitter: Genomes, other: Genomes, tied: np.ndarray, rng: np.random.Generator) -> Genomes:
    """Cross each genome of `fitter` with the one at the same index in `other`.

    A gene that both have comes from either parent at random. The other genes come from the fitter parent, or
    from both where `tied` is true.
    """

    def crossed(own: Table, theirs: Table, *varying: str) -> Table:
        place, matches = find(own.key, theirs.key)
        donated = np.flatnonzero(matches & (rng.random(len(matches)) < 0.5))
        place = place.take(donated)
        alleles = {name: getattr(own, name).copy() for name in varying}
        for name, column in alleles.items():
            column[place] = getattr(theirs, name).take(donated)
        child = own._replace(**alleles)
        if not tied.any():
            return child
        extra = ~matches & tied.take(genome_of(theirs.key))
        return merge(child, pick(theirs, extra)) if extra.any() else child

    edges = crossed(fitter.edges, other.edges, "weight", "enabled")
    return replace(fitter, edges=edges, nodes=crossed(fitter.nodes, other.nodes, "bias", "activation"))


def delete_edges(genomes: Genomes, counts: np.ndarray, weakest: bool, rng: np.random.Generator) -> Genomes:
    """Delete random edges or, if `weakest` is true, those with the smallest weights."""
    edges = genomes.edges
    priority = np.abs(edges.weight) * edges.enabled if weakest else rng.random(len(edges.key))
    kept = np.ones(len(priority), dtype=bool)
    kept[lowest(genomes.edge_owner, priority, counts)] = False
    return replace(genomes, edges=pick(edges, kept))


def delete_nodes(genomes: Genomes, counts: np.ndarray, weakest: bool, rng: np.random.Generator) -> Genomes:
    """Delete random hidden nodes or, if `weakest` is true, those with the smallest weights in and out."""
    hidden = genomes.hidden
    if weakest:
        strength = genomes.edges.weight**2 * genomes.edges.enabled
        outgoing = _total(genomes, genomes.edges.source, strength)
        priority = outgoing * _total(genomes, genomes.edges.target, strength)
    else:
        priority = rng.random(len(genomes.nodes.key))
    return _without(genomes, hidden[lowest(genomes.node_owner[hidden], priority[hidden], counts)])


def drop_dead_ends(genomes: Genomes) -> Genomes:
    """Remove the hidden nodes that deletions have left without an outgoing edge."""
    while True:
        hidden = genomes.hidden
        outgoing = _total(genomes, genomes.edges.source, np.ones(len(genomes.edges.key)))
        if not len(dead := hidden[outgoing[hidden] == 0]):
            return genomes
        genomes = _without(genomes, dead)


def toggle_edges(genomes: Genomes, counts: np.ndarray, rng: np.random.Generator) -> Genomes:
    """Enable random disabled edges, and disable random enabled ones."""
    enabled = genomes.edges.enabled.copy()
    enabled[lowest(genomes.edge_owner, rng.random(len(enabled)), counts)] ^= True
    return replace(genomes, edges=genomes.edges._replace(enabled=enabled))


def change_activations(
    genomes: Genomes, counts: np.ndarray, codes: list[int], rng: np.random.Generator
) -> Genomes:
    """Give random hidden nodes an activation that is drawn from `codes`."""
    hidden = genomes.hidden
    activation = genomes.nodes.activation.copy()
    changed = hidden[lowest(genomes.node_owner[hidden], rng.random(len(hidden)), counts)]
    activation[changed] = rng.choice(codes, len(changed))
    return replace(genomes, nodes=genomes.nodes._replace(activation=activation))


def _total(genomes: Genomes, end: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Sum `values` of edges for each node gene. `end` is the source or the target of each edge."""
    own = np.flatnonzero(end >= genomes.n_inputs + genomes.n_outputs)
    place = np.searchsorted(genomes.nodes.key, key_of(genomes.edge_owner[own], end[own]))
    return np.bincount(place, values[own], len(genomes.nodes.key))


def _without(genomes: Genomes, rows: np.ndarray) -> Genomes:
    """Remove these rows of the table of nodes, and all edges that touch those nodes."""
    if not len(rows):
        return genomes
    gone = np.sort(genomes.nodes.key[rows])
    edges = genomes.edges
    owner = genomes.edge_owner
    cut = find(gone, key_of(owner, edges.source))[1] | find(gone, key_of(owner, edges.target))[1]
    nodes = pick(genomes.nodes, ~find(gone, genomes.nodes.key)[1])
    return replace(genomes, edges=pick(edges, ~cut), nodes=nodes)
