"""Calls the caller's own operators and functions, on arrays that live where they expect them."""

from collections.abc import Callable
from typing import Any

from scipy.sparse.linalg import LinearOperator

from blocksolve.backends import choose_backend, transfer
from blocksolve.backends.cpu import CPU
from blocksolve.backends.iterative_protocol import Flow
from blocksolve.backends.protocol import Array, Backend
from blocksolve.direct.inverse import Inverse
from blocksolve.matrix.arrays import as_array, copy_to


def is_cupy_operator(operator: Any) -> bool:
    return any(kind.__module__.startswith("cupyx.") for kind in type(operator).__mro__)


def through_matvec(operator: Any, backend: Backend) -> Callable[[Flow], None]:
    """SciPy's operators get host arrays, and CuPy's device arrays, wherever the solver runs."""
    on_host = isinstance(operator, LinearOperator) and not isinstance(operator, Inverse)
    place = (
        CPU
        if on_host
        else choose_backend("cuda", backend)
        if is_cupy_operator(operator)
        else backend
    )

    def apply(flow: Flow) -> None:
        if flow.columns == 1:
            return call(operator.matvec, flow.x.reshape(-1), flow.y, place)
        # A column at a time, since a matvec that is written for vectors may misread a matrix.
        x, y = flow.x[0].T, place.empty(flow.x[0].T.shape, flow.y.dtype)
        for column in range(flow.columns):
            call(operator.matvec, x[column], y[column], place)
        transfer(flow.y[0], y.T)

    return apply


def call(function: Callable[[Array], Any], x: Array, y: Array, place: Backend) -> None:
    """y ← function(x). The function gets a copy, which it may keep or change."""
    result = as_array(function(copy_to(place, x, x.dtype)), "an operator's result")
    if result.shape != x.shape:
        raise ValueError(
            f"an operator returned shape {result.shape} for an array of shape {x.shape}"
        )
    transfer(y.reshape(x.shape), result)
