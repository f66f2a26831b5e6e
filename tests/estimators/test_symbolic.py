import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from neuroevo import InputError, SymbolicRegressor
from neuroevo.gp.least_squares import LeastSquares


def sample(rows=100, seed=0):
    x = np.random.default_rng(seed).uniform(-2, 2, (rows, 3))
    return x, 2.5 * x[:, 0] * x[:, 1] - np.sin(x[:, 2]) + 4


def noisy(rows=100):
    x, y = sample(rows)
    return x, y + np.random.default_rng(1).normal(0, 0.3, rows)


def small(**settings):
    return SymbolicRegressor(**{"max_evaluations": 200, "population_size": 10, "random_state": 0, **settings})


def test_scikit_learn_accepts_it():
    check_estimator(small(max_evaluations=30), on_skip=None)


def test_it_recovers_a_formula_that_holds_far_outside_the_training_range():
    model = SymbolicRegressor(random_state=0).fit(*sample())
    assert model.predict([[10.0, -20.0, 30.0]]) == pytest.approx(-496 - np.sin(30))
    assert model.n_evaluations_ < model.max_evaluations / 2


def test_it_prints_its_formula_in_the_columns_names():
    frame = pd.DataFrame(sample()[0], columns=["speed", "noise", "load"])
    model = small().fit(frame, 3 * frame["speed"] - 0.25 * frame["load"] + 1)
    assert str(model) == "3*speed - 0.25*load + 1"
    assert model.n_operations_ == 4


def test_pandas_can_evaluate_the_formula_whatever_the_columns_are_called():
    frame = pd.DataFrame(sample()[0], columns=["in-flow", "noise", "out flow"])
    targets = frame["in-flow"] - frame["out flow"]
    model = small().fit(frame, targets)
    assert str(model) == "`in-flow` - `out flow`"
    np.testing.assert_allclose(frame.eval(model.formula_), targets)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_targets_whose_squares_leave_float64_are_refused(unit):
    x, y = sample()
    with pytest.raises(InputError, match="rescale"):
        small().fit(x, y * unit)


def test_pipeline_and_cross_validation():
    pipeline = make_pipeline(StandardScaler(), small(max_evaluations=600))
    assert cross_val_score(pipeline, *noisy(150), cv=3).min() > 0.9


@pytest.mark.parametrize(
    ("rows", "budget"), [(50, 20), (50, 57), (50, 300), (1500, 21), (1500, 133), (1500, 300)]
)
def test_the_budget_covers_tuning_and_rescoring(monkeypatch, rows, budget):
    spent = []
    fit, step = LeastSquares.fit, LeastSquares._step

    def counted_step(scorer, fitted, *rest):
        spent.append(sum(node.symbol == "constant" for term in fitted.terms for node in term))
        return step(scorer, fitted, *rest)

    monkeypatch.setattr(LeastSquares, "fit", lambda *arguments: spent.append(1) or fit(*arguments))
    monkeypatch.setattr(LeastSquares, "_step", counted_step)
    model = small(max_evaluations=budget).fit(*noisy(rows))
    assert budget - 15 <= sum(spent) == model.n_evaluations_ <= budget


@pytest.mark.parametrize("selecting", [False, True])
def test_instance_selection_searches_on_samples_but_fits_the_winner_on_all_rows(monkeypatch, selecting):
    sizes, fit = [], LeastSquares.fit

    def spy(scorer, tree):
        result = fit(scorer, tree)
        sizes.append(len(scorer.residuals(result)))
        return result

    monkeypatch.setattr(LeastSquares, "fit", spy)
    x, y = noisy(8000)
    model = small(instance_selection=selecting).fit(x, y)
    assert np.median(sizes) == (1200 if selecting else 8000)
    assert model.predict(x).mean() == pytest.approx(y.mean(), abs=1e-9)


def test_one_seed_gives_one_result_and_the_global_generator_is_left_alone():
    before = np.random.get_state()[1:3]  # noqa: NPY002
    first, again, other, _ = (small(random_state=seed).fit(*noisy()) for seed in (0, 0, 1, None))
    assert first.tree_ == again.tree_ and first.history_ == again.history_ != other.history_
    np.testing.assert_equal(np.random.get_state()[1:3], before)  # noqa: NPY002


@pytest.mark.parametrize(
    ("switch", "figure"),
    [
        ("self_configuration", "crossover/uniform"),
        ("adaptive_mutation", "mutation_level"),
        ("adaptive_size", "population_size"),
    ],
)
def test_the_history_shows_each_adaptation_and_its_switch(switch, figure):
    for on in (False, True):
        history = small(population_size=20, max_evaluations=400, **{switch: on}).fit(*noisy()).history_
        assert (len({record[figure] for record in history}) > 1) == on


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e-20, 1e30), (1e40, 1e-40), (1, 0)])
def test_units_do_not_matter(x_unit, y_unit):
    x = np.column_stack([sample()[0], np.ones(100)])
    y = (x[:, 0] - 2 * x[:, 1] + 5) * y_unit
    assert small().fit(x * x_unit, y).predict(x * x_unit) == pytest.approx(y, rel=1e-6, abs=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_evaluations": 15},
        {"max_evaluations": 1e4},
        {"population_size": 0},
        {"max_depth": 0},
        {"functions": ["pow"]},
        {"functions": "add"},
        {"functions": []},
        {"selections": None},
        {"node_penalty": "bic"},
        {"crossovers": ["two_point"]},
        {"node_penalty": -1},
        {"unused_penalty": -1},
    ],
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        small(**settings).fit(*sample())
