"""Frames: a kernel's arguments, laid out once so that any thread can call it without Python.

Numba takes microseconds to convert a tuple of tables at each call, and needs the GIL for it. So a
*task* `(worker, workers, job, work)` is given the addresses of two frames: its own tables, and what
all tasks of a list share. It reads a frame as it would the named tuple, except that a flat array is
a span. All tasks have one native signature, so one loop can run any of them.
"""

import ctypes
import hashlib
import itertools
import struct
import sys
from collections.abc import Callable, Hashable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import intrinsic, lower_getattr_generic, models, register_model

from blocksolve.backends.cpu.llvm.spans import SpanType, span_at

_CELL = ir.IntType(64)
# A frame holds an array's `id`. In NumPy's ABI, the address of its data follows the object's head.
DATA_OFFSET = object.__basicsize__
_SCALARS = {bool: ("q", types.boolean), int: ("q", types.intp), float: ("d", types.float64)}

_addresses: dict[Hashable, int] = {}


def _require_known_layout() -> None:
    """Elsewhere a task would read the wrong memory, or take the bits of lanes in reverse."""
    probe = np.empty(1)
    found = ctypes.c_uint64.from_address(id(probe) + DATA_OFFSET).value
    if found != probe.ctypes.data or sys.byteorder != "little":
        raise ImportError(
            f"blocksolve does not know how NumPy {np.__version__} lays out arrays on this Python. "
            "It needs a 64-bit, little-endian CPython; on one, try an earlier NumPy"
        )


_require_known_layout()


class Frame:
    """Nested named tuples of contiguous arrays, numbers and lanes. It keeps them alive."""

    __slots__ = ("address", "bytes", "content", "key")

    def __init__(self, content: tuple[Any, ...]) -> None:
        codes: list[str] = []
        items: list[Any] = []
        self.content, self.key = content, _flatten(content, codes, items)
        self.bytes = bytearray(struct.pack("".join(codes), *items))
        self.address = address_of(self.bytes)


def address_of(buffer: Any) -> int:
    """Of writable memory. NumPy's own `ctypes.data` takes several times as long."""
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def writer(fields: tuple[Any, ...]) -> Callable[..., None]:
    """The `pack_into` for the cells of a frame that starts with fields like these.

    An array's cells are its `id` and its shape.
    """
    codes: list[str] = []
    _flatten(fields, codes, [])
    return struct.Struct("".join(codes)).pack_into


def task_address(task: Callable[..., None], job: Frame, work: Frame) -> int:
    """Compile `task(worker, workers, job, work)` for frames like these."""
    key = task, job.key, work.key
    if key not in _addresses:
        signature = types.intp, types.intp, _FrameType(job.content), _FrameType(work.content)
        _addresses[key] = _compile(task, signature, "llvm_func_name")
    return _addresses[key]


def entry_address(task: Any, frame: Frame) -> int:
    """Compile `task(frame, ...)` as a function of C, whose other arguments are integers."""
    key = task, frame.key
    if key not in _addresses:
        task.targetoptions["no_cfunc_wrapper"] = False
        integers = [types.intp] * (task.py_func.__code__.co_argcount - 1)
        signature = _FrameType(frame.content), *integers
        _addresses[key] = _compile(task, signature, "llvm_cfunc_wrapper_name")
    return _addresses[key]


def _compile(task: Any, signature: tuple[Any, ...], symbol: str) -> int:
    task.compile(signature)
    compiled = task.overloads[signature]
    address = compiled.library.get_pointer_to_function(getattr(compiled.fndesc, symbol))
    if not address:
        raise RuntimeError(
            f"Numba {numba.__version__} gives no address for the kernel {task.__name__}; "
            "try an earlier Numba"
        )
    return int(address)


def task_type(context: Any) -> Any:
    """The LLVM type of every task."""
    frame = types.CPointer(types.int64)
    return context.call_conv.get_function_type(types.void, [types.intp, types.intp, frame, frame])


@intrinsic
def call_task(typing: Any, address: Any, worker: Any, workers: Any, job: Any, work: Any) -> Any:
    """Call a task with the addresses of its frames. Return whether a bounds check failed."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = task_type(context)
        result, error = (cgutils.alloca_once(builder, part.pointee) for part in kind.args[:2])
        frames = [builder.inttoptr(frame, _CELL.as_pointer()) for frame in values[3:]]
        task = builder.inttoptr(values[0], kind.as_pointer())
        code = builder.call(task, [result, error, *values[1:3], *frames])
        return context.call_conv._get_return_status(builder, code, builder.load(error)).is_error

    return types.boolean(*[types.intp] * 5), lower


@intrinsic
def numbers_at(typing: Any, address: Any, count: Any, like: Any) -> Any:
    """The span of so many numbers at an address. `like` is their type, or a span of such."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = builder.inttoptr(values[0], context.get_data_type(like.dtype).as_pointer())
        return span_at(builder, data, values[1])

    return SpanType(like.dtype)(types.intp, types.intp, like), lower


