"""The options of a numeric factorization."""

import numbers
from typing import Any, NamedTuple

import numpy as np

from blocksolve.analysis.pattern import Uplo
from blocksolve.backends import backend_of, choose_backend
from blocksolve.backends.protocols.arrays import DType
from blocksolve.backends.protocols.backend import Backend
from blocksolve.backends.protocols.direct import Pivoting
from blocksolve.matrix.input.arrays import FLOAT32, FLOAT64, count_worlds
from blocksolve.matrix.input.indices import check_choice, check_count
from blocksolve.matrix.reading import Stored

EPSILON = {dtype: float(np.finfo(dtype).eps) for dtype in (FLOAT32, FLOAT64)}


class Options(NamedTuple):
    """What a factor keeps for life."""

    backend: Backend
    dtype: DType
    batch: int | None
    raises: bool
    uplo: Uplo  # for later matrices that have none of their own
    pivoting: Pivoting
    refine: int

    @property
    def worlds(self) -> int:
        return count_worlds(self.batch)


def check_options(
    stored: Stored,
    assume_a: Any,
    device: Any,
    errors: Any,
    pivot_floor: Any = None,
    refine: Any = 0,
) -> Options:
    indefinite = check_choice("assume_a", assume_a, ("pos", "sym")) == "sym"
    raises = check_choice("errors", errors, ("raise", "status")) == "raise"
    return Options(
        choose_backend(device, backend_of(stored.values)),
        stored.dtype,
        stored.batch,
        raises,
        stored.pattern.uplo,
        Pivoting(_check_floor(pivot_floor, indefinite), indefinite),
        check_count("refine", refine, 0),
    )


def _check_floor(floor: Any, indefinite: bool) -> float:
    if floor is None:
        return 0.0
    if isinstance(floor, bool) or not isinstance(floor, numbers.Real):
        raise TypeError(f"pivot_floor must be a number or None, not {floor!r}")
    if not 0 < float(floor) <= 1:
        raise ValueError(
            f"pivot_floor must be above 0 and at most 1, not {floor}; 4 * np.finfo(dtype).eps "
            "alters only the pivots that would fail"
        )
    if indefinite:
        raise ValueError(
            "pivot_floor is for assume_a='pos'; assume_a='sym' perturbs tiny pivots by itself"
        )
    return float(floor)
