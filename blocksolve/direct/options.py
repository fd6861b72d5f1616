"""The options that factors and preconditioners share."""

from typing import Any, NamedTuple

import numpy as np

from blocksolve.analysis.pattern import Uplo
from blocksolve.backends import backend_of, choose_backend
from blocksolve.backends.protocols.arrays import DType
from blocksolve.backends.protocols.backend import Backend
from blocksolve.matrix.input.arrays import FLOAT32, FLOAT64, count_worlds
from blocksolve.matrix.input.indices import check_choice
from blocksolve.matrix.reading import Stored

_EPSILON = {dtype: float(np.finfo(dtype).eps) for dtype in (FLOAT32, FLOAT64)}


class Options(NamedTuple):
    """What a factor or a preconditioner keeps for life."""

    backend: Backend
    dtype: DType
    batch: int | None
    raises: bool
    uplo: Uplo  # for later matrices that have none of their own

    @property
    def worlds(self) -> int:
        return count_worlds(self.batch)

    @property
    def epsilon(self) -> float:
        return _EPSILON[self.dtype]

    def require_host_to_raise(self) -> None:
        """To raise, the host must read the verdict, which it cannot while a graph is captured.

        A native handle, which is what the CPU records, never raises.
        """
        if self.raises and self.backend.name != "cpu":
            self.backend.require_host_access("raise errors", "make it with errors='status'")


def check_options(stored: Stored, device: Any, errors: Any, home: Backend | None = None) -> Options:
    """By default it computes at `home`, or else where the values are."""
    raises = check_choice("errors", errors, ("raise", "status")) == "raise"
    backend = choose_backend(device, home or backend_of(stored.values))
    return Options(backend, stored.dtype, stored.batch, raises, stored.pattern.uplo)
