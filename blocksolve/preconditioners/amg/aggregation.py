"""Chooses a level's aggregates from one world's values (Vaněk, Mandel and Brezina, 1996).

This is set-up, on the host and on one thread.
"""

from typing import NamedTuple

import numpy as np

from blocksolve.analysis.indexing import Indices, arange, lengths, offsets, unset
from blocksolve.analysis.jit import kernel
from blocksolve.preconditioners.amg.graphs import Graph, graph_of, multiply, transpose

# A coupling is strong if it is this share of its row's strongest. For scalars that leaves out the
# corners of a stretched bilinear cell, which have ¼, or 0.35 on a free boundary.
STRONG_SCALAR, STRONG_BLOCK = 0.37, 0.1
# Stretched cells need larger shares, which elsewhere would double the coarse levels. A level is
# stiff along lines if its median row's strongest block nears the ½ I of a chain; and within planes
# if so many of its couplings are under that case's share.
LINE_PEAK, STRONG_IN_LINES = 0.42, 0.55
ACROSS_PLANES, STRONG_IN_PLANES = 0.4, 0.25
# Aggregates are merged while they would leave over this share of the rows.
MOST_KEPT = 0.4
# A *hub* has this many times the mean row's blocks. It is an aggregate by itself, and is not
# smoothed, or it would couple all the aggregates that it reaches.
HUB_RATIO = 20


class Coarsening(NamedTuple):
    """The patterns from one level to the next."""

    of_node: Indices  # its aggregate, or -1
    prolongator: Graph
    restrictor: Graph
    coarse: Graph
    widest: int  # see `Transfer`


def coarsen(
    graph: Graph, blocks: np.ndarray, modes: np.ndarray
) -> tuple[Coarsening, Indices] | None:
    """The patterns and `Transfer.place`, or None if no nodes are coupled.

    `blocks` is Â, flat, and `modes` is `(nodes, size, count)` in its variables.
    """
    nodes, size, count = modes.shape
    strength, peaks = np.empty(len(graph.columns), np.float32), np.empty(nodes, np.float32)
    _measure(graph, blocks, modes.ravel(), (0,) * size, strength, peaks)
    is_hub = lengths(graph.start) > HUB_RATIO * len(graph.columns) // nodes
    if len(hubs := np.flatnonzero(is_hub)):
        strength[is_hub[graph.columns] | is_hub.repeat(lengths(graph.start))] = 0
        np.maximum.reduceat(strength, graph.start[:-1], out=peaks)
    least = peaks * _strong_share(graph, strength, peaks, size)
    strong = np.empty_like(graph.columns)
    _filter(graph, strength, least, strong)
    strong_graph, of_node = graph_of(graph.start, strong), unset(nodes)
    aggregates = _aggregate(strong_graph, strength, least, of_node)
    if not aggregates:
        return None
    of_node[hubs], aggregates = aggregates + arange(len(hubs)), aggregates + len(hubs)
    prolongator = multiply(strong_graph, _tentative(of_node), aggregates)
    while aggregates * count > MOST_KEPT * nodes * size:
        fewer = _merge(of_node, prolongator, aggregates)
        if fewer == aggregates:
            break
        prolongator, aggregates = multiply(strong_graph, _tentative(of_node), fewer), fewer
    restrictor, place = transpose(prolongator, aggregates)
    reached = multiply(restrictor, graph, nodes)
    coarse = transpose(multiply(reached, prolongator, aggregates), aggregates)[0]
    widest = int(lengths(reached.start).max())
    return Coarsening(of_node, prolongator, restrictor, coarse, widest), place


def _strong_share(graph: Graph, strength: np.ndarray, peaks: np.ndarray, size: int) -> float:
    if size == 1:
        return STRONG_SCALAR
    if np.median(peaks) > LINE_PEAK * size**0.5:
        return STRONG_IN_LINES
    is_weak = strength < (STRONG_IN_PLANES * peaks).repeat(lengths(graph.start))
    across = np.count_nonzero(is_weak & (strength > 0))
    return STRONG_IN_PLANES if across > ACROSS_PLANES * np.count_nonzero(strength) else STRONG_BLOCK


