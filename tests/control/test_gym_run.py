"""`task=gym` as a user meets it."""

import json
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import yaml
from gymnasium import spaces

import neuroevo
from neuroevo.cli.main import main
from neuroevo.core import checkpoints
from neuroevo.evolve.components import DESIGNERS
from neuroevo.evolve.loop import GraphDesigner

CARTPOLE = ["task=gym", "task.env=CartPole-v1"]
SMALL = ["search.population=24", "task.validation_episodes=10", "task.test_episodes=10"]
DOCKING = [
    "run",
    "task=gym",
    "task.env=docking:Docking-v0",
    "task.recurrent=true",
    "search.generations=4",
    *SMALL,
]


def report_in(folder):
    return json.loads((Path(folder) / "report.json").read_text())


def outcome_in(folder):
    return [(Path(folder) / name).read_bytes() for name in ("model.json", "history.csv", "test_results.csv")]


def replayed(policy, env, seed):
    (observation, _), state, total, ended = env.reset(seed=seed), None, 0, False
    while not ended:
        action, state = policy.act(observation, state)
        assert env.action_space.contains(action)
        observation, reward, terminated, truncated, _ = env.step(action)
        total, ended = total + reward, terminated or truncated
    return total


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cartpole")
    assert main(["run", *CARTPOLE, f"run_dir={folder}"]) == 0
    return folder


