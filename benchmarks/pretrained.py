"""A cascade in front of an ImageNet ResNet-18 whose last layer is fitted to the task.

python benchmarks/pretrained.py DATA_DIR [--data MNIST] [--size 64]

It needs the benchmark extra, and downloads timm/resnet18.a1_in1k from Hugging Face.
"""

import sys
import tempfile
import time
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
import torchvision
from common import parser_for
from safetensors.torch import save_file
from sklearn.linear_model import LogisticRegression
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from torchvision.transforms.functional import normalize

import neuroevo
from neuroevo.cli.main import main as command

MODEL = "resnet18.a1_in1k"


def images(name: str, root: str, train: bool, rows: int) -> TensorDataset:
    data = getattr(torchvision.datasets, name)(root, train=train)
    return TensorDataset(data.data[:rows, None] / 255, data.targets[:rows])


def like_imagenet(x: Tensor, size: int) -> Tensor:
    colour = F.interpolate(x, size, mode="bilinear").expand(-1, 3, -1, -1)
    return normalize(colour, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)


@torch.no_grad()
def with_fitted_head(train: TensorDataset, size: int) -> nn.Module:
    model, (x, y) = timm.create_model(MODEL, pretrained=True, num_classes=0).eval(), train.tensors
    features = torch.cat([model(like_imagenet(batch, size)) for batch in x.split(64)])
    head = LogisticRegression(C=0.1, max_iter=1000).fit(features.numpy(), y.numpy())
    model.reset_classifier(len(head.classes_))
    model.fc.weight.copy_(torch.from_numpy(head.coef_))
    model.fc.bias.copy_(torch.from_numpy(head.intercept_))
    return model


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--data", choices=["FashionMNIST", "MNIST"], default="FashionMNIST")
    parser.add_argument("--size", type=int, default=64, help="the side of the ResNet's input")
    parser.add_argument("--train", type=int, default=4000, help="rows of the official training set")
    parser.add_argument("--held-out", type=int, default=5000, help="rows of the official test set")
    arguments = parser.parse_args()

    model = with_fitted_head(
        images(arguments.data, arguments.data_dir, True, arguments.train), arguments.size
    )
    Path("outputs").mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="benchmark-", dir="outputs"))
    save_file(model.state_dict(), folder / "resnet18.safetensors")
    overrides = f"""
        task=torch task.dataset._target_=pretrained.images task.dataset.name={arguments.data}
        task.dataset.train=true task.dataset.rows={arguments.train}
        task.held_out.train=false task.held_out.rows={arguments.held_out}
        fallback=custom fallback.model._target_=timm.create_model fallback.model.model_name={MODEL}
        fallback.model.num_classes={model.num_classes} fallback.weights={folder}/resnet18.safetensors
        fallback.transform._target_=pretrained.like_imagenet fallback.transform.size={arguments.size}
        max_added_error=0.01 run_dir={folder}/run
    """
    if status := command(
        ["run", *overrides.split(), f"task.dataset.root={arguments.data_dir}", *arguments.set]
    ):
        sys.exit(status)

    cascade = neuroevo.load(folder / "run", trust_code=True)
    test = cascade.report["test"]
    deferred = test["stages"][-1]["deferred"] if test["stages"] else test["samples"]
    print(f"\n{arguments.data} at {arguments.size} pixels, {test['samples']:,} test rows")
    print(f"certified: {cascade.report['guarantee']['certified']}")
    for name in ("fallback", "cascade"):
        print(f"{name:8}  error {test[name]['error']:.2%}  {test[name]['macs_per_sample']:,.0f} MACs")
    print(f"deferred {deferred / test['samples']:.1%}, MAC ratio {test['mac_ratio']:.2f}")
    for row in cascade.report["latency"]:
        print(f"batch {row['batch_size']:3}: {row['fallback_seconds'] / row['cascade_seconds']:.1f}x faster")
    print(f"{time.process_time():.0f} CPU seconds in all")


if __name__ == "__main__":
    main()
