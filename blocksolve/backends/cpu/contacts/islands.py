"""Each world's islands: found by union-find over M's blocks, and then summed one by one.

A worker owns whole worlds. An island that fits is added into M's slots, for M's own kernels. A
dense one is summed and factored in the worker's memory. See `Islander`.
"""

from typing import NamedTuple

import numpy as np

from blocksolve._runtime.jit import index, inline
from blocksolve.analysis.symbolic.islands import Bodies
from blocksolve.backends.cpu.contacts import dense
from blocksolve.backends.cpu.contacts.rows import (
    MOST_ALIKE,
    Flat,
    World,
    flatten,
    open_world,
    prefetch_next_world,
    prefetch_range,
    prefetch_rows,
)
from blocksolve.backends.cpu.contacts.terms import (
    TILE,
    Contact,
    copy_columns,
    end_of_contact,
    find_in_row,
    fits,
    is_symmetric,
    most_rows,
    read_columns,
    read_values,
    sum_tile,
)
from blocksolve.backends.cpu.direct.work import Work, as_work, report_failure, skips_world
from blocksolve.backends.cpu.llvm.spans import Span, numbers, short_loop, vectors
from blocksolve.backends.cpu.llvm.vectors import Lanes, lanes_of, zero_like
from blocksolve.backends.cpu.runtime.arrays import Scratch, own_row
from blocksolve.backends.cpu.runtime.scheduler import parallel
from blocksolve.backends.cpu.runtime.shares import Pieces, cut, first_piece, rest_or_next
from blocksolve.backends.cpu.runtime.threads import workers_for
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.assembly import Contacts
from blocksolve.backends.protocols.contacts import ROW_MULTIPLE, IslandFactor
from blocksolve.backends.protocols.direct import ASYMMETRY, BAD_INDEX, TOO_LARGE, Call, Sizes

NANOSECONDS_PER_DOF, NANOSECONDS_PER_ROW = 20, 10
VECTOR_BYTES = 32  # rows are short, so a wider one would mostly hold padding
SLOTS_AHEAD = 512  # of M, which are asked for while the world before is at work
BY_BLOCK, BY_DOF, BY_ROW = 5, 5, 3  # how many tables of `_Graph` and `Contact` there are


class _Graph(NamedTuple):
    """A worker's tables for one world. An island goes by its first block, the *root*."""

    # By block, and from `leaves` on, only for roots.
    root: Span
    leaves: Span  # whether any contact leaves M's pattern
    size: Span
    first_contact: Span
    is_chosen: Span
    # By dof.
    following: Span
    local: Span  # its place in a dense island; or in a fitting one, workspace
    dofs: Span  # of the dense island at hand
    # By contact, which goes by its first row.
    stop: Span  # negative if its rows are not alike
    block: Span
    next_contact: Span
    is_packed: bool  # whether M's slots are its lower triangle's rows in order, as MuJoCo's are


