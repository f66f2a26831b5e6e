"""Regression targets as the searches see them, and the way back to the user's units."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from neuroevo.data.rows import Rows
from neuroevo.nets.graph import Graph


@dataclass(frozen=True)
class TargetScale:
    """Nets learn `(y - x[anchor] - centre) / scale`. A forecast's anchor is its newest known value."""

    centre: float
    scale: float
    anchor: int | None

    @classmethod
    def fit(cls, train: Rows, anchor: int | None = None) -> "TargetScale":
        x = train.x.flatten(1)
        if train.last_value is not None:
            last = torch.as_tensor(train.last_value, device=x.device)
            anchor = int((x.double() - last[:, None]).std(0).argmin())  # it may differ by an offset
        spread, centre = torch.std_mean(cls(0.0, 1.0, anchor).scaled(train).y.double(), correction=0)
        return cls(float(centre), float(spread) or 1.0, anchor)

    def scaled(self, rows: Rows) -> Rows:
        y = rows.y if self.anchor is None else rows.y - rows.x.flatten(1)[:, self.anchor]
        return replace(rows, y=(y - self.centre) / self.scale)

    def restored(self, graph: Graph) -> Graph:
        """A graph that reads raw inputs, made to give the target itself."""
        graph = graph.with_outputs(np.array([self.scale]), np.array([self.centre]))
        if self.anchor is None:
            return graph
        direct = (graph.source == self.anchor) & (graph.target == graph.n_inputs)
        if direct.any():
            return replace(graph, weight=graph.weight + direct)
        ends = np.append(graph.source, self.anchor), np.append(graph.target, graph.n_inputs)
        return replace(graph, source=ends[0], target=ends[1], weight=np.append(graph.weight, np.float32(1)))
