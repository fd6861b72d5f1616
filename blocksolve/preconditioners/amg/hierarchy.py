"""The levels of a multigrid preconditioner: how they are computed, and the cycle through them.

`backends/protocols/multigrid.py` has the notation.
"""

import copy
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from blocksolve.analysis.indexing import MAX_INDEX, Indices
from blocksolve.analysis.pattern import Pattern
from blocksolve.analysis.storage.conversion import Product
from blocksolve.backends import to_host, transfer
from blocksolve.backends.protocols.arrays import Array, DType
from blocksolve.backends.protocols.direct import NO_FAILURE
from blocksolve.backends.protocols.iterative import Matvec
from blocksolve.backends.protocols.multigrid import (
    LANCZOS_STEPS,
    LARGEST_BLOCK,
    Aggregates,
    Blocks,
    Exact,
    Modes,
    Sum,
    Transfer,
)
from blocksolve.direct.factor import Factor, Plan, find_plan
from blocksolve.direct.inverse import as_operator
from blocksolve.direct.options import Options
from blocksolve.direct.plan import check_request
from blocksolve.matrix.input.arrays import FLOAT32, FLOAT64
from blocksolve.matrix.input.staging import Buffers
from blocksolve.preconditioners.amg.aggregation import Coarsening, coarsen, members_of
from blocksolve.preconditioners.amg.graphs import (
    Graph,
    find_mirrors,
    graph_of,
    node_graph,
    transpose,
)

# A level of at most so many rows is factored. So is a coarse one of up to MOST_FACTORED rows, if
# its factor has under FACTOR_SHARE of the matrix's entries: a cycle gains little from more levels.
ALWAYS_FACTORED, MOST_FACTORED, FACTOR_SHARE = 300, 3000, 0.8
# What a coarse level's diagonal gains, in the finer level's scale. It makes a singular matrix's
# levels regular, and keeps the cycle from magnifying float32's rounding of a null vector.
COARSE_SHIFT = 1e-11
# At least this many ε of the matrix's type, since its own rounding may have made it indefinite.
SHIFT_EPSILONS = 8
# Lanczos sums over at most so many chunks, each of at least so many rows.
MOST_CHUNKS, CHUNK_ROWS = 512, 512
# Chebyshev's polynomials of degree 1 and 2 damp the eigenvalues of w Â from these up to 1.
LOWEST_DAMPED = {1: 0.15, 2: 0.1}


class LevelSize(NamedTuple):
    """Of one world."""

    rows: int
    entries: int


class _Work(NamedTuple):
    """What only the computing of a level needs."""

    A: Exact
    modes: Array  # in the variables of Â; None if the level is factored
    sums: Array  # for Lanczos, as are the next two
    image: Array
    spare: Array


class _Step(NamedTuple):
    """What computes the next level, and where that then has its matrix and its modes."""

    run: Callable[[], None]
    values: Array
    modes: Modes


