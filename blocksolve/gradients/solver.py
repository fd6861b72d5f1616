"""A solve as a pure function of its values and `b`, and the pool of factors that computes it.

With `A x = b` and `λ = A⁻ᵀ x̄`, the gradient of `b` is `λ`, and that of `A` is `−λ xᵀ`. Each
framework writes that in its own operations, so that it can differentiate them again.
"""

import contextlib
import math
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.pattern import Pattern
from blocksolve.backends import backend_of, to_host
from blocksolve.backends.cpu import CPU
from blocksolve.backends.cuda.runtime.device import open_device, use_stream
from blocksolve.backends.cuda.runtime.interop import gpu_index
from blocksolve.backends.protocols.arrays import DType
from blocksolve.direct import cache
from blocksolve.direct.factor import Factor, Plan, Recipe, recipe_of
from blocksolve.direct.kinds import KINDS, check_kind
from blocksolve.direct.options import Options
from blocksolve.errors import Failure
from blocksolve.matrix.input.arrays import FLOAT64, as_array
from blocksolve.matrix.input.indices import check_choice
from blocksolve.matrix.reading import Stored

# The factors that wait for another call. A simulation's other ones are freed with its graph.
MOST_IDLE, MOST_IDLE_BYTES = 8, 256 * 2**20
REFINE = 10  # as for `blocksolve.factor`

Shape = tuple[int, ...]


class Form(NamedTuple):
    """What a solve's arguments are checked against."""

    n: int
    values_shape: Shape
    dtype: str | None  # that of a factor whose pivots serve no other

    def read(self, values: Shape, b: Shape, dtype: str) -> tuple[Shape, Shape]:
        """The shapes `([batch,] nnz)` and `([batch,] n, columns)` that these stand for."""
        if dtype not in ("float32", "float64"):
            raise TypeError(f"values must be float32 or float64, not {dtype}")
        if self.dtype not in (None, dtype):
            raise TypeError(
                f"values are {dtype}, but the factor's pivots were planned in {self.dtype}; "
                "convert the values, or factor a matrix of their type"
            )
        flat = (math.prod(self.values_shape),)
        batch = () if values == self.values_shape or values == flat else values[:1]
        if values[len(batch) :] != self.values_shape and values[len(batch) :] != flat:
            raise ValueError(
                f"values must have shape {self.values_shape} for this pattern, with or without a "
                f"batch axis before it, not {values}"
            )
        rows = (*batch, self.n)
        if b != rows and b[:-1] != rows:
            raise ValueError(
                f"for values of shape {values}, b must have shape {rows}, with or without an axis "
                f"of columns after it, not {b}"
            )
        return batch + flat, (*rows, 1 if b == rows else b[-1])


class Entries(NamedTuple):
    """The matrix as a linear function of the values.

    For each term `t`, slot `s` adds `weight` times its value to the entry `places[t, :, s]`. A slot
    that has no such term points to the spare row and column `n`.
    """

    places: Indices  # (terms, 2, slots)
    weight: float


def list_entries(pattern: Pattern, is_symmetric: bool) -> Entries:
    """A symmetric kind that reads both triangles stands for their average."""
    n, own = pattern.shape[0], np.array(pattern.coordinates())
    if pattern.uplo is not None:
        below = (own[0] - own[1]) * (1 if pattern.uplo == "L" else -1)
        terms = np.where(below >= 0, own, n), np.where(below > 0, own[::-1], n)
        return Entries(np.array(terms), 1.0)
    if not is_symmetric:
        return Entries(own[None], 1.0)
    rows, columns = own.astype(np.int64)
    own = np.sort(own, axis=0)  # mirrors add their terms in one order, and so round alike
    own = np.where(np.isin(columns * n + rows, rows * n + columns), own, n)  # a lone one stays 0
    return Entries(np.array([own, own[::-1]]), 0.5)


class Purpose(NamedTuple):
    """What a pooled factor is laid out for. Two streams never share one, so neither must wait."""

    solver: "Solver"
    options: Options
    stream: int | None


class Loan:
    """A factor that no other call overwrites for as long as this lives."""

    def __init__(self, purpose: Purpose) -> None:
        self.purpose, self.factor = purpose, _take_idle(purpose)
        self.give_back = weakref.finalize(self, _keep_idle, purpose, self.factor)


