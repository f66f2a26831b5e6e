"""Logs whose rows are not independent, or whose rare answers matter. See benchmarks/real_logs.py too."""

import numpy as np
import pytest
import torch
from scipy.signal import lfilter
from torch import nn
from torch.utils.data import TensorDataset

import neuroevo
from neuroevo import InputError
from neuroevo.data.near_duplicates import near_duplicates
from neuroevo.data.splits import SplitSettings
from neuroevo.data.splitter import Splitter
from neuroevo.data.task import Task
from neuroevo.data.traffic import evidence_per_cluster
from neuroevo.evolve.search import SearchSettings
from neuroevo.evolve.tuners.hybrid import HybridTuner


def vectors(n, seed=0):
    return torch.randn(n, 16, generator=torch.Generator().manual_seed(seed))


def clips(n, frames, noise=0.01):
    return vectors(n).repeat_interleave(frames, 0) + noise * vectors(n * frames, 1)


class Alarm(nn.Module):
    """It raises an alarm on this `share` of standard normal rows. The wide layer makes it worth a cascade."""

    def __init__(self, share=0.5):
        super().__init__()
        self.wide, self.level = nn.Linear(16, 20_000), torch.special.ndtri(torch.tensor(1 - share))

    def forward(self, x):
        lead = x[:, :1] - self.level + 0 * self.wide(x)[:, :1]
        return torch.cat([-lead, lead], 1)


def fit(x, model, budget=0.01, groups=None, **changes):
    search = SearchSettings(generations=1, population=2, restarts=1, halvings=0)
    tuner = HybridTuner(polish=20, cma_evaluations=0)
    settings = neuroevo.Settings(device="cpu", search=search, tuner=tuner, copies=False, **changes)
    return neuroevo.fit_cascade(
        x, fallback=model, max_disagreement=budget, groups=groups, settings=settings, verbose=False
    )


def split(x):
    task = Task(name="log", train=TensorDataset(x, torch.zeros(len(x))), classes=("a", "b"))
    return Splitter(task, SplitSettings(), log=True).whole(calibrate=True)


@pytest.mark.parametrize("shuffled", [False, True])
def test_the_frames_of_a_hundred_clips_are_too_little_evidence(shuffled):
    x = clips(100, 40)
    order = np.random.default_rng(0).permutation(4000) if shuffled else np.arange(4000)
    with pytest.raises(InputError, match="near-duplicates count once"):
        fit(x[order], Alarm())


