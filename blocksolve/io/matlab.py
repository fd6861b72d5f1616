"""MATLAB's `.mat`, versions 5 to 7: the numeric variables, or the fields of the struct `Problem`.

A file is a sequence of elements, each a type, a length and its bytes. A variable is an element
that holds others: its flags, its shape, its name and then its parts. `scipy.io.loadmat` is not
used, because it trusts those types, and one damaged byte ends the process.
"""

import math
import re
import struct
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np
import scipy.sparse

from blocksolve.io.entries import Contents, check_bytes, check_declared, expand_pointers

MAT_MAGIC = re.compile(rb"MATLAB 5\.0|.{124}(\0\x01IM|\x01\0MI)", re.S)
_HEADER_BYTES = 128
# The types of elements.
_NUMBERS = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8"}
_NUMBERS |= {12: "i8", 13: "u8"}
_VARIABLE, _COMPRESSED = 14, 15
# The classes of variables, and their flags.
_STRUCT, _SPARSE, _SINGLE, _DENSE = 2, 5, 7, range(6, 16)
_LOGICAL, _COMPLEX = 0x200, 0x800
_DAMAGED = "this MATLAB file is damaged or cut short"


class Element(NamedTuple):
    type: int
    data: memoryview
    byte_order: str

    def numbers(self) -> np.ndarray:
        if self.type not in _NUMBERS:
            raise ValueError(_DAMAGED)
        return np.frombuffer(self.data, self.byte_order + _NUMBERS[self.type])

    def indices(self) -> np.ndarray:
        return self.numbers().astype(np.int64, casting="same_kind")


def read_mat(stream: IO[bytes]) -> Contents:
    content = memoryview(stream.read())
    byte_order = {b"IM": "<", b"MI": ">"}.get(bytes(content[_HEADER_BYTES - 2 : _HEADER_BYTES]))
    if byte_order is None:
        raise ValueError(_DAMAGED)
    contents: Contents = {}
    for variable in _elements(content[_HEADER_BYTES:], byte_order):
        name, value = _read_variable(variable)
        if name == "Problem" and isinstance(value, dict):
            return {key: field for key, field in value.items() if key in ("A", "b")}
        if name and value is not None:  # the one with no name is MATLAB's own workspace
            contents[name] = value
    return contents


def _elements(data: memoryview, byte_order: str) -> Iterator[Element]:
    while data:
        type, length = struct.unpack_from(f"{byte_order}II", data)
        start, end = 8, 8 + length + (0 if type == _COMPRESSED else -length % 8)
        if type >> 16:  # up to four bytes, packed into the tag
            type, length, start, end = type & 0xFFFF, type >> 16, 4, 8
        if start + length > min(end, len(data)):
            raise ValueError(_DAMAGED)
        element = Element(type, data[start : start + length], byte_order)
        yield _decompress(element) if type == _COMPRESSED else element
        data = data[end:]


def _decompress(element: Element) -> Element:
    tag = zlib.decompressobj().decompress(element.data, 8)
    type, length = struct.unpack(f"{element.byte_order}II", tag)
    check_bytes("a variable", length)
    data = zlib.decompress(element.data, bufsize=8 + length)
    return Element(type, memoryview(data)[8:], element.byte_order)


def _read_variable(variable: Element) -> tuple[str, Any]:
    """The name, and an array, or the fields of `Problem`, or None for anything else."""
    if variable.type != _VARIABLE:
        raise ValueError(_DAMAGED)
    parts = _elements(variable.data, variable.byte_order)
    flags = int(next(parts).indices()[0]) if variable.data else 0
    kind = flags & 0xFF
    if kind not in (_STRUCT, _SPARSE, *_DENSE):
        return "", None
    shape, name = tuple(next(parts).indices().tolist()), _text(next(parts).data)
    if kind == _STRUCT:
        return name, _read_fields(parts) if (name, shape) == ("Problem", (1, 1)) else None
    if kind == _SPARSE:
        return name, _read_sparse(parts, shape, flags)
    values = _read_values(parts, flags)
    if len(values) != math.prod(shape):
        raise ValueError(_DAMAGED)
    return name, values.reshape(shape, order="F")


def _read_fields(parts: Iterator[Element]) -> Contents:
    width, padded = int(next(parts).indices()[0]), next(parts).data
    names = [_text(padded[start : start + width]) for start in range(0, len(padded), width)]
    fields = {name: _read_variable(part)[1] for name, part in zip(names, parts, strict=True)}
    return {name: field for name, field in fields.items() if field is not None}


def _read_sparse(parts: Iterator[Element], shape: tuple[int, ...], flags: int) -> Any:
    rows, pointers = next(parts).indices(), next(parts).indices()
    if len(shape) != 2 or len(pointers) != shape[1] + 1:
        raise ValueError(_DAMAGED)
    rows = rows[: pointers[-1]]  # there may be room for more
    check_declared(shape, len(rows))
    columns = expand_pointers(pointers, rows, shape[0])
    # MATLAB writes the bytes of a logical matrix under the type of doubles.
    values = np.ones(len(rows)) if flags & _LOGICAL else _read_values(parts, flags)[: len(rows)]
    return scipy.sparse.coo_array((values, (rows, columns)), shape)


def _read_values(parts: Iterator[Element], flags: int) -> np.ndarray:
    """Whole numbers may be stored in a smaller type than their class."""
    values = next(parts).numbers().astype(np.float32 if flags & 0xFF == _SINGLE else np.float64)
    return values + 1j * next(parts).numbers() if flags & _COMPLEX else values


def _text(data: memoryview) -> str:
    return str(data, "ascii", "replace").partition("\0")[0]