class Solver:
    """A recipe's solves. No result depends on an earlier call, or on which factor is lent."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, pattern = recipe, recipe.pattern
        dtype = None if recipe.dtype is None else recipe.dtype.name
        self.form = Form(pattern.shape[0], pattern.values_shape, dtype)

    def __repr__(self) -> str:
        return f"<{self.recipe.kind.method.name} solver for {self.form.n:,} rows>"

    @property
    def entries(self) -> Entries:
        plan, pattern, _, kind = self.recipe[:4]
        key = pattern, kind.method.is_symmetric
        return plan.memo.get((Entries, *key), lambda: list_entries(*key))

    def options(self, dtype: DType, batch: int | None, backend: Any = CPU) -> Options:
        return Options(backend, dtype, batch, False, self.recipe.pattern.uplo)

    def solve(
        self,
        arrays: tuple[Any, Any, Any],
        stream: int | None = None,
        *,
        transpose: bool = False,
        raises: bool = False,
        loan: Loan | None = None,
    ) -> Loan:
        """Write `x`, and return the factor. `loan` is an earlier call's, for the same values.

        `arrays` are the contiguous `values`, `b` and `x` of any library, as `Form.read` shapes
        them, but with any number of batch axes. `stream` is a handle if they are on a GPU.
        """
        with _on_stream(arrays[0], stream):
            values, b, x = map(as_array, arrays, ("values", "b", "x"))
            batch = None if values.ndim == 1 else math.prod(values.shape[:-1])
            if values.ndim > 2:
                values = values.reshape(batch, values.shape[-1])
                b, x = (array.reshape(batch, *array.shape[-2:]) for array in (b, x))
            options = self.options(values.dtype, batch, backend_of(values))
            purpose = Purpose(self, options, stream)
            if loan is not None and loan.purpose == purpose:
                loan.factor.solve(b, out=x, transpose=transpose)
            elif transpose:
                (loan := Loan(purpose)).factor.refactor(values).solve(b, out=x, transpose=True)
            else:
                (loan := Loan(purpose)).factor.factor_solve(values, b, out=x)
            if options.backend.is_recording():
                loan.give_back.detach()
                _recorded.add(loan)
            if raises:
                (options := options._replace(raises=True)).require_host_to_raise()
                if to_host(loan.factor.failure).max(initial=0) > Failure.FLOORED:
                    # A factor of these values alone tells what is wrong, or finds better pivots.
                    stored = Stored(self.recipe.pattern, values, batch)
                    own = Factor(Plan(self.recipe.plan), stored, options, self.recipe.kind)
                    own.solve(b, out=x, transpose=transpose)
            return loan


_solvers: "weakref.WeakValueDictionary[Any, Solver]" = weakref.WeakValueDictionary()
_idle: dict[Factor, Purpose] = {}  # the oldest comes first; under no lock, see `locks.py`
_recorded: set[Loan] = set()  # a CUDA graph may be replayed at any time

_UNBATCHED = Options(CPU, FLOAT64, None, False, None)
_PLAIN_KINDS = {name: check_kind(name, None, REFINE, _UNBATCHED) for name in KINDS}

cache.on_clear.append(_idle.clear)


def find_solver(plan: Any, assume_a: Any) -> Solver:
    """The one solver for a plan and a kind, or for a factor as it is now."""
    if type(plan) not in (Plan, Factor):
        raise TypeError(
            "plan must be what blocksolve.analyze returns, or the factor of a stored matrix, "
            f"not a {type(plan).__name__}"
        )
    recipe = recipe_of(plan, _PLAIN_KINDS[check_choice("assume_a", assume_a, tuple(KINDS))])
    if assume_a not in ("pos", name := recipe.kind.method.name):
        raise ValueError(f"the factor has assume_a={name!r}, not {assume_a!r}; leave that out")
    if not recipe.pattern.takes_values:
        raise TypeError(
            "this pattern came from a format with no stored order of values; "
            "analyze a CSR, CSC, BSR, COO or dense matrix"
        )
    if recipe.source is not None:  # a tensor is a copy, so its address tells nothing
        recipe.source.check_copies()
    key = id(recipe.plan), id(recipe.pattern), id(recipe.source), id(recipe.reference), recipe.kind
    return _solvers.get(key) or _solvers.setdefault(key, Solver(recipe))


@contextlib.contextmanager
def _on_stream(array: Any, stream: int | None) -> Iterator[None]:
    if stream is None:
        yield
        return
    with open_device(gpu_index(array)).activate(), use_stream(stream):
        yield


def _take_idle(purpose: Purpose) -> Factor:
    for factor, own in reversed(_idle.copy().items()):
        if own == purpose and _idle.pop(factor, None) is not None:
            return factor
    return purpose.solver.recipe.blank_factor(purpose.options)


def _keep_idle(purpose: Purpose, factor: Factor) -> None:
    _idle[factor], room = purpose, MOST_IDLE_BYTES
    for place, (kept, (solver, options, _)) in enumerate(reversed(_idle.copy().items())):
        size = solver.recipe.plan.nnz * options.worlds * options.dtype.itemsize
        if place < MOST_IDLE and size <= room:
            room -= size
        else:
            _idle.pop(kept, None)
