"""Frames: a kernel's arguments, laid out once so that any thread can call it without Python.

Numba takes microseconds to convert a tuple of tables at each call, and needs the GIL for it. A
*task* takes two frames instead, which it opens with `load`. All tasks thus have one native
signature, and one loop can run any list of them.
"""

import struct
from collections.abc import Callable, Hashable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

_CELL = ir.IntType(64)
# A frame holds an array's `id`. In NumPy's ABI, the address of its data follows the object's head.
_DATA_OFFSET = object.__basicsize__
_SCALARS = {bool: ("q", types.boolean), int: ("q", types.intp), float: ("d", types.float64)}

_addresses: dict[Hashable, int] = {}


class Frame:
    """Nested tuples of contiguous arrays and numbers. It keeps them alive."""

    __slots__ = ("bytes", "cells", "content", "key")

    def __init__(self, content: tuple[Any, ...]) -> None:
        codes: list[str] = []
        items: list[Any] = []
        self.content, self.key = content, _flatten(content, codes, items)
        self.bytes = bytearray(struct.pack("".join(codes), *items))
        self.cells = np.frombuffer(self.bytes, np.int64)


def task_address(task: Callable[..., None], bound: Frame, work: Frame) -> int:
    """Compile `task(worker, workers, bound, work)` for frames like these."""
    key = task, bound.key, work.key
    if key not in _addresses:
        dispatcher: Any = task
        signature = types.intp, types.intp, _FrameType(bound), _FrameType(work)
        dispatcher.compile(signature)
        compiled = dispatcher.overloads[signature]
        _addresses[key] = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    return _addresses[key]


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
        else:
            key.append(_flatten(part, codes, items))
    return tuple(key)


def _type_of(item: Any) -> Any:
    if isinstance(item, np.ndarray):
        return types.Array(numba.from_dtype(item.dtype), item.ndim, "C")
    if isinstance(item, tuple):
        return types.BaseTuple.from_types([_type_of(part) for part in item], type(item))
    return _SCALARS[type(item)][1]


class _FrameType(types.Type):
    def __init__(self, frame: Frame) -> None:
        self.content = _type_of(frame.content)
        super().__init__(f"Frame({self.content})")


@register_model(_FrameType)
class _FrameModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _FrameType) -> None:
        super().__init__(manager, kind, _CELL)


def _data(builder: Any, array_id: Any, item: Any) -> Any:
    address = builder.add(array_id, _CELL(_DATA_OFFSET))
    return builder.load(builder.inttoptr(address, item.as_pointer().as_pointer()))


@intrinsic
def load(typing: Any, frame: Any) -> Any:
    """A frame's content."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        cells, positions = _data(builder, values[0], _CELL), iter(range(2**31))

        def cell() -> Any:
            return builder.load(builder.gep(cells, [_CELL(next(positions))]))

        def read(kind: Any) -> Any:
            if isinstance(kind, types.BaseTuple):
                return context.make_tuple(builder, kind, [read(part) for part in kind])
            if isinstance(kind, types.Array):
                data = _data(builder, cell(), context.get_data_type(kind.dtype))
                return _array(context, builder, kind, data, [cell() for _ in range(kind.ndim)])
            if kind == types.boolean:
                return builder.trunc(cell(), ir.IntType(1))
            return builder.bitcast(cell(), context.get_value_type(kind))

        return read(frame.content)

    return frame.content(frame), lower


def _array(context: Any, builder: Any, kind: Any, data: Any, shape: list[Any]) -> Any:
    strides = [_CELL(context.get_abi_sizeof(data.type.pointee))]
    for length in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], length))
    array = context.make_array(kind)(context, builder)
    context.populate_array(
        array, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None
    )
    return array._getvalue()


@intrinsic
def call_task(typing: Any, address: Any, worker: Any, workers: Any, bound: Any, work: Any) -> Any:
    """Call a task with the `id` of each frame's cells. Return whether a bounds check failed."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        convention, kinds = context.call_conv, signature.args[1:]
        kind = convention.get_function_type(types.void, kinds)
        task = builder.inttoptr(values[0], kind.as_pointer())
        result, error = (cgutils.alloca_once(builder, part.pointee) for part in kind.args[:2])
        code = builder.call(task, [result, error, *values[1:]])
        return convention._get_return_status(builder, code, builder.load(error)).is_error

    return types.boolean(*[types.intp] * 5), lower
