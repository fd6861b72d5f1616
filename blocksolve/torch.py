"""A solve that PyTorch can differentiate, map and compile.

Operators take only tensors and numbers. So a solver goes by its *key*, and a factor by a *ticket*:
a tensor that holds the number of a loan, which ends when the tensor's memory is freed. Autograd
saves the ticket with the graph, and so does compiled code.
"""

import itertools
import secrets
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.forward_ad import _set_fwd_grad_enabled, unpack_dual

from blocksolve.gradients.solver import Form, Loan, Solver, find_solver
from blocksolve.matrix.input.indices import check_choice

__all__ = ["solve"]


def __dir__() -> list[str]:
    return __all__


def solve(plan: Any, values: Any, b: Any, *, assume_a: str = "pos", errors: str = "raise") -> Any:
    """Solve `A x = b`, differentiably in `values` and `b`.

    It is a pure function. The backward pass reuses the factor, which is kept with the graph.

    Parameters
    ----------
    plan : Plan or Factor
        From `blocksolve.analyze`. A factor gives its kind and its pivots too, and is not changed.
    values : Tensor
        `([batch,] nnz)`, in the stored order of the matrix that was analysed.
    b : Tensor
        `([batch,] n)` or `([batch,] n, k)`, on the same device.
    assume_a : {"pos", "sym", "gen"}
        As for `blocksolve.factor`.
    errors : {"raise", "status"}
        With "status", and always under `torch.compile`, nothing waits for a GPU, and a world that
        fails is NaN. Its gradient is zero if that of its `x` is.

    Returns
    -------
    Tensor
        `x`, with the shape of `b` and the type of `values`.
    """
    raises = check_choice("errors", errors, ("raise", "status")) == "raise"
    for name, tensor in ("values", values), ("b", b):
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_complex():
            raise TypeError(f"{name} must be a dense tensor of real numbers")
    if values.device != b.device or values.device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"values are on {values.device} and b is on {b.device}; both must be on the CPU, or on "
            "one CUDA device"
        )
    if torch.compiler.is_compiling():
        (key, *form), raises = _pin(plan, assume_a), False
    else:
        solver = find_solver(plan, assume_a)
        key, form = _key_of(solver), list(solver.form)
    values = values if values.is_floating_point() else values.double()
    dtype = str(values.dtype).removeprefix("torch.")
    flat, columns = Form(*form).read(tuple(values.shape), tuple(b.shape), dtype)
    return _apply(values.reshape(flat), b.to(values.dtype).reshape(columns), key, raises).view_as(b)


_keys: "weakref.WeakKeyDictionary[Solver, int]" = weakref.WeakKeyDictionary()
_solvers: "weakref.WeakValueDictionary[int, Solver]" = weakref.WeakValueDictionary()
_pinned: set[Solver] = set()
_places: "weakref.WeakKeyDictionary[Solver, dict[Any, Tensor]]" = weakref.WeakKeyDictionary()
_loans: "weakref.WeakValueDictionary[int, Loan]" = weakref.WeakValueDictionary()
_numbers = itertools.count(1)


def _key_of(solver: Solver) -> int:
    """It is random, since PyTorch keeps compiled graphs on disk, where other processes meet it."""
    key = _keys.get(solver) or _keys.setdefault(solver, 1 + secrets.randbits(62))
    _solvers[key] = solver
    return key


@torch.compiler.assume_constant_result
def _pin(plan: Any, assume_a: str) -> tuple[Any, ...]:
    """The key and the form of a solver that is kept for good, as compiled code may be."""
    _pinned.add(solver := find_solver(plan, assume_a))
    return _key_of(solver), *solver.form


@torch.compiler.allow_in_graph
def _apply(values: Tensor, b: Tensor, key: int, raises: bool) -> Tensor:
    """Dynamo would break the graph at a function with a rule for tangents, so it may not look."""
    return _Solve.apply(values, b, None, key, False, raises)[0]