@pytest.mark.parametrize("noise", [1e-4, 0.01, 0.1])
def test_near_duplicates_are_found_in_any_order_and_unrelated_rows_are_left_alone(noise):
    order = np.random.default_rng(0).permutation(3000)
    first = near_duplicates([clips(500, 6, noise)[order]], np.arange(3000))
    assert np.array_equal(order[first] // 6, order // 6) and len(np.unique(first)) < 510
    assert len(np.unique(near_duplicates([vectors(3000)], np.arange(3000)))) > 2970


def messages(rng):
    return rng.integers(50, 3000, (100, 8)).repeat(40, 0)


def windows(rng):
    recordings = rng.normal(size=(100, 600)).astype(np.float32)
    return np.stack([recordings[row // 40, row % 40 :][:512] for row in range(4000)])


VERSIONS = {
    "reordered words": lambda rng: rng.permuted(messages(rng), axis=1),
    "filler words": lambda rng: np.stack(
        [np.insert(row, rng.integers(9, size=4), rng.integers(5, 50, 4)) for row in messages(rng)]
    ),
    "overlapping windows": windows,
}
UNRELATED = {
    "DNA": lambda rng: rng.integers(4, size=(4000, 100)),
    "long texts of few words": lambda rng: rng.integers(30, size=(4000, 300)),
    "topics": lambda rng: np.float32(
        rng.normal(size=(77, 64))[rng.integers(77, size=4000)] + rng.normal(0, 0.5, (4000, 64))
    ),
    "wide sparse vectors": lambda rng: np.float32(rng.random((4000, 300)) < 0.05),
}


@pytest.mark.parametrize("kind", [*VERSIONS, *UNRELATED])
def test_versions_of_a_hundred_inputs_count_once_and_rows_that_are_merely_alike_do_not(kind):
    rng = np.random.default_rng(0)
    x = torch.tensor(rng.permutation((VERSIONS | UNRELATED)[kind](rng)))
    n_clusters = len(np.unique(near_duplicates([x], np.arange(4000))))
    assert 95 <= n_clusters < 150 if kind in VERSIONS else n_clusters > 3800


def test_a_far_value_in_a_feature_that_few_rows_set_goes_to_the_fallback():
    x = vectors(3000)
    x[:, 15] = (torch.arange(3000) < 4).float()
    cascade = fit(x, Alarm(), 0.05)
    assert cascade.admits(x[:4]).all() and not cascade.admits(x.index_fill(1, torch.tensor(15), 1000)).any()


def test_the_fitted_log_is_recognised_after_it_was_saved_as_text():
    x = vectors(3000)
    cascade = fit(x, Alarm(), 0.05)
    with pytest.raises(InputError, match="fitted on"):
        neuroevo.recalibrate(cascade, x.round(decimals=6), verbose=False)
    assert neuroevo.recalibrate(cascade, vectors(3000, 1), verbose=False).report["rows"]["calibration"] > 1490


def test_no_clip_stands_in_two_parts_and_each_counts_once():
    splits = split(clips(1000, 4))
    parts = [
        set(rows.ids // 4) for rows in (splits.train, splits.validation, splits.calibration, splits.test)
    ]
    assert sum(map(len, parts)) == len(set.union(*parts))
    assert 0.9 * len(parts[2]) < len(splits.calibration.independent) <= len(parts[2])


def test_a_drifting_stream_is_cut_into_stretches():
    stream = lfilter([0.4], [1, -0.9], vectors(6000).numpy(), axis=0)
    first = near_duplicates([torch.tensor(stream).float()], np.arange(6000))
    assert 30 < len(np.unique(first)) < 600 and np.mean(first[1:] == first[:-1]) > 0.9


def test_groups_name_rows_that_belong_together_however_unlike_they_are():
    x = vectors(3000)
    with pytest.raises(InputError, match="one row counts for each group"):
        fit(x, Alarm(), groups=np.arange(3000) // 30)
    guarantee = fit(x, Alarm(), 0.05, [f"patient {row // 3}" for row in range(3000)]).report["guarantee"]
    assert guarantee["certified"] and guarantee["calibration_samples"] <= 350
    with pytest.raises(InputError, match="groups"):
        fit(x, Alarm(), groups=[1, 2])


def test_frequent_inputs_weigh_in_calibration_as_they_do_in_the_traffic():
    weights = 1 / (np.arange(20_000) + 11)
    drawn = np.random.default_rng(0).choice(20_000, 20_000, p=weights / weights.sum())
    splits = split(vectors(20_000)[drawn])
    tested = np.append(splits.calibration.ids[splits.calibration.independent], splits.repeats.ids)
    assert np.mean(drawn[tested] < 30) == pytest.approx(np.mean(drawn < 30), abs=0.025)


def test_long_bursts_are_less_evidence_and_inputs_that_recur_all_along_are_not():
    bursts = np.repeat(np.arange(1000), np.where(np.arange(1000) % 100, 1, 20))
    assert evidence_per_cluster(bursts, False) == pytest.approx(1190**2 / (990 + 10 * 400) / 1000)
    assert evidence_per_cluster(np.random.default_rng(0).permutation(bursts), False) == 1


@pytest.mark.parametrize(("rows", "share"), [(10_000, 0.01), (3000, 0.004)])
def test_too_few_alarms_to_certify_are_refused_with_what_would_be_enough(rows, share):
    with pytest.raises(InputError, match=r"Too few rows.*times as many rows.*max_class_loss="):
        fit(vectors(rows), Alarm(share))


def test_rare_alarms_are_kept_on_new_rows():
    model, new = Alarm(0.03), vectors(20_000, 1)
    cascade = fit(vectors(15_000), model)
    found = cascade.predict(new)
    assert (found.stage == 0).float().mean() > 0.5
    assert found.label[new[:, 0] > model.level].float().mean() >= 0.95
