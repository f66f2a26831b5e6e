import numpy as np
import pytest
import torch
from sklearn.datasets import make_friedman1, make_moons
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from neuroevo import EvolvedClassifier, EvolvedRegressor
from neuroevo.evolve.tuners.hybrid import HybridTuner


def small(estimator, steps=25, **options):
    tuner = HybridTuner(steps=steps, learning_rate=0.1, polish=1, cma_evaluations=0)
    return estimator(
        **{"tuner": tuner, "population": 2, "generations": 1, "restarts": 1, "members": 1, **options}
    )


@pytest.mark.parametrize("estimator", [EvolvedClassifier, EvolvedRegressor])
def test_scikit_learns_own_checks(estimator):
    results = check_estimator(small(estimator), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


def test_both_beat_what_a_linear_model_can_reach_inside_a_pipeline():
    options = {"steps": 80, "generations": 3, "restarts": 2, "members": 4, "random_state": 0}
    classifier = make_pipeline(StandardScaler(), small(EvolvedClassifier, **options))
    assert cross_val_score(classifier, *make_moons(400, noise=0.1, random_state=0), cv=2).mean() > 0.95
    x, y = make_friedman1(600, 5, random_state=0)
    assert cross_val_score(small(EvolvedRegressor, **options), x, 1000 * y + 5000, cv=2).mean() > 0.9


def test_a_class_weight_raises_that_classs_recall():
    x, y = make_moons(600, noise=0.5, random_state=0)
    names = np.array(["fine", "faulty"])[y]
    plain, weighted = (
        small(EvolvedClassifier, class_weight=weight, random_state=0).fit(x, names).predict(x[y == 1])
        for weight in (None, {"faulty": 10})
    )
    assert np.mean(weighted == "faulty") > np.mean(plain == "faulty") + 0.05


def test_a_target_far_from_zero_is_learnt():
    x = np.random.default_rng(0).normal(size=(100, 2))
    model = EvolvedRegressor(generations=2, restarts=1, members=1, random_state=0)
    assert model.fit(x, y := 1e9 + x[:, 0]).score(x, y) > 0.99


def test_rows_inside_and_outside_the_guard_get_the_stages_own_scores():
    x = np.random.default_rng(0).normal(size=(60, 2))
    model = EvolvedRegressor(generations=1, population=4, restarts=1, random_state=0).fit(x, x[:, 0])
    rows = np.array([[0.5, 1], [1e3, 0], [-1, 0], [0, -1e3]], np.float32)
    assert model.model_.guard(torch.from_numpy(rows)).tolist() == [True, False, True, False]
    own = model.model_.stages[0](torch.from_numpy(rows))[:, 0].numpy() + model.offset_
    np.testing.assert_allclose(model.predict(rows), own, rtol=1e-4, atol=1e-5)


def test_features_far_from_zero_are_learnt():
    a = np.random.default_rng(0).normal(size=(200, 2))
    x, y = 1.7e9 + 40 * a, 1.7e9 + 40 * a[:, 0]
    assert small(EvolvedRegressor, random_state=0).fit(x, y).score(x, y) > 0.95
    assert small(EvolvedClassifier, random_state=0).fit(x, a[:, 0] > 0).score(x, a[:, 0] > 0) > 0.95


@pytest.mark.parametrize("copies", [1, 10])
@pytest.mark.parametrize("estimator", [EvolvedClassifier, EvolvedRegressor])
def test_every_row_of_xor_is_fitted(estimator, copies):
    x, y = [[0, 0], [0, 1], [1, 0], [1, 1]] * copies, [0, 1, 1, 0] * copies
    model = small(estimator, 80, population=4, generations=2, random_state=0).fit(x, y)
    assert model.predict(x).round().tolist() == y
