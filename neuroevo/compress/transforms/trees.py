"""Keeping only the first trees of a forest or of a boosted model."""

from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, helper

from neuroevo.compress.job import CompressionJob
from neuroevo.compress.plan import GraphTransform
from neuroevo.runtimes.onnx.graph import attributes_of
from neuroevo.runtimes.onnx.trace import Trace
from neuroevo.runtimes.runtime import NotApplicable

ENSEMBLES = ("TreeEnsembleClassifier", "TreeEnsembleRegressor")
MIN_TREES = 8


@dataclass(frozen=True)
class FirstTrees(GraphTransform):
    """Keeps this `share` of the trees of each ensemble in the graph."""

    share: float

    def apply(self, model: Trace, job: CompressionJob, rng: np.random.Generator) -> Trace:
        if not any(node.op_type in ENSEMBLES for node in model.graph.nodes):
            raise NotApplicable
        expected = job.model(job.sample)
        versions = []
        for is_mean in (True, False):  # a forest takes the mean of its trees, and boosting their sum
            graph = model.graph.emptied()
            graph.nodes = [
                self._cut(node, is_mean) if node.op_type in ENSEMBLES else node for node in model.graph.nodes
            ]
            versions.append(model.with_graph(graph))
        return min(
            versions, key=lambda version: job.output.loss(version.model(job.sample), expected).mean().item()
        )

    def _cut(self, node: NodeProto, is_mean: bool) -> NodeProto:
        attributes = attributes_of(node)
        n_trees = max(attributes["nodes_treeids"]) + 1
        n_kept = round(self.share * n_trees)
        if n_kept < MIN_TREES:
            raise NotApplicable
        for prefix in ("nodes_", "class_", "target_"):  # the splits, and the leaves of either operator
            kept = np.flatnonzero(np.array(attributes.get(f"{prefix}treeids", ())) < n_kept).tolist()
            for name in [name for name in attributes if name.startswith(prefix)]:
                attributes[name] = [attributes[name][place] for place in kept]
                if is_mean and name.endswith("_weights"):
                    attributes[name] = [weight * n_trees / n_kept for weight in attributes[name]]
        return helper.make_node(node.op_type, node.input, node.output, domain=node.domain, **attributes)