class Level:
    """One matrix, and the way to the next. The last has a factor, unless it is block diagonal."""

    coarsening: Coarsening | None = None
    factor: Factor | None = None
    work: _Work | None = None
    step: _Step | None = None

    def __init__(
        self, graph: Graph, size: int, plan: Plan | None, options: Options, integer: DType | None
    ) -> None:
        self.graph, self.size, self.plan = graph, size, plan
        self.rows, self.entries = graph.rows * size, len(graph.columns) * size**2
        if self.entries > MAX_INDEX:
            raise ValueError(f"a multigrid level needs {self.entries:,} entries; the limit is 2³¹")
        self._backend, self._worlds = options.backend, options.worlds
        self._tables, self._vectors = self._backend.upload(graph), Buffers(self._backend)
        self._inverse = self._empty(graph.rows, size, size)
        self._weights = self._backend.upload(np.ones(self._worlds))
        self._degree = min(size, 2)
        self.contents = [self._inverse, self._weights]  # all that a copy needs, but the factor
        if plan is None:
            self.matrix = self._rough = self._blocks(self._tables, size, size, FLOAT32)
            if integer is not None and self._degree > 1:  # or else each product is a residual
                self._rough = self._blocks(self._tables, size, size, integer)

    def add_coarsening(self, coarsening: Coarsening, count: int) -> None:
        upload, self.coarsening = self._backend.upload, coarsening
        self._prolongator = self._blocks(upload(coarsening.prolongator), self.size, count, FLOAT32)
        self._restrictor = self._blocks(upload(coarsening.restrictor), count, self.size, FLOAT32)

    def open_work(self, mirror: Indices, count: int) -> _Work:
        values = self._empty(len(self.graph.columns), self.size, self.size)
        sizes = self.size, self.graph.rows, self._worlds
        A = Exact(*self._tables, self._backend.upload(mirror), values, *sizes)
        chunks = min(-(-self.rows // CHUNK_ROWS), MOST_CHUNKS)
        modes = self._empty(self.rows, count) if self.plan is None else None
        vectors = self._empty(self.rows, 1), self._empty(self.rows, 1)
        self.work = _Work(A, modes, self._empty(LANCZOS_STEPS, 2, chunks), *vectors)
        return self.work

    def open_step(self, place: Indices, coarse: "Level") -> None:
        assert self.work
        assert self.coarsening
        backend, count, of_node = self._backend, coarse.size, self.coarsening.of_node
        target = coarse.open_work(find_mirrors(coarse.graph), count).A
        tables = backend.upload((of_node, *members_of(of_node, coarse.graph.rows)))
        relaxed, triangles = self._empty(self.rows, count), self._empty(coarse.rows, count)
        backend.clear(relaxed)
        modes = self.work.modes, relaxed, triangles, self._empty(coarse.rows, count), count
        moves = self._prolongator, self._restrictor, backend.upload(place), self.coarsening.widest
        run = backend.multigrid.coarsener(
            self.work.A, Aggregates(*tables, *modes), Transfer(*moves), self._weights, target
        )
        self.step = _Step(run, target.values, Modes(triangles, coarse.rows * count, count, False))

    def scale(
        self, source: Array, modes: Modes, shifts: tuple[float, float], lowest: Array, blame: int
    ) -> None:
        """Compute Â, and factor it if this is the last level."""
        assert self.work
        kernels, (A, scaled, *_), inverse = self._backend.multigrid, self.work, self._inverse
        given = A._replace(values=source)
        kernels.factor_diagonal(given, shifts[0], inverse, modes, scaled, lowest, blame)
        if self.plan is None:
            return kernels.scale(A, source, inverse, 1.0, lowest, blame, self.matrix.values)
        kernels.scale(A, source, inverse, 1 + shifts[1], lowest, blame, None)
        values = A.values.reshape(self._worlds, -1)
        if self.factor is None:
            device = self._backend.name
            self.factor = self.plan.factor(values, assume_a="pos", device=device, errors="status")
        else:
            self.factor.refactor(values)
        kernels.report(self.factor.status, lowest, blame)

    def prepare_smoother(self) -> None:
        assert self.work
        kernels, v = self._backend.multigrid, self._vector("b", 1)
        _, _, sums, image, last = self.work
        for step in range(-1, LANCZOS_STEPS):
            if step >= 0:
                kernels.combine(self.matrix, None, Sum(1.0), Matvec(v, image, self._worlds, 1))
            kernels.lanczos(step, v, image, last, sums)
            v, last = last, v
        kernels.weigh(sums, self._weights)
        if self._rough is not self.matrix:
            kernels.quantize(self.matrix.values, self._rough.values)

    def cycle(self, matvec: Matvec, coarser: list["Level"]) -> None:
        """y ← the V-cycle from this level down, applied to x. They may be one array.

        Until the last step, a y in float64 holds the residuals.
        """
        kernels, systems = self._backend.multigrid, matvec[2:5]
        b = self._vector("b", matvec.columns)
        r = matvec.y if matvec.y.dtype == FLOAT64 else self._vector("r", matvec.columns)

        def add(M: Blocks, source: Array, target: Array, *terms: Any) -> None:
            weights = self._weights if M is self.matrix or M is self._rough else None
            kernels.combine(M, weights, Sum(*terms), Matvec(source, target, *systems))

        def restrict() -> Array:
            """The coarse solution for the residual in `r`."""
            coarse = coarser[0]._vector("r", matvec.columns)
            add(self._restrictor, r, coarse, 1.0)
            coarser[0].cycle(Matvec(coarse, coarse, *systems), coarser[1:])
            return coarse

        kernels.transform(self._inverse, None, Matvec(matvec.x, b, *systems))
        constant, linear = _chebyshev(self._degree)
        x = b
        if not coarser:
            if self.factor is not None:
                as_operator(self.factor)[0](Matvec(b, b, *systems))
        elif self._degree == 1:  # the first step, x = constant · b, needs no pass of its own
            add(self.matrix, b, r, -constant, b)
            add(self._prolongator, restrict(), r, 1.0, b, constant)
            add(self.matrix, r, x, -constant, b, constant, r)
        else:
            x, linear = self._vector("x", matvec.columns), linear / _unit(self._rough.values.dtype)
            add(self._rough, b, x, linear, b, constant)
            add(self.matrix, x, r, -1.0, b)
            add(self._prolongator, restrict(), x, 1.0, x)
            add(self.matrix, x, r, -1.0, b)
            add(self._rough, r, x, linear, r, constant, x)
        kernels.transform(self._inverse, self._weights, Matvec(x, matvec.y, *systems))

    def _vector(self, role: str, columns: int) -> Array:
        return self._vectors.get(role, (self._worlds, self.rows, columns), FLOAT64)

    def _empty(self, *shape: int) -> Array:
        return self._backend.empty((self._worlds, *shape), FLOAT64)

    def _blocks(self, tables: Graph, height: int, width: int, dtype: DType) -> Blocks:
        length = self._worlds * tables.columns.size * height * width
        values = self._backend.empty((length + LARGEST_BLOCK,), dtype)
        self._backend.clear(values[length:])
        self.contents.append(values)
        return Blocks(*tables, values, height, width)


@functools.cache
def _chebyshev(degree: int) -> tuple[float, float]:
    """The smoother's two coefficients, as a polynomial in w Â."""
    low = LOWEST_DAMPED[degree]
    angles = (math.pi * (k + 0.5) / degree for k in range(degree))
    steps = [2 / (1 + low + (1 - low) * math.cos(angle)) for angle in angles]
    return sum(steps), -math.prod(steps) * (degree - 1)


@functools.cache
def _unit(dtype: DType) -> int:
    """What a 1 is stored as."""
    return np.iinfo(dtype).max if dtype.kind == "i" else 1


class Hierarchy:
    """The levels for one pattern. The first `compute` chooses them."""

    def __init__(
        self, pattern: Pattern, size: int, count: int, integer: DType | None, options: Options
    ) -> None:
        self._pattern, self._size, self._count = pattern, size, count
        self._integer, self._options = integer, options
        self._scalar_rows: Product | None = None
        self.levels: list[Level] = []

    def compute(self, values: Array, modes: Modes, lowest: Array) -> None:
        """`values` are ready for the back end. Failures are reported in `lowest`."""
        is_first, levels = not self.levels, self.levels or []
        if is_first or levels[-1].work is None:
            self._open_work(levels)
        source, rounding = self._load(levels[0], values), SHIFT_EPSILONS * self._options.epsilon
        shift, blame, reference = 0.0, 0, None
        for level in levels:  # the first time, they grow
            level.scale(source, modes, (shift, rounding), lowest, blame)
            if is_first and level.plan is None:
                if reference is None:
                    reference = int(np.argmax(to_host(lowest) == NO_FAILURE))
                self._extend(levels, reference)
            if level.step is not None:
                level.prepare_smoother()
                level.step.run()
                _, source, modes = level.step
                shift, blame = max(COARSE_SHIFT, rounding), levels[0].rows - 1
        self.levels = levels

    def close_work(self) -> None:
        """Free what only `compute` needs, until it is called again."""
        for level in reversed(self.levels):
            level.work = level.step = None
        self._scalar_rows = None

    def cycle(self, matvec: Matvec) -> None:
        self.levels[0].cycle(matvec, self.levels[1:])

    def dump(self) -> list[tuple[Any, ...]]:
        """A copy of the levels, on the host."""
        return [
            (level.graph, level.coarsening, copy.copy(level.factor), _on_host(level.contents))
            for level in self.levels
        ]

    def load(self, dumped: list[tuple[Any, ...]]) -> None:
        for graph, coarsening, factor, contents in dumped:
            size, plan = self._count if self.levels else self._size, factor and factor.plan
            level = Level(graph_of(*graph), size, plan, self._options, self._integer)
            if coarsening is not None:
                level.add_coarsening(coarsening, self._count)
            for array, saved in zip(level.contents, contents, strict=True):
                transfer(array, saved)
            level.factor = factor
            self.levels.append(level)

    def _open_work(self, levels: list[Level]) -> None:
        """With no levels, this makes the finest."""
        graph, mirror, rows = node_graph(self._pattern, self._size)
        self._scalar_rows = rows and self._options.backend.upload(rows)
        if not levels:
            levels.append(self._new_level(graph, self._size, 0))
        levels[0].open_work(mirror, self._count)
        for level, coarse in itertools.pairwise(levels):
            assert level.coarsening
            level.open_step(transpose(level.coarsening.prolongator, coarse.graph.rows)[1], coarse)

    def _load(self, level: Level, values: Array) -> Array:
        """The finest level's blocks in float64, with no copy where that can be."""
        assert level.work
        A, backend = level.work.A, self._options.backend
        if self._scalar_rows is not None:
            backend.multigrid.load(self._scalar_rows, values, A)
        elif values.dtype == FLOAT64:
            return values
        else:
            backend.copy(A.values, values.reshape(A.values.shape))
        return A.values

    def _extend(self, levels: list[Level], reference: int) -> None:
        """Add a level, by the values that the reference has on the last."""
        level = levels[-1]
        assert level.work
        blocks = to_host(level.matrix.values[reference * level.entries :][: level.entries])
        modes = to_host(level.work.modes[reference]).reshape(-1, level.size, self._count)
        if found := coarsen(level.graph, blocks, modes):
            coarsening, place = found
            level.add_coarsening(coarsening, self._count)
            levels.append(self._new_level(coarsening.coarse, self._count, levels[0].entries))
            level.open_step(place, levels[-1])

    def _new_level(self, graph: Graph, size: int, finest_entries: int) -> Level:
        rows, plan, budget = graph.rows * size, None, FACTOR_SHARE * finest_entries
        may_fit = rows <= MOST_FACTORED and len(graph.columns) * size**2 < 2 * budget
        if rows <= ALWAYS_FACTORED or may_fit:
            tables = graph.start.tobytes(), graph.columns.tobytes(), (size, size)
            pattern = Pattern("bsr" if size > 1 else "csr", (rows, rows), *tables)
            plan = find_plan(check_request(pattern, "amd", "auto"))
            if rows > ALWAYS_FACTORED and plan.nnz > budget:
                plan = None
        return Level(graph, size, plan, self._options, self._integer)


def _on_host(arrays: list[Array]) -> list[np.ndarray]:
    return [np.array(to_host(array)) for array in arrays]
