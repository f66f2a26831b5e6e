"""The cost model's seconds for a fallback over the clock's, on one thread. serving.py does so for cascades.

python benchmarks/cost_model.py

Its constants were fitted to the built-in networks and five others, and never to those marked unseen.
"""

import statistics
import time

import torch
from torch import nn
from torchvision import models

from neuroevo.cascade.cost import HAND_ON, TimeCost
from neuroevo.cascade.models.dense import DenseNetwork
from neuroevo.nets.macs import count_macs

BUILT_IN = {"MNIST's CNN": (1, 28, 28), "digits' CNN": (1, 8, 8), "32x32 CNN": (3, 32, 32), "MLP": (16,)}
BATCH_SIZES = (1, 32, 256)


def networks() -> dict[str, tuple[nn.Module, tuple[int, ...]]]:
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True), 2)
    wide = nn.Sequential(nn.Linear(300, 512), nn.GELU(), nn.Linear(512, 256), nn.GELU(), nn.Linear(256, 7))
    return {
        **{
            name: (DenseNetwork.built_in("cnn" if len(shape) == 3 else "mlp", shape, 10), shape)
            for name, shape in BUILT_IN.items()
        },
        "unseen: wide MLP": (wide, (300,)),
        "unseen: SqueezeNet": (models.squeezenet1_1(), (3, 48, 48)),
        "unseen: MobileNetV3": (models.mobilenet_v3_small(), (3, 48, 48)),
        "unseen: transformer": (encoder, (16, 128)),
    }


@torch.inference_mode()
def measured(network: nn.Module, x: torch.Tensor) -> float:
    times, start = [], time.perf_counter()
    while len(times) < 4 or time.perf_counter() - start < 0.2:
        before = time.perf_counter()
        network(x)
        times.append(time.perf_counter() - before)
    return statistics.median(times[1:])


def main() -> None:
    torch.set_num_threads(1)
    print(f"{'batch size':22}", *(f"{size:6}" for size in BATCH_SIZES))
    for name, (network, shape) in networks().items():
        x = torch.randn(max(BATCH_SIZES), *shape)
        row, call = TimeCost(1, x[:1]).of_model(network.eval(), count_macs(network, x))
        ratios = ((call - HAND_ON + size * row) / measured(network, x[:size]) for size in BATCH_SIZES)
        print(f"{name:22}", *(f"{ratio:6.2f}" for ratio in ratios), flush=True)


if __name__ == "__main__":
    main()