@pytest.fixture(scope="module")
def docking(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docking")
    assert main([*DOCKING, f"run_dir={folder}"]) == 0
    return folder


def test_cartpole_is_solved_with_the_defaults_and_the_search_then_stops(cartpole):
    report, policy = report_in(cartpole), neuroevo.load(cartpole)
    assert report["test"]["solved"] and report["search"]["stopped_by"] == "target"
    assert report["search"]["vectorised"] and policy.report == report
    assert np.mean([replayed(policy, gymnasium.make("CartPole-v1"), seed) for seed in range(5)]) >= 475


def test_the_loaded_policy_repeats_each_test_episode(docking):
    policy, env = neuroevo.load(docking), gymnasium.make("docking:Docking-v0")
    tested = pd.read_csv(docking / "test_results.csv")
    assert [replayed(policy, env, seed) for seed in tested["seed"].tolist()] == pytest.approx(
        tested["return"]
    )
    assert report_in(docking)["test"]["mean_return"] == pytest.approx(tested["return"].mean())


def test_the_folder_records_only_such_a_runs_settings_and_has_its_page(docking):
    config = yaml.safe_load((docking / "config.yaml").read_text())
    assert set(config) == {"task", "designer", "search", "seed", "logger", "run_dir"}
    page = (docking / "report.html").read_text()
    assert "could not be drawn" not in page
    assert all(part in page for part in ("Learning curve", "Species", 'class="wiring"', "metres_per_second"))


def test_members_share_their_episodes_and_the_test_has_fresh_ones(register, monkeypatch):
    name, seeds = register(), []
    kind = type(gymnasium.make(name).unwrapped)
    reset = kind.reset
    monkeypatch.setattr(
        kind, "reset", lambda self, seed, options: (seeds.append(seed), reset(self, seed=seed))[1]
    )
    budget = ["search.generations=3", "task.episodes=2"]
    assert main(["run", "task=gym", f"task.env={name}", *SMALL, *budget, "run_dir=run"]) == 0
    plays, history = pd.Series(seeds).value_counts(), pd.read_csv("run/history.csv")
    assert (plays == 24).sum() == 3 * 2
    assert (
        plays[pd.read_csv("run/test_results.csv")["seed"]].tolist() == [2] * 2 + [1] * 8
    )  # two are replayed
    searched = [seed for seed in seeds if seed % 5 in (1, 2, 3)]  # training, validation and confirmation
    assert history["environment_steps"].iloc[-1] == 5 * len(searched)


def test_only_a_recurrent_policy_can_recall_the_observation_before(register):
    name = register(spaces.Discrete(2), pay=lambda shown, action: len(shown) > 1 and action == shown[-2])
    command = ["run", "task=gym", f"task.env={name}", "task.target_return=4", "task.validation_episodes=20"]
    assert main([*command, "task.recurrent=true", "task.steps=1e5", "run_dir=with"]) == 0
    assert main([*command, "task.steps=3e3", "run_dir=without"]) == 0
    assert report_in("with")["test"]["mean_return"] == 4 and report_in("with")["net"]["delayed_edges"]
    assert replayed(neuroevo.load("with"), gymnasium.make(name), 0) == 4
    assert 'stroke-dasharray="5 4"' in Path("with/report.html").read_text()
    assert (
        not report_in("without")["test"]["solved"] and report_in("without")["search"]["stopped_by"] == "steps"
    )


@pytest.mark.parametrize(
    "choice", [*(f"designer={name}" for name in DESIGNERS), "tuner=mutation", "tuner=cma"]
)
def test_each_designer_works_or_says_that_it_needs_rows(choice, register, capsys, monkeypatch):
    monkeypatch.setattr("neuroevo.report.files.render", lambda _: "")
    name = register(actions=spaces.Box(-1, 1), pay=lambda shown, action: action[0] * np.sign(shown[-1][0]))
    status = main(
        ["run", "task=gym", f"task.env={name}", choice, *SMALL, "search.generations=9", "run_dir=run"]
    )
    if issubclass(DESIGNERS.get(choice.partition("=")[2], GraphDesigner), GraphDesigner):
        assert status == 0 and report_in("run")["test"]["mean_return"] > 1
    else:
        assert status == 2 and "works only on rows" in capsys.readouterr().err


def test_an_interrupted_run_ends_like_an_unbroken_one_also_after_a_restart(monkeypatch, capsys):
    monkeypatch.setattr("neuroevo.control.search.PATIENCE", (0, 1))
    monkeypatch.setattr("neuroevo.control.search.GAIN", 1e9)
    monkeypatch.setattr("neuroevo.report.files.render", lambda _: "")
    assert main([*DOCKING, "run_dir=unbroken"]) == 0
    history = pd.read_csv("unbroken/history.csv")
    assert history["restarts"].tolist() == [0, 0, 1, 2] and history["champion_return"].is_monotonic_increasing
    write, saves = checkpoints.write_whole, []

    def writing(path, content):
        write(path, content)
        saves.append(path.stem)
        if saves.count("search") == 3 and path.stem == "search":
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints, "write_whole", writing)
    monkeypatch.setattr("neuroevo.pipeline.control.SAVE_SECONDS", 0)
    assert main([*DOCKING, "run_dir=run"]) == 130
    assert main([*DOCKING, "run_dir=run", "seed=1"]) == 2
    assert main([*DOCKING, "run_dir=run", "task.workers=3"]) == 0
    said = capsys.readouterr().err
    assert "To continue" in said and "seed was 0" in said and "Continuing" in said
    assert saves.count("search") == 4 and outcome_in("run") == outcome_in("unbroken")


