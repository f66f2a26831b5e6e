import numpy as np
import pytest
import torch
from sklearn.neural_network import MLPClassifier
from torch.utils.data import TensorDataset

from neuroevo.cascade.models.dense import DenseNetwork
from neuroevo.cascade.models.settings import FallbackSettings
from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.progress import Progress
from neuroevo.data.augment import Augment
from neuroevo.data.splits import SplitSettings
from neuroevo.data.splitter import Splitter
from neuroevo.data.task import Task
from neuroevo.nets.macs import count_macs
from neuroevo.train import fallback as training
from neuroevo.train.fallback import train_fallback

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize(
    ("kind", "shape", "macs"),
    [
        ("cnn", (1, 28, 28), 2_293_000),
        ("cnn", (1, 8, 8), 23_584),
        ("cnn", (3, 32, 32), 9 * (1024 * 3 * 32 + 256 * 32 * 64 + 64 * 64 * 128) + 2048 * 256 + 2560),
        ("mlp", (30,), 30 * 128 + 128 * 64 + 640),
    ],
)
def test_the_reference_networks_have_their_stated_cost(kind, shape, macs):
    assert count_macs(DenseNetwork.built_in(kind, shape, 10), torch.zeros(1, *shape)) == macs


def test_it_trains_on_fewer_rows_than_a_batch_and_only_on_the_training_part(blobs):
    splitter, seen = Splitter(blobs(18, spread=0.1), SplitSettings()), []
    splits = splitter.splits(splitter.parts(calibrate=True, test=True))

    class Watch(Augment):
        def __call__(self, x, rng):
            seen.extend(map(tuple, x.tolist()))
            return x

    network, history = train_fallback(
        splits, FallbackSettings(epochs=30), Watch(), 0, Progress(), Checkpoints()
    )
    assert set(seen) == set(map(tuple, splits.train.x.tolist()))
    assert torch.equal(network(splits.train.x).argmax(1), splits.train.y)
    assert len(history) == 30


@pytest.fixture
def letters(monkeypatch):
    """Eight classes of twelve clusters each, for which a first cycle of 60 steps is far too short."""
    monkeypatch.setattr(training, "MIN_STEPS", 60)
    monkeypatch.setattr(training, "MAX_CYCLES", 3)
    rng, y = np.random.default_rng(0), np.arange(1000) % 8
    x = rng.normal(size=(8, 12, 6))[y, rng.integers(12, size=len(y))] + 0.1 * rng.normal(size=(len(y), 6))
    rows = TensorDataset(torch.tensor(x).float(), torch.tensor(y))
    splitter = Splitter(
        Task(name="letters", train=rows, classes=tuple("abcdefgh")), SplitSettings(near_duplicates=False)
    )
    return splitter.splits(splitter.parts(calibrate=True, test=True))


def trained(splits, checkpoints=Checkpoints(), **settings):  # noqa: B008
    return train_fallback(splits, FallbackSettings(**settings), Augment(), 0, Progress(), checkpoints)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_the_mlp_trains_until_it_matches_scikit_learns_and_resumes_in_any_cycle(letters, tmp_path):
    (network, history), test = trained(letters), letters.test
    theirs = MLPClassifier((128, 64), random_state=0).fit(letters.train.x, letters.train.y)
    short, _ = trained(letters, epochs=15)
    right = [(one(test.x).argmax(1) == test.y).float().mean() for one in (short, network)]
    assert right[0] + 0.05 < theirs.score(test.x, test.y) < right[1] + 0.02

    class Interrupted(Checkpoints):
        def save(self, name, state):
            super().save(name, state)
            if len(state["history"]) in (15, 20, 45, 50):
                raise OSError

    for _ in range(4):
        with pytest.raises(OSError):
            trained(letters, Interrupted(tmp_path))
    for _ in range(2):  # the second time, the training is over
        resumed, same = trained(letters, Checkpoints(tmp_path))
        assert same == history and torch.equal(resumed(test.x), network(test.x))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NO_GPU)])
def test_a_cycle_that_does_not_help_is_undone(letters, monkeypatch, device):
    letters = letters.to(torch.device(device))
    errors = iter([0.5] * 14 + [0.2] + [0.3] * 30)
    first, _ = trained(letters, epochs=15)
    monkeypatch.setattr(training.FallbackModule, "validation_error", lambda self: next(errors))
    network, history = trained(letters)
    assert len(history) == 15 and next(errors, None) is None
    assert torch.equal(network(letters.test.x), first(letters.test.x))
