"""A handler for XLA's foreign function interface, which solves through a native handle.

A compiled program names its *job* by a key, which leads to a row of one table. That is no address,
so XLA's cache on disk still matches in another process, and a program whose job is gone gets an
error. The layouts are those of `xla/ffi/api/c_api.h`, whose structs only ever grow at their ends.
"""

import weakref
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import llvmlite.binding
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from blocksolve._runtime.jit import index, inline, kernel, task
from blocksolve._runtime.locks import new_lock
from blocksolve.analysis.indexing import Indices
from blocksolve.backends.cpu.direct.handle import TRANSPOSE, Header
from blocksolve.backends.cpu.llvm.atomics import atomic_swap, yield_core
from blocksolve.backends.cpu.llvm.spans import Span, numbers
from blocksolve.backends.cpu.runtime.frames import Frame, entry_address, numbers_at
from blocksolve.backends.protocols.arrays import DType
from blocksolve.gradients.solver import Solver

# A job keeps its last values, and skips factoring the same again, if that costs this many flops for
# each. To compare and copy them is then a few percent. A gradient or a fixed matrix gains the rest.
FLOPS_PER_KEPT_VALUE = 100
ROWS = 2**14  # far more jobs than a process compiles programs for; a row in no use costs no memory

# XLA's constants, and the cells of 8 bytes at which its structs have these members.
_API_VERSION, _METADATA, _FAILED_PRECONDITION = (0, 3), 1, 9
_EXTENSION_TYPE, _EXTENSION_METADATA, _METADATA_VERSION = 1, 3, 3
_API_ERROR_CREATE, _SCALAR_VALUE, _BUFFER_DATA, _BUFFER_DIMS = 6, 1, 3, 5
# The cells of a job's row, which fills a cache line; and those of its handle.
_LOCK, _KEY, _HANDLE, _KEPT, _KEPT_WORDS, _IS_FACTORED, _ROW_CELLS = *range(6), 8
_REAL_SIZE, _WORLDS, _N = map(Header._fields.index, ["real_size", "worlds", "n"])
_FACTOR_SOLVE, _REFACTOR, _SOLVE = map(Header._fields.index, ["factor_solve", "refactor", "solve"])
_CELL = ir.IntType(64)

_MESSAGE = (
    b"this program's blocksolve.jax.solve has no factor; compile it in the process that runs it"
)
# After the rows come the arguments of `XLA_FFI_Error_Create`.
_table = np.zeros((ROWS + 1, _ROW_CELLS), np.int64)
_table[ROWS, :4] = 32, 0, np.frombuffer(_MESSAGE, np.uint8).ctypes.data, _FAILED_PRECONDITION
llvmlite.binding.add_symbol("blocksolve_xla_table", _table.ctypes.data)


class Lease:
    """A program holds one for as long as it may be called with this key."""

    def __init__(self, key: int) -> None:
        self.key = key

    def __reduce__(self) -> Any:
        raise TypeError("a program with blocksolve.jax.solve runs only where it was compiled")


