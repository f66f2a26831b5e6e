"""A kind of output of your own: a risk score, of which only the band matters."""

from dataclasses import dataclass

import torch
from sklearn.ensemble import RandomForestRegressor

import neuroevo


@dataclass(frozen=True)
class Band(neuroevo.OutputSpec):
    """The answer is 0 for a score below `low`, 2 for one above `high`, and otherwise 1."""

    low: float
    high: float

    def decode(self, scores):
        return (scores[:, 0] > self.low).long() + (scores[:, 0] > self.high).long()

    def differ(self, answers, reference):
        return answers != reference

    def confidence(self, outputs):
        return torch.minimum((outputs[:, 0] - self.low).abs(), (outputs[:, 0] - self.high).abs())

    def describe(self):
        return "the band of risk differs"


if __name__ == "__main__":
    train, log, new = torch.randn(3, 2000, 4, generator=torch.Generator().manual_seed(0))
    risk = (2 * train[:, 0] - train[:, 1].abs()).sigmoid()
    forest = RandomForestRegressor(50, min_samples_leaf=5, random_state=0).fit(train, risk)

    cascade = neuroevo.fit_cascade(log, fallback=forest, kind=Band(0.2, 0.7), max_disagreement=0.02)
    print("Bands:", cascade.predict(new[:10]).label.tolist())
