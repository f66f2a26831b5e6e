"""Searches, nets and policies that release 0.3.0 saved must open and go on. Never regenerate the files."""

import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch

import neuroevo
from neuroevo.cli.main import main

FOLDER = Path(__file__).parent / "format_2"
ANSWERS = json.loads((FOLDER / "searches/answers.json").read_text())
X = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]])
Y = torch.tensor([0.0, 1, 1, 0])


@pytest.mark.parametrize("name", ANSWERS["searches"])
def test_a_saved_search_goes_on_as_it_did_in_its_release(name):
    """The searches with a tuner were saved in the middle of its work, and the noisy one in a challenge."""
    expected = ANSWERS["searches"][name]
    search = neuroevo.Evolution.load(FOLDER / "searches" / f"{name}.safetensors")
    assert (search.generation, search.evaluations) == (expected["generation"], expected["evaluations"])
    assert search.best(X).flatten().tolist() == pytest.approx(expected["best"], abs=1e-4)
    if not expected["noise"]:  # under noise, that release reported a mean and not a bound
        assert search.best_loss == pytest.approx(expected["best_loss"], abs=1e-4)
    for mean_loss in expected["mean_losses"]:
        nets = search.ask()
        noise = np.random.default_rng(search.generation).normal(0, expected["noise"], len(nets))
        losses = (nets(X)[..., 0] - Y).square().sum(-1).numpy() + noise
        search.tell(losses)
        assert losses.mean() == pytest.approx(mean_loss, rel=1e-3)
    assert search.best(X).flatten().tolist() == pytest.approx(expected["later_best"], abs=1e-3)


def test_a_saved_recurrent_net_takes_the_same_steps():
    net = neuroevo.SparseNet.load(FOLDER / "searches/recurrent_net.safetensors")
    state = None
    for row, expected in zip(X, ANSWERS["recurrent_net"], strict=True):
        output, state = net.step(row[None], state)
        assert output.item() == pytest.approx(expected, abs=1e-4)


def test_a_saved_policy_repeats_its_test_episodes():
    policy = neuroevo.load(FOLDER / "policy")
    env = gymnasium.make("CartPole-v1")
    for seed, expected, _ in pd.read_csv(FOLDER / "policy/test_results.csv").itertuples(index=False):
        observation, _ = env.reset(seed=int(seed))
        state, total, terminated = None, 0.0, False
        while not terminated:
            action, state = policy.act(observation, state)
            observation, reward, terminated, _, _ = env.step(action)
            total += reward
        assert total == expected


def test_an_unfinished_search_for_a_policy_begins_again_and_says_so(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("neuroevo.report.files.render", lambda _: "")
    folder = shutil.copytree(FOLDER / "unfinished_gym", tmp_path / "run")
    command = (
        "run task=gym task.env=CartPole-v1 search.population=6 search.generations=3 task.episodes=2 "
        "task.validation_episodes=4 task.test_episodes=4"
    )
    assert main([*command.split(), f"run_dir={folder}"]) == 0
    assert "begins again" in capsys.readouterr().err
    assert main([*command.split(), f"run_dir={tmp_path / 'new'}"]) == 0
    assert (folder / "history.csv").read_text() == (tmp_path / "new/history.csv").read_text()
