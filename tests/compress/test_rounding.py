"""The int8 levels of weights and activations, against rounding each value to its nearest level."""

import numpy as np
import onnx
import torch
from torch import nn

from neuroevo.compress import equalisation
from neuroevo.compress.rounding import Covariance, rounded_weights
from neuroevo.compress.transforms.quantise import Quantise
from neuroevo.runtimes.model import run_batched
from neuroevo.runtimes.onnx.saturation import can_saturate


def rounded_for(weights, x):
    covariance = Covariance()
    covariance.add(x)
    return rounded_weights(weights, covariance, np.ones(weights.shape[1], np.float32))


def test_the_errors_of_weights_cancel_on_new_inputs_that_are_correlated():
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(16, 80)).astype(np.float32)
    x = (rng.normal(size=(4000, 10)) @ rng.normal(size=(10, 80))).astype(np.float32)
    levels, scales = rounded_for(weights, x[:2000])
    exact = weights / scales[:, None]
    compensated, nearest = ((x[2000:] @ (found - exact).T).std() for found in (levels, exact.round()))
    assert compensated < nearest / 2


def test_no_two_neighbouring_products_overflow_16_bits():
    rng = np.random.default_rng(0)
    weights = rng.uniform(-1, 1, (16, 700)).astype(np.float32)
    levels, scales = rounded_for(weights, rng.normal(size=(2000, 700)).astype(np.float32))
    pairs = levels[:, 1:].astype(int) + levels[:, :-1]
    assert 250 * 120 < 255 * np.abs(pairs).max() < 2**15
    assert np.abs(levels * scales[:, None] - weights).max() < 0.03


def test_a_quantised_model_cannot_saturate_but_one_with_the_largest_weights_can(pictures):
    graph = onnx.load_from_string(pictures[2].int8.content).graph
    assert not can_saturate(graph)
    weights = next(one for one in graph.initializer if one.data_type == one.INT8 and len(one.dims) == 4)
    weights.raw_data = bytes([127]) * len(weights.raw_data)
    assert can_saturate(graph)


def test_channels_of_very_different_sizes_are_equalised(build, monkeypatch):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        first, second = nn.Conv1d(16, 16, 3), nn.Conv1d(16, 16, 3)
        sizes = torch.logspace(0, 3, 16)
        first.weight *= sizes[:, None, None]
        first.bias *= sizes
        second.weight /= sizes[:, None]
        model = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Flatten(), nn.Linear(16 * 8, 4)).eval()
        x = torch.randn(300, 16, 12)
    built = build(model, x)
    equalised = built.int8
    monkeypatch.setattr(equalisation, "STRENGTHS", [0])
    errors = [(run_batched(one, x) - built.scores).std() for one in (equalised, *built.build(Quantise()))]
    assert errors[0] < errors[1] / 5
