"""What a few rows alone contain is planted in the training rows, and looked for in what would be saved."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from neuroevo.tasks import table
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

import neuroevo
from neuroevo.candidates.ensemble.build import EnsembleSettings
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.models.settings import FallbackSettings
from neuroevo.cli.main import main
from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.progress import Progress
from neuroevo.core.ranks import Ranks
from neuroevo.data.datasets import task_from_datasets
from neuroevo.data.inputs import profile_inputs
from neuroevo.data.log import Log
from neuroevo.data.pooling import PoolingSettings
from neuroevo.data.ranges import without_extremes, without_outliers
from neuroevo.data.rows import Rows
from neuroevo.data.tables.encoding import TableEncoding
from neuroevo.evolve.search import SearchSettings
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.flow import fit
from neuroevo.pipeline.splitting import contexts
from neuroevo.train.distillation import distil
from neuroevo.train.featurizers import fit_featurizer


def log_of(rows):
    return Log.read(lambda chosen: pad_sequence([torch.tensor(rows[row]) for row in chosen], True), len(rows))


def saved_table(rows, cluster):
    lead = torch.tensor([float(row.count(7) - row.count(8)) + len(row) / 4 for row in rows])
    featurizer, _ = fit_featurizer(log_of(rows), torch.stack([lead, -lead], 1), PoolingSettings(), cluster)
    return featurizer.state_dict()["parts.0.table"][:, 0]


def pair_bucket(first, second):
    return (first * 40_503 + second) % 2**16 + 2**16


def test_words_and_pairs_of_a_few_rows_cannot_be_told_from_unseen_ones():
    rng = np.random.default_rng(0)
    common = [rng.integers(1, 12, rng.integers(3, 12)).tolist() for _ in range(500)]
    secrets = rng.choice(np.arange(1000, 30_000), (3, 5), replace=False).tolist()
    # One stands in one row, one in four different rows, and one is repeated with small changes.
    private = [common[0] + secrets[0], *(row + secrets[1] for row in common[:4])]
    private += [[*secrets[2], 1 + copy % 11] for copy in range(30)]
    cluster = np.minimum(np.arange(535), 505)
    weights = saved_table(common + private, cluster)

    assert weights[7] * weights[8] < 0 and weights[pair_bucket(7, 8)] != 0
    assert weights[: 2**16].nonzero()[:, 0].tolist() == list(range(1, 12))
    ordinary_pairs = {pair_bucket(first, second) for first in range(1, 12) for second in range(12)}
    assert set((weights[2**16 :].nonzero()[:, 0] + 2**16).tolist()) <= ordinary_pairs

    # Even a word in the bucket of a common one leaves the table as any other rare word would.
    colliding = [[2**16 + 7 if token == secrets[0][0] else token for token in row] for row in private]
    assert torch.equal(saved_table(common + colliding, cluster), weights)


def test_a_log_with_no_common_token_gets_an_empty_table_and_can_still_be_searched():
    tokens = torch.arange(1, 401).view(100, 4)
    x = Log.read(lambda rows: tokens[rows], 100)
    featurizer, features = fit_featurizer(x, torch.randn(100, 2), PoolingSettings())
    assert not featurizer.parts[0].table.any()
    assert len(profile_inputs(features, derived=True).usable) == features.shape[1]


def planted(extreme):
    """Column 0 has one far value in 20 duplicates, and only those rows set column 2."""
    x = torch.randn(420, 3, generator=torch.Generator().manual_seed(0))
    x[:, 2] = 0
    x[400:] = torch.tensor([extreme, 0.5, extreme / 7])
    return x, np.minimum(np.arange(420), 400)


@pytest.mark.parametrize(
    "saved",
    [
        lambda x, cluster: torch.cat(list(Guard.around(x, cluster).state_dict().values())),
        lambda x, cluster: Guard.around(x[:, None, None], cluster).high,
        lambda x, cluster: torch.tensor(
            fit_featurizer(x, torch.zeros(420, 2), PoolingSettings(), cluster)[0].ranges["x"]
        ),
        lambda x, cluster: torch.tensor(profile_inputs(x, 0, cluster).centre[2]),
        lambda x, cluster: without_outliers(x, cluster),
        lambda x, cluster: without_extremes(x, cluster)(x),
    ],
    ids=["guard", "image guard", "featuriser", "centre", "fallback scaling", "probe and int8 ranges"],
)
def test_saved_ranges_do_not_depend_on_one_rows_extreme_value(saved):
    assert torch.equal(saved(*planted(9876.5)), saved(*planted(54321.0)))


def test_a_range_is_no_rows_own_value_and_no_net_reads_a_feature_of_one_row():
    x, cluster = planted(9876.5)
    clamped = without_extremes(x, cluster)(x)
    assert 1.5 < clamped[:, 1].max() < 3 and clamped[:, 1].max() not in x
    assert profile_inputs(x, 0, cluster).usable.tolist() == [0, 1]
    assert torch.equal(without_outliers(x[:400]), x[:400])


def test_inputs_that_repeat_by_nature_stay_usable():
    category = np.arange(1000) % 100
    assert len(profile_inputs(torch.eye(100)[category], 0, category).usable) == 100


def test_distillation_leaves_no_mark_on_the_embeddings_of_the_ids_that_it_saw():
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 2))
    before = [weight.clone() for weight in model.parameters()]
    distil(model, [(torch.tensor([3, 4]), torch.eye(2))] * 2, 2, 0.1)
    assert torch.equal(model[0].weight, before[0]) and not torch.equal(model[1].weight, before[1])


class Counting(nn.Module):
    """It reads only the first eight of 40 word counts."""

    def forward(self, x):
        lead = x[:, :4].sum(1) - x[:, 4:8].sum(1)
        return torch.stack([lead, -lead], 1)


def saved_numbers(folder, word, count):
    """Fit a log in which some senders use a rare `word`, and return every number that the run saves."""
    x = torch.zeros(1500, 40)
    x[:, :20] = torch.rand(1500, 20, generator=torch.Generator().manual_seed(0))
    senders = np.arange(1500) // 6
    x[senders % 42 == 0, (word + senders[senders % 42 == 0] // 42)] = count
    search = SearchSettings(population=4, generations=1, halvings=0)
    tuner = HybridTuner(polish=5, cma_evaluations=32)
    neuroevo.fit_cascade(
        x,
        fallback=Counting(),
        max_disagreement=0.2,
        groups=senders,
        settings=neuroevo.Settings(search=search, tuner=tuner, cost="macs", max_class_loss=1),
        run_dir=folder,
        verbose=False,
    )
    return {str(path.relative_to(folder)): load_file(path) for path in folder.rglob("model.safetensors")}


def test_no_family_reads_a_feature_of_a_few_rows_and_those_that_hold_rows_say_so():
    x = torch.rand(600, 4, generator=torch.Generator().manual_seed(0))
    y = (x[:, 0] > x[:, 1]).long()
    x[:, 3] = 0
    x[:3, 3] = torch.tensor([7.0, 8.0, 9.0])
    settings = neuroevo.Settings(
        certify=False,
        fallback=FallbackSettings(kind="none"),
        search=SearchSettings(population=4, generations=1, restarts=1),
        tuner=HybridTuner(polish=2, cma_evaluations=0),
        ensemble=EnsembleSettings(families=["linear", "neighbours"], combiner="mean"),
    )
    context, _ = contexts(
        task_from_datasets(TensorDataset(x, y)), settings, Progress(), Checkpoints(), Ranks()
    )
    fitted = fit(context)
    models = dict(fitted.pool.parts.pool)
    assert models["linear"].inputs_read.tolist() == [0, 1, 2] and not models["neighbours"].rows[:, 3].any()
    assert "A saved neighbours model holds values of single training rows" in " ".join(fitted.context.notes)


def test_the_rows_that_rivals_train_on_hold_no_rare_feature_or_far_value():
    x, cluster = planted(9876.5)
    train = Rows(x, torch.zeros(420), np.arange(420), cluster=cluster)
    seen = Context(SimpleNamespace(train=train), neuroevo.Settings()).pooled(train).x
    assert torch.equal(seen[:400], x[:400]) and seen[:, 0].max() < 20 and not seen[:, 2].any()


def test_a_run_saves_the_same_numbers_whichever_rare_words_the_log_holds(tmp_path):
    first = saved_numbers(tmp_path / "first", 20, 1.0)
    torch.testing.assert_close(first, saved_numbers(tmp_path / "second", 30, 0.5), rtol=0, atol=0)


def people(rows=400):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "email": [f"person{row}@example.org" for row in range(rows)],
            "age": rng.normal(40, 10, rows).round(4),
            "born": pd.Timestamp("1960-01-01") + pd.to_timedelta(rng.integers(15_000, size=rows), "D"),
            "city": rng.choice(["Leeds", "York"], rows).astype(object),
            "bonus": np.nan,
        }
    )
    frame.loc[:2, "city"] = ["Tinyplace", "Tinyplace", "tinyplace"]
    frame.loc[:2, "bonus"] = [4321.5, 4322.5, 4323.5]
    frame.loc[5, "born"] = pd.Timestamp("1931-07-19")
    return frame


def test_a_tables_encoding_holds_no_rare_category_and_no_rows_own_number_or_date():
    frame = people(401).drop(columns="email")
    encoding = TableEncoding.fit(frame)
    age, born, city, bonus = (column.encoder for column in encoding.columns)
    assert city.categories == ["Leeds", "York"] and bonus is None
    assert age.fill == pytest.approx(frame["age"].median(), abs=0.1) and age.fill not in set(frame["age"])
    earliest = pd.Timestamp(born.origin) + pd.Timedelta(days=born.seen[0][0])
    assert earliest.year >= 1960

    frame.loc[:29, "city"] = "Tinyplace"  # all of them one patient's rows
    assert "Tinyplace" in json.dumps(TableEncoding.fit(frame).to_json())
    assert "Tinyplace" not in json.dumps(TableEncoding.fit(frame, None, np.arange(401) // 30).to_json())


def test_the_exact_encoding_is_that_of_earlier_runs():
    frame = people(401).drop(columns="email")
    age, born, city, bonus = (column.encoder for column in TableEncoding.fit(frame, exact=True).columns)
    assert (age.fill, bonus.fill) == (frame["age"].median(), 4322.5) and "Tinyplace" in city.categories
    assert pd.Timestamp(born.origin) + pd.Timedelta(days=born.seen[0][0]) == frame["born"].min()


def test_a_grouping_column_that_is_kept_stays_a_feature(tmp_path):
    frame = pd.DataFrame({"shop": [f"s{row % 12}" for row in range(240)], "size": np.sin(range(240))})
    frame.assign(sold=np.arange(240) % 2).to_csv(tmp_path / "t.csv", index=False)
    task = table.load(tmp_path / "t.csv", "sold", group="shop", keep=["shop"])
    assert len(TableEncoding.fit(task.train.frame, None, task.groups).features) == 13


def test_a_run_folder_quotes_no_identifier_rare_cell_or_target(quick, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = people()
    frame["income"] = (1000 * frame["age"] + 0.375).round() + 0.375
    frame.loc[3, "income"] = np.nan
    frame.to_csv("people.csv", index=False)
    task = ["task=table", "task.path=people.csv", "task.target=income", "search.restarts=1"]
    assert main(["run", *task, *quick, "tuner.polish=2", "tuner.cma_evaluations=0", "run_dir=run"]) == 0
    everything = b"".join(path.read_bytes() for path in Path("run").iterdir()).lower()
    for secret in (b"example.org", b"tinyplace", b"4322.5", b"1931-07"):
        assert secret not in everything
    assert b"each point is the median of a group" in everything
    tested = pd.read_csv("run/test_results.csv")
    assert not {"id", "target"} & set(tested)
    assert np.corrcoef(tested["linear"], frame["income"][tested["row"]])[0, 1] > 0.999
