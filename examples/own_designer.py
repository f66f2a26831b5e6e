"""A designer of your own: one hidden layer, whose input edges are moved at random in the best net.

python own_designer.py
neuroevo run task=wdbc designer._target_=own_designer.OneLayer designer.neurons=4
"""

from dataclasses import dataclass

import numpy as np

import neuroevo
from neuroevo import Graph


@dataclass
class OneLayer(neuroevo.GraphDesigner):
    neurons: int = 6
    name = "one layer"

    def population(self, space, rng):
        return Rewired(self.neurons, space, rng)


class Rewired(neuroevo.Population):
    def __init__(self, neurons, space, rng):
        self.space = space
        self.rng = rng
        # Nodes are numbered inputs first, then outputs, then hidden ones.
        inputs = rng.choice(space.n_inputs, (neurons, 4))
        outputs = space.n_inputs + np.arange(space.n_outputs)
        hidden = outputs[-1] + 1 + np.arange(neurons)
        source = np.r_[inputs.ravel(), np.repeat(hidden, len(outputs))]
        target = np.r_[np.repeat(hidden, 4), np.tile(outputs, neurons)]
        self.best = self.graph(source, target, rng.normal(0, 0.3, len(source)))

    def graph(self, source, target, weight, bias=None):
        """Build a graph from these edges, keeping one of any that join the same two nodes."""
        _, once = np.unique(np.stack([source, target]), axis=1, return_index=True)
        space = self.space
        return Graph.from_edges(
            space.n_inputs, space.n_outputs, source[once], target[once], weight[once], "tanh", bias
        )

    def ask(self):
        best = self.best
        graphs = [best]
        for _ in range(self.space.population - 1):
            moved = (best.source < best.n_inputs) & (self.rng.random(len(best.source)) < 0.2)
            source = np.where(moved, self.rng.choice(best.n_inputs, len(moved)), best.source)
            graphs.append(self.graph(source, best.target, best.weight * ~moved, best.bias))
        return graphs

    def tell(self, graphs, losses, gradients=None):
        self.best = graphs[losses.argmin()]

    def state_dict(self):
        return self.best.state_dict()

    def load_state_dict(self, state):
        self.best = Graph(**state)


if __name__ == "__main__":
    from sklearn.datasets import load_wine

    x, y = load_wine(return_X_y=True)
    model = neuroevo.EvolvedClassifier(designer=OneLayer(neurons=4)).fit(x[::2], y[::2])
    print(f"Accuracy on unseen rows: {model.score(x[1::2], y[1::2]):.2f}")