def test_a_sweep_ends_with_a_table_of_returns(docking, capsys):
    assert main([*DOCKING, "-m", "seed=0,1", "run_dir=sweep"]) == 0
    table = pd.read_csv("sweep/sweep.csv")
    expected = [report_in(f"sweep/{job}")["test"]["mean_return"] for job in (0, 1)]
    assert table["mean_return"].tolist() == pytest.approx(expected)
    assert outcome_in("sweep/0") == outcome_in(docking) != outcome_in("sweep/1")
    assert main(["run", "-m", "task=gym", "task.env=CartPole-v1,Nothing-v0", "run_dir=bad"]) == 2
    assert not Path("bad").exists()


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["task=gym"], "task.env has no value"),
        (["task=gym", "task.env=CartPol-v1"], "CartPole.*task.env=MODULE:ID"),
        (["task=gym", "task.env=nowhere:Own-v0"], "No module named 'nowhere'"),
        ([*CARTPOLE, "task.kwargs.wind=3"], "unexpected keyword argument 'wind'"),
        ([*CARTPOLE, "max_added_error=0.005"], "max_added_error is for runs on rows"),
        ([*CARTPOLE, "search.restarts=2"], "search.restarts is for runs on rows"),
        ([*CARTPOLE, "fallback=mlp"], "fallback is for runs on rows"),
        ([*CARTPOLE, "experiment=classic_neat"], "is for runs on rows"),
        ([*CARTPOLE, "tuner=cma", "tuner.rows=9"], "tuner.rows is for runs on rows"),
        ([*CARTPOLE, "tuner=hybrid"], "needs gradients"),
        ([*CARTPOLE, "device=cuda"], "played on the CPU"),
        ([*CARTPOLE, "task.steps=0"], "task.steps must be at least 1"),
        ([*CARTPOLE, "task.step=9"], "Did you mean task.steps"),
        (["task=wdbc", "task.env=CartPole-v1"], "task.env belongs to task=gym"),
    ],
)
def test_a_bad_command_is_refused_before_anything_is_written(arguments, message, capsys):
    assert main(["run", *arguments, "run_dir=run"]) == 2
    assert pd.Series(capsys.readouterr().err).str.contains(message).all() and not Path("run").exists()


def test_a_missing_extra_and_a_failing_environment_are_named(register, monkeypatch, capsys):
    assert main(["run", "task=gym", f"task.env={register(pay=lambda *_: 1 / 0)}"]) == 2
    assert "Own-v0 failed with ZeroDivisionError" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    assert main(["run", *CARTPOLE]) == 2
    assert "pip install gymnasium" in capsys.readouterr().err


def test_inspect_shows_the_scaling_and_commands_for_rows_refuse_a_policy(cartpole, capsys):
    assert main(["inspect", *CARTPOLE]) == 0
    assert f"scale {neuroevo.load(cartpole).scaling.scale[3]:.4g}" in capsys.readouterr().out
    np.save("x.npy", np.zeros((2, 4)))
    for command in (
        ["predict", "input=x.npy", "output=y.csv"],
        ["measure"],
        ["recalibrate", "input=x.npy", "output=new"],
    ):
        assert main([*command, f"run_dir={cartpole}"]) == 2
        assert "holds a policy from task=gym" in capsys.readouterr().err


@pytest.mark.parametrize(
    "observation, message",
    [
        (np.zeros(3), r"shape is \(3,\)"),
        ((np.zeros(4), {}), "pass its first item"),
        ([np.nan] * 4, "not finite"),
    ],
)
def test_act_refuses_what_is_no_observation(cartpole, observation, message):
    with pytest.raises(neuroevo.InputError, match=message):
        neuroevo.load(cartpole).act(observation, None)


def test_the_exported_net_acts_as_the_policy_does(docking, cartpole):
    for folder, name in ((docking, "docking:Docking-v0"), (cartpole, "CartPole-v1")):
        for output in ("policy.c", "policy.onnx"):
            assert main(["export", f"run_dir={folder}", f"output={output}"]) == 0
        policy, env = neuroevo.load(folder), gymnasium.make(name)
        session = onnxruntime.InferenceSession("policy.onnx")
        (observation, _), state = env.reset(seed=0), None
        kept = [np.zeros((1, entry.shape[1]), np.float32) for entry in session.get_inputs()[1:]]
        assert len(kept) == (folder == docking)
        for _ in range(20):
            x = spaces.flatten(env.observation_space, observation)[None]
            y, *kept = session.run(None, dict(zip(("x", "state"), (x, *kept), strict=False)))
            action, state = policy.act(observation, state)
            assert (y[0] if kept else y.argmax()) == pytest.approx(action, abs=1e-3)
            observation = env.step(action)[0]


def test_acting_needs_neither_gymnasium_nor_the_search(cartpole):
    code = "import sys, neuroevo; neuroevo.load(sys.argv[1]).act([0, 0, 1, 1]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, cartpole], text=True).split()
    assert not {"gymnasium", "neuroevo.evolve", "neuroevo.report", "hydra", "joblib"} & set(loaded)
