"""Pruning encoders, and recovering their accuracy."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from neuroevo.compress.encoders.layers import FeedForward, linear
from neuroevo.compress.encoders.pruning import NeuronLevels
from neuroevo.compress.encoders.space import EncoderSpace
from neuroevo.compress.encoders.statistics import WeightedMoments
from neuroevo.compress.trials import margin_error
from neuroevo.data.log import collated
from neuroevo.runtimes.model import run_batched


@pytest.fixture(scope="module")
def space(job_of):
    return EncoderSpace(replace(job_of("wide bert"), runtime="torch"))


def genome_with(space, shares):
    """Return the whole model's genome, with these shares for some kinds of genes."""
    return np.array(
        [np.abs(np.array(gene.levels) - shares.get(gene.kind, 1)).argmin() for gene in space.genes]
    )


def error_of(space, genome):
    return margin_error(space.scores(genome, np.arange(100)), space.job.scores[:100])


def test_neurons_are_ranked_by_what_the_scores_depend_on_and_the_rest_is_refitted():
    generator = torch.Generator().manual_seed(0)
    up = torch.randn(32, 40, generator=generator).repeat(2, 1)  # the second half repeats the first
    down = torch.randn(2, 64, generator=generator)
    matters = torch.arange(64) % 32 < 8
    down[0] *= matters
    down[1] *= 1.5 * ~matters  # larger, but without a gradient
    whole = FeedForward(linear(up, None), nn.ReLU(), linear(down, torch.ones(2)))
    x = torch.randn(2000, 40, generator=generator)
    moments = WeightedMoments()
    moments.add(whole.up(x).relu(), torch.tensor([1.0, 0.0]).expand(2000, 2))
    levels = NeuronLevels(whole, moments, 48)
    unexplained = (levels.with_neurons(8)(x) - whole(x)).square().mean(0) / whole(x).var(0)
    assert unexplained[0] < 0.03 and unexplained[1] > 0.3
    assert torch.allclose(levels.with_neurons(0)(x), whole(x).mean(0), atol=1e-3)


def test_the_highest_genome_is_the_whole_model(space):
    assert error_of(space, genome_with(space, {})) < 0.05 * space.job.scores.std()


@pytest.mark.parametrize("kind", ["heads", "head size", "neurons", "tokens"])
def test_each_choice_trades_error_for_time(space, kind):
    genomes = np.array([genome_with(space, {kind: share}) for share in (0.5, 1)])
    seconds = space.seconds(genomes)
    assert seconds[0] < 0.9 * seconds[1]
    nothing = genome_with(space, {"heads": 0, "neurons": 0})
    assert error_of(space, genomes[1]) < error_of(space, genomes[0]) < 0.8 * error_of(space, nothing)


def test_predicted_plans_fill_their_size_with_the_sublayers_that_matter(space):
    size = 0.7 * space.seconds(genome_with(space, {}))
    predicted = space.predicted(size)
    assert (space.seconds(predicted) <= size).all()
    genome = min(predicted, key=lambda genome: error_of(space, genome))
    assert space.seconds(genome) > 0.9 * size
    first, second, _ = (layer.feed_forward.n_neurons for layer in space.pruned(genome).layers)
    assert first > second


def test_recovery_lowers_the_error_and_keeps_the_embeddings_and_the_inherited_weights(space, monkeypatch):
    monkeypatch.setattr("neuroevo.compress.encoders.space.TRAINING_SECONDS", 100)
    monkeypatch.setattr("neuroevo.compress.encoders.recovery.MAX_EPOCHS", 40)
    job = space.job
    genome = genome_with(space, {"heads": 0.5, "head size": 0.5, "neurons": 0.25, "tokens": 0.75})
    (plan, *_) = space.plans([genome])
    prune, recover = plan.transforms[:2]
    pruned = prune.apply(job.model, job, None)
    before = run_batched(pruned, job.x)
    embedded, _ = pruned.embeddings(collated(job.x[:5]))
    trained = recover.apply(pruned, job, np.random.default_rng(0))
    errors = [(scores - job.scores).square().mean() for scores in (before, run_batched(trained, job.x))]
    assert errors[1] < 0.85 * errors[0]
    assert torch.equal(run_batched(pruned, job.x), before)
    assert torch.equal(trained.embeddings(collated(job.x[:5]))[0], embedded)
