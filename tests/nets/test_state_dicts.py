"""Numbers go only into the topology that they came from, and move between devices with it."""

import io

import pytest
import torch
from safetensors.torch import load, save

from neuroevo import Cascade, Graph, InputError, PopulationNet, SparseNet
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.group import Member
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import StageSpec
from neuroevo.nets import schedule

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
X = torch.tensor([[1.0, 10]])


def graph(source=0, weight=2.0, activation="relu"):
    return Graph.from_edges(2, 2, [source, 4], [4, 2], [weight, 1.0], activation=[activation])


def cascade(net, threshold=0.5, reach=20):
    signature, guard = (
        Signature(shape=(2,), classes=("a", "b"), n_outputs=2),
        Guard.around(reach * torch.eye(2)),
    )
    return Cascade(signature, guard, [Member("net", net)], [StageSpec("net", Combination((0,)), threshold)])


@pytest.mark.parametrize("build", [SparseNet, lambda one: PopulationNet([one, one]), cascade])
def test_only_the_same_topology_takes_a_state_dict(build):
    saved = load(save(build(graph(weight=3.0)).state_dict()))
    for other in (graph(source=1), graph(activation="tanh")):
        before = (net := build(other))(X)
        with pytest.raises(InputError, match="another topology"):
            net.load_state_dict(saved)
        assert torch.equal(net(X), before)
    without_checksums = {name: one for name, one in saved.items() if "sha256" not in name}
    for state in (saved, without_checksums):
        (net := build(graph())).load_state_dict(state)
        assert net(X).max() == 3
    assert len(saved) > len(without_checksums)


def test_a_state_dict_with_the_first_releases_keys():
    saved = {"guard.low": -torch.ones(2), "guard.high": torch.full((2,), 20.0)}
    saved["stages.0.bank.nets.numbers"] = PopulationNet([graph(weight=3.0)]).numbers
    (model := cascade(graph())).load_state_dict(saved)
    assert model(X).max() == 3 and "stages.0.bank.nets.numbers" in saved


def test_a_cascade_with_other_thresholds_takes_nothing():
    before = (model := cascade(graph())).guard.high.clone()
    with pytest.raises(RuntimeError, match="other thresholds"):
        model.load_state_dict(cascade(graph(), threshold=1, reach=50).state_dict())
    assert torch.equal(model.guard.high, before)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=NEEDS_GPU)])
def test_the_schedule_moves_at_once_and_keeps_the_order_of_the_numbers(device, monkeypatch):
    monkeypatch.setattr(schedule, "CPU_PART", 3)
    nets = PopulationNet([graph(weight=1.0), graph(1, 5.0)])
    order, expected = nets.schedule.order.tolist(), nets(X)
    moved = nets.to(device)._schedule
    assert moved.device.type == device and moved.order.tolist() == order
    if device == "cuda":
        assert torch.equal(nets(X.cuda()).cpu(), expected)


@NEEDS_GPU
def test_a_cascade_back_from_cuda_leaves_nothing_there():
    (model := cascade(graph()).to("cuda"))(X.cuda())
    torch.save(model.cpu(), file := io.BytesIO())
    file.seek(0)
    places = set()
    torch.load(file, lambda storage, place: places.add(place) or storage, weights_only=False)
    assert places == {"cpu"}
