"""Cascades in front of very small models, where a call's overhead is most of the time.

python benchmarks/small_models.py

The rows are made up, in 26 classes, and the users' models have random weights, so few rows are easy. Each
cell is how many times faster `cascade.predict(x).label` is than the model in PyTorch, on one thread.
"""

import numpy as np
import pandas as pd
import torch
from serving import seconds, then
from sklearn.datasets import make_classification
from torch import nn
from torch.utils.data import TensorDataset

import neuroevo
from neuroevo.evolve.search import SearchSettings
from neuroevo.measure.forms import Form, forms_of

BATCH_SIZES, ROUNDS, FITTED = (1, 32, 256), 9, 6000


class Untraceable(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(np.cbrt(x.numpy()))


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    x, y = make_classification(8048, 16, n_informative=12, n_classes=26, class_sep=2, random_state=0)
    x, y, table = torch.tensor(x).float(), torch.tensor(y), {}
    middles = {"a user's MLP": nn.ReLU(), "with GELU": nn.GELU(), "not traceable": Untraceable()}
    models = {name: nn.Sequential(nn.Linear(16, 64), one, nn.Linear(64, 26)) for name, one in middles.items()}
    for name, model in {"the built-in MLP": None, **models}.items():
        settings = neuroevo.Settings(device="cpu", search=SearchSettings(generations=10, restarts=1))
        rows = TensorDataset(x[:FITTED], y[:FITTED])
        cascade = neuroevo.fit_cascade(
            rows, fallback=model, max_disagreement=0.01, settings=settings, verbose=False
        )
        arms = then(forms_of(cascade.fallback, x[:2])["as_is"], lambda scores: scores.argmax(1))
        own = then(Form(cascade.predict), lambda found: found.label)
        table[name] = {"stages": ", ".join(stage.name for stage in cascade.stages)}
        with torch.no_grad():
            for size in BATCH_SIZES:
                batches = x[FITTED:].split(size)
                ratios = [seconds(arms, batches) / seconds(own, batches) for _ in range(ROUNDS)]
                table[name][f"batch {size}"] = round(pd.Series(ratios).median(), 2)
    print(pd.DataFrame(table).T.to_string())


if __name__ == "__main__":
    main()
