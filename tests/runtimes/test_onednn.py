import pytest
import torch
from torch import nn
from torch.profiler import profile

from neuroevo.runtimes.onednn import OneDnnLinear


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="PyTorch was built without oneDNN")
@pytest.mark.parametrize("bias", [True, False])
def test_large_dense_layers_run_in_onednn_and_give_the_same_values(bias):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 512, bias=bias), nn.ReLU(), nn.Linear(512, 2))
    x = torch.randn(20, 10, 256).transpose(0, 1)
    with torch.no_grad(), profile() as calls, OneDnnLinear():
        found = model(x)
    torch.testing.assert_close(found, model(x), atol=1e-5, rtol=0)
    assert sum(event.name == "mkldnn::_linear_pointwise" for event in calls.events()) == 1
    with OneDnnLinear():
        assert model(x).requires_grad and model.double()(x.double()).dtype == torch.float64
