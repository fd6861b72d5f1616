"""Checks the caller's `null_space` against a matrix, and makes it orthonormal. This is set-up."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from blocksolve.backends import to_host
from blocksolve.iterative.operators import Operator
from blocksolve.matrix.input.arrays import as_array, count_worlds
from blocksolve.matrix.input.faults import name_world
from blocksolve.matrix.input.indices import check_choice

# A vector depends on the earlier ones if they leave under this many ε of it, in its own type.
DEPENDENT_EPSILONS = 16
# If they leave under this share, the rest may be only the error that the test allows each of them.
# So it is tested by itself, and dropped if it fails.
DOUBTFUL_SHARE = 0.1


class NullSpace(NamedTuple):
    """On the host. Vectors that all worlds share have an axis of one world."""

    given: np.ndarray  # (k, worlds, n), each with a largest entry of 1 or 0
    basis: list[np.ndarray]  # of (worlds, n): orthonormal, or zero in a world that has fewer
    two_sided: np.ndarray  # by world: whether it is the transpose's null space too


def read_null_space(null_space: Any, A: Operator) -> np.ndarray:
    """A copy, as `NullSpace.given`."""
    if isinstance(null_space, str):
        check_choice("null_space, if it is not an array,", null_space, ("constant",))
        return np.ones((1, 1, A.n))
    given = to_host(as_array(null_space, "null_space"))
    vectors = given[:, None] if given.ndim == 1 else given
    if vectors.shape[:-1] not in ((A.n,), (A.batch, A.n)):
        shapes = f"({A.n}, k)" + ("" if A.batch is None else f" or ({A.batch}, {A.n}, k)")
        raise ValueError(f"null_space must have shape {shapes}, not {given.shape}")
    if not np.isfinite(vectors).all():
        raise ValueError("null_space holds a NaN or an infinity")
    vectors = np.moveaxis(vectors if vectors.ndim == 3 else vectors[None], -1, 0)
    vectors = vectors.astype(np.float32 if given.dtype == np.float32 else np.float64, order="C")
    return _divided(vectors, abs(vectors).max(axis=-1, initial=0))


@np.errstate(all="ignore")
def check_null_space(given: np.ndarray, A: Operator, symmetric: bool) -> NullSpace:
    """Raise ValueError for a vector that `A` does not take to zero. A NaN in `A` is passed over."""
    two_sided = np.ones(count_worlds(A.batch), bool)
    if not given.size or not two_sided.size:
        return NullSpace(given, [], two_sided)
    limit, image = math.sqrt(np.finfo(A.dtype).eps), A.relative_image(transpose=False)
    for k, vector in enumerate(given):
        ratios = image(vector)
        for world in np.flatnonzero(ratios > limit):
            raise ValueError(
                f"vector {k} of null_space is not in the matrix's null space"
                f"{name_world(A.batch, int(world))}: ‖A v‖∞ is {ratios[world]:.1e} of "
                f"‖abs(A) abs(v)‖∞, and may be {limit:.1e}. Leave out what a boundary holds"
            )
    if not symmetric:
        transposed = A.relative_image(transpose=True)
        two_sided = ~np.any([transposed(vector) > limit for vector in given], axis=0)
    return NullSpace(given, _orthonormal(given, lambda v: image(v) > limit), two_sided)


def _orthonormal(given: np.ndarray, fails: Callable[[np.ndarray], np.ndarray]) -> list[np.ndarray]:
    """Gram-Schmidt, twice, in each world. It avoids BLAS, whose sums depend on its threads."""
    basis: list[np.ndarray] = []
    for vector in given:
        rest = vector.astype(np.float64)
        rest = _divided(rest, _lengths(rest))
        for earlier in 2 * basis:
            rest = rest - (rest * earlier).sum(axis=-1, keepdims=True) * earlier
        share = _lengths(rest)
        share[share < DEPENDENT_EPSILONS * np.finfo(given.dtype).eps] = 0
        rest = _divided(rest, share)
        doubtful = (share > 0) & (share < DOUBTFUL_SHARE)
        if doubtful.any() and (dropped := doubtful & fails(rest)).any():
            rest = np.where(dropped[:, None], 0, rest)
        if rest.any():
            basis.append(rest)
    return basis


def _lengths(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt((vectors * vectors).sum(axis=-1))


def _divided(vectors: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Zero where the size is."""
    return vectors / np.where(sizes > 0, sizes, np.inf)[..., None]
