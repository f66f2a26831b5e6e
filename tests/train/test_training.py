"""Gradient steps and pruning on linear problems, whose answers are known."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from neuroevo import Generation, Graph, GraphBatch, PopulationNet, SparseNet
from neuroevo.core.progress import Progress
from neuroevo.data.augment import Augment
from neuroevo.data.inputs import profile_inputs
from neuroevo.data.rows import Rows
from neuroevo.evolve.evaluator import RowEvaluator
from neuroevo.evolve.fitness import Fitness
from neuroevo.evolve.objectives import CrossEntropy, ObjectiveSettings, SquaredError
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.train.distillation import teacher_logits
from neuroevo.train.pruning import prune, prune_with_adamw
from neuroevo.train.sampler import Sampler
from neuroevo.train.trainer import AdamW

X = torch.randn(100, 16, generator=torch.Generator().manual_seed(0))


def evaluator_for(x, y, objective=SquaredError(), teacher=None):  # noqa: B008
    rows = Rows(x, y, np.arange(len(y)))
    sampler = Sampler(rows, profile_inputs(x), Augment(), teacher)
    return RowEvaluator(sampler, rows, Fitness(objective, objective))


def linear(weight):
    """From `[outputs, inputs]`."""
    (n_outputs, n_inputs), (target, source) = weight.shape, np.indices(weight.shape).reshape(2, -1)
    return Graph.from_edges(n_inputs, n_outputs, source, n_inputs + target, weight.ravel())


def tuned(graph, evaluator, **settings):
    generation = Generation(GraphBatch.of([graph]), np.zeros(1, bool), 0)
    tuner = HybridTuner(steps=200, learning_rate=0.1, **settings)
    return tuner.tune(generation, evaluator, np.random.default_rng(0)).graphs[0]


def error_of(graph, evaluator):
    return evaluator.validation_losses(GraphBatch.of([graph]))[0]


def test_a_student_learns_its_teachers_probabilities_and_not_the_labels():
    logits = teacher_logits(lambda x: x[:, :3], 16, X, Augment(), np.random.default_rng(0), Progress())
    objective = CrossEntropy(tuple("abc"), False, ObjectiveSettings())
    evaluator = evaluator_for(X, X[:, 3:6].argmax(1), objective, logits)
    student = SparseNet(tuned(linear(np.zeros((3, 16))), evaluator, weight_decay=0))
    assert (student(evaluator.validation.x).softmax(1) - X[:, :3].softmax(1)).abs().max() < 0.01


@pytest.mark.parametrize("decay", [0, 100])
def test_the_hybrid_tuner_ends_at_ridge_regression(decay):
    evaluator = evaluator_for(X, X[:, 0] - X[:, 1] + 2)
    graph, ridge = tuned(linear(np.zeros((1, 16))), evaluator, weight_decay=decay), Ridge(decay / 2)
    ridge.fit(*evaluator.validation)
    np.testing.assert_allclose(graph.weight, ridge.coef_, atol=0.01)
    np.testing.assert_allclose(graph.bias, ridge.intercept_, atol=0.01)


def test_adamw_shrinks_a_weight_without_a_gradient_by_the_sum_of_its_rates():
    evaluator, net = (
        evaluator_for(X * (torch.arange(16) > 0), X[:, 1]),
        PopulationNet([linear(np.eye(1, 16))]),
    )
    AdamW(evaluator.trainer, 0.01, 1.0, 100).fit(net, 200, np.random.default_rng(0))
    # The rates fall evenly from 0.01 to 0, so they sum to about 1.
    assert net.graphs[0].weight[0] == pytest.approx(np.exp(-1), abs=0.04)


@pytest.fixture(scope="module")
def copies():
    """Fourteen inputs are copies of one signal, and two of another. The target is the signals' sum."""
    x = X[:, [0] * 14 + [1] * 2]
    return linear(np.array([[1 / 14] * 14 + [1 / 2] * 2])), evaluator_for(x, X[:, 0] + X[:, 1])


def test_pruning_retrains_so_that_the_edges_left_take_over(copies):
    graph, evaluator = copies
    training = AdamW(evaluator.trainer, 0.1, 0, 100)
    pruned = prune_with_adamw(graph, 2, training, 300, np.random.default_rng(0))
    assert pruned.macs == 2 and error_of(pruned, evaluator) < 1e-3


def test_pruning_in_small_cuts_keeps_what_one_large_cut_would_lose(copies):
    """The two largest weights read the same signal, but the other signal's grow as their copies go."""
    graph, evaluator = copies
    x, y = (part.numpy() for part in evaluator.validation)

    def refitted(graph):
        ridge = Ridge(0.1).fit(x[:, graph.source], y)
        return Graph.from_edges(16, 1, graph.source, graph.target, ridge.coef_, bias=[ridge.intercept_])

    pruned = prune(graph, 2, evaluator.trainer, np.random.default_rng(0), refitted)
    assert pruned.macs == 2 and error_of(pruned, evaluator) < 1e-3