def members_of(of_node: Indices, aggregates: int) -> Graph:
    return transpose(_tentative(of_node), aggregates)[0]


def _tentative(of_node: Indices) -> Graph:
    inside = of_node >= 0
    if inside.all():
        return graph_of(arange(len(of_node) + 1), of_node.view())
    return graph_of(offsets(inside), of_node[inside])


def _merge(of_node: Indices, prolongator: Graph, aggregates: int) -> int:
    """Aggregate the aggregates, in place. Return their new number."""
    graph = multiply(members_of(of_node, aggregates), prolongator, aggregates)
    equal, merged = np.ones(len(graph.columns), np.float32), unset(aggregates)
    count = _aggregate(graph, equal, np.zeros(aggregates, np.float32), merged)
    alone = np.flatnonzero(merged < 0)
    merged[alone] = count + arange(len(alone))
    of_node[:] = np.append(merged, -1)[of_node]
    return count + len(alone)


@kernel
def _measure(
    graph: Graph,
    blocks: np.ndarray,
    modes: np.ndarray,
    lanes: tuple[int, ...],
    strength: np.ndarray,
    peaks: np.ndarray,
) -> None:
    """Fill each block's strength, and each row's largest. One that is not finite counts as 1.

    A scalar counts only if it pulls the first mode's entries together.
    """
    area, count = len(lanes) * len(lanes), len(modes) // len(peaks)
    for i in range(len(peaks)):
        peak = np.float32(0)
        for e in range(graph.start[i], graph.start[i + 1]):
            j, total = graph.columns[e], np.float32(0)
            for at in range(area):
                total += blocks[e * area + at] * blocks[e * area + at]
            total = np.sqrt(total) if total < np.inf else np.float32(1)
            if area == 1 and blocks[e] * modes[i * count] * modes[j * count] > 0:
                total *= np.float32(1e-3)
            strength[e] = total if j != i else np.float32(0)
            peak = max(peak, strength[e])
        peaks[i] = peak


@kernel
def _filter(graph: Graph, strength: np.ndarray, least: np.ndarray, strong: Indices) -> None:
    """Copy the columns, with the row's own in place of each that is not over the row's `least`."""
    for i in range(len(least)):
        for e in range(graph.start[i], graph.start[i + 1]):
            strong[e] = graph.columns[e] if strength[e] > least[i] else i


@kernel
def _aggregate(strong: Graph, strength: np.ndarray, least: np.ndarray, of_node: Indices) -> int:
    """Fill `of_node`, which begins as -1, and return the number of aggregates.

    A node whose neighbours are all free takes them. Only couplings that are strong for both ends
    count there, so that a soft node never joins two stiff bodies. The rest then follow their
    strongest coupling.
    """
    count = 0
    for i in range(len(of_node)):
        neighbours = 0
        for e in range(strong.start[i], strong.start[i + 1] if of_node[i] < 0 else 0):
            j = strong.columns[e]
            if j != i and strength[e] > least[j]:
                neighbours += 1
                if of_node[j] >= 0:
                    neighbours = 0
                    break
        if neighbours:
            for e in range(strong.start[i], strong.start[i + 1]):
                if strength[e] > least[strong.columns[e]]:
                    of_node[strong.columns[e]] = count
            of_node[i] = count
            count += 1
    for _ in range(2):
        for i in range(len(of_node)):
            best = np.float32(0)
            for e in range(strong.start[i], strong.start[i + 1] if of_node[i] == -1 else 0):
                if of_node[strong.columns[e]] >= 0 and strength[e] > best:
                    best, of_node[i] = strength[e], -2 - of_node[strong.columns[e]]  # none follows
        for i in range(len(of_node)):
            of_node[i] = max(of_node[i], -2 - of_node[i])
    for i in range(len(of_node)):
        for e in range(strong.start[i], strong.start[i + 1] if of_node[i] < 0 else 0):
            if strong.columns[e] != i:
                of_node[i] = count
                count += 1
                break
    return count
