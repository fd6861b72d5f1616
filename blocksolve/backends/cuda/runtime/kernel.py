"""A compiled kernel instance, whose launches are checked, and launches that are checked once."""

import math
import operator
import struct
from collections.abc import Iterable, Sequence
from typing import Any

from blocksolve.backends.cuda.runtime.arguments import TOO_LARGE, PackedStruct, converter
from blocksolve.backends.cuda.runtime.signature import Parameter, Signature
from blocksolve.backends.cuda.runtime.streams import Launch, Streams

Extent = int | tuple[int, ...]

# These limits are the same for every compute capability.
_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_BLOCK_LIMITS = (1024, 1024, 64)
DEFAULT_SHARED_BYTES = 48 * 1024
_ADDRESS = struct.Struct("Q")


class Kernel:
    """Launched as `kernel(grid, block, *arguments, shared_bytes=0)`; made by `Device.kernel`.

    The work goes on the device's current stream. A grid of no blocks launches nothing.
    `shared_bytes` is the dynamic shared memory of each block.
    """

    def __init__(
        self,
        device: Streams,
        function: Any,
        signature: Signature,
        array_type: type,
        shared_limit: int,
    ) -> None:
        self.instance = signature.instance
        self._device = device
        self._function = function
        self._names = [parameter.name for parameter in signature.parameters]
        self._converters = [
            converter(item, f"{self.instance}: {item.name}", array_type, device.index)
            for item in signature.parameters
        ]
        # Registers and launch bounds can hold a kernel below the device's 1024 threads.
        self.max_threads: int = function.max_threads_per_block
        self.max_shared_bytes: int = shared_limit - function.shared_size_bytes
        self._granted_shared_bytes = DEFAULT_SHARED_BYTES - function.shared_size_bytes

    def __call__(self, grid: Extent, block: Extent, *arguments: Any, shared_bytes: int = 0) -> None:
        self._device.submit([self.prepare(grid, block, *arguments, shared_bytes=shared_bytes)])

    def prepare(
        self, grid: Extent, block: Extent, *arguments: Any, shared_bytes: int = 0
    ) -> Launch:
        """Check and pack a launch, for `Streams.submit` to make any number of times."""
        if len(arguments) != len(self._converters):
            raise TypeError(
                f"{self.instance} takes {len(self._names)} arguments "
                f"({', '.join(self._names)}), got {len(arguments)}"
            )
        values = list(map(operator.call, self._converters, arguments))
        grid = self._checked_extent("grid", grid, 0, _GRID_LIMITS)
        block = self._checked_extent("block", block, 1, _BLOCK_LIMITS)
        if math.prod(block) > self.max_threads:
            raise ValueError(
                f"{self.instance} runs at most {self.max_threads} threads a block, got {block}"
            )
        if not 0 <= shared_bytes <= self._granted_shared_bytes:
            self._opt_in(shared_bytes)
        return Launch(self._function, grid, block, values, shared_bytes)

    def _checked_extent(
        self, what: str, extent: Extent, lowest: int, limits: Sequence[int]
    ) -> tuple[int, ...]:
        if type(extent) is int and lowest <= extent <= limits[0]:
            return (extent,)
        sizes = tuple(map(operator.index, extent if isinstance(extent, tuple) else (extent,)))
        if what == "grid" and sizes and sizes[0] > limits[0]:
            raise ValueError(
                f"{self.instance} needs a grid of {sizes[0]:,} thread blocks, but a GPU takes "
                f"{limits[0]:,}; {TOO_LARGE}"
            )
        within = all(lowest <= size <= limit for size, limit in zip(sizes, limits, strict=False))
        if not (within and 1 <= len(sizes) <= 3):
            raise ValueError(
                f"{self.instance}: the {what} {sizes} must have one to three sizes, "
                f"each from {lowest} to {limits}"
            )
        return sizes

    def _opt_in(self, shared_bytes: int) -> None:
        """Lift the 48 KB limit, all the way, so that no thread lowers what another relies on."""
        if not 0 <= shared_bytes <= self.max_shared_bytes:
            raise ValueError(
                f"{self.instance} can have 0 to {self.max_shared_bytes} bytes of dynamic shared "
                f"memory on {self._device.name}, got {shared_bytes}"
            )
        with self._device.activate():
            self._function.max_dynamic_shared_size_bytes = self.max_shared_bytes
        self._granted_shared_bytes = self.max_shared_bytes


class Template:
    """Launches that are made again with other arrays in the place of some, and no new checks.

    The `models` must be different objects, which the launches take whole: views made for the
    purpose. Whoever calls it answers for its arrays being of their sizes and types, contiguous and
    on this GPU. It keeps none of them alive, and serves one thread at a time.
    """

    def __init__(self, device: Streams, launches: Iterable[Launch], models: Sequence[Any]) -> None:
        self._device, self._launches = device, list(launches)
        self._arguments: list[tuple[int, list[Any], int]] = []  # which array, and where it goes
        self._fields: list[tuple[int, PackedStruct, int, Parameter]] = []
        index = {id(model): k for k, model in enumerate(models) if model is not None}
        for launch in self._launches:
            for place, argument in enumerate(launch.arguments):
                if id(argument) in index:
                    self._arguments.append((index[id(argument)], launch.arguments, place))
                for offset, (field, array) in getattr(argument, "pointers", {}).items():
                    if id(array) in index:
                        self._fields.append((index[id(array)], argument, offset, field))

    def __call__(self, *arrays: Any) -> None:
        try:
            for k, arguments, place in self._arguments:
                arguments[place] = arrays[k]
            for k, packed, offset, field in self._fields:
                _ADDRESS.pack_into(packed, offset, arrays[k].data.ptr)  # type: ignore[arg-type]
                packed.pointers[offset] = field, arrays[k]
            self._device.submit(self._launches)
        finally:
            for _, arguments, place in self._arguments:
                arguments[place] = None
            for _, packed, offset, _ in self._fields:
                packed.pointers.pop(offset, None)
