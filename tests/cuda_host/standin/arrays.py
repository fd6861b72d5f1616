"""Opaque device arrays: they can be viewed, copied and passed to kernels, and nothing else."""

import functools
import math
import mmap
from typing import NamedTuple

import numpy as np

from tests.cuda_host.standin.machine import Device, getDevice, machine
from tests.cuda_host.standin.streams import Work, active_queue, get_current_stream, queue_of

# Untouched pages cost nothing, so each side has a gap of this much plus the array's own size.
GUARD_BYTES = 1 << 20
DLPACK_CUDA = 2
MAP_NORESERVE = 0x4000  # on Linux
# Where only a grid's last blocks run, a fill or a copy on the device does only its last bytes.
LAST_BYTES = 1 << 22


class OutOfMemoryError(MemoryError):
    pass


class Allocation:
    """Memory on the current device, full of NaN or -1, that no overrun can leave for another's."""

    def __init__(self, size):
        active_queue().refuse_in_capture("allocating an array")
        if size > min(machine().free_bytes, machine().pool_limit or math.inf):
            raise OutOfMemoryError(f"out of memory allocating {size} bytes")
        machine().allocations += 1
        gap = GUARD_BYTES + size // mmap.PAGESIZE * mmap.PAGESIZE
        is_sparse = machine().last_blocks is not None
        flags = mmap.MAP_PRIVATE | MAP_NORESERVE * is_sparse
        pages = mmap.mmap(-1, size + 2 * gap, flags=flags)
        self.device = getDevice()
        self.bytes = np.frombuffer(pages, np.uint8, size, gap)
        if is_sparse:
            pages.madvise(mmap.MADV_NOHUGEPAGE)
        else:
            self.bytes.fill(0xFF)


def _submit(run, *arrays, stream=None):
    allocations = tuple(array._allocation for array in arrays)
    if any(allocation.device != getDevice() for allocation in allocations):
        raise ValueError("an array is not on the current device")
    active_queue(stream).submit(Work(run, allocations))


class MemoryPointer:
    def __init__(self, array):
        self._allocation, self._capsule = array._allocation, array._capsule
        self.ptr = array._view.ctypes.data if self._allocation.bytes.size else 0  # as in CuPy
        self.device_id = array._allocation.device

    def memset_async(self, value, size, stream=None):
        target = self._bytes(size)
        _submit(lambda: target.fill(value), self, stream=stream)

    def copy_from_device_async(self, src, size, stream=None):
        target, source = self._bytes(size), src._bytes(size)
        if np.shares_memory(target, source):
            raise ValueError("a device copy between overlapping ranges is undefined")
        _submit(lambda: np.copyto(target, source), self, src, stream=stream)

    def _bytes(self, size):
        offset = self.ptr and self.ptr - self._allocation.bytes.ctypes.data
        if offset + size > self._allocation.bytes.size:
            raise ValueError("the range runs past the end of its allocation")
        whole = self._allocation.bytes[offset : offset + size]
        return whole if machine().last_blocks is None else whole[-LAST_BYTES:]


class Flags(NamedTuple):
    """CuPy's know nothing of alignment, or of being read-only."""

    c_contiguous: bool
    f_contiguous: bool


def _describes(name):
    """Kept, so that reading it costs about what it does in CuPy."""
    return functools.cached_property(lambda array: getattr(array._view, name))


