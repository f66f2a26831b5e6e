import numpy as np
import pytest
import torch
from sklearn.ensemble import (
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
)
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from neuroevo.candidates.ensemble.build import build_ensemble, diverse, strong
from neuroevo.candidates.ensemble.combiner import EnsembleSettings, fit_combiners
from neuroevo.candidates.families import FOREST, fit_family
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.group import Member, ModelGroup
from neuroevo.evolve.objectives import SquaredError
from neuroevo.gp import formula


def test_max_min_selection_by_hand():
    errors = np.array([[1, 1, 0, 0, 0], [1, 0, 0, 0, 0], [1, 0, 0, 0, 0], [0, 0, 1, 1, 0], [0, 1, 0, 0, 1]])
    assert diverse(errors, 9) == [1, 3, 4, 0]  # the twin never enters
    assert diverse(errors, 2) == [1, 3]
    assert diverse(errors, 9, min_distance=0.2) == [1, 3, 4]


def test_weak_candidates_stay_out():
    assert strong(np.array([[1.0], [1.1], [5.0]]).repeat(100, axis=1)).tolist() == [0, 1]


def test_gp_finds_a_product_that_no_weighted_sum_gives():
    members = torch.randn(2, 300, 1, generator=torch.Generator().manual_seed(0))
    target = (members[0] * members[1])[:, 0]
    found = fit_combiners(members, target, SquaredError(), EnsembleSettings(), np.random.default_rng(0))[0]
    errors = {
        name: (formula.evaluate(tree, members)[:, 0] - target).square().mean() for name, tree in found.items()
    }
    assert errors["gp"] < 0.01 < 0.5 < min(errors["mean"], errors["vote"], errors["best"])


def test_the_mean_stays_unless_a_formula_clearly_beats_it():
    rng = torch.Generator().manual_seed(0)
    target = torch.randn(100, generator=rng)
    members = target[:, None] + 0.3 * torch.randn(4, 100, 1, generator=rng)
    combinations = build_ensemble(
        members, target, SquaredError(), EnsembleSettings(), np.random.default_rng(0)
    ).combinations
    torch.testing.assert_close(combinations["gp"](members), members.mean(0))


def test_members_that_a_formula_ignores_are_not_read():
    combination = Combination.of([7, 8, 9], formula.call("sub", formula.variable(2), formula.variable(0)))
    assert combination.reads == (7, 9)
    assert combination(torch.arange(10.0).view(10, 1, 1)).item() == 2


def by_squared_distance(distance):
    return 1 / (distance**2 + 1e-6)


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_each_family_gives_scikit_learns_predictions(n_classes):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(400, 4)) * [1, 10, 100, 1] + 5).astype(np.float32)
    y = x[:, 0] + np.sin(x[:, 1] / 10) + rng.normal(0, 0.3, 400).astype(np.float32)
    y = np.digitize(y, [5, 6][: n_classes - 1]) if n_classes else y
    boosting = HistGradientBoostingClassifier if n_classes else HistGradientBoostingRegressor
    neighbours = (KNeighborsClassifier if n_classes else KNeighborsRegressor)(16, weights=by_squared_distance)
    peers = {
        "boosting": boosting(random_state=0),
        "forest": (ExtraTreesClassifier if n_classes else ExtraTreesRegressor)(**FOREST),
        "linear": make_pipeline(StandardScaler(), LogisticRegression() if n_classes else Ridge()),
        "neighbours": make_pipeline(StandardScaler(), neighbours),
    }
    train = torch.tensor(x[:300]), torch.tensor(y[:300])
    outputs = ModelGroup(
        [Member(name, fit_family(name, *train, n_classes)) for name in peers], n_classes or 1
    )(torch.tensor(x[300:]))
    for (name, peer), ours in zip(peers.items(), outputs, strict=True):
        peer.fit(x[:300], y[:300])
        if not n_classes:
            np.testing.assert_allclose(ours[:, 0], peer.predict(x[300:]), atol=1e-3)
        elif name == "forest":
            shares = ours.softmax(1) * (1 + 0.03 * n_classes) - 0.03
            np.testing.assert_allclose(shares, peer.predict_proba(x[300:]), atol=1e-4)
        elif name == "neighbours":
            assert ours.argmax(1).tolist() == peer.predict(x[300:]).tolist()
        else:
            np.testing.assert_allclose(ours.softmax(1), peer.predict_proba(x[300:]), atol=2e-3)
