"""Spots the calls that need no further check and no staging.

An engine's step leaves little of Python in the caches. The general way to a kernel then takes a
tenth of a millisecond, which is longer than many a small batch does.
"""

from typing import Any

import numpy as np

from blocksolve.backends.cuda.runtime.interop import warp_captures_on_host
from blocksolve.direct.options import Options
from blocksolve.matrix.input.arrays import BOOL


class Plain:
    """Host arrays of a CPU factor's own type and shapes, contiguous and apart."""

    def __init__(self, n: int, options: Options) -> None:
        self._worlds = () if options.batch is None else (options.batch,)
        self._vector, self._raises = (*self._worlds, n), options.raises
        on_host = options.backend.name == "cpu"
        self._dtype = options.dtype if on_host and not options.pivoting.indefinite else None

    def takes_values(self, values: Any, shape: tuple[int, ...]) -> bool:
        return self._takes(values, self._worlds + shape) and not warp_captures_on_host()

    def place_for(self, b: Any, out: Any) -> np.ndarray | None:
        """Where to put the solution for one right-hand side, if the vectors are plain."""
        if not self._takes(b, self._vector) or warp_captures_on_host():
            return None
        if out is None:
            return np.empty(self._vector, self._dtype)
        if b is out:
            return None if self._raises else out  # an error must not cost the caller b
        return out if self._takes(out, self._vector) and are_apart(b, out) else None

    def takes_mask(self, mask: Any) -> bool:
        if type(mask) is not np.ndarray or mask.dtype is not BOOL:
            return mask is None
        return mask.shape == self._worlds != () and mask.flags.c_contiguous

    def _takes(self, array: Any, shape: tuple[int, ...]) -> bool:
        if type(array) is not np.ndarray or array.dtype is not self._dtype:
            return False
        return array.shape == shape and array.flags.carray


def are_apart(a: np.ndarray, b: np.ndarray) -> bool:
    return a is not b and ((a.flags.owndata and b.flags.owndata) or not np.may_share_memory(a, b))
