"""A solve that JAX can differentiate, map and compile.

It is one primitive, which is linear in `b`. Its derivatives are the same primitive and a product in
JAX's own operations, so JAX can transpose them and differentiate them again.
"""

import contextlib
import math
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from blocksolve.direct.cache import on_clear
from blocksolve.gradients.solver import Solver, find_solver
from blocksolve.gradients.xla import free_jobs, handler_address, lease_job

__all__ = ["solve"]


def __dir__() -> list[str]:
    return __all__


def solve(plan: Any, values: Any, b: Any, *, assume_a: str = "pos") -> Any:
    """Solve `A x = b`, differentiably in `values` and `b`.

    It is a pure function, for use under any of JAX's transformations. It raises for no values: a
    world that fails is NaN, and its gradient is zero if that of its `x` is.

    Parameters
    ----------
    plan : Plan or Factor
        From `blocksolve.analyze`. A factor gives its kind and its pivots too, and is not changed.
        Under `jax.jit`, close over it or make it a static argument.
    values : Array
        `([batch,] nnz)`, in the stored order of the matrix that was analysed.
    b : Array
        `([batch,] n)` or `([batch,] n, k)`.
    assume_a : {"pos", "sym", "gen"}
        As for `blocksolve.factor`.

    Returns
    -------
    Array
        `x`, with the shape of `b` and the type of `values`.
    """
    solver, values, b = find_solver(plan, assume_a), jnp.asarray(values), jnp.asarray(b)
    if jnp.iscomplexobj(values) or jnp.iscomplexobj(b):
        raise TypeError("values and b must be real numbers")
    dtype = values.dtype if jnp.issubdtype(values.dtype, jnp.floating) else jnp.result_type(float)
    flat, columns = solver.form.read(values.shape, b.shape, dtype.name)
    operands = _vary_alike(values.astype(dtype).reshape(flat), b.astype(dtype).reshape(columns))
    return _solve.bind(*operands, solver=solver, transpose=False).reshape(b.shape)


def _vary_alike(*arrays: Any) -> list[Any]:
    """Under `shard_map`, an operand that all devices share needs the sum of their gradients."""
    axes = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = (tuple(frozenset().union(*axes) - own) for own in axes)
    return [jax.lax.pcast(*pair, to="varying") for pair in zip(arrays, missing, strict=True)]


# `values` is `(..., nnz)` and `b` is `(..., n, k)`. A derivative's solve has a third operand,
# `spoiled`, which is true where the solution that it is the derivative of is not finite.
_solve = Primitive("blocksolve")
_solve.def_impl(partial(xla.apply_primitive, _solve))
_solve.def_abstract_eval(lambda values, b, *spoiled, **_: b)


def _differentiate(primals: Any, tangents: Any, *, solver: Solver, transpose: bool) -> Any:
    """`dx = A⁻¹ (db − dA x)`. NaN is kept out of the product, where 0 · NaN would spread it."""
    (values, _, *earlier), (of_values, of_b, *_) = primals, tangents
    x = _solve.bind(*primals, solver=solver, transpose=transpose)
    spoiled = jnp.logical_or(~jnp.isfinite(x), *earlier or [False])
    if type(of_values) is not ad.Zero:
        change = _multiply(solver, transpose, of_values, -jnp.where(spoiled, 0, x))
        of_b = change if type(of_b) is ad.Zero else of_b + change
    of_b = ad.instantiate_zeros(of_b)
    return x, _solve.bind(values, of_b, spoiled, solver=solver, transpose=transpose)


def _multiply(solver: Solver, transpose: bool, values: Any, v: Any) -> Any:
    """The product of `v` with the matrix of these values, or with its transpose."""
    places, weight = solver.entries
    v = jnp.pad(weight * v, [(0, 0)] * (v.ndim - 2) + [(0, 1), (0, 0)])  # the spare row
    total, within = jnp.zeros_like(v), {"mode": "promise_in_bounds", "wrap_negative_indices": False}
    for rows, columns in places[:, ::-1] if transpose else places:
        terms = values[..., None] * v.at[..., columns, :].get(**within)
        total = total.at[..., rows, :].add(terms, **within)
    return total[..., :-1, :]


def _transpose(
    cotangent: Any, values: Any, b: Any, *spoiled: Any, solver: Solver, transpose: bool
) -> list[Any]:
    if ad.is_undefined_primal(values):
        raise TypeError("a solve is linear in b, but not in its values")
    operands = values, ad.instantiate_zeros(cotangent), *spoiled
    adjoint = _solve.bind(*operands, solver=solver, transpose=not transpose)
    return [None, adjoint, *[None] * len(spoiled)]


def _map(operands: Any, axes: Any, **settings: Any) -> tuple[Any, int]:
    """The new axis joins the batch; or if it shares one matrix, the columns."""
    pairs = list(zip(operands, axes, strict=True))
    size = next(operand.shape[axis] for operand, axis in pairs if axis is not None)
    if axes[0] is not None:
        return _solve.bind(*(batching.bdim_at_front(*pair, size) for pair in pairs), **settings), 0
    vectors = [jnp.moveaxis(batching.bdim_at_front(*pair, size), 0, -1) for pair in pairs[1:]]
    x = _solve.bind(operands[0], *(jax.lax.collapse(each, -2) for each in vectors), **settings)
    return x.reshape(vectors[0].shape), x.ndim


def _lower(call: Any, context: Any, *operands: Any, solver: Solver, transpose: bool) -> Any:
    def compute(values: Any, b: Any, spoiled: Any = None) -> Any:
        x = call(context, solver, transpose, values, b) if b.size else b
        if spoiled is None:
            return x
        x = jnp.where(spoiled.any(-2, keepdims=True), np.nan, x)
        return jnp.where(b.any(-2, keepdims=True), x, 0)

    return mlir.lower_fun(compute, multiple_results=False)(context, *operands)


def _call_handler(context: Any, solver: Solver, transpose: bool, values: Any, b: Any) -> Any:
    _register_handler()
    lease = lease_job(solver, values.dtype, math.prod(b.shape[:-2]) if b.ndim > 2 else None)
    context.module_context.add_keepalive(lease)
    free_jobs(_is_idle)
    b, attributes = jnp.moveaxis(b, -1, 0), {"key": lease.key, "transpose": int(transpose)}
    return jnp.moveaxis(jax.ffi.ffi_call("blocksolve", b)(values, b, **attributes), 0, -1)


def _is_idle() -> bool:
    """Whether no program is at work on a result that anyone still holds."""
    with contextlib.suppress(RuntimeError):  # another thread has just deleted or donated an array
        return all(array.is_ready() for array in jax.live_arrays("cpu"))
    return False


@cache
def _register_handler() -> None:
    jax.ffi.register_ffi_target("blocksolve", jax.ffi.pycapsule(handler_address()))


def _call_back(context: Any, solver: Solver, transpose: bool, values: Any, b: Any) -> Any:
    return buffer_callback(partial(_launch, solver, transpose), b)(values, b)


def _launch(solver: Solver, transpose: bool, execution: Any, x: Any, values: Any, b: Any) -> None:
    """XLA calls this with its own buffers. It puts the kernels on XLA's stream, and returns."""
    solver.solve((values, b, x), execution.stream, transpose=transpose)


ad.primitive_jvps[_solve] = _differentiate
ad.primitive_transposes[_solve] = _transpose
batching.primitive_batchers[_solve] = _map
mlir.register_lowering(_solve, partial(_lower, _call_handler), platform="cpu")
mlir.register_lowering(_solve, partial(_lower, _call_back), platform="cuda")
on_clear.append(partial(free_jobs, _is_idle))
