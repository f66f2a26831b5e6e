"""A formula seen as a sum of terms."""

import heapq
from collections.abc import Sequence

import numpy as np

from neuroevo.gp.formula import call, evaluate
from neuroevo.gp.tree import Tree, children, depth, subtree, subtree_end


def split_terms(tree: Tree) -> list[Tree]:
    """The operands of the additions and subtractions at the top of the tree, without their signs."""
    terms, start = [], 0
    while start < len(tree):
        if tree[start].symbol in ("add", "sub"):
            start += 1
        else:
            end = subtree_end(tree, start)
            terms.append(tree[start:end])
            start = end
    return terms


def join_terms(terms: Sequence[Tree]) -> Tree:
    """The shallowest sum of one or more terms, so never deeper than a tree that they were split from."""
    heap = [(depth(term), order, term) for order, term in enumerate(terms)]
    heapq.heapify(heap)
    while len(heap) > 1:
        (_, order, first), (deeper, _, second) = heapq.heappop(heap), heapq.heappop(heap)
        heapq.heappush(heap, (deeper + 1, order, call("add", first, second)))
    return heap[0][2]


def has_pole(term: Tree, variables: np.ndarray) -> bool:
    """Whether a divisor changes sign over the rows of `variables` [V, N], and so passes through zero."""
    for place, node in enumerate(term):
        if node.symbol == "div":
            divisor = evaluate(subtree(term, children(term, place)[1]), variables)
            if divisor.min() < 0 < divisor.max():
                return True
    return False
