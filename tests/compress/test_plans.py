"""Plans, their builder, and a user's own transform."""

import json
from dataclasses import dataclass

import pytest
import torch
from own_transform import LowRank
from torch import nn

import neuroevo
from neuroevo import CompressionJob, InputError, Plan, Settings, Transform
from neuroevo.cascade.stage import Origin
from neuroevo.cli.main import main
from neuroevo.compress.build import PlanBuilder, named_parts
from neuroevo.compress.fixed_plans import INT8_WITH_EXITS
from neuroevo.compress.transforms.quantise import Quantise
from neuroevo.evolve.search import SearchSettings
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.pipeline.settings import recorded


@dataclass
class AddNoise(Transform):
    calls: int = 0

    def apply(self, model, job, rng):
        self.calls += 1
        model.bias.data += rng.normal() + torch.randn(())
        return model


class Forgetful(Transform):
    def apply(self, model, job, rng):
        pass


class Widen(Transform):
    def apply(self, model, job, rng):
        return nn.Linear(4, 7)


class Unsuited(Transform):
    def apply(self, model, job, rng):
        raise neuroevo.NotApplicable("it has no attention")


def test_plans_share_their_common_beginning_and_change_neither_each_other_nor_the_fallback():
    model, shared = nn.Linear(3, 2), AddNoise()
    plans = [Plan("twice", (shared, AddNoise()), "torch"), Plan("once", (shared,), "torch")]
    job, before, state = CompressionJob(model, torch.randn(9, 3)), model.bias.clone(), torch.get_rng_state()
    builder = PlanBuilder(job, plans)
    (twice,), (once,) = map(builder.build, plans)
    assert shared.calls == 1 and torch.equal(model.bias, before) and torch.equal(torch.get_rng_state(), state)
    assert torch.equal(once.bias, PlanBuilder(job, []).build(plans[1])[0].bias)
    assert not torch.allclose(twice.bias - once.bias, once.bias - before)  # each use has its own stream


def test_only_the_last_part_of_a_model_that_was_merely_rounded_counts_as_unlearned():
    def described(plan):
        return [(part.name, part.origin) for part in named_parts(plan, [None, None])]

    assert described(INT8_WITH_EXITS) == [("exit 1", Origin.DISTILLED), ("int8 copy", Origin.ROUNDED)]
    assert described(Plan("int8 copy", [LowRank()]))[-1] == ("int8 copy", Origin.DISTILLED)


def test_a_users_transform_becomes_a_stage_that_loads_without_it_and_a_faulty_one_gets_a_note(tmp_path):
    torch.manual_seed(0)
    x = torch.randn(700, 4)
    model = nn.Sequential(nn.Linear(4, 512), nn.GELU(), nn.Linear(512, 512), nn.Linear(512, 2))
    model[2].weight.data = torch.randn(512, 4) @ torch.randn(4, 512) / 50
    settings = Settings(
        device="cpu",
        search=SearchSettings(generations=1, population=2, restarts=1, halvings=0),
        tuner=HybridTuner(steps=1, polish=0, cma_evaluations=0),
        copies=False,
        compression=[
            Plan("thin", [LowRank(rank=4)]),
            Forgetful(),
            Forgetful(),
            Plan("wide", [Widen()]),
            Unsuited(),
        ],
        max_class_loss=1,
    )
    fitted = neuroevo.fit_cascade(
        x, fallback=model, max_disagreement=0.02, settings=settings, run_dir=tmp_path, verbose=False
    )
    cascade = neuroevo.load(tmp_path, fallback=model)
    assert cascade.stages[-1].name == "thin" and cascade.stages[-1].macs == 4 * 512 + 2 * 512 * 4 + 512 * 2
    new = torch.randn(500, 4)
    found = cascade.predict(new)
    assert (found.stage < len(cascade.stages)).float().mean() > 0.95
    assert (found.label != model(new).argmax(1)).float().mean() < 0.03
    assert isinstance(model[2], nn.Linear)
    notes = " ".join(fitted.report["task"]["notes"])
    assert "no Forgetful2 (TypeError: Forgetful.apply returned None" in notes
    assert ", 7], not [" in notes and "Unsuited does not suit the fallback (it has no attention)." in notes
    runtimes = cascade.report["guarantee"]["runtimes"]
    assert runtimes["thin"].startswith("onnxruntime 1.") and runtimes["fallback"].startswith("torch 2.")
    assert recorded(settings)["compression"][0]["transforms"] == [
        {"name": "own_transform.LowRank", "rank": 4}
    ]


def test_a_transform_runs_by_target_on_a_built_in_fallback(quick, tmp_path):
    own = ["compression._target_=own_transform.LowRank", "compression.rank=8"]
    brief = ["fallback=mlp", "cost=macs", "search.generations=1", "tuner.polish=1", "tuner.cma_evaluations=0"]
    assert main(["run", *quick, *brief, *own, "tuner.steps=1", "designer=neat", f"run_dir={tmp_path}"]) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert "LowRank" in [*report["guarantee"]["dropped"], *(model["name"] for model in report["models"])]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Settings(compression=LowRank), "the class LowRank itself"),
        (lambda: Settings(compression=[LowRank(2), Plan("LowRank")]), "a name of its own"),
        (lambda: Plan("mine", LowRank()), "a name and a list"),
        (lambda: Plan([LowRank()]), "a name and a list"),
        (lambda: Settings(compression=Plan("net1")), "a name of its own"),
        (lambda: Settings(compression=Plan("../mine")), "a name of its own"),
        (lambda: Settings(compression=Plan("mine", runtime="torch")), "cannot be saved"),
        (lambda: Settings(compression=LowRank(), certify=False), "Add certify=true"),
        (lambda: Plan("mine", [Quantise(), LowRank()]), "must come last"),
        (lambda: Plan("mine", [print]), "subclass of neuroevo.Transform"),
        (lambda: Plan("mine", runtime="other"), "onnxruntime"),
    ],
)
def test_a_wrong_setting_is_refused_at_once(make, message):
    with pytest.raises(InputError, match=message):
        make()