class _Job:
    """One factor for all of a solver's calls with this type and batch, which take turns on it."""

    def __init__(self, solver: Solver, dtype: DType, batch: int | None) -> None:
        options, places = solver.options(dtype, batch), solver.entries.places
        self._handle = solver.recipe.blank_factor(options).native()
        keeps = solver.recipe.plan.flops >= FLOPS_PER_KEPT_VALUE * places.shape[-1]
        self._kept = np.zeros((options.worlds * keeps, places.shape[-1]), dtype)
        self.leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        digest = zlib.crc32(places.tobytes(), zlib.crc32(f"{solver} {dtype} {batch}".encode()))
        rows = ((digest + k) % ROWS for k in range(ROWS))
        if (row := next((row for row in rows if not _table[row, _HANDLE]), None)) is None:
            raise MemoryError("too many compiled solves are alive; call jax.clear_caches()")
        self.key, kept = digest * ROWS + row, (self._kept.ctypes.data, self._kept.nbytes // 4)
        _write_row(_table[row], np.array([1, self.key, self._handle.address, *kept, 0]))


_jobs: dict[tuple[Solver, DType, int | None], _Job] = {}
_lock = new_lock()


def lease_job(solver: Solver, dtype: DType, batch: int | None) -> Lease:
    with _lock:
        purpose = solver, dtype, batch
        job = _jobs.get(purpose) or _jobs.setdefault(purpose, _Job(*purpose))
        job.leases.add(lease := Lease(job.key))
        return lease


def free_jobs(is_idle: Callable[[], bool]) -> None:
    """Those with no lease. A run may outlive its program and lease, so this waits for a lull."""
    with _lock:
        unused = [purpose for purpose, job in _jobs.items() if not job.leases]
        for purpose in unused if unused and is_idle() else ():
            job = _jobs.pop(purpose)
            _write_row(_table[job.key % ROWS], np.zeros(_ROW_CELLS, np.int64))


@kernel
def _write_row(row: Indices, cells: Indices) -> None:
    """Write all but the row's lock, once no call is using it."""
    _take(numbers(row, 0))
    for k in range(_LOCK + 1, len(cells)):
        row[k] = cells[k]
    atomic_swap(row, _LOCK, 0)


@inline
def _take(row: Span) -> None:
    while atomic_swap(row, _LOCK, 1):
        yield_core()


class _List(NamedTuple):
    """`XLA_FFI_Args` or `XLA_FFI_Rets`."""

    struct_size: int = 0
    extension: int = 0
    size: int = 0
    kinds: int = 0
    items: int = 0


class _CallFrame(NamedTuple):
    struct_size: int = 0
    extension: int = 0
    api: int = 0
    context: int = 0
    stage: int = 0
    operands: _List = _List()
    results: _List = _List()
    names: _List = _List()  # of the attributes
    attributes: int = 0


def handler_address() -> int:
    return entry_address(_handle_call, Frame(_CallFrame()))


@task
def _handle_call(frame: _CallFrame) -> int:
    """Return 0, or XLA's error.

    The operands are `values` and `b`, and the result is `x`. Both vectors are `(columns, worlds,
    n)`. The attributes are the job's `key`, and `transpose`.
    """
    if frame.extension and _cell(frame.extension, _EXTENSION_TYPE) & 0xFFFFFFFF == _METADATA:
        metadata = _cells(_cell(frame.extension, _EXTENSION_METADATA), index(4))
        metadata[_METADATA_VERSION] = _API_VERSION[0] + (_API_VERSION[1] << 32)
        return 0
    key, flags = _attribute(frame, index(0)), TRANSPOSE * _attribute(frame, index(1))
    values, b = _cell(frame.operands.items, 0), _cell(frame.operands.items, 1)
    x, columns = _cell(frame.results.items, 0), _cell(_cell(b, _BUFFER_DIMS), 0)
    arrays = _cell(values, _BUFFER_DATA), _cell(b, _BUFFER_DATA), _cell(x, _BUFFER_DATA)
    table = _table_address()
    job = _cells(table + 8 * _ROW_CELLS * (key % ROWS), index(_ROW_CELLS))
    _take(job)
    is_done = job[_HANDLE] != 0 and job[_KEY] == key and _solve(job, arrays, columns, flags) >= 0
    atomic_swap(job, _LOCK, 0)
    error = table + 8 * _ROW_CELLS * ROWS
    return 0 if is_done else _call(_cell(frame.api, _API_ERROR_CREATE), (error,))


@inline
def _solve(job: Span, arrays: tuple[int, ...], columns: int, flags: int) -> int:
    """The result is negative if the handle refused."""
    (values, b, x), h, none, result, done = arrays, job[_HANDLE], index(0), index(0), 0
    stride = _cell(h, _WORLDS) * _cell(h, _N) * _cell(h, _REAL_SIZE)
    if not job[_KEPT_WORDS]:
        result, done = _call(_cell(h, _FACTOR_SOLVE), (h, values, b, x, none, none, flags)), 1
    elif _keep(values, job[_KEPT], job[_KEPT_WORDS]) or not job[_IS_FACTORED]:
        result = _call(_cell(h, _REFACTOR), (h, values, none, none, none))
        job[_IS_FACTORED] = result >= 0
    for start in range(done * stride, columns * stride, stride):
        result = min(result, _call(_cell(h, _SOLVE), (h, b + start, x + start, none, flags)))
    return result


@inline
def _keep(source: int, target: int, words: int) -> bool:
    """Copy, and return whether any bit has changed."""
    given, kept = numbers_at(source, words, np.int32), numbers_at(target, words, np.int32)
    changed = 0
    for k in range(words):
        changed |= given[k] ^ kept[k]
        kept[k] = given[k]
    return changed != 0


@inline
def _attribute(frame: _CallFrame, place: int) -> int:
    """An int64. They come in the order of their names."""
    return _cell(_cell(_cell(frame.attributes, place), _SCALAR_VALUE), 0)


@inline
def _cells(address: int, count: int) -> Span:
    return numbers_at(address, count, np.int64)


@intrinsic
def _cell(typing: Any, address: Any, place: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        cells = builder.inttoptr(values[0], _CELL.as_pointer())
        return builder.load(builder.gep(cells, [values[1]]))

    return types.intp(types.intp, types.intp), lower


@intrinsic
def _call(typing: Any, function: Any, arguments: Any) -> Any:
    """Call a function of C, whose arguments and result are integers or addresses."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(_CELL, [_CELL] * len(arguments)).as_pointer()
        given = cgutils.unpack_tuple(builder, values[1])
        return builder.call(builder.inttoptr(values[0], kind), given)

    return types.intp(types.intp, types.UniTuple(types.intp, len(arguments))), lower


@intrinsic
def _table_address(typing: Any) -> Any:
    """By its name, so that the handler can be kept on disk."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [])
        symbol = cgutils.get_or_insert_function(builder.module, kind, "blocksolve_xla_table")
        return builder.ptrtoint(symbol, _CELL)

    return types.intp(), lower
