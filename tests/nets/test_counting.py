import torch
from torch import nn

from neuroevo.nets.macs import count_macs
from neuroevo.nets.margin import margin, top_two


def test_a_linear_layer():
    assert count_macs(nn.Linear(784, 10), torch.zeros(1, 784)) == 7_840


def test_a_layer_used_twice_counts_twice():
    layer = nn.Linear(10, 10)
    assert count_macs(nn.Sequential(layer, layer), torch.zeros(1, 10)) == 200


def test_counting_leaves_the_model_unchanged():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    count_macs(model, torch.ones(4, 3))
    assert model.training
    torch.testing.assert_close(dict(model.state_dict()), before)


def test_top_two_agrees_with_topk():
    scores = torch.randint(0, 4, (3, 50, 5), generator=torch.Generator().manual_seed(0)).float()
    assert torch.equal(torch.stack(top_two(scores), dim=-1), scores.topk(2).values)


def test_the_margin_is_against_the_runner_up_or_dont_know():
    outputs = torch.tensor([[5.0, 2, 0], [5, 2, 4], [5, 2, 7], [3, 3, 0]])
    assert margin(outputs, 2).tolist() == [3, 1, -2, 0]
    assert margin(outputs[:, :2], 2).tolist() == [3, 3, 3, 0]
