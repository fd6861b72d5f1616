"""Nested dissection by METIS, kept away from the process's signals and random numbers.

For the length of a call, METIS points SIGTERM and SIGABRT at a `longjmp`: it reports its own errors
by raising them. One from outside is then swallowed, or crashes another thread. Masks cannot prevent
that, since any thread may take a signal. METIS also seeds the C library's `rand` and draws from it.
So we link its calls of those functions to others. The orders stay the same.
"""

import ctypes
import itertools
import mmap
import os
import sys
from collections.abc import Iterator
from ctypes import byref, c_long, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

import numpy as np
import pymetis

from blocksolve.analysis.graph.adjacency import Graph
from blocksolve.analysis.indexing import Indices, arange

# From <elf.h> and <dlfcn.h>.
DT_PLTRELSZ, DT_STRTAB, DT_SYMTAB, DT_RELA, DT_RELASZ, DT_JMPREL = 2, 5, 6, 7, 8, 23
SYMBOL_BYTES = RELOCATION_BYTES = 24
RTLD_DL_LINKMAP, LM_ID_NEWLM = 2, -1


def dissect(graph: Graph) -> Indices:
    if not len(graph.neighbours):
        return arange(len(graph.weights))
    index = pymetis.zero_copy_dtype()
    adjacency = pymetis.CSRAdjacency(graph.start.astype(index), graph.neighbours.astype(index))
    try:
        order, _ = pymetis.nested_dissection(adjacency, vweights=graph.weights.astype(index))
    except RuntimeError as error:  # it names no cause, and a valid graph leaves only this one
        raise MemoryError("METIS ran out of memory; try ordering='amd'") from error
    return np.asarray(order, np.int32)


def _relink() -> None:
    """Rewrite METIS's table of imported functions, which no other library reads. It needs glibc."""
    # The extension's symbols include those of a METIS that it loads as a library.
    libc, metis = ctypes.CDLL(None), ctypes.CDLL(pymetis._internal.__file__)
    if not (hasattr(libc, "dlmopen") and hasattr(metis, "gk_sigthrow")):
        return
    targets: dict[bytes, Any] = {
        b"signal": libc.labs,  # installs nothing
        b"__sysv_signal": libc.labs,  # its name in strict C
        b"raise": metis.gk_sigthrow,  # the handler, so running out of memory is still an error
        **_private_generator(libc),
    }
    for name, slot in _imports(libc, metis.gk_sigthrow):
        if name in targets:
            page, size = c_void_p(slot - slot % mmap.PAGESIZE), c_size_t(mmap.PAGESIZE)
            if libc.mprotect(page, size, mmap.PROT_READ | mmap.PROT_WRITE) == 0:
                c_void_p.from_address(slot).value = ctypes.cast(targets[name], c_void_p).value


def _private_generator(libc: Any) -> dict[bytes, int]:
    """The functions of a second copy of the C library: the same numbers, from another state."""
    libc.dlmopen.restype = libc.dlsym.restype = c_void_p
    copy = libc.dlmopen(c_long(LM_ID_NEWLM), b"libc.so.6", os.RTLD_NOW)
    return {name: libc.dlsym(c_void_p(copy), name) for name in (b"rand", b"srand") if copy}


def _imports(libc: Any, function: Any) -> Iterator[tuple[bytes, int]]:
    """Each symbol that the library of `function` uses, and the slot that holds its address."""
    link_map = ctypes.POINTER(c_uint64)()
    libc.dladdr1(function, (c_void_p * 4)(), byref(link_map), RTLD_DL_LINKMAP)
    base, dynamic = link_map[0], ctypes.cast(link_map[2], ctypes.POINTER(c_uint64 * 2))
    tags = dict(itertools.takewhile(any, (tuple(dynamic[k]) for k in itertools.count())))
    for table, size in (DT_JMPREL, DT_PLTRELSZ), (DT_RELA, DT_RELASZ):
        start = tags.get(table, 0)
        for relocation in range(start, start + tags.get(size, 0), RELOCATION_BYTES):
            offset, info = (c_uint64 * 2).from_address(relocation)
            name = c_uint32.from_address(tags[DT_SYMTAB] + SYMBOL_BYTES * (info >> 32)).value
            yield ctypes.string_at(tags[DT_STRTAB] + name), base + offset


if sys.platform == "linux":
    _relink()
