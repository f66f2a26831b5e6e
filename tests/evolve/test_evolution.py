"""`Evolution`, as a user's loop meets it."""

import copy
import gc
import threading

import numpy as np
import pytest
import torch
from own_designer import OneLayer
from own_tuner import HillClimber

from neuroevo import Evolution, Graph, InputError, NeatDesigner, Tuner
from neuroevo.evolve.tuners.black_box import AutoTuner, CMATuner, GATuner
from neuroevo.optim.ga import GAOperators

X = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]])
Y = torch.tensor([0.0, 1, 1, 0])
SMALL = {"evaluations": 24, "population_size": 8}
SETUPS = {
    "default": {},
    "recurrent": {"recurrent": True},
    "mutation": {"tuner": "mutation", "recurrent": True},
    "cma": {"tuner": CMATuner(**SMALL), "population": 3},
    "ga": {"designer": "ga", "tuner": GATuner(**SMALL), "population": 3},
    "gp": {"designer": "gp", "population": 10},
    "own": {"designer": OneLayer(), "tuner": HillClimber(tries=3)},
}


def xor(nets):
    return (nets(X)[..., 0] - Y).square().sum(-1)


def run(search, generations, losses_of=xor):
    for _ in range(generations):
        search.tell(losses_of(search.ask()))
    return search


@pytest.mark.parametrize("designer", ["neat", NeatDesigner(initial_hidden=0)])
def test_it_solves_xor(designer):
    search = Evolution(2, 1, designer)
    while search.best_loss > 0.1 and search.evaluations < 2400:
        run(search, 1)
    assert search.best(X).round().flatten().tolist() == Y.tolist()


@pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)
def test_every_net_is_counted_and_the_best_is_the_best_of_them(setup):
    search = Evolution(2, 1, **setup)
    told = []
    for _ in range(25):
        told += xor(search.ask()).tolist()
        search.tell(told[search.evaluations :])
    assert search.record()["evaluations"] == len(told)
    assert search.best_loss == min(told) < min(told[:3])
    assert xor(search.best).item() == pytest.approx(min(told), abs=1e-5)


@pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)
def test_a_saved_search_goes_on_exactly(setup, tmp_path):
    whole = run(Evolution(2, 1, seed=3, **setup), 14)
    search = Evolution(2, 1, seed=3, **setup)
    own = {role: value for role, value in setup.items() if not isinstance(value, str | int)}
    for generations in (0, 2, 10):
        run(search, generations).save(tmp_path / "search")
        search = Evolution.load(tmp_path / "search", **own)
    losses = xor(search.ask())
    search.save(tmp_path / "search")
    (search := Evolution.load(tmp_path / "search", **own)).tell(losses)
    search = copy.deepcopy(search)
    np.testing.assert_equal(run(search, 1).state_dict(), whole.state_dict())
    np.testing.assert_equal(search.record(), whole.record())


def test_species_that_end_are_saved_exactly_and_keep_to_the_limits():
    def new():
        return Evolution(2, 1, NeatDesigner(stagnation=1, max_hidden=4, max_edges=24, species=2), True)

    def floored(nets):
        return xor(nets).clamp(min=1.5)

    whole = run(new(), 60, floored)
    search = new()
    for _ in range(60):
        nets = search.ask().graphs
        assert len(nets) == 32 and max(graph.n_hidden for graph in nets) <= 4 and max(nets.macs) <= 24
        state = run(search, 1, floored).state_dict()
        search = new()
        search.load_state_dict(state)
    assert whole.record()["ended_species"] > 3
    np.testing.assert_equal(search.state_dict(), whole.state_dict())


@pytest.mark.parametrize(("tuner", "cap"), [(None, 5000), ("mutation", 30_000)])
def test_recurrent_nets_learn_to_recall_an_earlier_input(tuner, cap):
    inputs = np.random.default_rng(0).choice([-1, 1], (5, 8, 1)).astype(np.float32)
    search = Evolution(1, 1, recurrent=True, tuner=tuner)
    while search.best_loss > 0.5 and search.evaluations < cap:
        nets = search.ask()
        state = None
        losses = 0
        for time, x in enumerate(inputs):
            y, state = nets.step(np.broadcast_to(x, (len(nets), 8, 1)), state)
            losses += np.square(y - inputs[time - 2], dtype=float).mean((1, 2)) * (time >= 2)
        search.tell(losses)
    assert search.best_loss <= 0.5 and search.best.graph.recurrent  # without memory it is about 3