class CpuIslander:
    def __init__(self, bodies: Bodies, sizes: Sizes) -> None:
        self._bodies, self._sizes = bodies, sizes
        self._lanes = lanes_of(VECTOR_BYTES // sizes.dtype.itemsize)
        self._is_packed = np.array_equal(bodies.lower.slots, np.arange(len(bodies.lower.slots)))
        self._scratch: dict[type, tuple[int, Scratch]] = {}

    @property
    def nbytes(self) -> int:
        return sum(scratch.nbytes for _, scratch in self._scratch.values())

    def find(self, contacts: Contacts, out: Array) -> None:
        workers = self._workers(contacts.rows)
        memory = self._cells(contacts, workers), self._room(self._sizes.dtype.type, 0, workers)
        _find(workers, cut(len(out), workers), self._bodies, flatten(contacts), *memory, out)

    def factor(self, contacts: Contacts, factor: IslandFactor, call: Call) -> None:
        workers, sizes, length = self._workers(contacts.rows), self._sizes, factor.rows.shape[2]
        stride = -(-min(sizes.n, contacts.width * contacts.cone) // ROW_MULTIPLE) * ROW_MULTIPLE
        stride, rows = max(stride, ROW_MULTIPLE), TILE + 2 * max(contacts.cone, MOST_ALIKE)
        count = rows * stride + length * (length + ROW_MULTIPLE)
        memory = self._cells(contacts, workers), self._room(sizes.dtype.type, count, workers)
        tables = cut(sizes.worlds, workers), self._bodies, flatten(contacts), _as_bytes(factor)
        _factor(
            workers, *tables, *memory, stride, self._is_packed, as_work(call, sizes), self._lanes
        )

    def solve(self, factor: IslandFactor, call: Call) -> None:
        workers, sizes = self._workers(0, call.columns), self._sizes
        cells = self._room(np.int32, sizes.n, workers)
        room = self._room(sizes.dtype.type, factor.rows.shape[2] + ROW_MULTIPLE, workers)
        tables = cut(sizes.worlds, workers), self._bodies, _as_bytes(factor)
        _solve(workers, *tables, cells, room, as_work(call, sizes), self._lanes)

    def _workers(self, rows: int, columns: int = 1) -> int:
        worlds, n = self._sizes[:2]
        each = NANOSECONDS_PER_DOF * n * columns + NANOSECONDS_PER_ROW * rows
        return workers_for(worlds * each, worlds)

    def _cells(self, contacts: Contacts, workers: int) -> Array:
        count = BY_BLOCK * self._sizes.blocks + BY_DOF * self._sizes.n + BY_ROW * contacts.rows
        return self._room(np.int32, count, workers)

    def _room(self, dtype: type, count: int, workers: int) -> Array:
        if self._scratch.get(dtype, (-1,))[0] < count:
            self._scratch[dtype] = count, Scratch(count, dtype)
        return self._scratch[dtype][1].rows(workers)


def _as_bytes(factor: IslandFactor) -> IslandFactor:
    masks = (mask.view(np.uint8) for mask in (factor.is_dense, factor.chosen, factor.fitting))
    return factor._replace(is_dense=next(masks), chosen=next(masks), fitting=next(masks))


@inline
def _lay_out(
    cells: Span, room: Span, blocks: int, flat: Flat, stride: int, is_packed: bool
) -> tuple[_Graph, Contact]:
    dofs, rows = (
        numbers(cells, BY_BLOCK * blocks),
        numbers(cells, BY_BLOCK * blocks + BY_DOF * flat.n),
    )
    graph = _Graph(
        cells,
        numbers(cells, blocks),
        numbers(cells, 2 * blocks),
        numbers(cells, 3 * blocks),
        numbers(cells, 4 * blocks),
        dofs,
        numbers(dofs, flat.n),
        numbers(dofs, 2 * flat.n),
        rows,
        numbers(rows, flat.rows),
        numbers(rows, 2 * flat.rows),
        is_packed,
    )
    J, DJ = numbers(room, TILE * stride), numbers(room, (TILE + most_rows(flat.cone)) * stride)
    return graph, Contact(numbers(dofs, 3 * flat.n), numbers(dofs, 4 * flat.n), J, DJ, room, stride)


@inline
def _root_of(root: Span, block: int) -> int:
    while root[block] != block:
        short_loop()
        root[block] = root[root[block]]
        block = root[block]
    return block


@inline
def _read_columns(
    own: World, row: int, stop: int, are_alike: bool, contact: Contact
) -> tuple[int, bool]:
    """How many columns a contact has, or -1 if one is bad; and whether its rows are plain."""
    count = copy_columns(own, row, contact) if are_alike else -1
    if count >= 0:
        return count, True
    return read_columns(own, row, row + 1 if are_alike else stop, contact), False


@inline
def _join(bodies: Bodies, own: World, graph: _Graph, contact: Contact) -> bool:
    """Fill `root`, `leaves`, and the contacts' lists. Return whether the indices are good."""
    blocks, block_of = len(bodies.first_row), numbers(bodies.block_of_row, 0)
    for block in range(blocks):
        graph.root[block], graph.leaves[block], graph.first_contact[block] = block, 0, -1
    row, last = index(0), index(-1)
    while row < own.live:
        stop, are_alike = end_of_contact(own, row)
        count = _read_columns(own, row, stop, are_alike, contact)[0]
        if count < 0:
            return False
        if count:
            first = block_of[contact.columns[0]]
            root, joins = _root_of(graph.root, first), False
            for k in range(1, count):
                short_loop()
                other = block_of[contact.columns[k]]
                joins |= other != first
                if graph.root[other] != root:
                    other = _root_of(graph.root, other)
                    graph.root[max(other, root)], root = min(other, root), min(other, root)
            if joins or not (
                graph.leaves[first] or fits(bodies, contact.columns, count, graph.local)
            ):
                graph.leaves[first] = 1
            graph.stop[row], graph.block[row] = stop if are_alike else -stop, first
            graph.next_contact[row], last = last, row
        row = stop
    for block in range(blocks):  # a parent comes before its children
        graph.root[block] = root = graph.root[graph.root[block]]
        graph.leaves[root] |= graph.leaves[block]
    while last >= 0:  # from one list, last to first, to a list for each island, first to last
        root, earlier = graph.root[graph.block[last]], graph.next_contact[last]
        graph.next_contact[last], graph.first_contact[root] = graph.first_contact[root], last
        last = earlier
    return own.live >= 0


@parallel
def _find(
    worker: int,
    workers: int,
    pieces: Pieces,
    bodies: Bodies,
    flat: Flat,
    cells: Array,
    room: Array,
    out: Array,
) -> None:
    """A worker owns whole rows of `out`."""
    blocks = len(bodies.first_row)
    graph, contact = _lay_out(
        own_row(cells, worker), own_row(room, worker), blocks, flat, index(0), False
    )
    world, end = first_piece(pieces, worker)
    while world < end:
        is_good = _join(bodies, open_world(flat, world), graph, contact)
        for i in range(flat.n):
            out[world, i] = bodies.first_row[graph.root[bodies.block_of_row[i]]] if is_good else -1
        world, end = rest_or_next(pieces, world + 1, end)


@parallel
def _factor(
    worker: int,
    workers: int,
    pieces: Pieces,
    bodies: Bodies,
    flat: Flat,
    factor: IslandFactor,
    cells: Array,
    room: Array,
    stride: int,
    is_packed: bool,
    work: Work,
    lanes: Lanes,
) -> None:
    """A worker owns whole worlds of `factor`. Its `room` has a `Contact`, then an island."""
    graph, contact = _lay_out(
        own_row(cells, worker), own_row(room, worker), work.blocks, flat, stride, is_packed
    )
    H = numbers(contact.DJ, most_rows(flat.cone) * stride)
    world, end = first_piece(pieces, worker)
    while world < end:
        chosen, fitting = own_row(factor.chosen, world), own_row(factor.fitting, world)
        own = open_world(flat, world)
        if len(work.where) <= work.worlds and not skips_world(work, world):
            _prefetch_ahead(flat, factor, work, world, end)
        is_good = not skips_world(work, world) and _join(bodies, own, graph, contact)
        if is_good:
            _choose(bodies, graph, factor, work, world)
        elif not skips_world(work, world):
            report_failure(work, world, index(0), BAD_INDEX)
            for i in range(work.n):
                factor.first[world, i] = -1
        for block in range(work.blocks):
            if not is_good:
                chosen[block], fitting[block] = not skips_world(work, world), 0
                continue
            root = graph.root[block]
            chosen[block] = graph.is_chosen[root]
            fitting[block] = graph.is_chosen[root] and not graph.leaves[root]
            if root == block and chosen[block]:
                _sum_island(bodies, own, graph, contact, factor, root, H, work, world, lanes)
        world, end = rest_or_next(pieces, world + 1, end)


@inline
def _prefetch_ahead(flat: Flat, factor: IslandFactor, work: Work, world: int, end: int) -> None:
    following = prefetch_next_world(flat, world, end, work.where)
    if following < end:
        start, count = following * work.slots, min(work.slots, SLOTS_AHEAD)
        prefetch_range(numbers(work.values, start), index(0), count)
        prefetch_range(numbers(factor.sums, start), index(0), count)


@inline
def _choose(bodies: Bodies, graph: _Graph, factor: IslandFactor, work: Work, world: int) -> None:
    """List each island's dofs, and find which are chosen. `local` holds each list's head."""
    by_block, head = len(work.where) > work.worlds, graph.local
    first, following = own_row(factor.first, world), own_row(factor.following, world)
    for block in range(work.blocks):
        head[block], graph.size[block] = -1, 0
        graph.is_chosen[block] = not by_block
        if by_block and numbers(work.where, world * work.blocks)[block]:
            graph.is_chosen[graph.root[block]] = 1
    for i in range(work.n - 1, -1, -1):
        root = graph.root[numbers(bodies.block_of_row, 0)[i]]
        graph.following[i], head[root], graph.size[root] = head[root], i, graph.size[root] + 1
        if by_block and (first[i] != bodies.first_row[root] or following[i] != graph.following[i]):
            graph.is_chosen[root] = 1


@inline
def _sum_island(
    bodies: Bodies,
    own: World,
    graph: _Graph,
    contact: Contact,
    factor: IslandFactor,
    root: int,
    H: Span,
    work: Work,
    world: int,
    lanes: Lanes,
) -> None:
    size, is_dense, dofs = graph.size[root], graph.leaves[root] != 0, graph.dofs
    dof = first = numbers(bodies.first_row, 0)[root]
    is_too_large = is_dense and size > factor.capacity
    for k in range(size):
        short_loop()
        dofs[k], graph.local[dof] = dof, k
        own_row(factor.first, world)[dof] = -1 if is_too_large else first
        own_row(factor.is_dense, world)[dof] = is_dense
        own_row(factor.following, world)[dof] = graph.following[dof]
        dof = graph.following[dof]
    if is_too_large:
        report_failure(work, world, first, TOO_LARGE)
        return
    island, row = _open_island(factor, world, size, dofs), graph.first_contact[root]
    if row > 0:
        prefetch_rows(own, row)
    if is_dense:
        dense.prefetch_factor(island)
    stride, sums = (size + len(lanes) - 1) // len(lanes) * len(lanes), own_row(factor.sums, world)
    M, start = numbers(work.values, world * work.slots), numbers(bodies.lower.start, 0)
    columns, slots = numbers(bodies.lower.columns, 0), numbers(bodies.lower.slots, 0)
    for v in range(size * stride // len(lanes) if is_dense else 0):
        vectors(H, 0, lanes)[v] = zero_like(vectors(H, 0, lanes)[0])
    for k in range(size):
        begin, stop = start[dofs[k]], start[dofs[k] + 1]
        if is_dense:
            for e in range(begin, stop):
                short_loop()
                H[k * stride + graph.local[columns[e]]] = M[slots[e]]
            continue
        while graph.is_packed and begin + len(lanes) <= stop:
            short_loop()
            vectors(sums, begin, lanes)[0], begin = vectors(M, begin, lanes)[0], begin + len(lanes)
        for e in range(begin, stop):
            short_loop()
            sums[slots[e]] = M[slots[e]]

    while row >= 0:
        stop = abs(graph.stop[row])
        if not is_symmetric(own, row, stop, work.rule.asymmetry):
            report_failure(work, world, first, ASYMMETRY)
        count, is_plain = _read_columns(own, row, stop, graph.stop[row] > 0, contact)
        rows = read_values(own, row, stop, count, is_plain, contact)
        if rows:
            _add_term(bodies, contact, count, rows, graph, H, stride * is_dense, sums, lanes)
        row = graph.next_contact[row]

    if is_dense:
        dense.factor(island, H, stride, work, lanes)
    for k in range(0 if is_dense else size):
        short_loop()
        island.diagonal[dofs[k]] = sums[slots[start[dofs[k] + 1] - 1]]


@inline
def _add_term(
    bodies: Bodies,
    contact: Contact,
    count: int,
    rows: int,
    graph: _Graph,
    H: Span,
    stride: int,
    sums: Span,
    lanes: Lanes,
) -> None:
    """To a dense island's H; or if that has no `stride`, to the `sums` in M's slots."""
    columns, places, is_known = contact.columns, contact.place, False
    for k in range(count if stride else 0):
        short_loop()
        places[k] = graph.local[columns[k]]
    for a in range(count - 1, -1, -1):
        if a == count - 1 or a % TILE == TILE - 1:
            sum_tile(contact, a - a % TILE, rows)
        term = numbers(contact.sums, a % TILE * contact.stride)
        if stride:
            _add_row(numbers(H, places[a] * stride), places, term, a + 1, lanes)
            continue
        if not is_known:
            find_in_row(bodies, columns[a], columns, a + 1, places)
            is_known = bodies.is_nested[columns[a]] != 0
        start = numbers(bodies.lower.start, 0)[columns[a]]
        if graph.is_packed:
            _add_row(numbers(sums, start), places, term, a + 1, lanes)
            continue
        for b in range(a + 1):
            short_loop()
            sums[numbers(bodies.lower.slots, start)[places[b]]] += term[b]


@inline
def _add_row(target: Span, places: Span, term: Span, count: int, lanes: Lanes) -> None:
    """`places` rise, so the ends of a vector show whether it is unbroken."""
    b, width = index(0), len(lanes)
    while b + width <= count and places[b + width - 1] - places[b] == width - 1:
        short_loop()
        wide = vectors(target, places[b], lanes)
        wide[0], b = wide[0] + vectors(term, b, lanes)[0], b + width
    for rest in range(b, count):
        short_loop()
        target[places[rest]] += term[rest]


@inline
def _open_island(factor: IslandFactor, world: int, size: int, dofs: Span) -> dense.Island:
    _, n, length = factor.rows.shape
    diagonal, pivots = own_row(factor.diagonal, world), own_row(factor.pivots, world)
    rows = numbers(factor.rows, world * n * length)
    return dense.Island(world, size, dofs, diagonal, pivots, rows, length)


@parallel
def _solve(
    worker: int,
    workers: int,
    pieces: Pieces,
    bodies: Bodies,
    factor: IslandFactor,
    cells: Array,
    room: Array,
    work: Work,
    lanes: Lanes,
) -> None:
    """A worker owns whole worlds of both masks, and their dense islands' rows of x."""
    dofs, block_of = own_row(cells, worker), numbers(bodies.block_of_row, 0)
    first_row, by_block = numbers(bodies.first_row, 0), len(work.where) > work.worlds
    world, end = first_piece(pieces, worker)
    while world < end:
        chosen, fitting = own_row(factor.chosen, world), own_row(factor.fitting, world)
        first, is_dense = own_row(factor.first, world), own_row(factor.is_dense, world)
        for block in range(work.blocks):
            chosen[block] = not by_block and not skips_world(work, world)
            if by_block and numbers(work.where, world * work.blocks)[block]:
                dof = first[first_row[block]]
                chosen[block if dof < 0 else block_of[dof]] = 1
        for block in range(work.blocks):
            dof = first_row[block]
            if first[dof] >= 0:
                chosen[block] = chosen[block_of[first[dof]]]
            fitting[block] = chosen[block] and first[dof] >= 0 and not is_dense[dof]
            if chosen[block] and first[dof] == dof and is_dense[dof]:
                size = 0
                while dof >= 0:
                    short_loop()
                    dofs[size], dof, size = dof, own_row(factor.following, world)[dof], size + 1
                island = _open_island(factor, world, size, dofs)
                dense.prefetch_factor(island)
                for column in range(work.columns):
                    dense.solve(island, column, own_row(room, worker), work, lanes)
        world, end = rest_or_next(pieces, world + 1, end)
