"""A tuner of your own: hill climbing, for the whole population at once.

python own_tuner.py
neuroevo run task=wdbc tuner._target_=own_tuner.HillClimber tuner.tries=30
"""

from dataclasses import dataclass, replace

import numpy as np

import neuroevo


@dataclass
class HillClimber(neuroevo.Tuner):
    tries: int = 20
    step: float = 0.2

    def tune(self, generation, evaluator, rng):
        graphs = generation.graphs
        device = evaluator.device
        losses_of = evaluator.samples(1, 1024, rng)[0]  # the loss of each net, always on the same rows
        losses = losses_of(neuroevo.PopulationNet(graphs, device))
        for _ in range(self.tries):
            weight, bias = (
                old + self.step * rng.standard_normal(len(old), np.float32)
                for old in (graphs.weight, graphs.bias)
            )
            tried = losses_of(neuroevo.PopulationNet(replace(graphs, weight=weight, bias=bias), device))
            better = tried < losses
            losses = np.minimum(tried, losses)
            weight = np.where(better[graphs.edge_owner], weight, graphs.weight)
            bias = np.where(better[graphs.node_owner], bias, graphs.bias)
            graphs = replace(graphs, weight=weight, bias=bias)
        return neuroevo.Tuned(graphs)


if __name__ == "__main__":
    from sklearn.datasets import load_wine

    x, y = load_wine(return_X_y=True)
    model = neuroevo.EvolvedClassifier(tuner=HillClimber(tries=30)).fit(x[::2], y[::2])
    print(f"Accuracy on unseen rows: {model.score(x[1::2], y[1::2]):.2f}")
