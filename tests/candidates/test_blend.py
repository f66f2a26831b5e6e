import numpy as np
import pytest
import torch

from neuroevo.candidates.ensemble.build import blend
from neuroevo.candidates.ensemble.combiner import EnsembleSettings
from neuroevo.cascade.combination import Combination
from neuroevo.evolve.objectives import CrossEntropy, ObjectiveSettings

OBJECTIVE = CrossEntropy(tuple("abc"), False, ObjectiveSettings())
TRUTH, *NOISE = torch.randn(3, 4000, 3, generator=torch.Generator().manual_seed(0))


def blended(earlier, own, **settings):
    outputs = torch.stack([earlier, torch.zeros_like(own), own])
    settings = EnsembleSettings(generations=3, **settings)
    return blend([0, 2], outputs, 6 * TRUTH, OBJECTIVE, settings, np.random.default_rng(0)), outputs


def test_independent_errors_are_weighed_by_their_inverse_variance():
    combination, outputs = blended(6 * TRUTH + 2 * NOISE[0], 6 * TRUTH + NOISE[1])
    # The best weights are 1/5 and 4/5, which leave a variance of 0.8. The mean leaves 1.25.
    assert sorted(combination.reads) == [0, 2]
    assert (combination(outputs) - 6 * TRUTH).var() == pytest.approx(0.8, abs=0.08)


@pytest.mark.parametrize("settings", [{"combiner": "mean"}, {"members": 1}])
def test_a_net_stays_alone_if_the_mean_is_worse_or_ensembles_are_off(settings):
    assert blended(6 * TRUTH + 2 * NOISE[0], 6 * TRUTH + NOISE[1], **settings)[0] == Combination((2,))


def test_a_net_that_nothing_can_improve_stays_alone():
    assert blended(6 * TRUTH + 2 * NOISE[0], 6 * TRUTH)[0] == Combination((2,))
