"""`Factor.native`: a factor's steps, recorded for compiled code, and how Numba calls them."""

import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.extending import (
    NativeValue,
    box,
    intrinsic,
    models,
    overload_method,
    register_model,
    unbox,
)

from blocksolve._runtime.jit import routine
from blocksolve.backends.cpu.direct.handle import (
    INVALID,
    SHIFT_SCALAR,
    SHIFT_SHARED,
    VERSION,
    WAYS,
    WHERE_BY_BLOCK,
    Gate,
    Header,
    Steps,
    lay_out,
)
from blocksolve.backends.cpu.runtime.recording import Recording
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.assembly import Source
from blocksolve.backends.protocols.direct import FULL, TRANSPOSED
from blocksolve.direct.workspace import Workspace

_CELL = ir.IntType(64)
_REFUSED = (
    "x shares memory with an input other than b itself; or the factor has keep=False, and offers "
    "only factor_solve; or a shift changes its pivots, so refactor with one before native()"
)


def get_include() -> str:
    """The folder of `blocksolve.h`, which declares a native handle for C and C++."""
    return str(Path(__file__).parent.with_name("include"))


class Handle:
    """A factor's steps for compiled code. Made by `Factor.native`.

    It is an argument of `numba.njit` functions, and `address` serves C and C++. A call behaves as
    under `errors="status"`, on the calling thread. It returns the number of worlds whose `failure`
    is not 0. It touches nothing and returns -1 once the factor's plan, kind or stored order has
    changed, and -2 if the factor is in use.
    """

    def __init__(
        self,
        owner: object,
        workspace: Workspace,
        gate: Gate,
        stage: Callable[[], Array] | None,
        keeps: bool,
    ) -> None:
        """The caller holds the gate. If there is a `stage`, it gives each step its values."""
        options, factorization = workspace.options, workspace.factorization
        pattern, verdicts = workspace.value_map.pattern, factorization.verdicts
        if stage is None and not pattern.takes_values:
            raise ValueError("this matrix's format has no stored order; factor it as CSR instead")
        worlds, n, dtype = options.worlds, pattern.shape[0], options.dtype
        shape, shift = () if stage else pattern.values_shape, np.empty(worlds * n, dtype)
        workspace.is_exposed = True
        self._owner = owner
        self._recording, ranges = _record(workspace, stage, Source(shift, n), keeps)
        sizes = dtype.itemsize, worlds, n, 0 if stage else math.prod(shape)
        codes = verdicts.status.ctypes.data, verdicts.failure.ctypes.data
        header = Header(VERSION, *sizes, workspace.plan.block_count, *codes, 0, 0, 0, *shape)
        instructions = np.array(self._recording.instructions, np.int64).ravel()
        state = factorization.epoch.item(), factorization.epoch, gate.cells, verdicts.failure
        self._frame = lay_out(
            Steps(header, not stage, *state, ranges, instructions, self._recording.board, shift)
        )
        self._status = verdicts.status  # the header points to it, even once the factor has another
        self._numba_type_ = HandleType(
            numba.from_dtype(dtype), options.batch is not None, len(shape)
        )

    @property
    def address(self) -> int:
        """Of the `blocksolve_handle` that `blocksolve.h` declares. It is valid while this lives."""
        return self._frame.address

    def factor_solve(
        self, values: Any, b: Any, x: Any, where: Any = None, shift: Any = None
    ) -> int:
        """`refactor` and then `solve`, as `Factor.factor_solve` does.

        Parameters
        ----------
        values, where, shift
            As for `refactor`.
        b, x
            As for `solve`.

        Returns
        -------
        int
        """
        return _factor_solve(self, values, b, x, where, shift)

    def refactor(self, values: Any, where: Any = None, shift: Any = None) -> int:
        """Factor new values. All arrays are C-contiguous, and have the factor's type.

        Parameters
        ----------
        values : array or None
            In the stored order. None for a `ContactMatrix`, whose own arrays are read.
        where, shift : optional
            As for `Factor.refactor`.

        Returns
        -------
        int
        """
        return _refactor(self, values, where, shift)

    def solve(self, b: Any, x: Any, where: Any = None, transpose: bool = False) -> int:
        """Solve for one right-hand side.

        Parameters
        ----------
        b, x : array
            `(n,)` or `(batch, n)`. `x` is written, and may be `b`.
        where, transpose : optional
            As for `Factor.solve`.

        Returns
        -------
        int
        """
        return _solve(self, b, x, where, transpose)

    def __reduce__(self) -> Any:
        raise TypeError("a native handle cannot be copied; copy its factor, and call native()")