def by_class(choices: dict[type, Callable[..., None]]) -> Callable[..., None]:
    """For kernels: calls the `inline` for the class of its first argument, which is a frame.

    The others are not compiled.
    """

    @intrinsic
    def call(typing: Any, *arguments: Any) -> Any:
        (kinds,) = arguments if isinstance(arguments[0], types.BaseTuple) else (arguments,)
        chosen = types.Dispatcher(choices[kinds[0].content_class])
        inner = typing.resolve_function_type(chosen, tuple(kinds), {})

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            context.get_function(chosen, inner)(builder, cgutils.unpack_tuple(builder, values[0]))
            return context.get_dummy_value()

        return types.void(types.StarArgTuple.from_types(kinds)), lower

    return call


def _flatten(item: Any, codes: list[str], items: list[Any]) -> Any:
    """Append a tuple's cells. The result is the same for tuples that have the same Numba type."""
    key: list[Any] = [type(item)]
    for part in item:
        kind = type(part)
        if kind is np.ndarray:
            if not part.flags.c_contiguous:
                raise ValueError("a kernel's arrays must be contiguous")
            codes.append("q" * (1 + part.ndim))
            items += id(part), *part.shape
            key += part.dtype, part.ndim
        elif kind in _SCALARS:
            codes.append(_SCALARS[kind][0])
            items.append(part)
            key.append(kind)
        elif kind is tuple:
            key.append(len(part))
        else:
            key.append(_flatten(part, codes, items))
    return tuple(key)


def _type_of(item: Any) -> Any:
    if isinstance(item, np.ndarray):
        dtype = numba.from_dtype(item.dtype)
        return SpanType(dtype) if item.ndim == 1 else types.Array(dtype, item.ndim, "C")
    if hasattr(item, "_fields"):
        return _FrameType(item)
    if isinstance(item, tuple):
        return types.UniTuple(types.intp, len(item))  # lanes: only their number counts
    return _SCALARS[type(item)][1]


def _count_cells(item: Any) -> int:
    if isinstance(item, tuple):
        return sum(map(_count_cells, item)) if hasattr(item, "_fields") else 0
    return 1 + np.ndim(item)


class _FrameType(types.Type):
    """The address of a named tuple's first cell."""

    def __init__(self, content: Any) -> None:
        self.content_class = type(content)
        starts = itertools.accumulate(map(_count_cells, content), initial=0)
        self.starts = dict(zip(content._fields, starts, strict=False))
        self.fields = dict(zip(content._fields, map(_type_of, content), strict=True))
        # Its name goes into every symbol, so the fields stand there as a digest.
        digest = hashlib.sha256(repr(self.fields).encode()).hexdigest()[:16]
        super().__init__(f"{type(content).__name__}_{digest}")


@register_model(_FrameType)
class _FrameModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _FrameType) -> None:
        super().__init__(manager, kind, _CELL.as_pointer())


@infer_getattr
class _Fields(AttributeTemplate):
    key = _FrameType

    def generic_resolve(self, frame: _FrameType, name: str) -> Any:
        return frame.fields.get(name)


@lower_getattr_generic(_FrameType)
def _read_field(context: Any, builder: Any, frame: _FrameType, cells: Any, name: str) -> Any:
    kind, start = frame.fields[name], frame.starts[name]

    def cell(k: int) -> Any:
        return _load_constant(builder, builder.gep(cells, [_CELL(start + k)]))

    if isinstance(kind, _FrameType):
        return builder.gep(cells, [_CELL(start)])
    if isinstance(kind, types.UniTuple):
        return context.get_constant_null(kind)
    if isinstance(kind, SpanType | types.Array):
        data = _data(builder, cell(0), context.get_data_type(kind.dtype))
        if isinstance(kind, SpanType):
            return span_at(builder, data, cell(1))
        return _array(context, builder, kind, data, [cell(1 + k) for k in range(kind.ndim)])
    if kind == types.boolean:
        return builder.trunc(cell(0), ir.IntType(1))
    return builder.bitcast(cell(0), context.get_value_type(kind))


def _load_constant(builder: Any, address: Any) -> Any:
    """No frame changes while a task runs, so LLVM may move this load out of any loop."""
    value = builder.load(address)
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value


def _data(builder: Any, array_id: Any, item: Any) -> Any:
    address = builder.add(array_id, _CELL(DATA_OFFSET))
    return _load_constant(builder, builder.inttoptr(address, item.as_pointer().as_pointer()))


def _array(context: Any, builder: Any, kind: Any, data: Any, shape: list[Any]) -> Any:
    strides = [_CELL(context.get_abi_sizeof(data.type.pointee))]
    for length in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], length))
    array = context.make_array(kind)(context, builder)
    context.populate_array(
        array, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None
    )
    return array._getvalue()
