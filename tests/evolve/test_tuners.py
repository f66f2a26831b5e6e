import pickle

import numpy as np
import pytest
import torch

from neuroevo import Generation, Graph, GraphBatch, InputError
from neuroevo.evolve.evaluator import score
from neuroevo.evolve.neat.designer import NeatDesigner
from neuroevo.evolve.tuners.black_box import CMATuner, GATuner
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.evolve.tuners.mutation import MutationTuner
from neuroevo.evolve.tuners.weight_search import CMASearch, Tunable, TuningEffort


@pytest.fixture
def evaluator(new_search):
    return new_search(NeatDesigner(), MutationTuner()).evaluator


def test_instance_selection_keeps_the_best_on_all_rows_and_scores_fewer(new_search):
    plain, selecting = (new_search(NeatDesigner(), MutationTuner(), 40, select=on) for on in (False, True))
    evaluator = selecting.evaluator
    kept = []
    everything = evaluator.sampler.plain(np.arange(len(evaluator.sampler.train)))
    for generation in range(10):
        plain.step(), selecting.step()
        if generation % 2:
            graph = Graph(**selecting.state_dict()["kept"])
            kept.append(evaluator.penalized_losses(GraphBatch.of([graph]), everything)[0])
    assert kept == sorted(kept, reverse=True)
    assert evaluator.counter.count < 0.7 * plain.evaluator.counter.count


def test_a_misshapen_objective_is_named_and_nan_ranks_last():
    outputs = torch.zeros(3, 5, 2)
    targets = torch.zeros(5)
    with pytest.raises(InputError, match=r"\(3, 5\)"):
        score(lambda outputs, _: outputs[..., 0], outputs, targets)
    losses = score(lambda *_: torch.tensor([torch.nan, 1e30, 0]), outputs, targets)
    assert losses.argsort().tolist() == [2, 1, 0]


def test_cma_tunes_a_lone_bias():
    tunable = Tunable(np.array([3.0]), lambda x, _: (x[:, 0] - 1) ** 2, graph_with=lambda vector: vector)
    search = CMASearch(tunable.start, TuningEffort(1, 640, 16), np.random.default_rng(0))
    assert tunable.tuned_by(search.run(), [None]) == pytest.approx(1, abs=0.05)


def test_a_paused_weight_search_continues_exactly_after_pickling():
    tunable = Tunable(np.ones(3), lambda x, _: (x**2).sum(1), graph_with=lambda vector: vector)
    whole, paused = (
        CMASearch(np.ones(3), TuningEffort(1, 160, 8), np.random.default_rng(0)) for _ in range(2)
    )
    assert tunable.tuned_by(paused.run(0.4), [None]) is None
    resumed = pickle.loads(pickle.dumps(paused))
    np.testing.assert_array_equal(*(tunable.tuned_by(search.run(), [None]) for search in (whole, resumed)))


def test_edge_gradients_find_the_missing_inputs(evaluator):
    """Class k shows in input k alone, so edges from those inputs must be the steepest."""
    blind = Generation(GraphBatch.of([Graph.from_edges(8, 3, [7], [8], [0.0])] * 2), np.zeros(2, bool), 0)
    tuned = HybridTuner(steps=1).tune(blind, evaluator, np.random.default_rng(0))
    slopes = tuned.gradients(np.ones(24, int), np.tile(np.arange(8), 3), np.repeat([8, 9, 10], 8))
    assert slopes.reshape(3, 8).argmax(axis=1).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("tuner", "hidden"),
    [
        (HybridTuner(polish=0), 0),  # CMA-ES alone, on every number
        (HybridTuner(polish=0), 110),  # CMA-ES alone, on the gain and bias of a large net's outputs
        (HybridTuner(polish=5, cma_evaluations=0), 0),
        (CMATuner(), 0),
        (GATuner(), 0),
    ],
)
def test_the_last_tuning_fixes_a_champion_that_leans_to_one_class(evaluator, tuner, hidden):
    idle = np.arange(11, 11 + hidden)
    source = np.r_[0, 1, 2, idle * 0 + 7, idle]
    target = np.r_[8, 9, 10, idle, idle * 0 + 8]
    weight = np.r_[1, 1, 1, np.zeros(2 * hidden)]
    bias = np.r_[1.5, 0, 0, idle * 0]
    champion = GraphBatch.of([Graph.from_edges(8, 3, source, target, weight, bias=bias)])
    finished = tuner.finish(champion, evaluator, np.random.default_rng(0))
    assert evaluator.validation_losses(finished) < 0.9 * evaluator.validation_losses(champion)


def test_the_ga_tuners_operator_probabilities_reach_the_history(new_search):
    row = new_search(NeatDesigner(), GATuner(evaluations=48, population_size=12), population=2).step()
    assert sum(value for name, value in row.items() if name.startswith("tuner_selection")) == pytest.approx(1)
