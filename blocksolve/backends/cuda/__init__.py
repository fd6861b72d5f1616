"""The CUDA back end: kernels in CUDA C++, compiled and launched through CuPy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from blocksolve.analysis.indexing import Gather
from blocksolve.analysis.storage.rows import Rows
from blocksolve.analysis.symbolic.groups import Diagonals, Squares, TreePairs, Trees, Triangles
from blocksolve.analysis.symbolic.supernodes import Panels
from blocksolve.backends.cuda.assembly.sums import CudaAssembly
from blocksolve.backends.cuda.contacts import CudaContacting
from blocksolve.backends.cuda.contacts.spread import spread_contacts
from blocksolve.backends.cuda.direct import condition, schur
from blocksolve.backends.cuda.direct.checks import Sequence
from blocksolve.backends.cuda.direct.diagonal import DiagonalPart
from blocksolve.backends.cuda.direct.packed.dense import dense_part
from blocksolve.backends.cuda.direct.packed.part import PacksPart
from blocksolve.backends.cuda.direct.packed.squares import squares_part, symmetric_squares_part
from blocksolve.backends.cuda.direct.packed.tree import tree_pairs_part, tree_part
from blocksolve.backends.cuda.direct.refining import CudaRefining
from blocksolve.backends.cuda.direct.supernodal.part import SupernodalPart
from blocksolve.backends.cuda.iterative import CudaIterative, products
from blocksolve.backends.cuda.iterative.krylov import CudaFuser
from blocksolve.backends.cuda.multigrid import CudaMultigrid
from blocksolve.backends.cuda.runtime import interop, launch
from blocksolve.backends.cuda.runtime.device import Device, open_device
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.arrays import Array, DType, Tables
from blocksolve.backends.protocols.assembly import Contacts
from blocksolve.backends.protocols.contacts import Contacting
from blocksolve.backends.protocols.direct import (
    BlockStatus,
    Failures,
    Part,
    Profile,
    Run,
    Sizes,
    Stages,
    Summary,
)
from blocksolve.backends.protocols.fusing import Fuser
from blocksolve.backends.protocols.iterative import Iterative, Space
from blocksolve.backends.protocols.multigrid import Multigrid
from blocksolve.backends.protocols.refining import Refining


class CudaBackend:
    """See `Backend`. There is one for each GPU, which `open_backend` returns."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.name = device.name
        self.iterative: Iterative = CudaIterative(device)
        self.multigrid: Multigrid = CudaMultigrid(device)
        self.assembly = CudaAssembly(device)
        self.refining: Refining = CudaRefining(device)
        self.contacting: Contacting = CudaContacting(device)

    def __reduce__(self) -> tuple[Any, ...]:
        return open_backend, (self.device.index,)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return self.device.empty(shape, dtype)

    def is_ready(self, array: Array, dtype: DType) -> bool:
        return self.device.holds(array) and array.dtype == dtype and array.flags.c_contiguous

    def copy(self, target: Array, source: Array) -> None:
        with np.errstate(all="ignore"):  # what overflows a float32 is reported as an infinity
            if not isinstance(target, np.ndarray):
                self.device.copy(target, source)
            elif target.dtype == source.dtype and target.flags.aligned:
                self.device.download(source, target)
            else:
                np.copyto(target, self.device.download(source), casting="unsafe")

    def clear(self, array: Array) -> None:
        self.device.fill_bytes(array)

    def upload(self, tables: Tables) -> Tables:
        return launch.upload(self.device, tables)

    def overlap(self, a: Array, b: Array) -> bool:
        return interop.may_overlap(a, b)

    def address(self, array: Array) -> int:
        return array.data.ptr

    def free_bytes(self) -> int:
        return self.device.free_bytes()

    def is_recording(self) -> bool:
        return self.device.is_capturing()

    def require_host_access(self, action: str, remedy: str) -> None:
        if self.device.is_capturing():
            raise ValueError(f"cannot {action} during CUDA graph capture; {remedy}")

    def gather(
        self, gather: Gather, values: Array, out: Array, worlds: int, where: Array | None = None
    ) -> None:
        products.gather(self.device, gather, values, out, worlds, where)

    def scale(self, alpha: float, values: Array, out: Array) -> None:
        products.scale(self.device, alpha, values, out)

    def diagonal(self, tables: Diagonals, sizes: Sizes, memo: Memo) -> Part:
        return DiagonalPart(self.device, tables, sizes, memo)

    def dense(self, tables: Triangles, sizes: Sizes, memo: Memo) -> Part:
        return dense_part(self.device, tables, sizes, memo)

    def tree(self, tables: Trees, sizes: Sizes, memo: Memo) -> Part:
        return tree_part(self.device, tables, sizes, memo)

    def supernodal(self, tables: Panels, sizes: Sizes, memo: Memo, old: Part | None) -> Part:
        return SupernodalPart(self.device, tables, sizes, memo)

    def squares(self, tables: Squares, sizes: Sizes, memo: Memo, doubts: Array | None) -> Part:
        return squares_part(self.device, tables, sizes, memo, doubts)

    def tree_pairs(self, tables: TreePairs, sizes: Sizes, memo: Memo, doubts: Array | None) -> Part:
        return tree_pairs_part(self.device, tables, sizes, memo, doubts)

    def symmetric_squares(self, tables: Squares, sizes: Sizes, memo: Memo) -> Part:
        return symmetric_squares_part(self.device, tables, sizes, memo)

    def fuser(self, space: Space) -> Fuser:
        return CudaFuser(self.device, space)

    def spread(
        self, rows: Rows, values: Array, shared: bool, sizes: Sizes, out: Array, mixed: Array
    ) -> None:
        schur.spread(self.device, rows, values, shared, sizes, out, mixed)

    def spread_contacts(self, contacts: Contacts, out: Array, mixed: Array) -> None:
        spread_contacts(self.device, contacts, out, mixed)

    def gram(self, left: Array, right: Array, symmetric: bool, sizes: Sizes, out: Array) -> None:
        schur.gram(self.device, left, right, symmetric, sizes, out)

    def stop_keeping(self, part: Part) -> None:
        if isinstance(part, PacksPart):
            part.stop_keeping()

    def sequence(
        self, stages: Stages, sizes: Sizes, failures: Failures, block_status: BlockStatus | None
    ) -> Run:
        return Sequence(self.device, stages, sizes, failures, block_status)

    def profiler(self, parts: list[Any], out: Profile) -> Callable[[], object]:
        return lambda: [part.profile(out) for part in parts]

    def summarize(self, profile: Profile, sizes: Sizes, summary: Summary) -> None:
        condition.summarize(self.device, profile, sizes, summary)

    def start_probe(self, diagonal: Array, sizes: Sizes, x: Array) -> None:
        condition.start_probe(self.device, diagonal, sizes, x)

    def advance_probe(self, diagonal: Array, sizes: Sizes, x: Array, growth: Array) -> None:
        condition.advance_probe(self.device, diagonal, sizes, x, growth)


_backends: dict[Device, CudaBackend] = {}
_holders: dict[tuple[type, int], CudaBackend] = {}


def open_backend(index: int | None = None) -> CudaBackend:
    """The back end of GPU `index`, by default CuPy's current one."""
    device = open_device(index)
    return _backends.get(device) or _backends.setdefault(device, CudaBackend(device))


def backend_holding(array: Array) -> CudaBackend:
    """That of a CuPy array, whose GPU need not be looked for again."""
    key = type(array), array.data.device_id
    return _holders.get(key) or _holders.setdefault(key, open_backend(key[1]))
