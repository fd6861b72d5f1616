"""RawModule and RawKernel on the host executor. They reject what CuPy lets through unchecked."""

import functools
import math

import numpy as np

from blocksolve.backends.cuda.runtime.arguments import PackedStruct
from blocksolve.backends.cuda.runtime.signature import read_signature
from tests.cuda_host.executor import KernelError, Region, load_kernel
from tests.cuda_host.standin.arrays import ndarray
from tests.cuda_host.standin.machine import MAX_SHARED_BYTES, Launch, getDevice, machine
from tests.cuda_host.standin.streams import Work, active_queue

DEFAULT_SHARED_BYTES = 48 * 1024


class RawModule:
    def __init__(self, *, code=None, options=(), name_expressions=None):
        if type(options) is not tuple:
            raise TypeError("the options must be a tuple")
        self._code = code
        self._instances = tuple(name_expressions or ())

    def get_function(self, name):
        if name not in self._instances:
            raise ValueError(f"{name} is not among the module's name expressions")
        return RawKernel(self._code, name)


class RawKernel:
    def __init__(self, code, name):
        self.name = name
        self._code = code
        self._parameters = read_signature(code, name).parameters
        self._opted_in = {}
        self._static_bytes = self._load().static_shared_bytes
        if self._static_bytes > DEFAULT_SHARED_BYTES:
            raise KernelError(f"{name} has more than 48 KB of static shared memory")

    @property
    def shared_size_bytes(self):
        return self._static_bytes

    @property
    def max_threads_per_block(self):
        return self._load().max_threads

    @property
    def max_dynamic_shared_size_bytes(self):
        return self._opted_in.get(getDevice(), DEFAULT_SHARED_BYTES - self._static_bytes)

    @max_dynamic_shared_size_bytes.setter
    def max_dynamic_shared_size_bytes(self, size):
        if size + self._static_bytes > MAX_SHARED_BYTES:
            raise KernelError(f"{self.name} asks for more shared memory than the device has")
        self._opted_in[getDevice()] = size

    def __call__(self, grid, block, args, *, shared_mem=0):
        if type(grid) is not tuple or type(block) is not tuple or type(args) is not tuple:
            raise TypeError("the grid, the block and the arguments must be tuples")
        if machine().idle:
            machine().idle_launches += 1
            return
        grid, block = (*grid, 1, 1)[:3], (*block, 1, 1)[:3]
        self._check_shape(grid, block, shared_mem)
        if len(args) != len(self._parameters):
            raise KernelError(f"{self.name} takes {len(self._parameters)} arguments")
        values = [self._bytes_of(*pair) for pair in zip(self._parameters, args, strict=True)]
        pointers = list(self._pointers(args))
        regions = [self._region(parameter, array) for parameter, array in pointers]
        run = functools.partial(self._load().run, grid, block, values, regions, shared_mem)
        # A GPU's pool reuses memory in stream order, so pending work keeps the bytes it uses.
        run.memory = [array._view for _, array in pointers]
        order, traffic = machine().order, machine().traffic
        skipped = max(math.prod(grid) - (machine().last_blocks or math.inf), 0)
        allocations = tuple(array._allocation for _, array in pointers)
        launch = Launch(self.name, grid, block, shared_mem)
        active_queue().submit(Work(lambda: run(order, traffic, skipped), allocations, launch))

    def _load(self):
        return load_kernel(self._code, self.name, machine().checked)

    def _check_shape(self, grid, block, shared_bytes):
        too_many_blocks = grid[0] >= 2**31 or max(grid[1:]) > 65535
        too_many_threads = math.prod(block) > self.max_threads_per_block or block[2] > 64
        if min(*grid, *block) < 1 or too_many_blocks or too_many_threads:
            raise KernelError(f"{self.name} cannot be launched as {grid} blocks of {block}")
        if not 0 <= shared_bytes <= self.max_dynamic_shared_size_bytes:
            raise KernelError(f"{self.name} has not opted in to {shared_bytes} shared bytes")

    def _bytes_of(self, parameter, value):
        if parameter.is_pointer and value is None:
            return bytes(8)
        kind = ndarray if parameter.is_pointer else PackedStruct if parameter.fields else np.generic
        dtype = (
            np.dtype((np.void, parameter.dtype.itemsize)) if parameter.fields else parameter.dtype
        )
        if not isinstance(value, kind) or value.dtype != dtype:
            raise KernelError(f"{self.name}: {parameter.name} is not a {parameter.spelling}")
        return (np.uint64(value.data.ptr) if parameter.is_pointer else value).tobytes()

    def _pointers(self, arguments):
        """Each device array with its parameter, inside structs too, whose bytes must agree."""
        for parameter, value in zip(self._parameters, arguments, strict=True):
            if parameter.is_pointer and value is not None:
                yield parameter, value
            for offset, (field, array) in value.pointers.items() if parameter.fields else ():
                address = np.frombuffer(value, np.uint64, 1, offset)
                if array.dtype != field.dtype or address != array.data.ptr:
                    raise KernelError(f"{self.name}: {field.name} is not a {field.spelling}")
                yield field, array

    def _region(self, parameter, array):
        pointer = array.data
        if not array.flags.c_contiguous or pointer.device_id != getDevice():
            raise KernelError(f"{self.name}: {parameter.name} is strided, or on another device")
        writable = not parameter.is_const
        return Region(parameter.name, pointer.ptr, array.nbytes, array.itemsize, writable)
