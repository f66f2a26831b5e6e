"""The steps of the pipeline, in front of a fallback and with nets that are made by hand.

Each row holds two noisy views of its class. The fallback adds both, and each net reads one.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from neuroevo import Graph, GraphBatch, Settings, SparseNet
from neuroevo.candidates.ensemble.combiner import EnsembleSettings
from neuroevo.cascade.cost import ServeSettings
from neuroevo.cascade.models.settings import FallbackSettings
from neuroevo.data.augment import Augment
from neuroevo.data.splitter import Splitter
from neuroevo.data.task import Task
from neuroevo.evolve.search import SearchSettings
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.fallback import Fallback
from neuroevo.pipeline.pool import combine, fill_pool
from neuroevo.pipeline.searches import get_teacher, start_searches
from neuroevo.pipeline.stages import assemble

SETTINGS = Settings(
    device="cpu",
    designer="neat",
    cost="macs",
    max_added_error=0.01,
    tuner=HybridTuner(steps=50, learning_rate=0.05, polish=0, cma_evaluations=0),
    search=SearchSettings(population=2, generations=1, restarts=1, halvings=0),
    ensemble=EnsembleSettings(generations=1),
    augment=Augment(),
)


def adding(order=(0, 1, 2)):
    layer = nn.Linear(6, 3, bias=False).requires_grad_(False)
    layer.weight.copy_(3 * torch.eye(3)[list(order)].repeat(1, 2))
    return Fallback(nn.Sequential(nn.Flatten(), layer), macs=10_000)


def reading(view, idle=0):
    """Each idle neuron adds two edges."""
    hidden = np.arange(9, 9 + idle)
    source, target = (
        np.r_[3 * view + np.arange(3), hidden * 0, hidden],
        np.r_[6, 7, 8, hidden, hidden * 0 + 6],
    )
    return Graph.from_edges(6, 3, source, target, np.r_[[3] * 3, [1e-9] * 2 * idle])


@pytest.fixture(scope="module")
def splits():
    rng = torch.Generator().manual_seed(0)
    y = torch.randint(3, (6000,), generator=rng)
    x = 2 * torch.eye(3)[y].repeat(1, 2) + 0.8 * torch.randn(6000, 6, generator=rng)
    task = Task(name="views", train=TensorDataset(x.view(-1, 1, 2, 3), y), classes=tuple("abc"))
    splitter = Splitter(task, SETTINGS.split)
    return splitter.splits(splitter.parts(calibrate=True, test=True))


def searches_for(splits, fallback, /, **changes):
    context = Context(splits, replace(SETTINGS, **changes))
    return start_searches(context, fallback, get_teacher(context, fallback))


def assembled(splits, **changes):
    context, problem = Context(splits, replace(SETTINGS, **changes)), searches_for(splits, adding()).problem
    return assemble(context, fill_pool(context, adding(), problem, [reading(1, 150), reading(0)]), None)


@pytest.mark.parametrize("distil", [True, False])
def test_the_nets_learn_the_fallbacks_answers_unless_distillation_is_off(splits, distil):
    searches = searches_for(splits, adding(order=(1, 2, 0)), tuner=replace(SETTINGS.tuner, distil=distil))
    searches.evolve()
    answers = SparseNet(searches.champions()[-1])(splits.test.x.flatten(1)).argmax(1)
    assert (answers == (splits.test.y - int(distil)) % 3).float().mean() > 0.9


@pytest.mark.parametrize("augmented", [True, False])
def test_the_nets_see_moved_images_unless_the_search_is_told_not_to(splits, augmented):
    search = replace(SETTINGS.search, augment=augmented)
    changes = {"augment": Augment(flip=True), "search": search, "tuner": "mutation"}
    x, y = (
        searches_for(splits, adding(), **changes)
        .problem.evaluator()
        .sampler.draw(1000, np.random.default_rng(0))
    )
    mirrored = (x[:, :3] + x[:, 3:]).argmax(1)[y != 1] == 2 - y[y != 1]
    assert mirrored.float().mean() == pytest.approx(augmented / 2, abs=0.07)


@pytest.mark.parametrize(
    "changes",
    [{"max_stages": 1}, {"fallback": FallbackSettings(kind="none")}],
    ids=["stage", "alone"],
)
def test_an_edge_costs_its_share_of_the_fallback_or_else_edge_cost(splits, changes):
    alone = "fallback" in changes
    evaluator = searches_for(splits, Fallback() if alone else adding(), **changes).problem.evaluator()
    small, large = evaluator.penalized_losses(
        GraphBatch.of([reading(0), reading(0, 50)]), evaluator.validation
    )
    assert large - small == pytest.approx(100 * (0.02 / len(splits.train) if alone else 1e-4), rel=0.01)


def test_by_time_an_edge_weighs_less_beside_a_fallback_whose_calls_are_shared_by_fewer_rows(splits):
    prices = [
        searches_for(
            splits, adding(), cost="time", serve=ServeSettings(batch_size=size)
        ).problem.fitness.mac_penalty
        for size in (4, 4096)
    ]
    assert 0 < 3 * prices[0] < prices[1]


def test_the_cheap_net_goes_first_and_blending_it_into_the_next_spares_the_fallback(splits):
    blended, plain = (assembled(splits, ensemble=replace(SETTINGS.ensemble, members=n)) for n in (8, 1))
    assert [stage.name for stage in plain.cascade.stages] == ["net1", "net2"]
    assert [stage.name for stage in blended.cascade.stages] == ["net1", "net2+"]
    macs = [one.cascade.predict(splits.test.x).macs.float().mean() for one in (blended, plain)]
    assert macs[0] < 0.7 * macs[1]


def test_validation_rows_fix_the_list_of_thresholds_and_calibration_rows_choose_from_it(splits):
    def with_noise(part):
        rows = getattr(splits, part)
        return assembled(
            replace(splits, **{part: replace(rows, x=rows.x + 0.3 * rows.x.roll(1, 0))}), max_stages=1
        )

    usual, other = assembled(splits, max_stages=1), with_noise("calibration")
    assert np.array_equal(other.threshold_sets, usual.threshold_sets)
    assert other.cascade.stages[0].threshold != usual.cascade.stages[0].threshold
    assert not np.array_equal(with_noise("validation").threshold_sets, usual.threshold_sets)


def test_rows_far_outside_the_training_range_are_certified_as_deferred_as_they_are_served(splits):
    x = splits.calibration.x.clone()
    x[::2] *= 1000
    cascade, guarantee, _ = assembled(
        replace(splits, calibration=replace(splits.calibration, x=x)), max_stages=1
    )
    deferred = cascade.predict(x).stage == 1
    assert deferred[::2].all() and guarantee.deferred_share == pytest.approx(deferred.float().mean())
    in_validation = cascade.predict(splits.validation.x).stage == 1
    assert guarantee.validation_shares == pytest.approx((1, in_validation.double().mean().item()))


def test_the_ensemble_is_fitted_on_rows_that_its_members_did_not_train_on(splits):
    """On the training rows the first view gives the class away, as a net that learnt them by heart would."""
    x = splits.train.x.flatten(1).clone()
    x[:, :3] = 2 * torch.eye(3)[splits.train.y]
    context = Context(replace(splits, train=replace(splits.train, x=x.view_as(splits.train.x))), SETTINGS)
    pool = fill_pool(context, adding(), searches_for(splits, adding()).problem, [reading(0), reading(1)])
    scores = combine(context, pool).combinations["gp"](pool.parts.outputs(splits.test.x))
    assert (scores.argmax(1) == splits.test.y).float().mean() > 0.97  # one view alone gives 0.93


def test_no_stage_is_kept_in_front_of_a_model_that_is_quicker_than_the_routing(splits):
    by_macs, by_time = (assembled(splits, cost=cost) for cost in ("macs", "time"))
    assert by_macs.guarantee.certified and not by_time.cascade.stages
    assert "no stage saved time" in by_time.guarantee.reason
