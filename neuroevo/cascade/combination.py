"""How a stage joins the outputs of its models."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from neuroevo.gp import formula
from neuroevo.gp.tree import Tree


class Combination(NamedTuple):
    """A formula, and the positions in the pool of the models that its variables stand for."""

    reads: tuple[int, ...]
    formula: Tree = formula.variable(0)

    @classmethod
    def of(cls, members: Sequence[int], tree: Tree) -> "Combination":
        """Without the members that the formula does not use, which then cost nothing."""
        used = formula.variables_of(tree) or [0]
        nodes = (
            node._replace(value=used.index(node.value)) if node.symbol == formula.VARIABLE else node
            for node in tree
        )
        return cls(tuple(members[index] for index in used), tuple(nodes))

    def __call__(self, outputs: Tensor) -> Tensor:
        """The whole pool's `[models, N, outputs]` to `[N, outputs]`."""
        return formula.evaluate(self.formula, [outputs[model] for model in self.reads])

    def operations(self, n_outputs: int) -> int:
        """The combiner's cost per sample, each function counted as one MAC."""
        return formula.count_operations(self.formula) * n_outputs
