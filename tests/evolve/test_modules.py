"""`Evolution.from_module`, and the batched call of a module's population."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from neuroevo import Evolution, InputError
from neuroevo.nets import module_population

X = torch.randn(40, 5, generator=torch.Generator().manual_seed(0))
Y = X[:, 0] - 2 * X[:, 1].abs()


def mlp(width=8):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(5, width), nn.BatchNorm1d(width), nn.Dropout(), nn.ReLU(), nn.Linear(width, 1)
    )


def errors(nets):
    return (nets(X)[..., 0] - Y).square().mean(-1)


def run(search, generations):
    for _ in range(generations):
        search.tell(errors(search.ask()))
    return search


class Branching(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return {"y": y if y.sum() > 0 else -y, "note": None}


def tied():
    layers = nn.Sequential(nn.Embedding(7, 3), nn.Linear(3, 7))
    layers[1].weight = layers[0].weight
    return layers


SEQUENCES = X.view(4, 10, 5)
MODULES = {
    "mlp": (mlp, X),
    "double": (lambda: mlp().double(), X.double()),
    "cnn": (lambda: nn.Sequential(nn.Conv2d(2, 3, 3), nn.MaxPool2d(2), nn.Flatten()), X.view(4, 2, 5, 5)),
    "lstm": (lambda: nn.LSTM(5, 4, 2, batch_first=True, bidirectional=True, proj_size=3), SEQUENCES),
    "gru": (lambda: nn.GRU(5, 4, bias=False), SEQUENCES),
    "rnn": (lambda: nn.RNN(5, 4, nonlinearity="relu"), X),
    "lstm cell": (lambda: nn.LSTMCell(5, 4), X),
    "gru cell": (lambda: nn.GRUCell(5, 4), X),
    "attention": (lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), X.view(5, 10, 4)),
    "reused": (lambda: nn.Sequential(*[nn.Linear(5, 5), nn.Tanh()] * 2), X),
    "pruned": (lambda: prune.l1_unstructured(nn.Linear(5, 2), "weight", 3), X),
    "tied": (tied, torch.arange(7)),
    "branching": (lambda: Branching(5, 2), X),
}


@pytest.mark.parametrize("name", MODULES)
def test_one_batched_call_gives_what_each_member_gives_alone(name):
    build, x = MODULES[name]
    module = build()
    calls = []
    module.register_forward_pre_hook(lambda *_: calls.append(1))
    nets = Evolution.from_module(module, population=8).ask()
    nets(x)
    calls.clear()
    together = nets(x)
    assert len(calls) == (8 if name == "branching" else 1)  # vmap cannot follow an `if` on a tensor
    leaves = torch.utils._pytree.tree_leaves
    for member, net in enumerate(nets):
        for batched, alone in zip(leaves(together), leaves(net(x)), strict=True):
            torch.testing.assert_close(
                batched if batched is None else batched[member], alone, atol=1e-4, rtol=1e-4
            )
    assert not torch.equal(*leaves(together)[0][:2])


@pytest.mark.parametrize("values", [40 * 8 * 5, 1])
def test_large_batches_run_in_groups_with_the_same_results(values, monkeypatch):
    whole = Evolution.from_module(mlp(), population=12).ask()(X)
    monkeypatch.setitem(module_population.GROUP_VALUES, "cpu", values)
    torch.testing.assert_close(Evolution.from_module(mlp(), population=12).ask()(X), whole)


def test_each_member_steps_on_its_own_rows_and_keeps_its_state():
    nets = Evolution.from_module(nn.GRU(5, 3), population=8).ask()
    x = X[:8].view(8, 1, 5)
    first, state = nets.step(x.numpy())
    second, _ = nets.step(x, state)
    assert type(first) is np.ndarray
    torch.testing.assert_close(second[3, 0], nets[3](torch.cat([x[3], x[3]]))[0][1])
    with pytest.raises(InputError, match=r"\[8 nets, N, ...\], not \[40, 5\]"):
        nets.step(X)


@pytest.mark.parametrize(("optimizer", "width"), [("auto", 8), ("auto", 600), ("ga", 8)])
def test_each_optimiser_learns_and_leaves_the_module_alone(optimizer, width):
    module = mlp(width)
    before = copy.deepcopy(module.state_dict())
    search = run(Evolution.from_module(module, 32, optimizer=optimizer), 90)
    assert search.state_dict()["settings"]["optimizer"] == {8: "cma", 600: "pgpe"}[width] or optimizer == "ga"
    assert errors(search.best).item() == pytest.approx(search.best_loss, rel=1e-3)
    assert search.best_loss < Y.var() / 3 and type(search.best) is nn.Sequential and module.training
    torch.testing.assert_close(module.state_dict(), before)


def test_fine_tuning_keeps_frozen_parameters_and_is_never_worse_than_the_start():
    module = mlp().eval()
    module[0].requires_grad_(False)
    target = module(X).detach()
    search = Evolution.from_module(module, 8)
    for _ in range(3):
        nets = search.ask()
        search.tell((nets(X) - target).abs().mean((1, 2)))
    torch.testing.assert_close(search.best.state_dict(), module.state_dict())
    assert torch.equal(nets[0][0].weight, module[0].weight) and not torch.equal(
        nets[0][4].bias, module[4].bias
    )


@pytest.mark.parametrize("optimizer", ["cma", "pgpe", "ga"])
def test_a_saved_search_goes_on_exactly_with_a_new_module_of_that_kind(optimizer, tmp_path):
    module = mlp()
    module(X)  # the running statistics are now part of the search
    module[0].requires_grad_(False)
    whole = run(Evolution.from_module(module, 9, 2, optimizer=optimizer), 7)
    search = run(Evolution.from_module(module, 9, 2, optimizer=optimizer), 3)
    search.ask()
    search.save(tmp_path / "search")
    other = mlp()
    for parameter in other.parameters():
        nn.init.ones_(parameter)
    other[0].requires_grad_(False)
    search = run(copy.deepcopy(run(Evolution.load(tmp_path / "search", module=other), 2)), 2)
    np.testing.assert_equal(search.state_dict(), whole.state_dict())
    with pytest.raises(InputError, match="module="):
        Evolution.load(tmp_path / "search")
    with pytest.raises(InputError, match="parameters"):
        Evolution.load(tmp_path / "search", module=mlp(3))


@pytest.mark.parametrize(
    ("module", "settings", "cause"),
    [
        (nn.Linear, {}, "torch.nn.Module"),
        (nn.ReLU(), {}, "nothing to evolve"),
        (nn.LazyLinear(2), {}, "Call it once"),
        (mlp(), {"optimizer": "adam"}, "pgpe"),
        (mlp(), {"step": 0}, "positive"),
        (mlp(), {"population": 3}, "population"),
        (nn.Linear(100, 100), {"population": 10**6}, "freeze"),
    ],
)
def test_misuse_is_named(module, settings, cause):
    with pytest.raises(InputError, match=cause):
        Evolution.from_module(module, **settings)


class Remembering(nn.Linear):
    def forward(self, x):
        self.total = super().forward(x) + getattr(self, "total", 0)
        return self.total


class Choosing(nn.Linear):
    def forward(self, x, plain=True):
        scores = super().forward(x)
        return scores.argmax().item() if plain else torch.distributions.Categorical(logits=scores)


def test_results_that_would_mix_up_the_members_are_refused_and_plain_numbers_are_stacked():
    with pytest.raises(InputError, match="keeps a state"):
        Evolution.from_module(Remembering(5, 2), 8).ask()(X)
    nets = Evolution.from_module(Choosing(5, 2), 8).ask()
    assert nets(X.numpy()).tolist() == [net(X) for net in nets]
    with pytest.raises(InputError, match="returned a Categorical"):
        nets(X, plain=False)


def test_the_order_in_which_layers_are_defined_does_not_matter_to_a_saved_search(tmp_path):
    layers = {"b": nn.Linear(5, 5), "a": nn.Linear(5, 5)}
    search = Evolution.from_module(nn.ModuleDict(layers), 8)
    search.save(tmp_path / "search")
    loaded = Evolution.load(tmp_path / "search", module=nn.ModuleDict(sorted(layers.items())))
    torch.testing.assert_close(dict(loaded.best.state_dict()), dict(search.best.state_dict()))


def test_all_tensors_stay_on_the_modules_device():
    assert Evolution.from_module(mlp(), 8).ask()(X).device.type == "cpu"
    search = Evolution.from_module(mlp(), 8)
    search.encoding.template.__init__(mlp(), "meta")
    search.encoding._runner.__init__(search.encoding.template)
    assert search.ask()(X.to("meta")).shape == (8, 40, 1) and search.best[0].weight.is_meta


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["mlp", "cnn", "lstm"])
def test_a_gpu_gives_the_results_of_the_cpu(name):
    build, x = MODULES[name]
    module = build()
    on_gpu = Evolution.from_module(module, 8, device="cuda").ask()(x.cuda())
    on_cpu = Evolution.from_module(module, 8).ask()(x)
    torch.testing.assert_close(on_gpu, on_cpu, check_device=False, atol=1e-2, rtol=1e-2)
