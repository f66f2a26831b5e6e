"""How a stage combines the outputs of its models."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from neuroevo.gp import formula
from neuroevo.gp.tree import Tree


class Combination(NamedTuple):
    """A formula over the outputs of some models.

    Attributes:
        reads: for each variable of the formula, the position of its model in the pool of all models.
        formula: the expression tree. The default is the output of the first model, unchanged.
    """

    reads: tuple[int, ...]
    formula: Tree = formula.variable(0)

    @classmethod
    def of(cls, members: Sequence[int], tree: Tree) -> "Combination":
        """Combine these `members` by `tree`. Members that it does not use are left out, and cost nothing."""
        used = formula.variables_of(tree) or [0]
        nodes = (
            node._replace(value=used.index(node.value)) if node.symbol == formula.VARIABLE else node
            for node in tree
        )
        return cls(tuple(members[index] for index in used), tuple(nodes))

    def __call__(self, outputs: Tensor) -> Tensor:
        """Map the `[models, N, outputs]` outputs of the whole pool to the combined `[N, outputs]`."""
        return formula.evaluate(self.formula, [outputs[model] for model in self.reads])

    def operations(self, n_outputs: int) -> int:
        """Return the cost of the formula for one row, counting each function as one MAC."""
        return formula.count_operations(self.formula) * n_outputs
