"""Spectra, bags of tokens and the guard in front of them, against worked values."""

import json

import numpy as np
import pytest
import torch
from scipy import signal
from torch.nn.utils.rnn import pad_sequence

from neuroevo import InputError
from neuroevo.data.featurizer import INSIDE, Featurizer, Spectrum
from neuroevo.data.log import Log, collated
from neuroevo.data.pooling import PoolingSettings
from neuroevo.runtimes.model import run_batched
from neuroevo.train.featurizers import fit_featurizer, padding_of


def test_a_spectrum_keeps_each_frames_energy_and_puts_a_higher_tone_in_a_higher_band():
    x = torch.sin(torch.linspace(0.1, 3, 12)[:, None, None] * torch.arange(1030.0))
    found = Spectrum(1, 1030, 128, 16, 0.0)(x)
    assert found.shape == (12, 1, 16, 8)
    frames = x[:, 0, :1024].view(12, 8, 128).numpy() * np.sqrt(signal.get_window("hann", 128))
    np.testing.assert_allclose(
        found.exp().sum(2)[:, 0], np.square(np.abs(np.fft.rfft(frames))).sum(2), rtol=1e-3
    )
    loudest = found[:, 0, :, 0].argmax(1)
    assert (loudest.diff() >= 0).all() and loudest[0] <= 3 and loudest[-1] == 15


@pytest.fixture(scope="module")
def ragged():
    """The fallback's lead is the count of the token 7, less that of 8. 99 pads."""
    rng = np.random.default_rng(0)
    tokens = [torch.tensor(rng.integers(12, size=rng.integers(2, 12))) for _ in range(1000)]
    frames = [torch.tensor(rng.normal(size=(len(one), 2))).float() for one in tokens]

    def fetch(rows):
        padded = pad_sequence([tokens[row] for row in rows], True, 99)
        return {
            "mask": padded != 99,
            "tokens": padded,
            "frames": pad_sequence([frames[row] for row in rows], True),
        }

    lead = torch.tensor([float((one == 7).sum() - (one == 8).sum()) for one in tokens])
    x = Log.read(fetch, len(tokens))
    return x, lead, *fit_featurizer(x, torch.stack([lead, -lead], 1), PoolingSettings())


def test_a_bag_learns_what_tokens_say_and_ignores_padding(ragged):
    x, lead, featurizer, features = ragged
    assert featurizer.names == ["tokens", "frames"] and padding_of(x) == ("tokens", 99)
    assert abs(np.corrcoef(features[:, 0], lead)[0, 1]) > 0.97
    alone = torch.cat([featurizer(collated(x[[row]])) for row in range(30)])
    torch.testing.assert_close(alone, featurizer(collated(x[:30])))
    frames = collated(x[:1])["frames"][0]
    torch.testing.assert_close(alone[0, -4:], torch.cat([frames.mean(0), frames.square().mean(0).sqrt()]))


def test_a_training_row_gets_the_features_of_a_bag_that_never_saw_it(ragged):
    x, noise = ragged[0], torch.randn(1000, 2, generator=torch.Generator().manual_seed(0))
    featurizer, features = fit_featurizer(x, noise, PoolingSettings())
    seen, unseen = (
        abs(np.corrcoef(one[:, 0], noise.diff()[:, 0])[0, 1])
        for one in (run_batched(featurizer, x), features)
    )
    assert unseen < 0.1 and seen > 0.25


def test_far_and_broken_values_are_marked_with_or_without_the_features(ragged):
    x, _, featurizer, _ = ragged
    saved = Featurizer.restored(json.loads(json.dumps(featurizer.to_json())), featurizer.state_dict())
    batch = collated(x[:4])
    batch["frames"][1, 0, 0], batch["frames"][2, 0, 1] = 500, torch.nan
    for one in (saved, featurizer.guard_alone()):
        found = one(batch)
        assert (found[[0, 3]].abs() < INSIDE).all() and (found[1] > INSIDE).all() and found[2].isnan().all()
        assert found[1].isfinite().all()
    assert torch.equal(saved(batch)[0], featurizer(batch)[0])


def test_a_batch_of_another_form_is_refused_by_name(ragged):
    layout, batch = ragged[0].layout, collated(ragged[0][:3])
    layout.check(batch)
    for wrong in (
        batch["tokens"],
        batch | {"more": batch["mask"]},
        batch | {"tokens": batch["tokens"].float()},
    ):
        with pytest.raises(InputError, match=r"Expected a dict of mask: bool \[N, length\], tokens: int64"):
            layout.check(wrong)
    with pytest.raises(InputError, match="first axis"):
        layout.check(batch | {"mask": batch["mask"][:2]})


def test_a_spectrum_makes_only_the_frames_that_are_read_and_is_saved_so():
    whole, x = Featurizer({"x": Spectrum(2, 70, 16, 4, 1e-3)}, {"x": (-9, 9)}), torch.randn(3, 2, 70)
    narrow = whole.making(np.array([1, 5, 31]))  # of 2 channels x 4 bands x 4 frames
    again = Featurizer.restored(json.loads(json.dumps(narrow.to_json())), narrow.state_dict())
    torch.testing.assert_close(again(x), whole(x) * torch.tensor([0, 1, 0, 1]))
    assert narrow.macs < 0.6 * whole.macs and whole.making(np.arange(4)) is whole
