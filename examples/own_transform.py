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
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 2))
    # Without copies=False, the built-in compressed models compete too.
    settings = neuroevo.Settings(compression=LowRank(rank=32), copies=False)
    cascade = neuroevo.fit_cascade(
        torch.randn(3000, 16), fallback=model, max_disagreement=0.02, settings=settings
    )
    print("Stages:", [stage.name for stage in cascade.stages])
    print("Not chosen:", cascade.report["guarantee"]["dropped"])
