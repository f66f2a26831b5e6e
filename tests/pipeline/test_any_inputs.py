"""Whole runs in front of a user's model, on inputs of several forms."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import neuroevo
from neuroevo.cli.config import composed, settings_of, task_of
from neuroevo.cli.main import main
from neuroevo.data.log import collated
from neuroevo.evolve.search import SearchSettings
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.pipeline import answers, flow

RNG = np.random.default_rng(0)
X = RNG.normal(size=(400, 3)).astype(np.float32)
TOKENS = [torch.tensor(RNG.integers(1, 30, RNG.integers(4, 9))) for _ in range(600)]
OWN = ["fallback=custom", "fallback.model._target_=torch.nn.Identity", "max_disagreement=0.2"]


def short():
    search = SearchSettings(generations=1, population=2, restarts=1, halvings=0)
    return neuroevo.Settings(
        device="cpu", cost="macs", copies=False, search=search, tuner=HybridTuner(polish=0)
    )


class FirstToken(nn.Module):
    def forward(self, tokens, lengths):
        assert tokens.dtype == torch.int64 and torch.equal((tokens > 0).sum(1), lengths)
        return nn.functional.one_hot((tokens[:, 0] > 15).long(), 2) * 4.0 - 2


def collate(items):
    tokens, labels = zip(*items, strict=True)
    return pad_sequence(tokens, batch_first=True), torch.tensor(list(map(len, tokens))), torch.tensor(labels)


def test_ragged_rows_with_labels_get_a_bound_on_the_added_error():
    rows = [(tokens, int(tokens[0] > 15)) for tokens in TOKENS]
    cascade = neuroevo.fit_cascade(
        train_set=rows[:200],
        held_out=rows[200:],
        fallback=FirstToken(),
        max_added_error=0.2,
        collate_fn=collate,
        settings=short(),
        verbose=False,
    )
    *batch, labels = collate(rows)
    assert (cascade.predict(tuple(batch)).label == labels).double().mean() > 0.8


def test_a_mapped_log_is_scored_once_even_if_the_run_is_interrupted(tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", X)
    scored, score = [], answers.run_batched

    def interrupted(model, x):
        if len(scored) == 2 and not resumed:
            raise KeyboardInterrupt
        scored.append(collated(x))
        return score(model, x)

    def run():
        x = np.load(tmp_path / "x.npy", mmap_mode="r")
        options = {"max_gigabytes": 1e-6, "run_dir": tmp_path / "run", "verbose": False}
        return neuroevo.fit_cascade(x, None, nn.Identity(), max_disagreement=0.2, settings=short(), **options)

    monkeypatch.setattr(answers, "run_batched", interrupted)
    resumed = False
    with pytest.raises(KeyboardInterrupt):
        run()
    resumed = True
    assert run().classes == ("0", "1", "2")
    assert sorted(torch.cat(scored).tolist()) == sorted(X.tolist())
    assert not any(X[0].tobytes() in file.read_bytes() for file in (tmp_path / "run").glob("*.*"))


def test_the_command_line_takes_a_collate_fn(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "ragged_rows.py").write_text(
        "import torch\n"
        "def rows(): return [torch.arange(1, 3 + row % 4) + row for row in range(200)]\n"
        "def pad(rows, value): return torch.nn.utils.rnn.pad_sequence(rows, True, value)\n"
    )
    task = [
        "task=torch",
        "task.dataset._target_=ragged_rows.rows",
        "task.collate_fn._target_=ragged_rows.pad",
    ]
    task += ["task.collate_fn.value=-1", *OWN]
    assert collated(task_of(composed(task)).train.tensors[0][:2]).tolist() == [[1, 2, -1], [2, 3, 4]]
    assert main(["inspect", *task]) == 0
    printed = capsys.readouterr().out
    assert "Inputs: a tensor of int64 [N, length]" in printed and "Labels: none" in printed


@pytest.mark.parametrize("target", [[], ["task.target=label"]])
def test_a_table_needs_no_usable_target(target, tmp_path):
    frame = pd.DataFrame(X, columns=list("abc"))
    (frame.assign(label=["x", None] * 200) if target else frame).to_csv(tmp_path / "log.csv", index=False)
    task = task_of(composed(["task=table", f"task.path={tmp_path / 'log.csv'}", *target, *OWN]))
    assert (task.labelled, len(task.train), task.features) == (False, 400, ("a", "b", "c"))
    if not target:
        settings = settings_of(composed(["task=wdbc", *OWN, "cost=macs", "copies=false"]))
        settings.search, settings.tuner = short().search, short().tuner
        cascade = flow.run(task, settings).cascade
        assert (cascade.predict(cascade.encode(frame)).label.numpy() == X.argmax(1)).mean() > 0.8


def test_max_disagreement_replaces_the_budget_of_a_task():
    assert settings_of(composed(["task=digits", "max_disagreement=0.03"])).budget == 0.03
