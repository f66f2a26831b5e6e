"""Scaling regression targets for a search, and converting the evolved nets back to the user's units."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from neuroevo.data.rows import Rows
from neuroevo.nets.graph import Graph


@dataclass(frozen=True)
class TargetScale:
    """Nets learn `(y - x[anchor] - centre) / scale`. In a forecast, `anchor` is the input with the newest
    value.
    """

    centre: float
    scale: float
    anchor: int | None

    @classmethod
    def fit(cls, train: Rows, anchor: int | None = None) -> "TargetScale":
        """Choose the centre and the scale that give the training targets mean 0 and variance 1."""
        x = train.x.flatten(1)
        if train.last_value is not None:
            last = torch.as_tensor(train.last_value, device=x.device)
            anchor = int((x.double() - last[:, None]).std(0).argmin())  # equal but for an offset
        spread, centre = torch.std_mean(cls(0.0, 1.0, anchor).scaled(train).y.double(), correction=0)
        return cls(float(centre), float(spread) or 1.0, anchor)

    def scaled(self, rows: Rows) -> Rows:
        """Return the rows with scaled targets."""
        y = rows.y if self.anchor is None else rows.y - rows.x.flatten(1)[:, self.anchor]
        return replace(rows, y=(y - self.centre) / self.scale)

    def restored(self, graph: Graph) -> Graph:
        """Convert a graph that reads raw inputs so that it predicts the target in the user's units."""
        graph = graph.with_outputs(np.array([self.scale]), np.array([self.centre]))
        if self.anchor is None:
            return graph
        direct = (graph.source == self.anchor) & (graph.target == graph.n_inputs)
        if direct.any():
            return replace(graph, weight=graph.weight + direct)
        source = np.append(graph.source, self.anchor)
        target = np.append(graph.target, graph.n_inputs)
        return replace(graph, source=source, target=target, weight=np.append(graph.weight, np.float32(1)))