@pytest.mark.parametrize("tuner", [None, "mutation"])
def test_a_search_goes_on_from_an_earlier_winner(tuner):
    # XOR, a little too large, with an output that feeds a node and a delayed edge.
    ends = [0, 1, 3, 2, 4], [3, 3, 2, 4, 2]
    start = Graph.from_edges(2, 1, *ends, [1, -1, 1.2, 1, 1], ["abs", "sine"], delayed=[0, 0, 0, 0, 1])
    search = Evolution(2, 1, recurrent=True, tuner=tuner, start=start)
    assert xor(search.best).item() == pytest.approx(0.08)
    assert xor(search.ask()).median() < 1 and run(search, 60).best_loss < 0.01
    with pytest.raises(InputError, match="recurrent=True"):
        Evolution(2, 1, start=search.best)
    with pytest.raises(InputError, match="2 inputs"):
        Evolution(3, 1, start=start)


def test_the_winner_trains_further_and_the_search_keeps_its_own():
    search = run(Evolution(2, 1), 3)
    best = search.best
    before = search.state_dict()
    optimiser = torch.optim.Adam(best.parameters(), 0.05)
    for _ in range(30):
        optimiser.zero_grad()
        xor(best).backward()
        optimiser.step()
    assert xor(best) < search.best_loss / 2
    np.testing.assert_equal(search.state_dict(), before)


@pytest.mark.parametrize("n_inputs", [1, 300])
def test_steps_grow_towards_a_far_target_with_a_full_or_a_diagonal_covariance(n_inputs):
    x = torch.ones(1, n_inputs)
    search = run(Evolution(n_inputs, 1), 80, lambda nets: (nets(x).flatten() - 5000).abs())
    assert search.best_loss < 50


def assert_same_nets(first, second):
    searches = [Evolution(2, 1, tuner=tuner, population=2) for tuner in (first, second)]
    for _ in range(20):
        np.testing.assert_array_equal(*(search.ask().graphs.weight for search in searches))
        for search in searches:
            run(search, 1)


@pytest.mark.parametrize("kind", [CMATuner, GATuner])
def test_a_tuner_tries_the_same_weights_as_a_generator_and_in_a_thread(kind):
    class Threaded(kind):
        trials = Tuner.trials

    assert_same_nets(kind(**SMALL), Threaded(**SMALL))


@pytest.mark.parametrize(("crossover_point", "kind"), [(0, GATuner), (1000, CMATuner)])
def test_auto_uses_the_ga_and_its_settings_above_the_crossover_point(crossover_point, kind):
    ga = GAOperators(elitism=0.25)
    expected = GATuner(ga=ga, **SMALL) if kind is GATuner else CMATuner(**SMALL)
    assert_same_nets(AutoTuner(crossover_point=crossover_point, ga=ga, **SMALL), expected)


@pytest.mark.parametrize("tuner", ["cma", "ga", "auto", "mutation"])
def test_the_built_in_tuners_start_no_thread(tuner, monkeypatch):
    monkeypatch.delattr(threading.Thread, "start")
    run(Evolution(2, 1, tuner=tuner), 2)


class Watched(Tuner):
    """Has side effects, random numbers of its own, and a PyTorch mode that is on while it waits."""

    def __init__(self):
        self.threads = []

    @torch.no_grad()
    def tune(self, generation, evaluator, rng):
        self.threads.append(threading.current_thread())
        return HillClimber(tries=3).tune(generation, evaluator, np.random.default_rng())


def test_an_own_tuner_runs_once_a_round_and_ends_with_its_search():
    tuner = Watched()
    search = run(Evolution(2, 1, tuner=tuner), 12)  # a round takes five calls of tell
    assert len(tuner.threads) == 3
    assert torch.is_grad_enabled()
    del search
    gc.collect()
    for thread in tuner.threads:
        thread.join(10)
        assert not thread.is_alive()


@pytest.mark.parametrize("error", [ValueError, SystemExit])
def test_an_error_in_an_own_tuner_reaches_the_caller(error):
    class Failing(Tuner):
        def tune(self, generation, evaluator, rng):
            evaluator.validation_losses(generation.graphs)
            raise error("from the tuner")

    search = Evolution(2, 1, tuner=Failing())
    for _ in range(2):
        with pytest.raises(error, match="from the tuner"):
            run(search, 1)


def test_least_squares_is_refused_without_rows():
    with pytest.raises(InputError, match="needs rows"):
        Evolution(2, 1, tuner=CMATuner(least_squares=True)).ask()


def test_nan_ranks_last():
    search = Evolution(2, 1)
    search.tell(np.full(size := len(search.ask()), np.nan))
    nets = search.ask()
    search.tell(np.where(np.arange(size) == 3, 1e30, np.nan))
    torch.testing.assert_close(search.best(X), nets(X)[3])


