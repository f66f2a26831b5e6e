"""An objective of your own: the pinball loss, so that nets predict a quantile in place of the mean.

python own_objective.py
neuroevo run task=table task.path=FILE task.target=COLUMN \\
        objective._target_=own_objective.Pinball objective.quantile=0.9
"""

from dataclasses import dataclass

import torch

import neuroevo


@dataclass
class Pinball:
    quantile: float = 0.5

    def __call__(self, outputs, targets):
        """Outputs [nets, rows, 1] and targets [rows] give a loss for each net. Selection uses it."""
        return self.surrogate(outputs, targets).mean(1)

    def surrogate(self, outputs, targets):
        """Optional: a differentiable loss for each net and row. Gradient steps use it."""
        short = targets - outputs[..., 0]
        return torch.maximum(self.quantile * short, (self.quantile - 1) * short)


if __name__ == "__main__":
    from sklearn.datasets import load_diabetes

    x, y = load_diabetes(return_X_y=True)
    model = neuroevo.EvolvedRegressor(objective=Pinball(0.9)).fit(x[::2], y[::2])
    print(f"Unseen targets below the prediction: {(y[1::2] < model.predict(x[1::2])).mean():.0%}")
