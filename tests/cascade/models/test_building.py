import pytest
import torch
from torch import nn

from neuroevo import InputError
from neuroevo.cascade.models.custom import built
from neuroevo.cascade.models.settings import ModelSettings


def build_model(spec):
    return built(ModelSettings(model=spec))[0]


def build_transform(spec):
    return built(ModelSettings(model=nn.Identity(), transform=spec))[1]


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
    with pytest.raises(InputError, match=r"torch\.nn\.Linear failed with TypeError.*in_features"):
        build_model({"_target_": "torch.nn.Linear"})
    with pytest.raises(InputError, match="the class Linear itself"):
        build_model(nn.Linear)
    with pytest.raises(InputError, match=r"size of fallback\.transform has no _target_"):
        build_transform({"_target_": None, "size": 64})
