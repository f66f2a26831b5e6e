import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from neuroevo import InputError
from neuroevo.baselines.building import build_model, build_transform, load_weights

WEIGHTS = {"weight": torch.tensor([[2.0, 3]]), "bias": torch.tensor([5.0])}


def prefixed(prefix):
    return {prefix + name: tensor for name, tensor in WEIGHTS.items()}


@pytest.mark.parametrize(
    "saved",
    [
        WEIGHTS,
        prefixed("module."),
        {"epoch": 3, "model_state_dict": WEIGHTS},
        {"state_dict": prefixed("net._orig_mod.") | {"loss.weight": torch.ones(2)}},
    ],
)
def test_weights_as_training_scripts_save_them(saved, tmp_path):
    torch.save(saved, tmp_path / "net.pt")
    load_weights(model := nn.Linear(2, 1), tmp_path / "net.pt")
    assert model(torch.tensor([1.0, 10])).item() == 37


def test_safetensors(tmp_path):
    save_file(WEIGHTS, tmp_path / "net.safetensors")
    load_weights(model := nn.Linear(2, 1), tmp_path / "net.safetensors")
    assert model.bias.item() == 5


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (nn.Linear(2, 1), "not a state dict"),
        (torch.ones(2), "not a state dict"),
        (b"", "not a state dict"),
        (b"hello", "not a state dict"),
        ({"weight": WEIGHTS["weight"]}, "do not fit.*bias"),
        (prefixed("student.") | prefixed("teacher."), "do not fit"),
    ],
)
def test_other_files_are_refused(saved, message, tmp_path):
    path = tmp_path / "net.pt"
    path.write_bytes(saved) if isinstance(saved, bytes) else torch.save(saved, path)
    with pytest.raises(InputError, match=message):
        load_weights(nn.Linear(2, 1), path)


@pytest.mark.parametrize(
    "spec",
    [
        {"_target_": "torch.nn.Threshold", "threshold": 0, "value": 7},
        {"_target_": "torch.nn.functional.threshold", "threshold": 0, "value": 7},
        {"_target_": "torch.threshold", "_partial_": True, "threshold": 0, "value": 7},
        {"_target_": "torch.nn.Sequential", "_args_": [{"_target_": "torch.nn.Threshold", "_args_": [0, 7]}]},
    ],
)
def test_a_transform_is_a_function_or_makes_one(spec):
    assert build_transform(spec)(torch.tensor([-1.0, 2])).tolist() == [7, 2]


def test_what_cannot_be_built_is_named():
    with pytest.raises(InputError, match=r"Could not build torch\.nn\.Linear: TypeError.*in_features"):
        build_model({"_target_": "torch.nn.Linear"})
    with pytest.raises(InputError, match="the class Linear itself"):
        build_model(nn.Linear)
    with pytest.raises(InputError, match="size of the fallback has no _target_"):
        build_transform({"_target_": None, "size": 64})
