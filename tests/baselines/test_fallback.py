import pytest
import torch

from neuroevo.baselines.networks import Conventional
from neuroevo.baselines.settings import FallbackSettings
from neuroevo.baselines.training import train_fallback
from neuroevo.checkpoints import Checkpoints
from neuroevo.data.augment import Augment
from neuroevo.data.splits import SplitSettings, Splitter
from neuroevo.nets.macs import count_macs
from neuroevo.progress import Progress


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
    assert count_macs(Conventional(kind, shape, 10), torch.zeros(1, *shape)) == macs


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