def _record(
    workspace: Workspace, stage: Callable[[], Array] | None, shift: Source, keeps: bool
) -> tuple[Recording, np.ndarray]:
    """Every step that a handle offers, and their `Steps.ranges`."""
    factorization, value_map, plan = workspace.factorization, workspace.value_map, workspace.plan
    worlds, dtype = workspace.options.worlds, workspace.options.dtype
    values = np.empty((worlds, 0 if stage else math.prod(value_map.pattern.values_shape)), dtype)
    b, x = (np.empty((worlds, plan.pattern.shape[0]), dtype) for _ in range(2))
    where = np.empty((worlds, max(plan.block_count, 1)), np.bool_)
    masks = None, where.ravel()[:worlds], where
    if factorization.serves(plan.diagonal_slots()):
        workspace.admit_shift(shift, None)

    recording, ranges = Recording([values, b, x, where]), np.full((WAYS,) * 3 + (2,), -1, np.int64)
    ways = range(not keeps, 2 + workspace.is_shifted), range(not keeps, WAYS), range(WAYS)
    for factoring, solving, masking in itertools.product(*ways):
        if solving == 2 and factorization.is_symmetric:
            ranges[factoring, 2, masking] = ranges[factoring, 1, masking]
            continue
        first, mask, merged = len(recording.instructions), masks[masking], None
        with recording.step():
            if factoring:
                given = stage() if stage else values
                merged = value_map.apply(given, mask, shift if factoring == 2 else None)
            if solving:
                factorization.run(merged, b, x, 1, mask, TRANSPOSED if solving == 2 else FULL)
            elif factoring:
                factorization.run(merged, None, None, 0, mask)
        ranges[factoring, solving, masking] = first, len(recording.instructions)
    return recording, ranges.ravel()


# A handle in Numba. Sizes are read from its header, so that compiled code serves all handles.


class HandleType(types.Type):
    """Its name keys the cache of the caller's functions, so it has the version of the struct."""

    def __init__(self, real: Any, is_batched: bool, value_axes: int) -> None:
        self.real, self.lead, self.value_axes = real, ["worlds"] * is_batched, value_axes
        super().__init__(f"Handle{VERSION}({real}, batched={is_batched}, value_axes={value_axes})")


@register_model(HandleType)
class _HandleModel(models.StructModel):
    def __init__(self, manager: Any, kind: HandleType) -> None:
        fields = [("meminfo", types.MemInfoPointer(types.voidptr)), ("header", types.voidptr)]
        super().__init__(manager, kind, [*fields, ("parent", types.pyobject)])


@unbox(HandleType)
def _unbox(kind: HandleType, handle: Any, c: Any) -> Any:
    native = cgutils.create_struct_proxy(kind)(c.context, c.builder)
    address = c.pyapi.object_getattr_string(handle, "address")
    with c.builder.if_then(cgutils.is_not_null(c.builder, address)):
        native.header, native.parent = c.pyapi.long_as_voidptr(address), handle
        native.meminfo = c.pyapi.nrt_meminfo_new_from_pyobject(native.header, handle)
        c.pyapi.decref(address)
    return NativeValue(native._getvalue(), is_error=cgutils.is_null(c.builder, address))


@box(HandleType)
def _box(kind: HandleType, value: Any, c: Any) -> Any:
    handle = cgutils.create_struct_proxy(kind)(c.context, c.builder, value).parent
    c.pyapi.incref(handle)
    c.context.nrt.decref(c.builder, kind, value)
    return handle


@overload_method(HandleType, "factor_solve")
def _overload_factor_solve(h, values, b, x, where=None, shift=None):  # type: ignore[no-untyped-def]
    def method(h, values, b, x, where=None, shift=None):  # type: ignore[no-untyped-def]
        return _call(h, "factor_solve", False, (values, b, x, where, shift))

    return method


@overload_method(HandleType, "refactor")
def _overload_refactor(h, values, where=None, shift=None):  # type: ignore[no-untyped-def]
    def method(h, values, where=None, shift=None):  # type: ignore[no-untyped-def]
        return _call(h, "refactor", False, (values, where, shift))

    return method


@overload_method(HandleType, "solve")
def _overload_solve(h, b, x, where=None, transpose=False):  # type: ignore[no-untyped-def]
    def method(h, b, x, where=None, transpose=False):  # type: ignore[no-untyped-def]
        return _call(h, "solve", transpose, (b, x, where))

    return method


