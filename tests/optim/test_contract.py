"""What every ask/tell optimiser promises."""

import pickle
import random

import numpy as np
import pytest

from neuroevo.core.checkpoints import read_state, write_state
from neuroevo.core.errors import InputError
from neuroevo.optim.adaptation import Adaptations
from neuroevo.optim.cmaes import CMAES
from neuroevo.optim.coding import BinaryCoding, BitStrings, RealCoding
from neuroevo.optim.ga import GA, GAConfig
from neuroevo.optim.pgpe import PGPE
from neuroevo.optim.strategy import Strategy

BOX = [(-2.0, 3.0)] * 4
OPTIMUM = np.array([1.0, 0.0, 1.0, 1.0])


def ga(coding):
    return lambda rng: GA(
        coding,
        GAConfig(population_size=30, adaptations=Adaptations(adaptive_mutation=True, adaptive_size=True)),
        60,
        rng,
    )


OPTIMISERS = {
    "cma": lambda rng: CMAES(np.zeros(4), 1.0, rng),
    "cma bounded": lambda rng: CMAES(np.zeros(4), 1.0, rng, bounds=BOX),
    "cma diagonal": lambda rng: CMAES(np.zeros(4), 1.0, rng, diagonal=True),
    "matrix adaptation": lambda rng: Strategy(np.zeros(4), np.ones(4), rng),
    "pgpe": lambda rng: PGPE(np.zeros(4), np.ones(4), rng, 21),
    "gray": ga(BinaryCoding(BOX)),
    "plain": ga(BinaryCoding(BOX, step=1e-3, gray=False)),
    "real": ga(RealCoding(np.zeros(4), 0.3)),
    "bits": ga(BitStrings([0.1] * 4)),
}


@pytest.fixture(params=OPTIMISERS)
def build(request):
    return lambda: OPTIMISERS[request.param](np.random.default_rng(0))


def sphere(x):
    return ((x - OPTIMUM) ** 2).sum(axis=1)


def test_finds_the_optimum_beside_a_region_of_nan_and_reports_the_best_seen(build):
    optimiser, seen = build(), []
    for _ in range(200 if isinstance(optimiser, PGPE) else 60):  # its momentum takes longer to settle
        x = optimiser.ask()
        losses = np.where(x[:, 1] > 0.5, np.nan, sphere(x))
        seen.extend(losses)
        optimiser.tell(losses)
    assert optimiser.best_loss == np.nanmin(seen) == sphere(optimiser.best[None])[0]
    np.testing.assert_allclose(optimiser.best, OPTIMUM, atol=0.05)


def test_seed_zero_twice_is_identical_and_leaves_no_trace(build, tmp_path, monkeypatch, capsys):
    def run():
        optimiser = build()
        for _ in range(6):
            optimiser.tell(sphere(optimiser.ask()))
        return optimiser.ask()

    def global_generators():
        return pickle.dumps((np.random.get_state(), random.getstate()))  # noqa: NPY002

    monkeypatch.chdir(tmp_path)
    before = global_generators()
    np.testing.assert_array_equal(run(), run())
    assert global_generators() == before
    assert not list(tmp_path.iterdir())
    assert capsys.readouterr() == ("", "")


# With few candidates cma mirrors the worst ones, and with many variables it adapts its steps by another rule.
SPECIAL_CMA = {
    "cma with mirrors": lambda rng: CMAES(np.zeros(4), 1.0, rng, population_size=4),
    "cma with two-point adaptation": lambda rng: CMAES(np.zeros(400), 1.0, rng),
}


@pytest.mark.parametrize("name", OPTIMISERS | SPECIAL_CMA)
def test_a_saved_optimiser_continues_exactly_from_before_or_after_an_ask(name, tmp_path):
    new = (OPTIMISERS | SPECIAL_CMA)[name]

    def reloaded(optimiser):
        write_state(tmp_path / "state", optimiser.state_dict())
        other = new(np.random.default_rng(1))
        other.load_state_dict(read_state(tmp_path / "state"))
        return other

    unbroken = new(np.random.default_rng(0))
    resumed = reloaded(unbroken)
    for generation in range(20):
        x = unbroken.ask()
        np.testing.assert_array_equal(resumed.ask(), x)
        if generation % 7 == 2:
            resumed = reloaded(resumed)
        unbroken.tell(sphere(x[:, :4]))
        resumed.tell(sphere(x[:, :4]))
        if generation % 7 == 5:
            resumed = reloaded(resumed)
    np.testing.assert_equal([resumed.best, resumed.best_loss], [unbroken.best, unbroken.best_loss])


def test_misshapen_losses_are_named_and_can_be_told_again(build):
    optimiser = build()
    with pytest.raises(RuntimeError, match="ask"):
        optimiser.tell([1.0])
    x = optimiser.ask()
    with pytest.raises(InputError, match=rf"got shape \({len(x)}, 4\)"):
        optimiser.tell(x)
    optimiser.tell(sphere(x))


def test_asking_twice_gives_the_same_candidates_whatever_the_caller_did_to_them(build):
    optimiser = build()
    optimiser.tell(sphere(optimiser.ask()))
    x = optimiser.ask()
    original = x.copy()
    x[:] = 1
    np.testing.assert_array_equal(optimiser.ask(), original)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1.0])
def test_losses_that_say_nothing_are_survived(build, value):
    optimiser = build()
    for _ in range(5):
        optimiser.tell(np.full(len(optimiser.ask()), value))
    assert np.isfinite(optimiser.ask()).all()
    np.testing.assert_equal(optimiser.best_loss, value)
