"""Your own way to compress the fallback: replace each large dense layer by two thin ones.

neuroevo distils the result, converts it to int8, and lets it compete for a stage. On the command line:

    neuroevo run fallback=mlp compression._target_=own_transform.LowRank compression.rank=8
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

import neuroevo


@dataclass
class LowRank(neuroevo.Transform):
    rank: int = 16

    def apply(self, model: nn.Module, job: neuroevo.CompressionJob, rng: np.random.Generator) -> nn.Module:
        for parent in list(model.modules()):
            for name, layer in parent.named_children():
                if type(layer) is nn.Linear and min(layer.weight.shape) > 2 * self.rank:
                    setattr(parent, name, self.factorised(layer))
        return model

    @torch.no_grad()
    def factorised(self, layer: nn.Linear) -> nn.Module:
        left, values, right = torch.linalg.svd(layer.weight, full_matrices=False)
        first = nn.Linear(layer.in_features, self.rank, bias=False)
        second = nn.Linear(self.rank, layer.out_features)
        first.weight.copy_(values[: self.rank, None] * right[: self.rank])
        second.weight.copy_(left[:, : self.rank])
        second.bias = layer.bias
        return nn.Sequential(first, second)


if __name__ == "__main__":
    # A stand-in for your trained model. Like many real ones, it has a layer of nearly low rank.
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(16, 2048), nn.GELU(), nn.Linear(2048, 2048), nn.GELU(), nn.Linear(2048, 4)
    )
    model[2].weight.data += torch.randn(2048, 8) @ torch.randn(8, 2048) / 8

    # Without copies=False, the built-in compressed models compete too.
    settings = neuroevo.Settings(compression=LowRank(rank=16), copies=False, max_class_loss=1)
    inputs = torch.randn(5000, 16)
    cascade = neuroevo.fit_cascade(inputs, fallback=model, max_disagreement=0.01, settings=settings)
    print("Stages:", [stage.name for stage in cascade.stages])
    print("Not chosen:", cascade.report["guarantee"]["dropped"])