class _Solve(torch.autograd.Function):
    """`values` is `(..., nnz)` and `b` is `(..., n, k)`. With a ticket, it is a derivative's."""

    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, Tensor]:
        return torch.ops.blocksolve.solve.default(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        values, _, given, ctx.key, ctx.transpose, ctx.raises = inputs
        ctx.solver, (x, ticket) = _solvers[ctx.key], output
        ctx.mark_non_differentiable(ticket)
        ctx.set_materialize_grads(False)
        saved = values, x, ticket if given is None else given
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if cotangent is None:
            return (None,) * 6
        (values, x, ticket), gradient = ctx.saved_tensors, None
        adjoint, _ = _Solve.apply(values, cotangent, ticket, ctx.key, not ctx.transpose, ctx.raises)
        if ctx.needs_input_grad[0]:
            x = torch.where(x.isfinite() | adjoint.any(-2, keepdim=True), x, 0)  # not 0 · NaN
            gradient = _outer(ctx, -ctx.solver.entries.weight * adjoint, x)
        return gradient, adjoint, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, of_values: Tensor | None, of_b: Tensor | None, *_: None) -> tuple[Any, None]:
        """PyTorch turns tangents off in here, so an outer `jvp` would silently miss this part."""
        (values, x, ticket), residual = ctx.saved_tensors, of_b
        with _set_fwd_grad_enabled(True):
            if of_values is not None:
                change = _multiply(ctx, of_values, -ctx.solver.entries.weight * x)
                residual = change if of_b is None else of_b + change
            inputs = unpack_dual(values).primal, residual, ticket
            return _Solve.apply(*inputs, ctx.key, ctx.transpose, ctx.raises)[0], None

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], values: Tensor, b: Tensor, *rest: Any) -> Any:
        """The new axis joins the batch; or if it shares one matrix, the columns."""
        if axes[0] is None:
            b = b.movedim(axes[1], -1)
            x, ticket = _Solve.apply(values, b.flatten(-2), *rest)
            return (x.view_as(b), ticket), (b.ndim - 1, None)
        b = b.expand(info.batch_size, *b.shape) if axes[1] is None else b.movedim(axes[1], 0)
        return _Solve.apply(values.movedim(axes[0], 0), b, *rest), (0, None)


def _terms(ctx: Any, device: Any) -> Tensor:
    places = torch.ops.blocksolve.places.default(ctx.key, device)
    return places.flip(1) if ctx.transpose else places


def _by_rows(vectors: Tensor) -> Tensor:
    """`(n + 1, ..., k)`, with the spare row. To gather a row of all worlds is then one copy."""
    rows = vectors.movedim(-2, 0)
    return torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])]).contiguous()


def _outer(ctx: Any, u: Tensor, v: Tensor) -> Tensor:
    """For each slot, the sum of its entries of `u vᵀ`."""
    u, v, total = _by_rows(u), _by_rows(v), None
    for rows, columns in _terms(ctx, u.device):
        left, right = u.index_select(0, rows), v.index_select(0, columns)
        total = left * right if total is None else torch.addcmul(total, left, right)
    assert total is not None
    return (total.squeeze(-1) if total.shape[-1] == 1 else total.sum(-1)).movedim(0, -1)


def _multiply(ctx: Any, values: Tensor, v: Tensor) -> Tensor:
    """The product of `v` with the matrix of these values."""
    v, values = _by_rows(v), values.movedim(-1, 0)[..., None]
    total = torch.zeros_like(v)
    for rows, columns in _terms(ctx, v.device):
        total = total.index_add(0, rows, values * v.index_select(0, columns))
    return total[:-1].movedim(0, -2)


# The operators, which see plain tensors.

torch.library.define(
    "blocksolve::solve",
    "(Tensor values, Tensor b, Tensor? ticket, int key, bool transpose, bool raises) "
    "-> (Tensor, Tensor)",
    tags=torch.Tag.cudagraph_unsafe,
)
torch.library.define("blocksolve::places", "(int key, Device device) -> Tensor")


class _Ticket(np.ndarray):
    loan: Loan


@torch.library.impl("blocksolve::solve", "default")
def _solve(
    values: Tensor, b: Tensor, ticket: Tensor | None, key: int, transpose: bool, raises: bool
) -> tuple[Tensor, Tensor]:
    """A ticket that was copied may outlive its loan, and the values are then factored again."""
    x = b.new_empty(b.shape)
    tensors = [tensor.detach().resolve_neg().contiguous() for tensor in (values, b, x)]
    arrays: Any = tensors if x.is_cuda else [tensor.numpy() for tensor in tensors]
    stream = torch.cuda.current_stream(x.device).cuda_stream if x.is_cuda else None
    loan = _solvers[key].solve(
        arrays,
        stream,
        transpose=transpose,
        raises=raises,
        loan=None if ticket is None else _loans.get(int(ticket)),
    )
    issued = np.array(next(_numbers)).view(_Ticket)
    if ticket is None:
        issued.loan = _loans[int(issued)] = loan
    elif not raises:
        x.masked_fill_(~b.any(-2, keepdim=True), 0)  # even in a world that has failed
    return x, torch.from_numpy(issued)


@torch.library.register_fake("blocksolve::solve")
def _solve_shapes(values: Tensor, b: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return b.new_empty(b.shape), torch.empty((), dtype=torch.int64, device="cpu")


@torch.library.impl("blocksolve::places", "default")
def _copy_places(key: int, device: Any) -> Tensor:
    """A copy, since compiled code may write over what an operator returns."""
    uploaded = _places.setdefault(solver := _solvers[key], {})
    if device not in uploaded:
        uploaded[device] = torch.from_numpy(solver.entries.places).to(device)
    return uploaded[device].clone()


@torch.library.register_fake("blocksolve::places")
def _places_shape(key: int, device: Any) -> Tensor:
    return torch.empty(_solvers[key].entries.places.shape, dtype=torch.int32, device=device)
