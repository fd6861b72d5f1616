"""A compiled kernel instance, whose every launch is checked."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from blocksolve.backends.cuda.runtime.arguments import TOO_LARGE, converter
from blocksolve.backends.cuda.runtime.signature import Signature
from blocksolve.backends.cuda.runtime.streams import Streams

Extent = int | tuple[int, ...]

# These limits are the same for every compute capability.
_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_BLOCK_LIMITS = (1024, 1024, 64)
DEFAULT_SHARED_BYTES = 48 * 1024


class Kernel:
    """Launched as `kernel(grid, block, *arguments, shared_bytes=0)`; made by `Device.kernel`.

    The work goes on the device's current stream. A grid of no blocks launches nothing, where
    CuPy would run one block. `shared_bytes` is the dynamic shared memory of each block.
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
        if len(arguments) != len(self._converters):
            raise TypeError(
                f"{self.instance} takes {len(self._names)} arguments "
                f"({', '.join(self._names)}), got {len(arguments)}"
            )
        values = tuple(map(operator.call, self._converters, arguments))
        grid = self._checked_extent("grid", grid, 0, _GRID_LIMITS)
        block = self._checked_extent("block", block, 1, _BLOCK_LIMITS)
        if math.prod(block) > self.max_threads:
            raise ValueError(
                f"{self.instance} runs at most {self.max_threads} threads a block, got {block}"
            )
        if 0 in grid:
            return
        with self._device.activate():
            if not 0 <= shared_bytes <= self._granted_shared_bytes:
                self._opt_in(shared_bytes)
            self._function(grid, block, values, shared_mem=shared_bytes)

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
        self._function.max_dynamic_shared_size_bytes = self.max_shared_bytes
        self._granted_shared_bytes = self.max_shared_bytes
