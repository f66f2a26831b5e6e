"""Scoring a population: members do not affect each other, and the data stays on its device."""

from collections import Counter
from functools import cache

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from neuroevo import Graph, PopulationNet
from neuroevo.data.augment import Augment
from neuroevo.data.inputs import profile_inputs
from neuroevo.data.rows import Rows
from neuroevo.evolve.evaluator import RowEvaluator
from neuroevo.evolve.fitness import Fitness
from neuroevo.evolve.objectives import CLASS_OBJECTIVES, CascadeCost, ObjectiveSettings, SquaredError
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.operations import NAMES
from neuroevo.train.sampler import Sampler

INPUTS, CLASSES = 6, tuple("abcde")
SCORINGS = [*CLASS_OBJECTIVES, "cascade_cost", "squared_error"]
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
HOST_READS = {"item", "tolist", "cpu", "numpy", "nonzero", "__array__", "__bool__", "__float__", "__int__"}


def objective_for(scoring, dont_know=True):
    settings = ObjectiveSettings(min_margin=0.01, max_unknown=0.1, class_weights={"a": 2.0})
    if scoring == "squared_error":
        return SquaredError()
    if scoring == "cascade_cost":
        return CascadeCost(CLASSES, dont_know, settings, 0.3)
    return CLASS_OBJECTIVES[scoring](CLASSES, dont_know, settings)


@cache
def population(size, n_outputs, most_hidden=40):
    """Two hidden layers of any activations, with skip edges."""
    rng, graphs = np.random.default_rng(0), []
    for n_hidden in rng.integers(most_hidden // 2, most_hidden, size):
        layer = np.r_[np.zeros(INPUTS), np.full(n_outputs, 3), rng.integers(1, 3, n_hidden)]
        source, target = np.nonzero((layer[:, None] < layer) & (rng.random((len(layer),) * 2) < 0.5))
        weight, bias = rng.normal(0, 0.4, len(source)), rng.normal(size=n_outputs + n_hidden)
        names = list(rng.choice(NAMES, n_hidden))
        graphs.append(Graph.from_edges(INPUTS, n_outputs, source, target, weight, names, bias))
    return graphs


def rows_for(objective, count):
    rng = torch.Generator().manual_seed(0)
    y = torch.randint(len(CLASSES), (count,), generator=rng)
    return torch.randn(count, INPUTS, generator=rng), y.float() if objective.n_outputs == 1 else y


@pytest.mark.parametrize("n_rows", [1, 37, 531])
@pytest.mark.parametrize("dont_know", [False, True])
@pytest.mark.parametrize("scoring", SCORINGS)
@torch.no_grad()
def test_outputs_and_losses_are_the_same_bits_in_any_company(scoring, dont_know, n_rows):
    objective = objective_for(scoring, dont_know)
    graphs, (x, y) = population(150, objective.n_outputs), rows_for(objective, n_rows)
    outputs = PopulationNet(graphs)(x)
    losses = objective(outputs, y)
    for members in ([0], [149], [40], [9, 3], list(range(1, 150, 2))):
        apart = PopulationNet([graphs[member] for member in members])(x)
        assert torch.equal(apart, outputs[members])
        assert torch.equal(objective(apart, y), losses[members])


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen[str(function)] += 1
        return function(*args, **(kwargs or {}))


class HostReads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += getattr(function, "__name__", "") in HOST_READS
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("scoring", SCORINGS)
@torch.no_grad()
def test_a_gpu_is_given_the_same_operations_for_any_population_and_is_never_read(scoring):
    """A fake GPU holds no values, so reading one raises, and so does mixing it with the CPU."""
    seen = []
    for copies in (100, 400):
        objective = objective_for(scoring)
        graphs = population(2, objective.n_outputs, most_hidden=8) * copies * 2
        x, y = rows_for(objective, 50)
        with FakeTensorMode(allow_non_fake_inputs=True) as fake:
            x, y = (fake.from_tensor(tensor).to("cuda") for tensor in (x, y))
            with Operations() as operations:
                net = PopulationNet(graphs, "cuda")
                outputs = net(x)
                losses, right = objective(outputs, y), objective.right(outputs, y)
        assert losses.device.type == right.device.type == "cuda" and losses.shape == (len(graphs),)
        seen.append(operations.seen)
    assert seen[0] == seen[1]


@torch.no_grad()
def test_the_backward_pass_stays_on_a_gpu():
    with FakeTensorMode(allow_non_fake_inputs=True):
        net = PopulationNet(population(3, 2), "cuda")
        schedule, numbers = net.schedule, net.numbers.detach()
        values, sums = schedule.trace(numbers, torch.empty(9, INPUTS, device="cuda"))
        delta = schedule.deltas(numbers, values, sums, torch.empty(6, 9, device="cuda"))
        assert schedule.input_gradient(numbers, delta).device.type == "cuda"


def evaluator_for(objective, device):
    rows = Rows(*rows_for(objective, 50), np.arange(50))
    fitness = Fitness(objective=objective, judge=objective, mac_penalty=1e-4)
    return RowEvaluator(Sampler(rows.to(device), profile_inputs(rows.x), Augment()), rows.to(device), fitness)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
@pytest.mark.parametrize("scoring", SCORINGS)
def test_fitness_reads_from_the_device_no_more_often_for_more_genomes(scoring, device):
    evaluator, counts = evaluator_for(objective_for(scoring), device), []
    for copies in (1, 100):
        graphs = GraphBatch.of(population(2, evaluator.fitness.objective.n_outputs) * copies)
        with HostReads() as reads:
            evaluator.penalized_losses(graphs, evaluator.validation)
        counts.append(reads.count)
    assert counts[0] == counts[1] > 0


@NEEDS_GPU
@pytest.mark.parametrize("scoring", SCORINGS)
def test_a_real_gpu_gives_the_same_losses_without_synchronising(scoring):
    objective = objective_for(scoring)
    graphs, (x, y) = population(75, objective.n_outputs), rows_for(objective, 531)
    with torch.no_grad():
        expected = objective(PopulationNet(graphs)(x), y)
        net, x, y = PopulationNet(graphs, "cuda"), x.cuda(), y.cuda()
        objective(net(x), y)  # moves the class weights
        torch.cuda.set_sync_debug_mode("error")
        try:
            losses = objective(net(x), y)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    # Rounding may flip a step node or a near tie in a few rows.
    torch.testing.assert_close(losses.cpu(), expected, atol=0.01, rtol=0.01)
