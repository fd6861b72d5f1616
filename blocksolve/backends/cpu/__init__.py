"""The CPU back end: Numba kernels on explicit vectors, under a thread pool of our own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from blocksolve._memory import allocate, free_bytes
from blocksolve.analysis.groups import Diagonals, Trees, Triangles
from blocksolve.analysis.supernodes import Panels
from blocksolve.backends.cpu import checks, condition, host, products, schur
from blocksolve.backends.cpu.assembly import CpuAssembly
from blocksolve.backends.cpu.diagonal import DiagonalPart
from blocksolve.backends.cpu.groups import GroupsPart
from blocksolve.backends.cpu.iterative import CpuIterative
from blocksolve.backends.cpu.refining import CpuRefining
from blocksolve.backends.cpu.sequence import Sequence, bind
from blocksolve.backends.cpu.supernodal import SupernodalPart
from blocksolve.backends.cpu.work import NO_LEDGER, as_work
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocol import (
    Array,
    Backend,
    DType,
    Failures,
    Ledger,
    Part,
    Profile,
    Run,
    Sizes,
    Stages,
    Step,
    Summary,
    Tables,
)


@dataclass(frozen=True)
class CpuBackend:
    """See `Backend`. A factor is laid out for registers of `vector_bytes`, but runs on any CPU."""

    vector_bytes: int
    name = "cpu"
    iterative = CpuIterative()
    assembly = CpuAssembly()
    refining = CpuRefining()

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return allocate(shape, dtype)

    def is_ready(self, array: Array, dtype: DType) -> bool:
        if not isinstance(array, np.ndarray) or array.dtype != dtype:
            return False
        flags = array.flags
        return flags.c_contiguous and flags.aligned

    def copy(self, target: Array, source: Array) -> None:
        with np.errstate(all="ignore"):  # what overflows a float32 is reported as an infinity
            np.copyto(target, source, casting="unsafe")

    def clear(self, array: Array) -> None:
        array.fill(0)

    def upload(self, tables: Tables) -> Tables:
        return tables

    def overlap(self, a: Array, b: Array) -> bool:
        return np.may_share_memory(a, b)

    def address(self, array: Array) -> int:
        return array.ctypes.data

    def is_recording(self) -> bool:
        return False

    def require_host_access(self, action: str, remedy: str) -> None:
        """The CPU never records."""

    free_bytes = staticmethod(free_bytes)
    gather = staticmethod(products.gather)
    spread = staticmethod(schur.spread)
    gram = staticmethod(schur.gram)

    def scale(self, alpha: float, values: Array, out: Array) -> None:
        np.multiply(values, alpha, out=out)

    def diagonal(self, tables: Diagonals, sizes: Sizes, memo: Memo) -> Part:
        return DiagonalPart(tables, sizes, memo, self._width(sizes))

    def dense(self, tables: Triangles | Trees, sizes: Sizes, memo: Memo) -> Part:
        return GroupsPart(tables, sizes, memo, self._width(sizes))

    tree = dense

    def supernodal(self, tables: Panels, sizes: Sizes, memo: Memo, old: Part | None) -> Part:
        return SupernodalPart(tables, sizes, memo, self._width(sizes), old)

    def sequence(
        self, stages: Stages, sizes: Sizes, failures: Failures, ledger: Ledger | None
    ) -> Run:
        mirrors, parts, perm, status = stages
        work = as_work(Step(None, failures, None, None, 0, ledger), sizes)
        ordered: list[Any] = list(parts)
        if mirrors is not None:
            if parts and all(part.adopt_mirrors(mirrors.lower.mirrors) for part in ordered):
                work = work._replace(suspects=np.zeros(sizes.worlds, np.uint8))
            ordered.append(checks.MirrorCheck(mirrors, sizes))
        if status is not None:
            _, _, records, _, floored, failure = ledger or NO_LEDGER
            ordered.append(checks.Settlement(perm, status, records, floored, failure))
        return Sequence(ordered, work)

    def profiler(self, parts: list[Any], out: Profile) -> Callable[[], object]:
        return bind([task for part in parts for task in part.profile()], out)

    def summarize(self, profile: Profile, sizes: Sizes, summary: Summary) -> None:
        condition.summarize(profile.pivots, profile.weights, *summary)

    def start_probe(self, diagonal: Array, sizes: Sizes, x: Array) -> None:
        condition.start_probe(diagonal, x)

    def advance_probe(self, diagonal: Array, sizes: Sizes, x: Array, growth: Array) -> None:
        condition.advance_probe(diagonal, x, growth)

    def _width(self, sizes: Sizes) -> int:
        return self.vector_bytes // sizes.dtype.itemsize


CPU: Backend = CpuBackend(host.vector_bytes())
