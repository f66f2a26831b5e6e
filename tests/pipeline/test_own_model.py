"""A user's trained network as the fallback, from Python and from the command line."""

import sys
import textwrap

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import neuroevo
from neuroevo import InputError, Settings
from neuroevo.candidates.ensemble.combiner import EnsembleSettings
from neuroevo.cascade.models.custom import prepare
from neuroevo.cascade.models.settings import FallbackSettings
from neuroevo.cascade.models.vetting import check_scores, order_note
from neuroevo.cli.main import main
from neuroevo.data.pooling import Pooling, PoolingSettings
from neuroevo.evolve.search import SearchSettings
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.nets.macs import count_macs

QUICK = Settings(
    device="cpu",
    max_added_error=0.03,
    tuner=HybridTuner(polish=2, cma_evaluations=0),
    search=SearchSettings(population=4, generations=3, halvings=1),
    ensemble=EnsembleSettings(members=1),
    pooling=PoolingSettings(size=4),
)


def images(count, seed):
    """The class is the brighter of two channels."""
    rng = torch.Generator().manual_seed(seed)
    x = torch.rand(count, 2, 1, 1, generator=rng) + 0.1 * torch.rand(count, 2, 12, 10, generator=rng)
    return TensorDataset(x, x.mean((2, 3)).argmax(1))


def network(flipped=False):
    """Right on every row, at a cost of 120 x 2 x 64 + 128 MACs."""
    model = nn.Sequential(
        nn.Conv2d(2, 64, 1), nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 2)
    )
    for layer, weight in ((model[0], torch.eye(64, 2)), (model[4], 10 * torch.eye(2, 64))):
        layer.weight.data, layer.bias.data = weight.view_as(layer.weight), torch.zeros_like(layer.bias)
    if flipped:
        model[4].weight.data = model[4].weight.data.flip(0)
    return model


def fit(model, **options):
    return neuroevo.fit_cascade(
        images(400, 0), images(900, 1), model, settings=QUICK, verbose=False, **options
    )


def test_a_frozen_model_gets_a_cheaper_drop_in_whose_pooling_is_counted(tmp_path):
    model, (x, y) = network(flipped=True), images(200, 2).tensors
    cascade = fit(model, classes=np.array([1, 0]), run_dir=tmp_path)
    out = cascade.predict(x)

    assert cascade.report["guarantee"]["certified"] and cascade.report["rows"]["train"] == 400
    assert (out.label == y).float().mean() > 0.95 and cascade.fallback_macs == 15_488
    # Four windows of 3 rows, and three of 4 columns that overlap, in each of two channels.
    assert cascade.signature.pooling == Pooling("mean", 4, 3)
    assert out.macs.min() == 2 * 12 * 12 + cascade.stages[0].group.nets.macs
    torch.testing.assert_close(cascade.stages[0](x)[out.stage == 0], out.scores[out.stage == 0])
    torch.testing.assert_close(model.state_dict(), network(flipped=True).state_dict())

    assert torch.equal(neuroevo.load(tmp_path, fallback=network(flipped=True))(x), out.scores)
    with pytest.raises(InputError, match="one that was certified"):
        neuroevo.load(tmp_path, fallback=network())
    with pytest.raises(InputError, match="Pass the model"):
        neuroevo.load(tmp_path, trust_code=True)


def test_what_would_make_the_guarantee_worthless_stops_the_run():
    with pytest.raises(InputError, match="never saw"):
        neuroevo.fit_cascade(images(2000, 0), fallback=network(), settings=QUICK)
    with pytest.raises(InputError, match="100% of the held-out rows are duplicates"):
        neuroevo.fit_cascade(images(900, 0), images(900, 0), network(), settings=QUICK)
    with pytest.raises(InputError, match="no better than chance"):
        fit(network(flipped=True))
    with pytest.raises(InputError, match="NaN or infinite scores"):
        fit(network(), transform=lambda x: (x - 0.5).log())
    with pytest.raises(InputError, match="fails on inputs of shape"):
        fit(nn.Linear(3, 2))
    with pytest.raises(InputError, match="2 outputs for 3 classes"):
        fit(network(), classes=[0, 1, 2])


@pytest.mark.parametrize("model", [nn.Identity(), nn.Sigmoid()])
def test_one_output_decides_at_the_threshold_as_a_logit_or_a_probability(model):
    x = torch.tensor([[0.1], [0.75], [0.85]]).logit()
    settings = FallbackSettings(kind="custom", model=model, threshold=0.8, classes=["well", "ill"])
    assert prepare(settings, ("ill", "well"), x)(x).argmax(1).tolist() == [1, 1, 0]


