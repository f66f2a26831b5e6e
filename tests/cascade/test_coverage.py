"""How often a certificate is false, by simulation.

Calibration rows are drawn from a finite population, so the true added error of each setting is known. The
budget lies just under that of one setting, which is where a false certificate is likeliest.
"""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from neuroevo.cascade.certify import Budget, certify, choose_test
from neuroevo.cascade.routing import Answers

POPULATION, CALIBRATION, DRAWS = 50_000, 1_000, 1_500


def population(skills):
    """Every model errs mostly on the hard rows, so the stages both harm and rescue."""
    rng, shape = np.random.default_rng(0), (len(skills), POPULATION)
    ease = rng.random(POPULATION)
    margin = ease + 0.2 * rng.normal(size=shape)
    right = rng.random(shape) > 0.6 * np.exp(-np.array(skills)[:, None] * margin.clip(min=0))
    fallback_right = rng.random(POPULATION) > 0.1 * (1 - ease)
    return Answers(margin, right, fallback_right, (rng.random(POPULATION) < 0.2).astype(int))


def cascade_right(rows, thresholds):
    """The first stage that reaches its threshold answers."""
    return np.select(list(rows.margin >= thresholds[:, None]), list(rows.right), rows.fallback_right)


def check_coverage(rows, settings, test, budget):
    """The last of `settings` breaks the budget, and the others keep it."""
    rng, kept = np.random.default_rng(1), []
    for drawn in rng.integers(POPULATION, size=(DRAWS, CALIBRATION)):
        calibration = replace(rows, independent=drawn).once()
        kept.append(certify(calibration, settings, test, budget).setting)
    false, allowed = kept.count(len(settings) - 1), 1 - budget.confidence
    assert false <= stats.binom.ppf(0.99, DRAWS, allowed)  # the simulation's own noise
    assert false > DRAWS * allowed / 3 and kept.count(None) < DRAWS / 10  # nor is it needlessly strict


@pytest.mark.parametrize(("skills", "confidence"), [([3], 0.95), ([3], 0.99), ([2, 4, 12], 0.95)])
@pytest.mark.parametrize("test", ["net", "harm"])
def test_false_certificates_are_as_rare_as_the_confidence_says(test, skills, confidence):
    rows = population(skills)
    settings = np.array([1.3, 0.9, 0.4])[:, None] - 0.1 * np.arange(len(skills))
    right = cascade_right(rows, settings[-1])
    harm, rescue = (rows.fallback_right & ~right).mean(), (right & ~rows.fallback_right).mean()
    assert rescue > harm / 5
    budget = Budget(max_added_error=harm - rescue * (test == "net") - 1e-9, confidence=confidence)
    if test == "net" and confidence == 0.95:
        assert choose_test({CALIBRATION}, budget, rows)[0] == "net"
    check_coverage(rows, settings, test, budget)


def test_a_rare_class_loses_too_much_as_rarely_as_the_confidence_says():
    rows, settings = population([2, 4]), np.array([[1.3, 1.2], [0.4, 0.3]])
    lost = (rows.fallback_right & ~cascade_right(rows, settings[-1]))[rows.label == 1].mean()
    budget = Budget(max_added_error=0.5, max_class_loss=lost - 1e-9, rare_classes=(1,))
    check_coverage(rows, settings, "net", budget)
