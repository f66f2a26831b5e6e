"""A 1-D CNN for one-second clips of speech, as an example of your own network on signals.

    neuroevo run task=torch task.dataset._target_=spoken_digits.clips task.dataset.path=spoken-digits.npz \
        fallback=custom fallback.model._target_=spoken_digits.network \
        fallback.weights=spoken-digits-cnn.safetensors max_disagreement=0.01
"""

import numpy as np
import torch
from torch import Tensor, nn


def clips(path: str) -> Tensor:
    """Read `[N, 1, 8000]` clips that are stored as 8-bit samples. No labels are needed."""
    return torch.from_numpy(np.load(path)["x"]) / 127


def unit(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv1d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    return [convolution, nn.BatchNorm1d(outputs), nn.ReLU()]


def network() -> nn.Module:
    return nn.Sequential(
        *(*unit(1, 32, 80, 4), nn.MaxPool1d(4), *unit(32, 32, 5), nn.MaxPool1d(4)),
        *(*unit(32, 64, 5), nn.MaxPool1d(4), *unit(64, 64, 5), *unit(64, 64, 5)),
        *(nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 10)),
    )