def test_float_labels_are_classes_and_no_row_is_left_out(capsys):
    train, held_out = (TensorDataset(x, y.float()) for x, y in (images(400, s).tensors for s in (0, 1)))
    with pytest.raises(InputError, match="no better than chance"):
        neuroevo.fit_cascade(train, held_out, network(flipped=True), 0.1, max_gigabytes=0.0005)
    printed = capsys.readouterr().err
    assert "Sampled" not in printed and "0.00% right on the validation rows" in printed


def test_code_that_works_in_place_or_squeezes_does_no_harm():
    x = torch.tensor([[1.0, 3], [4, 2]])
    settings = FallbackSettings(kind="custom", model=nn.Identity(), transform=lambda x: x.mul_(2).squeeze())
    assert prepare(settings, "ab", x)(x[:1]).tolist() == [[2, 6]] and x.tolist() == [[1, 3], [4, 2]]


def test_swapped_classes_are_named_though_the_model_beats_chance():
    labels = torch.arange(100) % 4
    swapped = torch.eye(4)[[0, 2, 1, 3]][labels]
    check_scores(swapped, labels)
    assert "100.00% right" in (note := order_note(swapped, labels, "abcd"))
    assert "('b' as 'c', 'c' as 'b')" in note
    assert order_note(torch.eye(4)[labels], labels, "abcd") is None
    assert order_note(torch.rand(100, 4, generator=torch.Generator().manual_seed(0)), labels, "abcd") is None


def test_recurrent_and_attention_layers_are_counted():
    x = torch.ones(2, 10, 16)
    assert count_macs(nn.LSTM(16, 32, batch_first=True), x) == 10 * 4 * 32 * (16 + 32)
    # For each of ten tokens: four projections, two products with all tokens, and two dense layers.
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    assert count_macs(layer, x) == 10 * (4 * 16 * 16 + 2 * 10 * 16 + 2 * 16 * 32)
    assert torch.backends.mha.get_fastpath_enabled() and torch.backends.mkldnn.enabled


class Annotated(nn.Identity):
    def get_extra_state(self):
        return "not a tensor"


def test_a_model_whose_state_cannot_be_saved_must_come_back_as_an_object(monkeypatch):
    monkeypatch.setattr(nn, "Annotated", Annotated, raising=False)
    settings = FallbackSettings(kind="custom", model={"_target_": "torch.nn.Annotated"})
    assert prepare(settings, "ab", torch.eye(2)).reading.model is None


def test_softmax_outputs_become_logits_again():
    x = torch.tensor([[0.0, 3, 1], [2, 0, 0]])
    frozen = prepare(FallbackSettings(kind="custom", model=nn.Softmax(1)), "abc", x)
    torch.testing.assert_close(frozen(x), x.log_softmax(1))


def test_from_the_command_line_and_loading_runs_nothing_unless_trusted(quick, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    source = """
        import torch
        def rows(seed):
            x = torch.randn(900, 2, generator=torch.Generator().manual_seed(seed))
            return torch.utils.data.TensorDataset(x, x.argmax(1))
        def net(width):
            return torch.nn.Sequential(torch.nn.Linear(2, width, False), torch.nn.Linear(width, 2, False))
    """
    (tmp_path / "mine.py").write_text(textwrap.dedent(source))
    torch.save(
        {"state_dict": {"0.weight": torch.eye(500, 2), "1.weight": 5 * torch.eye(2, 500)}}, "epoch=3.ckpt"
    )
    arguments = """task=torch task.dataset._target_=mine.rows +task.dataset.seed=0 max_added_error=0.03
        task.held_out._target_=mine.rows +task.held_out.seed=1 tuner.polish=2 tuner.cma_evaluations=0
        fallback=custom fallback.model._target_=mine.net fallback.model.width=500
        fallback.weights=epoch=3.ckpt fallback.transform._target_=torch.nn.Tanh run_dir=run"""
    assert main(["run", *(key for key in quick if "fallback" not in key), *arguments.split()]) == 0

    del sys.modules["mine"]
    with pytest.raises(InputError, match=r"trust_code=true to import and call mine\.net"):
        neuroevo.load("run")
    assert neuroevo.load("run", stages_only=True).fallback is None and "mine" not in sys.modules
    x = torch.tensor([[0.5, -1.0]])
    torch.testing.assert_close(neuroevo.load("run", trust_code=True).fallback(x), 5 * x.tanh())

    assert main(["run", "fallback.reuse=run"]) == 2
    assert "holds no built-in fallback" in capsys.readouterr().err
