"""Check Python values against kernel parameters, and convert them to what CuPy passes on.

A converter is built once for each parameter, so a launch pays only for a few comparisons.
"""

import math
import operator
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from blocksolve.backends.cuda.runtime.signature import Parameter

Converter = Callable[[Any], Any]

# A loop's last stride passes its count, and must not wrap. No stride is as long as this gap.
MAX_COUNT = 2**31 - 2**20
TOO_LARGE = "use fewer worlds or right-hand sides in one call, or a smaller matrix"


class Struct:
    """A named tuple of device arrays and scalars, to be passed by value as a C++ struct.

    Its fields must have the struct's names, in order. It is checked and packed at its first launch
    of each kernel, and keeps its arrays alive. A bare named tuple is packed at every launch.
    """

    __slots__ = ("fields", "packed")

    def __init__(self, fields: Any) -> None:
        self.fields = fields
        self.packed: dict[Converter, PackedStruct] = {}


class PackedStruct(np.ndarray):
    """A struct's bytes, as the one-element array that CuPy passes by value.

    The element has no fields: CuPy asks NumPy to describe it at each launch, which for the 18 of a
    factor's work would take 24 µs. `pointers` has the field and the array behind each address, by
    its offset in the bytes.
    """

    pointers: dict[int, tuple[Parameter, Any]]


def converter(parameter: Parameter, label: str, array_type: type, device_index: int) -> Converter:
    """Return the function that checks and converts values of `parameter`. Errors cite `label`."""
    if parameter.fields:
        return _struct_converter(parameter, label, array_type, device_index)
    if parameter.is_pointer:
        return _pointer_converter(parameter.dtype, label, array_type, device_index)
    if parameter.dtype.kind == "b":
        return _bool_converter(label)
    if parameter.dtype.kind == "f":
        return _float_converter(parameter.dtype, label)
    return _integer_converter(parameter.dtype, label)


def _wrong_type(label: str, expected: str, value: Any) -> TypeError:
    found = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
    if hasattr(value, "dtype"):
        found += f" of {value.dtype}"
    return TypeError(f"{label} must be {expected}, got {found}")


def _pointer_converter(dtype: np.dtype, label: str, array_type: Any, index: int) -> Converter:
    def convert(value: Any) -> Any:
        if value is None:
            return None
        if not isinstance(value, array_type) or value.dtype != dtype:
            raise _wrong_type(label, f"a device array of {dtype}", value)
        if not value.flags.c_contiguous:
            raise ValueError(f"{label} must be C-contiguous, got the strides {value.strides}")
        if value.data.device_id != index:
            raise ValueError(f"{label} is on cuda:{value.data.device_id}, not on cuda:{index}")
        return value

    return convert


def _bool_converter(label: str) -> Converter:
    def convert(value: Any) -> Any:
        if not isinstance(value, (bool, np.bool_)):
            raise _wrong_type(label, "a bool", value)
        return np.bool_(value)

    return convert


def _integer_converter(dtype: np.dtype, label: str) -> Converter:
    lowest, highest, scalar = np.iinfo(dtype).min, np.iinfo(dtype).max, dtype.type
    if dtype == np.int32:
        highest = MAX_COUNT

    def convert(value: Any) -> Any:
        if type(value) is not int and not isinstance(value, np.integer):
            raise _wrong_type(label, "an integer", value)
        if not lowest <= value <= highest:
            raise ValueError(
                f"{label} is {value:,}, but a GPU takes {lowest:,} to {highest:,}; {TOO_LARGE}"
            )
        return scalar(value)

    return convert


def _float_converter(dtype: np.dtype, label: str) -> Converter:
    highest, scalar = float(np.finfo(dtype).max), dtype.type

    def convert(value: Any) -> Any:
        if type(value) is not int and not isinstance(value, (float, np.floating, np.integer)):
            raise _wrong_type(label, "a real number", value)
        if highest < abs(float(value)) < math.inf:
            raise OverflowError(f"{label} is {value}, which does not fit in {dtype}")
        return scalar(value)

    return convert


def _struct_converter(parameter: Parameter, label: str, array_type: type, index: int) -> Converter:
    names = tuple(field.name for field in parameter.fields)
    converters = [
        converter(field, f"{label}.{field.name}", array_type, index) for field in parameter.fields
    ]
    layout, opaque = _layout(parameter), np.dtype((np.void, parameter.dtype.itemsize))
    indirect = [
        (place, field, _offset(parameter, field))
        for place, field in enumerate(parameter.fields)
        if field.is_pointer or field.fields
    ]

    def pack(fields: Any) -> PackedStruct:
        if not isinstance(fields, tuple) or not hasattr(fields, "_fields"):
            raise _wrong_type(label, f"a named tuple with the fields {names}", fields)
        if fields._fields != names:
            raise TypeError(f"{label} must have the fields {names}, got {fields._fields}")
        values, pointers = list(map(operator.call, converters, fields)), {}
        for place, field, offset in indirect:
            value = values[place]
            if value is None:
                values[place] = 0
            elif field.is_pointer:
                values[place], pointers[offset] = value.data.ptr, (field, value)
            else:
                values[place] = value.tobytes()
                pointers.update({offset + at: pair for at, pair in value.pointers.items()})
        packed = PackedStruct(1, opaque, bytearray(layout.pack(*values)))
        packed.pointers = pointers
        return packed

    def convert(value: Any) -> PackedStruct:
        if not isinstance(value, Struct):
            return pack(value)
        packed = value.packed.get(convert)
        if packed is None:
            packed = value.packed[convert] = pack(value.fields)
        return packed

    return convert


def _offset(parameter: Parameter, field: Parameter) -> int:
    fields: Any = parameter.dtype.fields
    return fields[field.name][1]


def _layout(parameter: Parameter) -> struct.Struct:
    codes, end = "", 0
    for field in parameter.fields:
        start, storage = _offset(parameter, field), field.storage
        codes += f"{start - end}x" + (f"{storage.itemsize}s" if field.fields else storage.char)
        end = start + storage.itemsize
    return struct.Struct(f"{codes}{parameter.dtype.itemsize - end}x")