class ndarray:
    base = _capsule = None
    __array_ufunc__ = None
    __hash__ = None

    shape, strides, ndim, size, nbytes, itemsize, dtype = map(
        _describes, ["shape", "strides", "ndim", "size", "nbytes", "itemsize", "dtype"]
    )

    def __init__(self, shape, dtype=float):
        shape, dtype = tuple(shape) if np.iterable(shape) else (shape,), np.dtype(dtype)
        self._allocation = Allocation(math.prod(shape) * dtype.itemsize)
        self._view = self._allocation.bytes.view(dtype).reshape(shape)

    def _viewed_as(self, view):
        array = object.__new__(ndarray)
        array._allocation, array._view, array._capsule = self._allocation, view, self._capsule
        array.base = self if self.base is None else self.base
        return array

    @functools.cached_property
    def flags(self):
        return Flags(self._view.flags.c_contiguous, self._view.flags.f_contiguous)

    @functools.cached_property
    def data(self):
        return MemoryPointer(self)

    @property
    def device(self):
        return Device(self._allocation.device)

    @property
    def T(self):
        return self.transpose()

    def transpose(self, *axes):
        return self._viewed_as(self._view.transpose(*axes))

    def view(self, dtype):
        return self._viewed_as(self._view.view(dtype))

    def reshape(self, *shape):
        view = self._view.reshape(*shape)
        if self.size and not np.may_share_memory(view, self._view):
            return self.copy().reshape(*shape)  # CuPy copies silently too.
        return self._viewed_as(view)

    def ravel(self):
        return (self if self.flags.c_contiguous else self.copy()).reshape(-1)

    def copy(self):
        with self.device:
            result = ndarray(self.shape, self.dtype)
            copyto(result, self)
        return result

    def __len__(self):
        return len(self._view)

    def __getitem__(self, index):
        items = index if isinstance(index, tuple) else (index,)
        basic = (int, np.integer, slice, type(None), type(...))
        if not all(isinstance(item, basic) for item in items):
            raise TypeError("the stand-in offers only the indexing that gives a view")
        # An ellipsis keeps a single element a 0-d view, as it is in CuPy.
        return self._viewed_as(self._view[items if ... in items else (*items, ...)])

    def get(self, stream=None, order="C", out=None):
        if out is None:
            out = np.empty(self.shape, self.dtype, order)
        self._check_host_twin(out)
        if not (out.flags.c_contiguous or out.flags.f_contiguous):
            raise RuntimeError("`out` must be contiguous")
        with self.device:
            if not self.flags.c_contiguous:
                with stream or get_current_stream():  # So CuPy forgets one that was set by `use`.
                    self.copy()
            active_queue(stream).synchronize("a host read")
        machine().downloads += 1
        np.copyto(out, self._view)
        return out

    def set(self, arr, stream=None):
        self._check_host_twin(arr)
        if not (self.flags.c_contiguous or self.flags.f_contiguous):
            raise RuntimeError("cannot set an array that is not contiguous")
        target, snapshot = self._view, arr.copy()
        with self.device:
            active_queue(stream).refuse_in_capture("an upload")
            machine().uploads += 1
            _submit(lambda: np.copyto(target, snapshot), self, stream=stream)

    def _check_host_twin(self, host):
        if not isinstance(host, np.ndarray) or host.dtype != self.dtype:
            raise TypeError(f"expected a NumPy array of {self.dtype}")
        if host.shape != self.shape:
            raise ValueError(f"expected the shape {self.shape}, got {host.shape}")

    def __dlpack_device__(self):
        return DLPACK_CUDA, self._allocation.device

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        return export(self, get_current_stream(self._allocation.device), stream)

    def _refuse(self, *arguments, **options):
        raise TypeError("a device array cannot be converted or compared on the host: download it")

    __array__ = __bool__ = __int__ = __float__ = __index__ = __iter__ = __eq__ = _refuse


ndarray.__module__ = "cupy"


def empty(shape, dtype=float):
    return ndarray(shape, dtype)


def zeros(shape, dtype=float):
    array = ndarray(shape, dtype)
    array.data.memset_async(0, array.nbytes)
    return array


def asarray(a, dtype=None):
    if not isinstance(a, ndarray):
        host = np.asarray(a, dtype)
        array = ndarray(host.shape, host.dtype)
        array.set(host)
        return array
    if dtype is None or a.dtype == dtype:
        return a
    array = ndarray(a.shape, dtype)
    copyto(array, a, casting="unsafe")
    return array


def asnumpy(a):
    return a.get() if isinstance(a, ndarray) else np.asarray(a)


def copyto(dst, src, casting="same_kind"):
    if not np.can_cast(src.dtype, dst.dtype, casting):
        raise TypeError(f"cannot cast {src.dtype} to {dst.dtype} under the rule {casting!r}")
    target, source = dst._view, np.broadcast_to(src._view, dst.shape)

    def run():
        with np.errstate(all="ignore"):
            np.copyto(target, source, casting)

    _submit(run, dst, src)


class Capsule:
    """Stands for a DLPack capsule, which NumPy therefore cannot be tricked into reading."""

    def __init__(self, array, owner=None):
        self.array, self._owner = array, owner


def export(array, producer, consumer, owner=None):
    """Make the stream handle `consumer` wait for the stream `producer`, as DLPack asks."""
    with array.device:
        if consumer != -1 and queue_of(consumer or 1) is not queue_of(producer.ptr):
            waiting = type(producer)(null=True)
            waiting.ptr = consumer or 1
            waiting.wait_event(producer.record())
    return Capsule(array, owner)


def from_dlpack(array):
    if array.__dlpack_device__() != (DLPACK_CUDA, getDevice()):
        raise BufferError("the array is not on the current GPU")
    stream = get_current_stream().ptr or 1
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0), copy=None)
    except TypeError:
        capsule = array.__dlpack__(stream=stream)
    view = capsule.array[...]
    view.base, view._capsule = None, capsule  # As in CuPy, its `data` alone keeps the owner alive.
    return view
