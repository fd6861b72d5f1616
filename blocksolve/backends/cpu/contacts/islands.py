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
    QUAD,
    Flat,
    World,
    flatten,
    open_world,
    prefetch_next_world,
    prefetch_range,
    prefetch_rows,
)
from blocksolve.backends.cpu.contacts.terms import (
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
from blocksolve.backends.cpu.llvm.vectors import keep
from blocksolve.backends.cpu.runtime.arrays import Scratch, own_row
from blocksolve.backends.cpu.runtime.scheduler import parallel
from blocksolve.backends.cpu.runtime.shares import Pieces, cut, first_piece, rest_or_next
from blocksolve.backends.cpu.runtime.threads import workers_for
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.assembly import Contacts
from blocksolve.backends.protocols.contacts import ROW_MULTIPLE, IslandFactor
from blocksolve.backends.protocols.direct import ASYMMETRY, BAD_INDEX, TOO_LARGE, Call, Sizes

NANOSECONDS_PER_DOF, NANOSECONDS_PER_ROW = 20, 10
SLOTS_AHEAD = 512  # of M, which are asked for while the world before is at work
BY_BLOCK, BY_DOF, BY_ROW = 5, 6, 4  # how many tables of `_Graph` and `Contact` there are
HEAD_CELLS = 4  # see `_Graph.head`
TILE_NUMBERS = 16


class _Graph(NamedTuple):
    """A worker's tables for one world. An island goes by its first block, the *root*."""

    # By block, and from `leaves` on, only for roots.
    root: Span
    leaves: Span  # whether any contact leaves M's pattern
    size: Span
    first_contact: Span
    is_chosen: Span
    # By dof.
    first: Span
    following: Span
    local: Span  # its place in a dense island; or in a fitting one, workspace
    dofs: Span  # of the dense island at hand
    # By contact, which goes by its first row.
    stop: Span  # negative if its rows are not alike
    count: Span  # of its columns, if its rows are plain; or else -1
    block: Span
    next_contact: Span
    # Newton's method changes only d, so a lone world's tables are kept while they hold.
    head: Span  # what they are for: the live rows, all the rows, the width, and a cone's rows
    seen: Span  # and the live columns
    is_packed: bool  # whether M's slots are its lower triangle's rows in order, as MuJoCo's are


class CpuIslander:
    def __init__(self, bodies: Bodies, sizes: Sizes) -> None:
        self._bodies, self._sizes = bodies, sizes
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
        stride, rows = max(stride, ROW_MULTIPLE), 2 * max(contacts.cone, MOST_ALIKE)
        count = TILE_NUMBERS + rows * stride + (length + 1) * (length + ROW_MULTIPLE)
        memory = self._cells(contacts, workers), self._room(sizes.dtype.type, count, workers)
        tables = cut(sizes.worlds, workers), self._bodies, flatten(contacts), _as_bytes(factor)
        _factor(workers, *tables, *memory, stride, self._is_packed, as_work(call, sizes))

    def solve(self, factor: IslandFactor, call: Call) -> None:
        workers, sizes = self._workers(0, call.columns), self._sizes
        cells = self._room(np.int32, sizes.n, workers)
        room = self._room(sizes.dtype.type, factor.rows.shape[2] + ROW_MULTIPLE, workers)
        tables = cut(sizes.worlds, workers), self._bodies, _as_bytes(factor)
        _solve(workers, *tables, cells, room, as_work(call, sizes))

    def _workers(self, rows: int, columns: int = 1) -> int:
        worlds, n = self._sizes[:2]
        each = NANOSECONDS_PER_DOF * n * columns + NANOSECONDS_PER_ROW * rows
        return workers_for(worlds * each, worlds)

    def _cells(self, contacts: Contacts, workers: int) -> Array:
        sizes, by_row = self._sizes, BY_ROW
        by_row += contacts.width if sizes.worlds == 1 and contacts.columns is not None else 0
        count = BY_DOF * sizes.n + BY_BLOCK * sizes.blocks + HEAD_CELLS + by_row * contacts.rows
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
    """The first n cells are only workspace, so a solve may use them."""
    by_block = numbers(cells, BY_DOF * flat.n)
    head = numbers(by_block, BY_BLOCK * blocks)
    by_row = numbers(head, HEAD_CELLS)
    graph = _Graph(
        by_block,
        numbers(by_block, blocks),
        numbers(by_block, 2 * blocks),
        numbers(by_block, 3 * blocks),
        numbers(by_block, 4 * blocks),
        numbers(cells, flat.n),
        numbers(cells, 2 * flat.n),
        numbers(cells, 3 * flat.n),
        cells,
        by_row,
        numbers(by_row, flat.rows),
        numbers(by_row, 2 * flat.rows),
        numbers(by_row, 3 * flat.rows),
        head,
        numbers(by_row, BY_ROW * flat.rows),
        is_packed,
    )
    J, DJ = numbers(room, TILE_NUMBERS), numbers(room, TILE_NUMBERS + most_rows(flat.cone) * stride)
    columns, place = numbers(cells, 4 * flat.n), numbers(cells, 5 * flat.n)
    return graph, Contact(columns, place, J, DJ, room, stride)


@inline
def _root_of(root: Span, block: int) -> int:
    while root[block] != block:
        short_loop()
        root[block] = root[root[block]]
        block = root[block]
    return block


@inline
def _is_known(own: World, rows: int, graph: _Graph) -> bool:
    """Whether the tables are for these very columns."""
    head = graph.head
    if head[0] != own.live or head[1] != rows or head[2] != own.width or head[3] != own.cone:
        return False
    changes = np.int32(0)
    for at in range(own.live * own.width):
        changes = np.int32(changes | np.int32(graph.seen[at] != own.columns[at]))
    return not changes


@inline
def _update_graph(
    bodies: Bodies, own: World, rows: int, is_alone: bool, graph: _Graph, contact: Contact
) -> bool:
    """Return whether the indices are good."""
    keeps, head = is_alone and not own.is_dense and not len(own.fixed), graph.head
    if keeps and _is_known(own, rows, graph):
        return True
    head[3] = 0
    if not _join(bodies, own, graph, contact):
        return False
    _list_dofs(bodies, own.n, graph)
    for at in range(own.live * own.width if keeps else 0):
        graph.seen[at] = own.columns[at]
    head[0], head[1], head[2], head[3] = own.live, rows, own.width, own.cone * keeps
    return True


@inline
def _list_dofs(bodies: Bodies, n: int, graph: _Graph) -> None:
    """Fill `first`, `following` and `size`. Meanwhile `local` has the head of each list."""
    block_of, first_row = numbers(bodies.block_of_row, 0), numbers(bodies.first_row, 0)
    for block in range(len(bodies.first_row)):
        graph.local[block], graph.size[block] = -1, 0
    for i in range(n - 1, -1, -1):
        root = graph.root[block_of[i]]
        graph.first[i], graph.following[i] = first_row[root], graph.local[root]
        graph.local[root], graph.size[root] = i, graph.size[root] + 1


@inline
def _join(bodies: Bodies, own: World, graph: _Graph, contact: Contact) -> bool:
    """Fill `root`, `leaves`, and the contacts' lists. Return whether the indices are good."""
    blocks, block_of = len(bodies.first_row), numbers(bodies.block_of_row, 0)
    for block in range(blocks):
        graph.root[block], graph.leaves[block], graph.first_contact[block] = block, 0, -1
    row, last = index(0), index(-1)
    while row < own.live:
        stop, are_alike = end_of_contact(own, row)
        graph.count[row] = count = copy_columns(own, row, contact) if are_alike else -1
        if count < 0:
            count = read_columns(own, row, row + 1 if are_alike else stop, contact)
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
        graph.head[3], is_good = 0, _join(bodies, open_world(flat, world), graph, contact)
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
        is_good = not skips_world(work, world) and _update_graph(
            bodies, own, flat.rows, work.worlds == 1, graph, contact
        )
        if is_good:
            _choose(bodies, graph, factor, work, world)
        elif not skips_world(work, world):
            report_failure(work, world, index(0), BAD_INDEX)
            for i in range(work.n):
                factor.first[world, i] = -1
        for block in range(0 if is_good else work.blocks):
            chosen[block], fitting[block] = not skips_world(work, world), 0
        for block in range(work.blocks if is_good else 0):
            root = graph.root[block]
            chosen[block] = is_chosen = graph.is_chosen[root]
            fitting[block] = is_chosen > graph.leaves[root]
            if is_chosen and root == block:
                _sum_island(bodies, own, graph, contact, factor, root, H, work, world)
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
    """Find the islands that the mask chooses, or whose members have changed."""
    by_block, where = len(work.where) > work.worlds, numbers(work.where, world * work.blocks)
    first, following = own_row(factor.first, world), own_row(factor.following, world)
    for block in range(work.blocks):
        graph.is_chosen[block] = not by_block
    for block in range(work.blocks if by_block else 0):
        if where[block]:
            graph.is_chosen[graph.root[block]] = 1
    has_changed = False
    for i in range(work.n if by_block else 0):
        has_changed |= (first[i] != graph.first[i]) | (following[i] != graph.following[i])
    for i in range(work.n if has_changed else 0):
        if first[i] != graph.first[i] or following[i] != graph.following[i]:
            graph.is_chosen[graph.root[numbers(bodies.block_of_row, 0)[i]]] = 1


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
    if work.worlds > 1 and row > 0:
        prefetch_rows(own, row)
    if work.worlds > 1 and is_dense:
        dense.prefetch_factor(island)
    stride, sums = dense.padded(size) * is_dense, own_row(factor.sums, world)
    _copy_inertia(bodies, graph, size, numbers(work.values, world * work.slots), H, stride, sums)

    while row >= 0:
        stop, count = abs(graph.stop[row]), graph.count[row]
        if not is_symmetric(own, row, stop, work.rule.asymmetry):
            report_failure(work, world, first, ASYMMETRY)
        for k in range(count):
            short_loop()
            contact.columns[k] = own.columns[row * own.width + k]
        if count < 0:
            count = read_columns(own, row, row + 1 if graph.stop[row] > 0 else stop, contact)
        rows = read_values(own, row, stop, count, graph.count[row] >= 0, contact)
        if rows and is_dense:
            _add_to_island(contact, count, rows, graph.local, H, stride)
        elif rows:
            _add_to_slots(bodies, contact, count, rows, graph, sums, work.slots)
        row = graph.next_contact[row]

    if is_dense:
        dense.factor(island, H, graph.local, work)
    start, slots = numbers(bodies.lower.start, 0), numbers(bodies.lower.slots, 0)
    for k in range(0 if is_dense else size):
        short_loop()
        island.diagonal[dofs[k]] = sums[slots[start[dofs[k] + 1] - 1]]


@inline
def _copy_inertia(
    bodies: Bodies, graph: _Graph, size: int, M: Span, H: Span, stride: int, sums: Span
) -> None:
    """To a dense island's H; or if that has no `stride`, to the `sums` in M's slots."""
    start, dofs = numbers(bodies.lower.start, 0), graph.dofs
    columns, slots = numbers(bodies.lower.columns, 0), numbers(bodies.lower.slots, 0)
    if not stride and graph.is_packed and dofs[size - 1] - dofs[0] == size - 1:
        source, target = numbers(M, start[dofs[0]]), numbers(sums, start[dofs[0]])
        for e in range(start[dofs[0] + size] - start[dofs[0]]):
            target[e] = source[e]
        return
    for e in range(stride * stride):
        H[e] = 0
    for k in range(size):
        for e in range(start[dofs[k]], start[dofs[k] + 1]):
            short_loop()
            if stride:
                H[k * stride + graph.local[columns[e]]] = M[slots[e]]
            else:
                sums[slots[e]] = M[slots[e]]


@inline
def _end_of_run(places: Span, left: int, count: int) -> int:
    """Of up to four places that follow one another. They rise, so their ends show it."""
    stop = min(left + 4, count)
    while places[stop - 1] - places[left] != stop - 1 - left:
        short_loop()
        stop -= 1
    return stop


@inline
def _add_to_island(
    contact: Contact, count: int, rows: int, local: Span, H: Span, stride: int
) -> None:
    """Add a contact's term tile by tile. What lands above the diagonal is never read."""
    places, left = contact.place, index(0)
    for k in range(count):
        short_loop()
        places[k] = local[contact.columns[k]]
    while left < count:
        stop, corner = _end_of_run(places, left, count), numbers(H, places[left])
        for top in range(left, count, 4):
            tile = sum_tile(contact, top, left, rows)
            for a in range(4):
                if top + a < count:
                    target = vectors(corner, places[top + a] * stride, QUAD)
                    target[0] = target[0] + keep(tile[a], 0, stop - left)
        left = stop


@inline
def _add_to_slots(
    bodies: Bodies, contact: Contact, count: int, rows: int, graph: _Graph, sums: Span, end: int
) -> None:
    """The same in M's pattern. Vectors add zeros to the slots that follow, up to the `end`."""
    columns, places, left = contact.columns, contact.place, index(0)
    start, slots = numbers(bodies.lower.start, 0), numbers(bodies.lower.slots, 0)
    find_in_row(bodies, columns[count - 1], columns, count, places)
    is_nested = numbers(bodies.is_nested, columns[count - 1])[0] != 0
    found = places if is_nested else graph.local
    while left < count:
        stop = _end_of_run(places, left, count)
        for top in range(left, count, 4):
            tile, last = sum_tile(contact, top, left, rows), min(top + 4, count) - 1
            if is_nested and graph.is_packed and start[columns[last]] + places[left] + 4 <= end:
                for a in range(4):
                    if top + a < count:
                        target = vectors(sums, start[columns[top + a]] + places[left], QUAD)
                        target[0] = target[0] + keep(tile[a], 0, min(stop, top + a + 1) - left)
                continue
            for a in range(4):
                vectors(contact.tile, 0, QUAD)[a] = tile[a]
            for a in range(top, last + 1):
                if not is_nested:
                    find_in_row(bodies, columns[a], columns, min(stop, a + 1), found)
                for b in range(left, min(stop, a + 1)):
                    short_loop()
                    term = contact.tile[4 * (a - top) + b - left]
                    sums[slots[start[columns[a]] + found[b]]] += term
        left = stop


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
) -> None:
    """A worker owns whole worlds of both masks, and their dense islands' rows of x."""
    dofs, block_of = own_row(cells, worker), numbers(bodies.block_of_row, 0)
    first_row, by_block = numbers(bodies.first_row, 0), len(work.where) > work.worlds
    world, end = first_piece(pieces, worker)
    while world < end:
        chosen, fitting = own_row(factor.chosen, world), own_row(factor.fitting, world)
        first, is_dense = own_row(factor.first, world), own_row(factor.is_dense, world)
        is_chosen = not by_block and not skips_world(work, world)
        for block in range(work.blocks):
            chosen[block], fitting[block] = is_chosen, 0
        for block in range(work.blocks if by_block else 0):
            if numbers(work.where, world * work.blocks)[block]:
                dof = first[first_row[block]]
                chosen[block if dof < 0 else block_of[dof]] = 1
        for block in range(work.blocks):
            dof = first_row[block]
            if first[dof] < 0 or not chosen[block_of[first[dof]]]:
                continue
            chosen[block], fitting[block] = 1, not is_dense[dof]
            if first[dof] == dof and is_dense[dof]:
                size = 0
                while dof >= 0:
                    short_loop()
                    dofs[size], dof, size = dof, own_row(factor.following, world)[dof], size + 1
                island = _open_island(factor, world, size, dofs)
                if work.worlds > 1:
                    dense.prefetch_factor(island)
                for column in range(work.columns):
                    dense.solve(island, column, own_row(room, worker), work)
        world, end = rest_or_next(pieces, world + 1, end)
