"""`task=gym` with a critic, a front, an earlier policy and a user's module, and `neuroevo play`."""

import json
import pickle
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces
from PIL import Image
from torch import nn

import neuroevo
from neuroevo import Graph, SparseNet
from neuroevo.cli.main import main
from neuroevo.control.environments import Environment
from neuroevo.control.front import pruned_versions
from neuroevo.control.guided import GuidedLineage
from neuroevo.control.module_policy import PolicyModule
from neuroevo.control.task import GymTask
from neuroevo.core import checkpoints

FEW = ["task.validation_episodes=5", "task.test_episodes=4", "task.workers=1"]


class Copying(gymnasium.Env):
    """Each of six actions should equal one of 24 inputs. That is too many weights for a short selection."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space = spaces.Box(-1, 1, (24,), np.float32)
    action_space = spaces.Box(-1, 1, (6,), np.float32)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = self.np_random.uniform(-0.8, 0.8, (21, 24)).astype(np.float32)
        self.time = 0
        return self.shown[0], {}

    def step(self, action):
        error = action - self.shown[self.time, :6]
        self.time += 1
        return self.shown[self.time], -float(error @ error), False, False, {}

    def render(self):
        return np.full((8, 10, 3), 10 * self.time, np.uint8)


class Lamp(gymnasium.Env):
    """An image is lit on one side, and the reward is for naming the side of `delay` steps ago."""

    observation_space = spaces.Box(0, 255, (70, 70), np.uint8)
    action_space = spaces.Discrete(2)

    def __init__(self, delay=0):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sides = [0]
        return self.image(), {}

    def image(self):
        self.sides.append(int(self.np_random.integers(2)))
        return (255 * (np.arange(70) // 35 == self.sides[-1])).astype(np.uint8)[None].repeat(70, 0)

    def step(self, action):
        reward = float(action == self.sides[-1 - self.delay])
        return self.image(), reward, False, False, {}


class Eye(nn.Module):
    def __init__(self, outputs=2):
        super().__init__()
        self.head = nn.Linear(4, outputs)

    def forward(self, image, before=None):
        assert image.shape[1:] == (70, 70)
        halves = image.unflatten(2, (2, 35)).mean((1, 3))
        return self.head(torch.cat([halves, 0 * halves if before is None else before], 1)), halves


@pytest.fixture(scope="module", autouse=True)
def registered():
    sys.modules["own_parts"] = sys.modules[__name__]
    gymnasium.register("Copying-v0", Copying, max_episode_steps=20)
    gymnasium.register("Lamp-v0", Lamp, max_episode_steps=6)
    yield
    del gymnasium.registry["Copying-v0"], gymnasium.registry["Lamp-v0"], sys.modules["own_parts"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("neuroevo.report.files.render", lambda _: "")


def run(folder, *settings, env="Copying-v0"):
    assert main(["run", "task=gym", f"task.env={env}", *FEW, *settings, f"run_dir={folder}"]) == 0
    return json.loads((Path(folder) / "report.json").read_text())


def replayed(policy, env, seed):
    (observation, _), state, total, ended = env.reset(seed=seed), None, 0, False
    while not ended:
        action, state = policy.act(observation, state)
        observation, reward, _, ended, _ = env.step(action)
        total += reward
    return total


@pytest.fixture(scope="module")
def guided(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guided")
    return folder, run(folder, "task.steps=4e4")


def test_the_critic_beats_selection_alone_and_every_step_is_counted(guided):
    _, report = guided
    search = report["search"]
    alone = run("alone", "task.steps=4e4", "task.critic=false")
    assert report["net"]["lineage"] == "critic" and list(alone["search"]["training_steps"]) == ["selection"]
    assert report["test"]["mean_return"] > -17 > -21 > alone["test"]["mean_return"]  # zeros get -25.6
    assert sum(search["training_steps"].values()) + search["validation_steps"] == search["environment_steps"]
    assert search["environment_steps"] <= 4e4


def test_the_front_is_reported_drawn_and_loaded(guided):
    folder, report = guided
    nets = pd.DataFrame(report["front"]["nets"])
    front = neuroevo.load(folder).front
    assert [policy.net.macs for policy in front] == nets["edges"].tolist() == sorted(set(nets["edges"]))
    assert (
        nets["mean_return"][:-1].is_monotonic_increasing and nets["edges"].iloc[-1] == report["net"]["edges"]
    )
    env = gymnasium.make("Copying-v0")
    for policy, reported in zip(front, nets["mean_return"], strict=True):
        assert np.mean([replayed(policy, env, seed) for seed in range(4)]) == pytest.approx(reported, rel=0.3)
    page = (folder / "report.html").read_text()
    assert "Return against size" in page and "could not be drawn" not in page


def test_pruning_moves_a_weight_to_an_input_that_says_the_same():
    x = np.random.default_rng(0).standard_normal((200, 4)).astype(np.float32)
    x[:, 1] = 2 * x[:, 0] + 1
    graph = Graph.from_edges(4, 1, [0, 1, 2, 3, 5], [5, 5, 4, 4, 4], [1, 1, 0.01, 0.01, 1.0])
    smallest = next(version for version in pruned_versions(graph, x) if version.macs == 2)
    np.testing.assert_allclose(SparseNet(smallest)(x), SparseNet(graph)(x), atol=0.06)


def test_the_critics_search_is_continued_exactly_and_keeps_to_the_limit_on_edges(monkeypatch):
    settings = ["task.steps=1.6e4", "designer.max_edges=40"]
    run("unbroken", *settings)
    history = pd.read_csv("unbroken/history.csv")
    assert history["mean_macs"].max() <= 40 and set(history["lineage"]) == {"selection", "critic"}
    write, saves = checkpoints.write_whole, []

    def writing(path, content):
        write(path, content)
        saves.append(path.stem)
        if saves.count("search") == len(history) - 2 and path.stem == "search":
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints, "write_whole", writing)
    monkeypatch.setattr("neuroevo.pipeline.control.SAVE_SECONDS", 0)
    assert main(["run", "task=gym", "task.env=Copying-v0", *FEW, *settings, "run_dir=run"]) == 130
    run("run", *settings)
    for name in ("model.json", "history.csv"):
        assert Path("run", name).read_bytes() == Path("unbroken", name).read_bytes()


@pytest.mark.parametrize(("target", "restarts"), [(100, True), ("inf", False)])
def test_a_critic_that_stalls_far_below_a_target_starts_from_nothing(target, restarts, monkeypatch):
    monkeypatch.setattr("neuroevo.control.search.TRAPPED_STEPS", 2000)
    starts = []
    forget = GuidedLineage._forget
    monkeypatch.setattr(GuidedLineage, "_forget", lambda self, rng: (starts.append(1), forget(self, rng)))
    run("run", "task.steps=1e6", "search.generations=9", f"task.target_return={target}")
    assert (len(starts) > 1) == restarts


def test_a_run_searches_on_from_an_earlier_policy(guided, capsys):
    folder, before = guided
    after = run("more", "task.steps=3e3", f"task.start={folder}")
    assert after["test"]["mean_return"] > 1.2 * before["test"]["mean_return"]
    assert after["search"]["earlier_steps"] == before["search"]["environment_steps"]
    for arguments, message in [
        (["task.env=Copying-v0", f"run_dir={folder}"], f"add task.start={folder}"),
        (["task.env=Pendulum-v1", f"task.start={folder}"], "has other spaces"),
        (["task.env=Copying-v0", "task.start=nowhere"], "not the folder of a finished run"),
        (["task.env=CartPole-v1", "task.critic=true"], "bounded Box of floats"),
    ]:
        assert main(["run", "task=gym", *arguments]) == 2 and message in capsys.readouterr().err


def test_a_module_reads_images_and_has_memory(capsys):
    eye = ["task.module._target_=own_parts.Eye", "task.kwargs.delay=1"]
    report = run("run", *eye, "task.steps=6e3", env="Lamp-v0")
    assert report["test"]["mean_return"] == 6 and report["net"]["parameters"] == 10
    env = gymnasium.make("Lamp-v0", delay=1)
    for policy in (neuroevo.load("run", module=Eye()), neuroevo.load("run", trust_code=True)):
        assert type(policy.net) is Eye and replayed(policy, env, 0) == 6
    with pytest.raises(
        neuroevo.InputError, match=r"^This policy is a module.*trust_code=true.*own_parts\.Eye"
    ):
        neuroevo.load("run")
    assert run("more", *eye, "task.steps=300", "task.start=run", env="Lamp-v0")["test"]["mean_return"] == 6
    for arguments, message in [
        (["task.start=run"], "Repeat that run's task.module"),
        ([], "read images with task.module"),
        ([*eye, "task.module.outputs=3"], "must return [N, 2] outputs"),
        (["task.module._target_=torch.nn.Linear", "task.module._args_=[3,2]"], "shape [N, 70, 70]"),
        ([*eye, "tuner=cma"], "drop designer, tuner"),
    ]:
        assert main(["run", "task=gym", "task.env=Lamp-v0", *arguments]) == 2
        assert message in capsys.readouterr().err


def test_a_sweep_of_modules_has_a_table():
    linear = ["task.module._target_=torch.nn.Linear", "task.module._args_=[24,6]", "search.generations=1"]
    assert (
        main(["run", "-m", "task=gym", "task.env=Copying-v0", *FEW, *linear, "seed=0,1", "run_dir=sweep"])
        == 0
    )
    assert pd.read_csv("sweep/sweep.csv")["parameters"].tolist() == [150, 150]


def test_a_worker_gets_a_module_that_cannot_be_pickled():
    layer = {"_target_": "torch.nn.Linear", "_args_": [24, 6]}
    spec = {"_target_": "torch.nn.utils.parametrizations.weight_norm", "module": layer}
    module = PolicyModule(spec, 5, **Environment.of(GymTask(env="Copying-v0")).spaces)
    sent = pickle.loads(pickle.dumps(module))
    np.testing.assert_array_equal(sent.template.weights().vector, module.template.weights().vector)


def test_play_writes_every_frame_and_overwrites_only_its_own_files(guided, capsys):
    folder, _ = guided
    for output in ("a/episode.gif", "a/episode.gif", "stills.PNG", "stills.PNG"):
        assert main(["play", f"run_dir={folder}", f"output={output}", "seed=3"]) == 0
    expected = replayed(neuroevo.load(folder), gymnasium.make("Copying-v0"), 3)
    assert f"20 steps, with a return of {expected:.4g}" in capsys.readouterr().out
    with Image.open("a/episode.gif") as animation, Image.open("stills.PNG") as stills:
        assert (animation.n_frames, animation.info["duration"]) == (21, 100)
        assert np.asarray(stills)[0, ::10, 0].tolist() == [0, 40, 80, 120, 160, 200]
    Image.new("RGB", (2, 2)).save("mine.gif")
    config = (folder / "config.yaml").read_text()
    for output, text, message in [
        ("mine.gif", config, "did not write it"),
        ("episode.avi", config, "must end in"),
        ("new.gif", config.replace("Copying-v0", "own_parts:Copying-v0"), "Add trust_code=true"),
        ("new.gif", config.replace("Copying-v0", "Pendulum-v1"), "have changed"),
    ]:
        (folder / "config.yaml").write_text(text)
        assert main(["play", f"run_dir={folder}", f"output={output}"]) == 2
        assert message in capsys.readouterr().err and not Path("new.gif").exists()
    (folder / "config.yaml").write_text(config)
