"""A stand-in for your own code: a Dataset of drawings, a network for them, and its training."""

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

CLASSES = ["ring", "cross", "bar"]  # in the order of the network's outputs
SIDE = 16
MEAN = 0.25
SPREAD = 0.2


class Shapes(Dataset):
    """Yields a PIL image and the name of its class."""

    def __init__(self, rows: int, seed: int = 0) -> None:
        self.rows = rows
        self.seed = seed

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, row: int) -> tuple[Image.Image, str]:
        rng = np.random.default_rng([self.seed, row])
        name = CLASSES[rng.integers(len(CLASSES))]
        image = Image.fromarray(rng.integers(100, size=(SIDE, SIDE), dtype=np.uint8))
        pen = ImageDraw.Draw(image)
        ink = int(rng.integers(90, 256))
        x, y = rng.integers(7, 10, size=2).tolist()
        if name == "ring":
            pen.ellipse([x - 5, y - 5, x + 5, y + 5], outline=ink, width=2)
        else:
            pen.line([x - 5, y, x + 5, y], ink, width=2)
        if name == "cross":
            pen.line([x, y - 5, x, y + 5], ink, width=2)
        return image, name


class Net(nn.Sequential):
    def __init__(self, width: int = 16) -> None:
        super().__init__(
            *(nn.Conv2d(1, width, 3), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(width, 2 * width, 3), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(2 * width * 25, len(CLASSES))),
        )


def normalise(x: Tensor) -> Tensor:
    """Scale a batch of images in 0..1 as `Net` expects them."""
    return (x - MEAN) / SPREAD


def trained(dataset: Shapes, width: int = 16) -> Net:
    torch.manual_seed(0)
    pairs = (dataset[row] for row in range(len(dataset)))
    rows = [(torch.tensor(np.array(image))[None] / 255, CLASSES.index(name)) for image, name in pairs]
    model = Net(width)
    optimiser = torch.optim.Adam(model.parameters(), 0.003)
    for _ in range(3):
        for x, y in DataLoader(rows, batch_size=32, shuffle=True):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(normalise(x)), y).backward()
            optimiser.step()
    return model