_PARAMETERS = {
    "factor_solve": ("values", "b", "x", "where", "shift"),
    "refactor": ("values", "where", "shift"),
    "solve": ("b", "x", "where"),
}


def _check_type(h: HandleType, name: str, kind: Any) -> tuple[list[str], int]:
    """The header's fields that this argument's shape must equal, and the flags that it sets."""
    shapes = [([*h.lead, "n"], 0)]
    if name == "values" and not h.value_axes:
        if kind != types.none:
            raise TypingError("values must be None: the handle reads its ContactMatrix's arrays")
        return [], 0
    if name in ("where", "shift") and kind == types.none:
        return [], 0
    if name == "shift" and isinstance(kind, types.Float | types.Integer):
        return [], SHIFT_SCALAR
    if name == "values":
        shapes = [(h.lead + [f"values_{k}" for k in range(h.value_axes)], 0)]
    elif name == "shift":
        shapes.append((["n"], SHIFT_SHARED))
    elif name == "where":
        shapes = [([*h.lead, "blocks"], WHERE_BY_BLOCK)] + [(h.lead, 0)] * len(h.lead)
    dtype = types.boolean if name == "where" else h.real
    is_array = isinstance(kind, types.Array) and kind.layout == "C" and kind.aligned
    for axes, flags in shapes:
        if is_array and (kind.dtype, kind.ndim) == (dtype, len(axes)):
            if name == "x" and not kind.mutable:
                raise TypingError("x is read-only")
            return axes, flags
    counts = " or ".join(sorted({f"{len(axes)}-d" for axes, _ in shapes}))
    raise TypingError(f"{name} must be a C-contiguous {counts} array of {dtype}, not {kind}")


@intrinsic(prefer_literal=True)
def _call(typing: Any, h: Any, method: Any, transpose: Any, arguments: Any) -> Any:
    """Call one of the header's functions, if the arguments have the factor's shapes."""
    if not isinstance(method, types.StringLiteral):  # Numba tries again with plain types
        return None
    names = _PARAMETERS[method.literal_value]
    checked = [_check_type(h, name, kind) for name, kind in zip(names, arguments, strict=True)]

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        header = cgutils.create_struct_proxy(h)(context, builder, values[0]).header
        cells = builder.bitcast(header, _CELL.as_pointer())

        def field(name: str) -> Any:
            return builder.load(builder.gep(cells, [_CELL(Header._fields.index(name))]))

        def require(a: Any, relation: str, b: Any, message: str) -> None:
            with cgutils.if_unlikely(builder, builder.not_(builder.icmp_signed(relation, a, b))):
                context.call_conv.return_user_exc(builder, ValueError, (message,))

        pointers, given = [header], cgutils.unpack_tuple(builder, values[3])
        for name, kind, value, (axes, _) in zip(names, arguments, given, checked, strict=True):
            data = cgutils.voidptr_t(None)
            if axes:
                array = context.make_array(kind)(context, builder, value)
                data, lengths = array.data, cgutils.unpack_tuple(builder, array.shape)
                for axis, length in zip(axes, lengths, strict=True):
                    require(length, "==", field(axis), f"{name} does not have the factor's shape")
            elif kind != types.none:
                data = cgutils.alloca_once_value(
                    builder, context.cast(builder, value, kind, h.real)
                )
            pointers.append(builder.bitcast(data, cgutils.voidptr_t))
        flags = builder.or_(builder.zext(values[2], _CELL), _CELL(sum(f for _, f in checked)))
        function = ir.FunctionType(_CELL, [cgutils.voidptr_t] * len(pointers) + [_CELL])
        entry = builder.inttoptr(field(method.literal_value), function.as_pointer())
        result = builder.call(entry, [*pointers, flags])
        require(result, "!=", _CELL(INVALID), _REFUSED)
        return result

    return types.int64(h, method, types.boolean, arguments), lower


@routine
def _factor_solve(h: Handle, values: Any, b: Any, x: Any, where: Any, shift: Any) -> int:
    return h.factor_solve(values, b, x, where, shift)


@routine
def _refactor(h: Handle, values: Any, where: Any, shift: Any) -> int:
    return h.refactor(values, where, shift)


@routine
def _solve(h: Handle, b: Any, x: Any, where: Any, transpose: bool) -> int:
    return h.solve(b, x, where, transpose)