def test_a_lucky_net_does_not_stay_the_best():
    rng = np.random.default_rng(0)
    search = Evolution(2, 1)
    losses = xor(search.ask())
    losses[losses.argmax()] = -1000
    search.tell(losses)
    run(search, 40, lambda nets: xor(nets).numpy() + rng.normal(0, 0.1, len(nets)))
    assert xor(search.best) < 1.2
    assert search.best_loss == pytest.approx(xor(search.best).item(), abs=0.2)


@pytest.mark.parametrize(
    "noisy",
    [
        lambda losses, rng: losses + rng.normal(0, 0.5, len(losses)),
        lambda losses, rng: losses + rng.normal(0, 0.5),
        lambda losses, rng: losses * rng.exponential(1, len(losses)),
    ],
    ids=["own noise", "shared noise", "noise as a factor"],
)
def test_a_loop_on_best_loss_does_not_stop_on_luck(noisy):
    for seed in range(3):
        rng = np.random.default_rng(seed)
        search = Evolution(2, 1, seed=seed)
        while search.best_loss > 0.05 and search.generation < 400:
            search.tell(noisy(xor(search.ask()).numpy(), rng))
        assert search.best_loss <= 0.05 and xor(search.best) < 0.15


@pytest.mark.parametrize("chance", [0.01, 0.4])
def test_a_success_by_chance_is_not_reported_as_the_best_loss(chance):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        search = Evolution(2, 1, seed=seed)
        for _ in range(40):
            search.tell(rng.random(len(search.ask())) > chance)
            assert search.best_loss > 0.05


def test_without_noise_best_loss_is_the_lowest_loss_from_the_second_generation():
    search = Evolution(2, 1)
    lowest = np.inf
    for generation in range(10):
        losses = xor(search.ask())
        search.tell(losses)
        lowest = min(lowest, losses.min().item())
        assert search.best_loss == (pytest.approx(lowest) if generation else np.inf)


def test_a_search_saved_without_an_estimate_of_its_loss_goes_on():
    whole = run(Evolution(2, 1), 4)
    search = Evolution(2, 1)
    state = whole.state_dict()
    del state["contest"]["estimate"]
    search.load_state_dict(state)
    assert search.best_loss == whole.best_loss
    assert run(search, 3).record() == run(whole, 3).record()


def test_a_noisy_search_widens_its_nets_and_is_saved_exactly():
    def noisy(search):
        losses = xor(search.ask()).numpy()
        search.tell(losses + np.random.default_rng(search.generation).normal(0, 0.1, len(losses)))

    whole = Evolution(2, 1)
    search = Evolution(2, 1)
    for _ in range(12):
        noisy(whole), noisy(search := copy.deepcopy(search))
    assert whole.record()["mean_hidden"] == 4
    np.testing.assert_equal(search.state_dict(), whole.state_dict())


def test_misuse_is_named(tmp_path):
    search = Evolution(2, 1, population=10)
    with pytest.raises(InputError, match="ask"):
        search.tell(np.zeros(10))
    with pytest.raises(InputError, match="no best net"):
        _ = search.best
    nets = search.ask()
    with pytest.raises(InputError, match=r"shape \(10,\) or .* but got shape \(1, 10\)"):
        search.tell(torch.zeros(1, 10))
    assert search.ask() is nets and search.evaluations == 0
    for settings, cause in [
        ({"tuner": "hybrid"}, "gradients"),
        ({"designer": "conv"}, "rows"),
        ({"designer": NeatDesigner(survival=1)}, "only with a tuner"),
        ({"population": 2.5}, "whole"),
        ({"recurrent": 150}, "True or False"),
    ]:
        with pytest.raises(InputError, match=cause):
            Evolution(2, 1, **settings)
    with pytest.raises(InputError, match="population=10"):
        Evolution(2, 1).load_state_dict(search.state_dict())
    Evolution(2, 1, OneLayer()).save(tmp_path / "own")
    with pytest.raises(InputError, match=r"OneLayer\(neurons=6\)"):
        Evolution.load(tmp_path / "own")
    (tmp_path / "own").write_text("junk")
    with pytest.raises(InputError, match="not a saved search"):
        Evolution.load(tmp_path / "own")


def test_a_saved_search_or_net_with_one_changed_weight_is_refused(tmp_path):
    search = run(Evolution(2, 1), 3)
    path = tmp_path / "saved"
    weights = search.best.graph.weight
    for saved in (search, search.best):
        saved.save(path)
        path.write_bytes(path.read_bytes().replace(weights[:1].tobytes(), (-weights[:1]).tobytes()))
        with pytest.raises(InputError, match="checksum"):
            type(saved).load(path)
