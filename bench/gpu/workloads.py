"""The problems that we and the peers are given. Each stage builds the same ones for itself."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from bench import problems, robots
from bench.accuracy import Check, product_check, residual_check, solution_check
from bench.sizes import MODES

Result = dict[str, Any]
Jobs = Iterator[Callable[[], Result | None]]


class Sizes(NamedTuple):
    tiny: bool
    worlds: int
    product_side: int  # of the solid that is multiplied; at 50 even its float32 values pass L2
    copied_floats: int
    multiplied_rows: int
    flow_side: int  # at 100, generating the matrix takes several GB of the host's memory


FULL = Sizes(
    False, worlds=8192, product_side=50, copied_floats=1 << 26, multiplied_rows=4096, flow_side=100
)
TINY = Sizes(True, worlds=3, product_side=2, copied_floats=64, multiplied_rows=8, flow_side=2)


class Problem(NamedTuple):
    name: str
    A: Any  # an `Inertia`, a dense stack or a whole sparse matrix
    b: np.ndarray  # for a product, the vector that is multiplied
    check: Check


def humanoids(sizes: Sizes) -> Problem:
    M = robots.humanoids(sizes.worlds)
    return _system("humanoids", M._replace(values=M.values.astype(np.float32)), (sizes.worlds, M.n))


def dense(sizes: Sizes) -> Problem:
    return _system(
        "dense81", problems.dense_batch(sizes.worlds, 81, np.float32), (sizes.worlds, 81)
    )


def meshes(sizes: Sizes) -> Iterator[Problem]:
    for name in ("solid", "cloth"):
        A = MODES["tiny" if sizes.tiny else "full"].meshes()[name]()
        b = problems.vectors(A.shape[0])
        yield Problem(name, A, b, solution_check(A, b))


def products(sizes: Sizes) -> Iterator[Problem]:
    solid = problems.springs(*[sizes.product_side] * 3)
    for dtype in (np.float32, np.float64):
        A, x = solid.astype(dtype), problems.vectors(solid.shape[0], dtype=dtype)
        yield Problem(f"product-{x.dtype}", A, x, product_check(A, x))


def flow(sizes: Sizes) -> Problem:
    A = problems.euler((sizes.flow_side,) * 3).astype(np.float32)
    x = problems.vectors(A.shape[0], dtype=np.float32)
    return Problem("product-int8", A, x, product_check(A, x))


def soft_solid(sizes: Sizes) -> Problem:
    A = MODES["tiny" if sizes.tiny else "full"].block_matrices()["springs"]()
    b = problems.vectors(A.shape[0])
    return Problem("cg", A, b, residual_check(A, b))


def lower(A: sp.csr_array) -> sp.csr_array:
    return sp.tril(A, format="csr")


def _system(name: str, A: Any, shape: tuple[int, int]) -> Problem:
    b = problems.vectors(*shape, dtype=np.float32)
    return Problem(name, A, b, solution_check(A, b))
