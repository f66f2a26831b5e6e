"""The contract that every designer, tuner and objective keeps, those in examples/ among them."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from own_designer import OneLayer
from own_objective import Pinball
from own_tuner import HillClimber

from neuroevo import Evolution, Generation, Graph, GraphBatch, GraphDesigner, InputError, SparseNet
from neuroevo.evolve import components
from neuroevo.evolve.fitness import objectives_for
from neuroevo.evolve.objectives import SCORINGS, ObjectiveSettings

SMALL = {"evaluations": 48, "population_size": 12}
SETTINGS = {
    "NeatDesigner": {"initial_hidden": 2},
    "HybridTuner": {"steps": 10, "learning_rate": 0.1, "polish": 2, "cma_evaluations": 32},
    "CMATuner": SMALL,
    "GATuner": {**SMALL, "sigma": 0.5},
    "AutoTuner": {**SMALL, "crossover_point": 40},
}


def built(kinds):
    return {name: kind(**SETTINGS.get(kind.__name__, {})) for name, kind in kinds.items()}


# `auto` and `ga_gp` hand over to these, and test_conv.py holds `conv` to the same on images.
NAMES = ("neat", "ga", "gp", "hyperneat", "cgp", "sane", "esp")
DESIGNERS = built({name: components.DESIGNERS[name] for name in NAMES} | {"own": OneLayer})
TUNERS = built(components.TUNERS | {"own": HillClimber})


def through_json(state):
    """A state may hold only arrays and JSON."""

    def pack(array):
        assert isinstance(array, np.ndarray) and array.dtype != object, type(array)
        return {"array": array.tolist(), "dtype": str(array.dtype)}

    def unpack(entry):
        return np.array(entry["array"], entry["dtype"]) if "dtype" in entry else entry

    return json.loads(json.dumps(state, default=pack), object_hook=unpack)


def test_no_designer_of_graphs_is_left_out():
    kinds = {kind for kind in components.DESIGNERS.values() if issubclass(kind, GraphDesigner)}
    assert {kind.population for kind in kinds} <= {
        type(designer).population for designer in DESIGNERS.values()
    }


@pytest.mark.parametrize("tuner", [name for name in TUNERS if name != "auto"])  # auto is cma or ga
@pytest.mark.parametrize("designer", DESIGNERS)
def test_every_designer_learns_with_every_tuner(new_search, designer, tuner):
    population, generations = (40, 25) if tuner == "mutation" else (5, 6)
    search = new_search(DESIGNERS[designer], TUNERS[tuner], population, generations)
    for _ in range(generations):
        search.step()
    champions = search.champions()
    (x, y) = search.evaluator.validation
    accuracy = max((SparseNet(graph)(x).argmax(1) == y).float().mean() for graph in champions)
    assert accuracy > 0.75  # chance is 0.33


@pytest.mark.parametrize(("tuner", "select"), [("hybrid", False), ("mutation", True)])
@pytest.mark.parametrize("designer", DESIGNERS)
def test_a_search_stopped_in_evolution_or_in_pruning_ends_as_an_unbroken_one(
    new_search, designer, tuner, select
):
    whole, first, second, third = (
        new_search(DESIGNERS[designer], TUNERS[tuner], generations=4, halvings=2, select=select)
        for _ in range(4)
    )
    expected = [whole.step() for _ in range(6)]
    history = [first.step() for _ in range(3)]
    second.load_state_dict(through_json(first.state_dict()))
    history += [second.step() for _ in range(2)]
    third.load_state_dict(through_json(second.state_dict()))
    history += [third.step()]

    np.testing.assert_equal(history, expected)
    np.testing.assert_equal(third.state_dict(), whole.state_dict())


def evolved(search, generations, losses_of):
    for _ in range(generations):
        search.tell(losses_of(search.ask()))
    return search


@pytest.mark.parametrize("designer", DESIGNERS)
def test_every_designer_follows_a_fitness_with_sound_graphs_and_goes_on_exactly(designer):
    x = torch.randn(32, 3, generator=torch.Generator().manual_seed(0))

    def losses_of(nets):
        """Every seventh net fails."""
        losses = (nets(x)[..., 0] - (x[:, 0] - x[:, 2]) / 2).square().mean(1)
        return losses.index_fill(0, torch.arange(3, len(nets), 7), torch.nan)

    whole, first, second, misled = (Evolution(3, 1, DESIGNERS[designer], population=30) for _ in range(4))
    second.load_state_dict(through_json(evolved(first, 5, losses_of).state_dict()))
    np.testing.assert_equal(
        evolved(second, 7, losses_of).state_dict(), evolved(whole, 12, losses_of).state_dict()
    )
    evolved(misled, 12, lambda nets: -losses_of(nets))
    assert losses_of(whole.ask()).nanmedian() < min(losses_of(misled.ask()).nanmedian(), 1)
    for graph in whole.ask().graphs:  # it refuses cycles, repeated edges and weights that are not finite
        Graph.from_edges(3, 1, graph.source, graph.target, graph.weight, bias=graph.bias)
        assert not graph.recurrent


@pytest.mark.parametrize("designer", ["neat", "hyperneat", "cgp", "esp"])
def test_a_recurrent_search_learns_what_needs_memory(designer):
    x = np.random.default_rng(0).choice(np.float32([-0.5, 0.5]), (6, 16, 1))

    def losses_of(nets):
        """Each answer should be the input before, so no net without memory gets far below 1."""
        state = None
        errors = []
        for now, before in zip(x, [0 * x[0], *x], strict=False):
            y, state = nets.step(np.tile(now, (len(nets), 1, 1)), state)
            errors.append(4 * (y - before) ** 2)
        return np.mean(errors[1:], (0, 2, 3))

    search = Evolution(1, 1, DESIGNERS[designer], recurrent=True)
    while search.best_loss > 0.3 and search.generation < 100:
        evolved(search, 1, losses_of)
    assert search.best_loss <= 0.3


def test_a_designer_that_cannot_be_recurrent_is_refused_by_name():
    with pytest.raises(InputError, match="designer=sane cannot evolve recurrent"):
        Evolution(1, 1, "sane", recurrent=True)


@pytest.mark.parametrize("tuner", TUNERS.values(), ids=TUNERS)
def test_a_tuner_changes_only_numbers_in_a_copy_and_repeats_itself(new_search, tuner):
    search = new_search(DESIGNERS["neat"], tuner, population=4)
    graphs = search.population.ask()
    before = replace(graphs, weight=graphs.weight.copy(), bias=graphs.bias.copy())
    first, second = (
        tuner.tune(
            Generation(graphs, np.zeros(4, bool), 0), search.evaluator, np.random.default_rng(0)
        ).graphs
        for _ in range(2)
    )
    assert isinstance(first, GraphBatch) and not np.array_equal(first.weight, before.weight)
    for name in ("source", "target", "activation"):
        np.testing.assert_array_equal(getattr(first, name), getattr(before, name))
    for name in ("weight", "bias"):
        np.testing.assert_array_equal(getattr(graphs, name), getattr(before, name))
        np.testing.assert_array_equal(getattr(first, name), getattr(second, name))
    if tuner.fits_weights:
        losses = search.evaluator.validation_losses
        assert losses(first).mean() < losses(before).mean()


@pytest.mark.parametrize(
    ("scoring", "classes"), [*((name, ("a", "b", "c")) for name in SCORINGS), ("auto", ()), (Pinball(), ())]
)
def test_an_objective_prefers_right_answers_and_its_surrogate_leads_to_them(scoring, classes):
    objective, _ = objectives_for(classes, ObjectiveSettings(scoring=scoring), 0.01 if classes else None)
    rng = torch.Generator().manual_seed(0)
    y = torch.randint(3, (200,), generator=rng) if classes else torch.randn(200, generator=rng)
    right = 5 * torch.eye(objective.n_outputs)[y] if classes else y[:, None]
    guess = torch.randn(right.shape, generator=rng).requires_grad_()
    by_row = objective.surrogate(guess[None], y)
    stepped = guess - torch.autograd.grad(by_row.sum(), guess)[0] / 2
    losses = objective(torch.stack([right, stepped, guess]).detach(), y)
    assert by_row.shape == (1, 200) and losses.shape == (3,)
    assert losses[0] <= losses[1] < losses[2]
