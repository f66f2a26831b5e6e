"""The contract that every designer and tuner must keep."""

import json

import numpy as np
import pytest
import torch

from neuroevo import Graph, InputError
from neuroevo.evolve.coded.blocks import BlocksSettings
from neuroevo.evolve.coded.layers import LayersSettings
from neuroevo.evolve.evaluator import score
from neuroevo.evolve.neat.settings import NeatSettings
from neuroevo.evolve.tuners.auto import AutoTuner
from neuroevo.evolve.tuners.black_box import CMATuner, GATuner, run_cma
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.evolve.tuners.mutation import MutationTuner
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.modules import SparseNet

SMALL = {"evaluations": 48, "population_size": 12}
DESIGNERS = {"neat": NeatSettings(initial_hidden=2), "ga": LayersSettings(), "gp": BlocksSettings()}
TUNERS = {
    "hybrid": HybridTuner(steps=10, learning_rate=0.1, polish=2, cma_evaluations=32),
    "cma": CMATuner(**SMALL),
    "ga": GATuner(**SMALL, sigma=0.5),
    "auto": AutoTuner(**SMALL, crossover_point=40),
    "mutation": MutationTuner(),
}


def through_json(state):
    """A state may hold only arrays and JSON."""

    def pack(array):
        assert isinstance(array, np.ndarray) and array.dtype != object, type(array)
        return {"array": array.tolist(), "dtype": str(array.dtype)}

    def unpack(entry):
        return np.array(entry["array"], entry["dtype"]) if "dtype" in entry else entry

    return json.loads(json.dumps(state, default=pack), object_hook=unpack)


@pytest.mark.parametrize("tuner", TUNERS)
@pytest.mark.parametrize("designer", DESIGNERS)
def test_every_designer_learns_with_every_tuner(evolution, designer, tuner):
    population, generations = (40, 25) if tuner == "mutation" else (5, 8)
    search = evolution(DESIGNERS[designer], TUNERS[tuner], population, generations)
    for _ in range(generations):
        search.step()
    champions, (x, y) = search.finish(), search.evaluator.validation
    accuracy = max((SparseNet(graph)(x).argmax(1) == y).float().mean() for graph in champions)
    assert accuracy > 0.75  # chance is 0.33


@pytest.mark.parametrize(("tuner", "select"), [("hybrid", False), ("mutation", True)])
@pytest.mark.parametrize("designer", DESIGNERS)
def test_five_generations_and_five_more_equal_ten(evolution, designer, tuner, select):
    whole, first, second = (evolution(DESIGNERS[designer], TUNERS[tuner], select=select) for _ in range(3))
    expected = [whole.step() for _ in range(10)]
    history = [first.step() for _ in range(5)]
    second.load_state_dict(through_json(first.state_dict()))
    history += [second.step() for _ in range(5)]

    np.testing.assert_equal(history, expected)
    np.testing.assert_equal(second.state_dict(), whole.state_dict())


def test_instance_selection_keeps_the_best_on_all_rows_and_scores_fewer(evolution):
    plain, selecting = (evolution(NeatSettings(), MutationTuner(), 40, select=on) for on in (False, True))
    kept, everything = [], selecting.evaluator.plain(np.arange(len(selecting.evaluator.train)))
    for generation in range(10):
        plain.step(), selecting.step()
        if generation % 2:
            graph = Graph(**selecting.state_dict()["kept"])
            kept.append(selecting.evaluator.fitness(GraphBatch.of([graph]), everything)[0])
    assert kept == sorted(kept, reverse=True)
    assert selecting.evaluator.evaluations < 0.7 * plain.evaluator.evaluations


def test_a_misshapen_objective_is_named_and_nan_ranks_last():
    outputs, targets = torch.zeros(3, 5, 2), torch.zeros(5)
    with pytest.raises(InputError, match=r"\(3, 5\)"):
        score(lambda outputs, _: outputs[..., 0], outputs, targets)
    losses = score(lambda *_: torch.tensor([torch.nan, 1e30, 0]), outputs, targets)
    assert losses.argsort().tolist() == [2, 1, 0]


def test_cma_skips_an_empty_vector_and_tunes_a_lone_bias(evolution):
    evaluator, rng = evolution(NeatSettings(), MutationTuner()).evaluator, np.random.default_rng(0)
    assert run_cma(np.zeros(0), None, CMATuner().trial(0.1, 320, evaluator, rng), rng).size == 0

    def first_class_raised(vectors, x):
        return (torch.tensor(vectors).float() * torch.tensor([1.0, 0, 0]))[:, None].expand(-1, len(x), -1)

    # The classes are equally common, so the best bias is 0.
    trial = CMATuner().trial(1, 640, evaluator, rng)
    assert abs(run_cma(np.array([3.0]), first_class_raised, trial, rng)[0]) < 0.05


def test_edge_gradients_find_the_missing_inputs(evolution):
    """Class k shows in input k alone, so edges from those inputs must be the steepest."""
    evaluator = evolution(NeatSettings(), MutationTuner()).evaluator
    blind = GraphBatch.of([Graph.from_edges(8, 3, [7], [8], [0.0])] * 2)
    tuned = HybridTuner(steps=1).tune(blind, np.zeros(2, bool), evaluator, 0, np.random.default_rng(0))
    slopes = tuned.gradients(np.ones(24, int), np.tile(np.arange(8), 3), np.repeat([8, 9, 10], 8))
    assert slopes.reshape(3, 8).argmax(axis=1).tolist() == [0, 1, 2]


def test_the_ga_tuners_operator_probabilities_reach_the_history(evolution):
    row = evolution(DESIGNERS["neat"], TUNERS["ga"], population=2).step()
    assert sum(value for name, value in row.items() if name.startswith("tuner_selection")) == pytest.approx(1)
