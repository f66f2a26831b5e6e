"""Checkpoints as training scripts save them."""

import argparse
import collections
import enum
import os
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import save_file, save_model
from torch import nn

from neuroevo import InputError
from neuroevo.cascade.models.weights import load_weights
from neuroevo.nets.macs import count_macs

WEIGHTS = {"weight": torch.tensor([[2.0, 3]]), "bias": torch.tensor([5.0])}
FORMATS = [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 5}]


class Hyperparameters(dict):
    pass


class Phase(enum.Enum):
    TRAIN = 1


def prefixed(prefix, factor=1):
    return {prefix + name: factor * tensor for name, tensor in WEIGHTS.items()}


@pytest.fixture
def loaded(tmp_path):
    def load(saved, model=None, key=None, **options):
        path, model = tmp_path / "net.pt", model or nn.Linear(2, 1)
        path.write_bytes(saved) if isinstance(saved, bytes) else torch.save(saved, path, **options)
        load.note = load_weights(model, path, key)
        return model.eval()(torch.tensor([[1.0, 10]])).item()

    return load


@pytest.mark.parametrize(
    "saved",
    [
        WEIGHTS,
        prefixed("module."),
        prefixed("module.") | {"n_averaged": torch.tensor(3)},
        {"epoch": 3, "model_state_dict": WEIGHTS},
        {"state_dict": prefixed("net._orig_mod.") | {"loss.weight": torch.ones(2)}},
        {"run": {"net_g": prefixed("_orig_mod.module.")}, "optimiser": {0: {"step": torch.ones(1)}}},
        [WEIGHTS, {"epoch": 3}],
        {"last": prefixed(""), "best": prefixed("")},
        {"model": WEIGHTS | {"total_ops": torch.zeros(1)}, "critic": nn.Linear(3, 3).state_dict()},
    ],
)
def test_the_weights_are_found_under_any_names(saved, loaded):
    assert loaded(saved) == 37 and loaded.note is None


def test_wrappers_inside_names_on_either_side(loaded):
    assert loaded(prefixed("module.0._orig_mod."), nn.Sequential(nn.Linear(2, 1))) == 37
    wrapped = nn.Sequential(collections.OrderedDict(module=nn.Linear(2, 1)))
    assert loaded(prefixed("0."), nn.Sequential(wrapped)) == 37


@pytest.mark.parametrize("options", FORMATS)
def test_other_objects_beside_the_weights_are_passed_over(options, loaded):
    others = {
        "args": argparse.Namespace(rate=0.1, out=Path("runs"), phase=Phase.TRAIN),
        "best": np.float64(0.9),
        "hyper_parameters": OmegaConf.create({"a": {"b": [1, 2]}}),
        "more": Hyperparameters(depth=3),
        "history": collections.defaultdict(list, loss=[1.0]),
        "recent": collections.deque([1, 2], maxlen=5),
        "generator": np.random.RandomState(0).get_state(),
        "seen": {1, frozenset([Phase.TRAIN])},
    }
    assert loaded({"state_dict": WEIGHTS, **others}, **options) == 37


@pytest.mark.parametrize("options", FORMATS)
def test_nothing_in_the_file_is_run_or_imported(options, loaded, tmp_path, monkeypatch):
    marker = tmp_path / "marker"
    (tmp_path / "training_script.py").write_text("class Options: pass")
    monkeypatch.syspath_prepend(tmp_path)

    class Call:
        def __init__(self, *call):
            self.call = call

        def __reduce__(self):
            return self.call

    calls = [Call(os.mkdir, (str(marker),)), Call(exec, (f"open({str(marker)!r}, 'w').close()",))]
    saved = {"net": WEIGHTS, "calls": calls, "options": __import__("training_script").Options()}
    torch.save(saved, tmp_path / "saved.pt", **options)
    del sys.modules["training_script"]
    assert loaded((tmp_path / "saved.pt").read_bytes()) == 37
    assert not marker.exists() and "training_script" not in sys.modules


@pytest.mark.parametrize("options", FORMATS)
def test_a_whole_pickled_module_gives_its_weights(options, loaded):
    def network():
        return nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 1, bias=False))

    (trained := network())(torch.rand(8, 2))
    assert loaded(trained, network(), **options) == trained.eval()(torch.tensor([[1.0, 10]])).item()


@pytest.mark.filterwarnings("ignore")
def test_quantised_weights_beside_other_objects(loaded):
    def network():
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 1)))

    saved = {"net": (trained := network()).state_dict(), "args": argparse.Namespace()}
    assert loaded(saved, network()) == trained(torch.tensor([[1.0, 10]])).item()


def test_of_two_copies_the_user_chooses(loaded):
    pair = {"state_dict": prefixed("student.") | prefixed("teacher.", 2)}
    with pytest.raises(InputError, match=r"state_dict\.student.*state_dict\.teacher.*fallback\.weights_key"):
        loaded(pair)
    assert loaded(pair, key="state_dict.teacher") == 74
    with pytest.raises(InputError, match="nothing under"):
        loaded(pair, key="pupil")
    averaged = {"ema": prefixed("module.", 2), "model": WEIGHTS}
    assert loaded(averaged) == 37 and "ema.module" in loaded.note
    assert loaded(averaged, key="ema") == 74


def test_safetensors(tmp_path):
    save_file(WEIGHTS, tmp_path / "net.safetensors")
    load_weights(model := nn.Linear(2, 1), tmp_path / "net.safetensors")
    assert model.bias.item() == 5


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (torch.ones(2), "not a state dict"),
        (b"", "not a state dict"),
        (b"hello", "not a state dict"),
        ({"weight": WEIGHTS["weight"]}, "do not fit.*bias"),
        ({"net": nn.Linear(3, 1).state_dict()}, "do not fit.*size mismatch"),
        (WEIGHTS | {"more.weight": torch.ones(1)}, r"do not fit.*more\.weight"),
    ],
)
def test_other_files_are_refused(saved, message, loaded):
    with pytest.raises(InputError, match=message):
        loaded(saved)


def test_a_published_checkpoint_from_a_gpu_fits_the_example(real_data):
    model = runpy.run_path(str(Path(__file__).parents[3] / "examples/resnet20.py"))["ResNet20"]()
    load_weights(model, path := real_data / "models/resnet20-12fca82f.th")
    saved = torch.load(path, "cpu")["state_dict"]
    assert torch.equal(model.layer3[2].bn2.running_var, saved["module.layer3.2.bn2.running_var"])
    assert count_macs(model, torch.zeros(1, 3, 32, 32)) == 40_551_040


def test_tied_weights_that_the_file_holds_once(tmp_path):
    saved, fresh = (nn.Sequential(*[nn.Linear(3, 3)] * 2) for _ in range(2))
    save_model(saved, path := tmp_path / "tied.safetensors")
    load_weights(fresh, path)
    assert torch.equal(fresh[1].weight, saved[0].weight)


def test_a_tensor_with_an_attribute_beside_other_objects(loaded):
    (state := prefixed(""))["weight"].note = argparse.Namespace(a=1)
    assert loaded({"model": state, "args": argparse.Namespace(a=1)}) == 37


@pytest.mark.filterwarnings("ignore")
def test_a_torchscript_archive_is_named(tmp_path):
    torch.jit.save(torch.jit.script(nn.Linear(2, 1)), path := tmp_path / "net.pt")
    with pytest.raises(InputError, match=r"TorchScript archive.*torch\.jit\.load"):
        load_weights(nn.Linear(2, 1), path)
