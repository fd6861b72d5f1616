"""The CPU back end: Numba kernels on explicit vectors, under a thread pool of our own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from blocksolve._runtime.memory import allocate, free_bytes
from blocksolve.analysis.symbolic.groups import Diagonals, Squares, TreePairs, Trees, Triangles
from blocksolve.analysis.symbolic.supernodes import Panels
from blocksolve.backends.cpu import host
from blocksolve.backends.cpu.assembly import CpuAssembly
from blocksolve.backends.cpu.contacts import CpuContacting
from blocksolve.backends.cpu.contacts.spread import spread_contacts
from blocksolve.backends.cpu.direct import checks, condition, schur
from blocksolve.backends.cpu.direct.diagonal import DiagonalPart
from blocksolve.backends.cpu.direct.packed.part import (
    GroupsPart,
    definite_part,
    squares_part,
    symmetric_squares_part,
    tree_pairs_part,
)
from blocksolve.backends.cpu.direct.refining import CpuRefining
from blocksolve.backends.cpu.direct.sequence import Sequence
from blocksolve.backends.cpu.direct.supernodal.part import SupernodalPart
from blocksolve.backends.cpu.direct.work import NO_BLOCK_STATUS, as_work
from blocksolve.backends.cpu.iterative import CpuIterative, products
from blocksolve.backends.cpu.multigrid import CpuMultigrid
from blocksolve.backends.cpu.runtime.frames import Frame
from blocksolve.backends.cpu.runtime.recording import record_clear, record_copy
from blocksolve.backends.cpu.runtime.scheduler import TaskList, new_board
from blocksolve.backends.cpu.runtime.threads import RECORDING
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.arrays import Array, DType, Tables
from blocksolve.backends.protocols.backend import Backend
from blocksolve.backends.protocols.direct import (
    BlockStatus,
    Call,
    Failures,
    Part,
    Profile,
    Run,
    Sizes,
    Stages,
    Summary,
)
from blocksolve.backends.protocols.iterative import Space


@dataclass(frozen=True)
class CpuBackend:
    """See `Backend`. A factor is laid out for registers of `vector_bytes`, but runs on any CPU."""

    vector_bytes: int
    name = "cpu"
    iterative = CpuIterative()
    multigrid = CpuMultigrid()
    assembly = CpuAssembly()
    refining = CpuRefining()
    contacting = CpuContacting()

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return allocate(shape, dtype)

    def is_ready(self, array: Array, dtype: DType) -> bool:
        if not isinstance(array, np.ndarray) or array.dtype != dtype:
            return False
        flags = array.flags
        return flags.c_contiguous and flags.aligned

    def copy(self, target: Array, source: Array) -> None:
        if self.is_recording():
            return record_copy(target, source)
        with np.errstate(all="ignore"):  # what overflows a float32 is reported as an infinity
            np.copyto(target, source, casting="unsafe")

    def clear(self, array: Array) -> None:
        if self.is_recording():
            return record_clear(array)
        array.fill(0)

    def upload(self, tables: Tables) -> Tables:
        return tables

    def overlap(self, a: Array, b: Array) -> bool:
        return np.may_share_memory(a, b)

    def address(self, array: Array) -> int:
        return array.ctypes.data

    def fuser(self, space: Space) -> None:
        return None

    def is_recording(self) -> bool:
        return RECORDING.get() is not None

    def require_host_access(self, action: str, remedy: str) -> None:
        if self.is_recording():
            raise ValueError(f"a native handle cannot {action}; call refactor from Python first")

    free_bytes = staticmethod(free_bytes)
    gather = staticmethod(products.gather)
    spread = staticmethod(schur.spread)
    spread_contacts = staticmethod(spread_contacts)
    gram = staticmethod(schur.gram)

    def scale(self, alpha: float, values: Array, out: Array) -> None:
        np.multiply(values, alpha, out=out)

    def diagonal(self, tables: Diagonals, sizes: Sizes, memo: Memo) -> Part:
        return DiagonalPart(tables, sizes, memo, self._width(sizes))

    def dense(self, tables: Triangles | Trees, sizes: Sizes, memo: Memo) -> Part:
        return definite_part(tables, sizes, memo, self._width(sizes))

    tree = dense

    def supernodal(self, tables: Panels, sizes: Sizes, memo: Memo, old: Part | None) -> Part:
        return SupernodalPart(tables, sizes, memo, self._width(sizes), old)

    def squares(self, tables: Squares, sizes: Sizes, memo: Memo, doubts: Array | None) -> Part:
        return squares_part(tables, sizes, memo, self._width(sizes), doubts)

    def tree_pairs(self, tables: TreePairs, sizes: Sizes, memo: Memo, doubts: Array | None) -> Part:
        return tree_pairs_part(tables, sizes, memo, self._width(sizes), doubts)

    def symmetric_squares(self, tables: Squares, sizes: Sizes, memo: Memo) -> Part:
        return symmetric_squares_part(tables, sizes, memo, self._width(sizes))

    def stop_keeping(self, part: Part) -> None:
        if isinstance(part, GroupsPart):
            part.storage = np.empty(0, part.storage.dtype)

    def sequence(
        self, stages: Stages, sizes: Sizes, failures: Failures, block_status: BlockStatus | None
    ) -> Run:
        mirrors, parts, perm, status = stages
        work = as_work(Call(None, failures, None, None, 0, block_status), sizes)
        ordered: list[Any] = list(parts)
        if mirrors is not None:
            if parts and all(part.adopt_mirrors(mirrors.lower.mirrors) for part in ordered):
                work = work._replace(suspects=np.zeros(sizes.worlds, np.uint8))
            ordered.append(checks.MirrorCheck(mirrors, sizes))
        if status is not None:
            _, _, records, _, floored, failure = block_status or NO_BLOCK_STATUS
            perm = np.empty(0, np.int32) if perm is None else perm
            ordered.append(checks.Settlement(perm, status, records, floored, failure))
        return Sequence(ordered, work)

    def profiler(self, parts: list[Any], out: Profile) -> Callable[[], object]:
        tasks = [task for part in parts for task in part.profile()]
        return TaskList(tasks, Frame(out), new_board()).run

    def summarize(self, profile: Profile, sizes: Sizes, summary: Summary) -> None:
        condition.summarize(profile.pivots, profile.weights, *summary)

    def start_probe(self, diagonal: Array, sizes: Sizes, x: Array) -> None:
        condition.start_probe(diagonal, x)

    def advance_probe(self, diagonal: Array, sizes: Sizes, x: Array, growth: Array) -> None:
        condition.advance_probe(diagonal, x, growth)

    def _width(self, sizes: Sizes) -> int:
        return self.vector_bytes // sizes.dtype.itemsize


CPU: Backend = CpuBackend(host.vector_bytes())
