"""Compare an MNIST run's answers on a card with those on the CPU, over the 10,000 test images.

python benchmarks/devices.py RUN_DIR DATA_DIR
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor
from torchvision.datasets import MNIST

import neuroevo

BATCH_SIZES = (32, 10_000)


@torch.no_grad()
def answers(cascade: neuroevo.Cascade, x: Tensor, size: int) -> dict[str, Tensor]:
    assert cascade.fallback is not None
    predictions = [cascade.predict(batch) for batch in x.split(size)]
    found = {name: [getattr(one, name) for one in predictions] for name in ("label", "stage", "scores")}
    found["fallback scores"] = [cascade.fallback(batch) for batch in x.split(size)]
    found["fallback label"] = [scores.argmax(1) for scores in found["fallback scores"]]
    return {name: torch.cat(parts).cpu() for name, parts in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("data_dir", type=Path)
    arguments = parser.parse_args()
    x = MNIST(arguments.data_dir, train=False).data[:, None] / 255
    expected = answers(neuroevo.load(arguments.run_dir), x, 256)
    cascade = neuroevo.load(arguments.run_dir).cuda()
    for convolutions, products in ((True, False), (False, False), (True, True)):  # PyTorch's default is first
        torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = convolutions, products
        for size in BATCH_SIZES:
            print(f"TF32 in convolutions {convolutions}, in matrix products {products}; batch {size}:")
            for name, found in answers(cascade, x.cuda(), size).items():
                if found.is_floating_point():
                    print(f"  {name:16} differ by at most {(found - expected[name]).abs().max():.1e}")
                else:
                    print(f"  {name:16} differs in {(found != expected[name]).sum()} rows")


if __name__ == "__main__":
    main()
