"""How threads share counters and a floating-point mode, and make way for each other."""

import ctypes
import sys
from typing import Any

import llvmlite.binding
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from blocksolve.backends.cpu.host import get_float_mode, set_float_mode
from blocksolve.backends.cpu.llvm.spans import number_address

if sys.platform == "win32":
    _system_yield = ctypes.windll.kernel32.SwitchToThread
else:
    _system_yield = ctypes.CDLL(None).sched_yield
# Kernels call these by a name, not by an address, so that they can be kept on disk.
_SYSTEM = {"yield": _system_yield, "get_mode": get_float_mode, "set_mode": set_float_mode}
for _name, _function in _SYSTEM.items():
    _address = ctypes.cast(_function, ctypes.c_void_p).value
    llvmlite.binding.add_symbol(f"blocksolve_{_name}", _address)


def _call_system(builder: Any, name: str, *values: Any) -> Any:
    kind = ir.FunctionType(ir.IntType(32), [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, kind, f"blocksolve_{name}")
    return builder.call(function, values)


def _cell(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return number_address(context, builder, signature.args[0], values[0], values[1])


def _update(operation: str, cells: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        cell = _cell(context, builder, signature, values)
        return builder.atomic_rmw(operation, cell, values[2], "acq_rel")

    return cells.dtype(cells, types.intp, cells.dtype), lower


@intrinsic
def atomic_add(typing: Any, cells: Any, index: Any, amount: Any) -> Any:
    """Add to a cell and return what it held. Whoever sees the sum also sees our earlier writes."""
    return _update("add", cells)


@intrinsic
def atomic_min(typing: Any, cells: Any, index: Any, value: Any) -> Any:
    return _update("min", cells)


@intrinsic
def atomic_max(typing: Any, cells: Any, index: Any, value: Any) -> Any:
    return _update("max", cells)


@intrinsic
def atomic_or(typing: Any, cells: Any, index: Any, bits: Any) -> Any:
    return _update("or", cells)


@intrinsic
def atomic_swap(typing: Any, cells: Any, index: Any, value: Any) -> Any:
    return _update("xchg", cells)


@intrinsic
def atomic_load(typing: Any, cells: Any, index: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        cell = _cell(context, builder, signature, values)
        return builder.load_atomic(cell, "acquire", cells.dtype.bitwidth // 8)

    return cells.dtype(cells, types.intp), lower


@intrinsic
def yield_core(typing: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _call_system(builder, "yield")

    return types.int32(), lower


def _on_mode(name: str, cells: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _call_system(builder, name, _cell(context, builder, signature, values))

    return types.int32(cells, types.intp), lower


@intrinsic
def store_float_mode(typing: Any, cells: Any, index: Any) -> Any:
    """Write this thread's mode to the `MODE_CELLS` cells from `index` on."""
    return _on_mode("get_mode", cells)


@intrinsic
def adopt_float_mode(typing: Any, cells: Any, index: Any) -> Any:
    return _on_mode("set_mode", cells)
