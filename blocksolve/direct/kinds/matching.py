"""A matching of rows to columns with the largest product of entries (Duff and Koster, 2001).

It is an assignment problem on the costs −log₂ |A[i, j]|, solved by shortest augmenting paths. Its
dual variables are the scales that make the matched entries 1, and no other entry larger.
"""

import heapq
import math
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from blocksolve._runtime.jit import index, routine
from blocksolve.analysis.indexing import Indices, lengths, owners, unset
from blocksolve.backends.protocols.arrays import DType
from blocksolve.direct.kinds.base import Floats


class Matching(NamedTuple):
    row_of: Indices  # by column
    # The scales, as exponents of two.
    left: Floats
    right: Floats


def match(A: sp.csr_array) -> Matching | None:
    """None if every product is zero."""
    A = A.astype(np.float64)
    A.eliminate_zeros()
    start, columns, n = A.indptr.astype(np.int32), A.indices.astype(np.int32), A.shape[0]
    if not lengths(start).all():
        return None
    cost = -np.log2(abs(A.data))
    left, right = np.minimum.reduceat(cost, start[:-1]), np.full(n, np.inf)
    np.minimum.at(right, columns, cost - left[owners(start)])
    matching = Matching(unset(n), left, right)
    return matching if _assign(start, columns, cost, *matching) else None


def as_scales(exponents: Floats, dtype: DType) -> Floats:
    """Powers of two, which round nothing. A long chain can ask for more than the type's range."""
    limit = np.finfo(dtype).maxexp * 3 // 4
    return np.exp2(np.rint(exponents).clip(-limit, limit))


@routine
def _assign(
    start: Indices, columns: Indices, cost: Floats, row_of: Indices, left: Floats, right: Floats
) -> bool:
    """Fill `row_of`. Throughout, cost ≥ left + right, with equality where they are matched."""
    n = len(row_of)
    column_of, came_from = np.full(n, -1, np.int32), np.empty(n, np.int32)
    for i in range(n):  # the diagonal goes first, since it keeps the pattern as it is
        for e in range(start[i], start[i + 1]):
            if columns[e] == i and cost[e] - left[i] <= right[i]:
                row_of[i] = column_of[i] = i
    distance, is_final = np.full(n, math.inf), np.zeros(n, np.bool_)
    for root in range(n):
        if column_of[root] >= 0:
            continue
        # Dijkstra's search, which goes on from a matched column to its row, to a free column.
        heap, reached = [(0.0, root)][:0], [root][:0]
        row, length, shortest, end = root, 0.0, math.inf, -1
        while True:
            for e in range(start[row], start[row + 1]):
                j = index(columns[e])
                through = length + max(cost[e] - left[row] - right[j], 0.0)
                if through < distance[j] and through < shortest and not is_final[j]:
                    reached.append(j)
                    distance[j], came_from[j] = through, row
                    if row_of[j] < 0:
                        shortest, end = through, j
                    else:
                        heapq.heappush(heap, (through, j))
            while heap and is_final[heap[0][1]]:
                heapq.heappop(heap)
            if not heap or heap[0][0] >= shortest:
                break
            length, j = heapq.heappop(heap)
            row, is_final[j] = row_of[j], True
        if end < 0:
            return False
        left[root] += shortest
        for j in reached:
            if is_final[j]:
                left[row_of[j]] += shortest - distance[j]
                right[j] -= shortest - distance[j]
            distance[j], is_final[j] = math.inf, False
        while end >= 0:
            row = row_of[end] = came_from[end]
            column_of[row], end = end, column_of[row]
    return True
