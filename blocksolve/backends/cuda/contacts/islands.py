"""Each world's islands: two launches to factor them, and one to solve. See islands.cu."""

from typing import NamedTuple

import numpy as np

from blocksolve.analysis.symbolic.islands import Bodies
from blocksolve.backends.cuda.contacts.rows import flatten
from blocksolve.backends.cuda.direct.work import as_work
from blocksolve.backends.cuda.runtime.arguments import Struct
from blocksolve.backends.cuda.runtime.device import Device
from blocksolve.backends.cuda.runtime.kernel import Kernel
from blocksolve.backends.cuda.runtime.launch import WARP, in_both_types, instance, whole_warps
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.assembly import Contacts
from blocksolve.backends.protocols.contacts import IslandFactor
from blocksolve.backends.protocols.direct import Call, Sizes

WORLD_THREADS, ISLAND_THREADS, GROUP_ROWS = 256, 128, 4  # as in islands.cu and terms.cuh
# The largest island that is factored in shared memory: two humanoids, in 8 KB of float32. Every
# thread block reserves as much, so more would leave fewer of them on a multiprocessor.
SHARED_ROWS = 64

FILE = "contacts/islands.cu"
INSTANCES: dict[str, tuple[str, ...]] = {
    FILE: (
        *in_both_types("find_islands"),
        *in_both_types("choose_islands"),
        *in_both_types("factor_islands"),
        *in_both_types("solve_islands"),
    )
}


class _Graph(NamedTuple):
    """The struct in islands.cu."""

    root: Array
    leaves: Array
    is_chosen: Array
    size: Array
    offset: Array
    local: Array
    stamp: Array
    dofs: Array
    columns: Array
    staged: Array
    island: Array
    group_rows: int


class CudaIslander:
    """See `Islander`. It allocates at first, and when it meets more rows or larger cones."""

    def __init__(self, device: Device, bodies: Bodies, sizes: Sizes) -> None:
        self._device, self._bodies, self._sizes = device, Struct(bodies), sizes
        self._arrays: dict[str, list[Array]] = {}

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for arrays in self._arrays.values() for array in arrays)

    def find(self, contacts: Contacts, out: Array) -> None:
        blocks = self._sizes.blocks
        arguments = flatten(contacts), self._bodies, blocks, self._room("root", blocks), out
        self._kernel("find_islands")(len(out), self._world_threads(contacts), *arguments)

    def factor(self, contacts: Contacts, factor: IslandFactor, call: Call) -> None:
        sizes, work = self._sizes, as_work(call, self._sizes)
        tables = flatten(contacts), self._bodies, self._graph(contacts), factor
        self._kernel("choose_islands")(sizes.worlds, self._world_threads(contacts), *tables, work)
        rows = min(factor.capacity, SHARED_ROWS)
        self._kernel("factor_islands")(
            sizes.worlds * sizes.blocks,
            min(whole_warps(factor.capacity), ISLAND_THREADS),
            *tables,
            factor.rows.shape[2],
            rows,
            work,
            shared_bytes=rows * (rows + 1) // 2 * sizes.dtype.itemsize,
        )
        self._kernel("solve_islands")  # now, so that the first solve can be captured

    def solve(self, factor: IslandFactor, call: Call) -> None:
        sizes = self._sizes
        grid = -(-sizes.worlds * sizes.blocks * WARP // ISLAND_THREADS)
        workspace = self._room("staged", sizes.n, sizes.dtype.type)
        arguments = self._bodies, factor, factor.rows.shape[2], workspace, as_work(call, sizes)
        self._kernel("solve_islands")(grid, ISLAND_THREADS, *arguments)

    def _kernel(self, name: str) -> Kernel:
        return self._device.kernel(FILE, instance(name, self._sizes.dtype))

    def _world_threads(self, contacts: Contacts) -> int:
        return min(whole_warps(max(contacts.rows // contacts.cone, contacts.n)), WORLD_THREADS)

    def _graph(self, contacts: Contacts) -> _Graph:
        sizes, rows = self._sizes, contacts.cone if contacts.cone > 1 else GROUP_ROWS
        by_block = (self._room(name, sizes.blocks) for name in _Graph._fields[:5])
        by_dof = (self._room(name, sizes.n) for name in _Graph._fields[5:9])
        staged = self._room("staged", 2 * rows * sizes.n, sizes.dtype.type)
        island = self._room("island", contacts.rows // contacts.cone)
        return _Graph._make([*by_block, *by_dof, staged, island, rows])

    def _room(self, name: str, count: int, dtype: type = np.int32) -> Array:
        """At least `count` numbers for each world. Older arrays stay, as a graph may use them."""
        arrays = self._arrays.setdefault(name, [])
        if not arrays or arrays[-1].shape[1] < count:
            count = max(count, 2 * arrays[-1].shape[1]) if arrays else count
            arrays.append(self._device.empty((self._sizes.worlds, count), dtype))
        return arrays[-1]
