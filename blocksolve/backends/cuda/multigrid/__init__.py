"""One GPU's `Multigrid` kernels. See cycle.cu, scaling.cu and coarsening.cu."""

from collections.abc import Callable
from typing import Any

import numpy as np

from blocksolve.analysis.storage.conversion import Product
from blocksolve.backends.cuda.iterative.products import as_matrix, lane_bits
from blocksolve.backends.cuda.runtime.block_rows import C_INTEGERS
from blocksolve.backends.cuda.runtime.device import Device
from blocksolve.backends.cuda.runtime.launch import (
    C_TYPES,
    WARP,
    cover,
    cover_matvec,
    in_both_types,
    instance,
)
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.iterative import Matvec
from blocksolve.backends.protocols.multigrid import (
    Aggregates,
    Blocks,
    Exact,
    Sum,
    Transfer,
)

_FLOAT32 = np.dtype(np.float32)
_STORED = {_FLOAT32: "float", **C_INTEGERS}

CYCLE, SCALING, COARSENING = (f"multigrid/{name}.cu" for name in ("cycle", "scaling", "coarsening"))
INSTANCES: dict[str, tuple[str, ...]] = {
    CYCLE: (
        *(f"combine<{stored}>" for stored in _STORED.values()),
        *in_both_types("transform", "double"),
        "transform<double, float>",
    ),
    SCALING: (
        *in_both_types("load"),
        *(f"quantize<{integer}>" for integer in C_INTEGERS.values()),
        *("factor_diagonal", "scale_blocks", "measure", "advance", "weigh", "report"),
    ),
    COARSENING: ("orthogonalize", "smooth", "galerkin"),
}


class CudaMultigrid:
    def __init__(self, device: Device) -> None:
        self._device = device

    def combine(self, M: Blocks, weights: Array | None, terms: Sum, matvec: Matvec) -> None:
        rows, blocks = M.start.size - 1, M.columns.size
        bits = lane_bits(blocks // (rows * M.height)) if matvec.columns == 1 else 0
        kernel = self._device.kernel(CYCLE, f"combine<{_STORED[M.values.dtype]}>")
        grid = cover_matvec(self._device, matvec, matvec.y.size << bits)
        across = matvec.x.size // (matvec.worlds * matvec.columns)
        kernel(*grid, M, rows, across, weights, terms, bits, matvec)

    def transform(self, inverse: Array, weights: Array | None, matvec: Matvec) -> None:
        x, y, worlds, columns, gate, _ = matvec
        name, (_, nodes, size, _) = instance("transform", x.dtype, C_TYPES[y.dtype]), inverse.shape
        self._run(CYCLE, name, y.size, inverse, nodes, size, weights, x, y, worlds, columns, gate)

    def load(self, rows: Product, values: Array, A: Exact) -> None:
        source, name = as_matrix(rows, values, A.worlds), instance("load", values.dtype)
        self._run(SCALING, name, A.worlds * A.nodes * A.size, source, A)

    def factor_diagonal(self, A: Exact, *arguments: Any) -> None:
        self._run(SCALING, "factor_diagonal", A.worlds * A.nodes, A, *arguments)

    def scale(self, A: Exact, *arguments: Any) -> None:
        self._run(SCALING, "scale_blocks", A.worlds * A.columns.size, A, *arguments)

    def quantize(self, rounded: Array, integers: Array) -> None:
        name, largest = f"quantize<{C_INTEGERS[integers.dtype]}>", np.iinfo(integers.dtype).max
        self._run(SCALING, name, rounded.size, rounded, rounded.size, float(largest), integers)

    def lanczos(self, step: int, v: Array, image: Array, last: Array, sums: Array) -> None:
        worlds, steps, _, chunks = sums.shape
        shared = worlds * chunks * WARP, step, v, image, v.size // worlds, worlds, chunks, sums
        if step >= 0:
            self._run(SCALING, "measure", *shared)
        if step < steps - 1:
            self._run(SCALING, "advance", *shared, last)

    def weigh(self, sums: Array, weights: Array) -> None:
        self._run(
            SCALING, "weigh", weights.size * WARP, sums, weights.size, sums.shape[-1], weights
        )

    def coarsener(
        self, A: Exact, aggregates: Aggregates, transfer: Transfer, weights: Array, coarse: Exact
    ) -> Callable[[], None]:
        def run() -> None:
            worlds, blocks = A.worlds, transfer.place.size
            self._run(
                COARSENING, "orthogonalize", worlds * coarse.nodes, A, aggregates, coarse.nodes
            )
            shared = transfer, weights
            self._run(
                COARSENING, "smooth", worlds * blocks * A.size, A, aggregates, coarse.nodes, *shared
            )
            columns = worlds * coarse.columns.size * coarse.size
            self._run(COARSENING, "galerkin", columns, A, coarse, *shared)

        return run

    def report(self, status: Array, lowest: Array, blame: int) -> None:
        self._run(SCALING, "report", status.size, status, status.size, lowest, blame)

    def _run(self, file: str, name: str, threads: int, *arguments: Any) -> None:
        self._device.kernel(file, name)(*cover(threads), *arguments)
