"""The place of constraints in an order. A row that stores no diagonal is taken to be one.

Its pivot is zero until a dof that it acts on is eliminated, and is sound once they all are. Yet it
has few neighbours, so minimum degree takes it first, and the pivot must be perturbed.
"""

import numpy as np
from numpy.typing import NDArray

from blocksolve.analysis.graph.adjacency import Graph
from blocksolve.analysis.graph.costs import factor_cost
from blocksolve.analysis.graph.etree import Elimination, eliminate
from blocksolve.analysis.indexing import Gather, Indices, group_by, inverse, lengths, owners
from blocksolve.analysis.ordering.search import choose_by_block
from blocksolve.analysis.storage.lower import Lower

# A block's constraints are delayed if that multiplies its flops by no more than this. A perturbed
# pivot costs steps of refinement in every solve.
DELAY_FLOPS = 2


def lacks_diagonal(lower: Lower, merge: Gather, rows: Indices) -> NDArray[np.bool_]:
    """Which of these rows store no diagonal."""
    return lengths(merge.start)[lower.slots[lower.start[rows + 1] - 1]] == 0


def delay_constraints(
    graph: Graph, block_start: Indices, found: Elimination, is_constraint: NDArray[np.bool_]
) -> Elimination:
    """Delay the constraints of each block that can afford it."""
    delayed = eliminate(graph, after_their_dofs(graph, found.order, is_constraint))
    before, after = (factor_cost(graph, block_start, each).flops for each in (found, delayed))
    return choose_by_block(block_start, after <= DELAY_FLOPS * before, delayed, found)


def after_their_dofs(graph: Graph, order: Indices, is_constraint: NDArray[np.bool_]) -> Indices:
    """`order`, with each constraint that comes before one of its dofs just after the last."""
    place, vertex = 2 * inverse(order), owners(graph.start)
    acts = is_constraint[vertex] & ~is_constraint[graph.neighbours]
    np.maximum.at(place, vertex[acts], place[graph.neighbours[acts]] + 1)
    return order[group_by(place[order], 2 * len(order))[1]]
