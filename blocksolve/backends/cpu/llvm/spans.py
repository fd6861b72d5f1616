"""Spans: windows on a flat array, whose items are numbers or vectors.

A span is indexed like an array, but costs only an address: there is no wrap-around for negative
indices. With `NUMBA_BOUNDSCHECK=1` every access is checked against the array beneath it.
"""

import operator
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

from blocksolve.backends.cpu.llvm.vectors import VectorType, join

Span = Any  # for annotations; Numba's type is `SpanType`
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


class SpanType(types.Type):
    def __init__(self, item: Any) -> None:
        self.item = item
        self.dtype, self.width = getattr(item, "dtype", item), getattr(item, "width", 1)
        super().__init__(f"Span({item})")


@register_model(SpanType)
class _SpanModel(models.StructModel):
    def __init__(self, manager: Any, kind: SpanType) -> None:
        fields = [("data", types.CPointer(kind.dtype)), ("low", types.intp), ("high", types.intp)]
        super().__init__(manager, kind, fields)


class Window(NamedTuple):
    """LLVM values: an address, and the offsets from it at which the array begins and ends."""

    data: Any
    low: Any
    high: Any


def open_window(context: Any, builder: Any, kind: Any, value: Any) -> Window:
    if isinstance(kind, SpanType):
        return Window(*cgutils.unpack_tuple(builder, value, 3))
    array = context.make_array(kind)(context, builder, value)
    return Window(array.data, _INT64(0), array.nitems)


def span_at(builder: Any, data: Any, length: Any) -> Any:
    """For intrinsics: the span of so many numbers at an address."""
    return cgutils.pack_struct(builder, [data, _INT64(0), length])


def checked_address(context: Any, builder: Any, window: Window, offset: Any, item: Any) -> Any:
    if context.enable_boundscheck:
        stop = builder.add(offset, _INT64(getattr(item, "width", 1)))
        before = builder.icmp_signed("<", offset, window.low)
        with builder.if_then(builder.or_(before, builder.icmp_signed(">", stop, window.high))):
            context.call_conv.return_user_exc(builder, IndexError, ("span is out of bounds",))
    pointer = builder.gep(window.data, [offset], inbounds=True)
    return builder.bitcast(pointer, context.get_value_type(item).as_pointer())


def _new_span(source: Any, item: Any, *others: Any) -> Any:
    result = SpanType(item)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (data, low, high), offset = open_window(context, builder, source, values[0]), values[1]
        fields = builder.gep(data, [offset]), builder.sub(low, offset), builder.sub(high, offset)
        return cgutils.pack_struct(builder, fields)

    return result(source, types.intp, *others), lower


def number_address(context: Any, builder: Any, source: Any, value: Any, index: Any) -> Any:
    """For intrinsics: where a number of an array or a span is."""
    return checked_address(
        context, builder, open_window(context, builder, source, value), index, source.dtype
    )


@intrinsic
def numbers(typing: Any, source: Any, offset: Any) -> Any:
    """The numbers of a contiguous array or a span, from its number `offset` on."""
    return _new_span(source, source.dtype)


@intrinsic
def vectors(typing: Any, source: Any, offset: Any, lanes: Any) -> Any:
    """The same numbers, taken `len(lanes)` at a time. They need no alignment."""
    return _new_span(source, VectorType(source.dtype, len(lanes)), lanes)


@intrinsic
def later(typing: Any, source: Any, items: Any) -> Any:
    """The same span, from a later item on."""
    signature, lower_numbers = _new_span(source, source.item)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        offset = builder.mul(values[1], _INT64(source.width))
        return lower_numbers(context, builder, signature, (values[0], offset))

    return signature, lower


@intrinsic
def read_at(typing: Any, source: Any, indices: Any, count: Any, lanes: Any) -> Any:
    """The vector whose lane k is `source[indices[k]]`. Lanes from `count` on repeat the last."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        window = open_window(context, builder, source, values[0])
        last = builder.sub(values[2], _INT64(1))
        load = context.get_function(operator.getitem, types.intp(indices, types.intp))
        vector = ir.Constant(context.get_value_type(signature.return_type), None)
        for k in map(_INT64, range(len(lanes))):
            at = load(
                builder, (values[1], builder.select(builder.icmp_signed("<", k, last), k, last))
            )
            number = builder.load(checked_address(context, builder, window, at, source.dtype))
            vector = builder.insert_element(vector, number, k)
        return vector

    return VectorType(source.dtype, len(lanes))(source, indices, types.intp, lanes), lower


@intrinsic
def read_strided(typing: Any, source: Any, offset: Any, stride: Any, lanes: Any) -> Any:
    """The vector whose lane k is `source[offset + k * stride]`."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        window, (_, at, apart, _) = open_window(context, builder, source, values[0]), values
        vector = ir.Constant(context.get_value_type(signature.return_type), None)
        for k in range(len(lanes)):
            number = builder.load(checked_address(context, builder, window, at, source.dtype))
            vector, at = builder.insert_element(vector, number, _INT32(k)), builder.add(at, apart)
        return vector

    return VectorType(source.dtype, len(lanes))(source, types.intp, types.intp, lanes), lower


@intrinsic
def read_stacked(typing: Any, source: Any, item: Any, stride: Any, count: Any, stack: Any) -> Any:
    """The vectors `source[item + m * stride]`, joined. Those from `count` on repeat the last."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        load = context.get_function(operator.getitem, source.item(source, types.intp))
        span, at, apart, live, _ = values
        pieces, offset = [load(builder, (span, at))], _INT64(0)
        for m in map(_INT64, range(1, len(stack))):
            offset = builder.select(
                builder.icmp_signed("<", m, live), builder.mul(m, apart), offset
            )
            pieces.append(load(builder, (span, builder.add(at, offset))))
        return join(builder, pieces)

    result = VectorType(source.dtype, source.width * len(stack))
    return result(source, types.intp, types.intp, types.intp, stack), lower


@intrinsic
def read_block(typing: Any, rows: Any, down: Any, lanes: Any) -> Any:
    """The vectors `rows[0]`, `rows[down]` and so on, joined until there are `len(lanes)` lanes."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        load = context.get_function(operator.getitem, rows.item(rows, types.intp))
        block = ir.Constant(context.get_value_type(signature.return_type), None)
        for r in range(len(lanes) // rows.width):
            row = load(builder, (values[0], builder.mul(values[1], _INT64(r))))
            for c in range(rows.width):
                number = builder.extract_element(row, _INT32(c))
                block = builder.insert_element(block, number, _INT32(r * rows.width + c))
        return block

    return VectorType(rows.dtype, len(lanes))(rows, types.intp, lanes), lower


@intrinsic
def write_around(typing: Any, target: Any, item: Any, vector: Any) -> Any:
    """`target[item] = vector`, around the caches. The address is a multiple of the vector's size.

    Other threads may see it only after this one's next atomic operation.
    """

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        size = min(vector.width * vector.dtype.bitwidth // 8, 64)
        store = builder.store(values[2], _item_address(context, builder, target, values), size)
        store.set_metadata("nontemporal", builder.module.add_metadata([_INT32(1)]))
        return context.get_dummy_value()

    return types.void(target, types.intp, vector), lower


@intrinsic
def short_loop(typing: Any) -> Any:
    """Keep LLVM from unrolling the loop that this is in. For a few turns that only adds tests."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)
        return context.get_dummy_value()

    return types.void(), lower


def _prefetch(source: Any, locality: int) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = open_window(context, builder, source, values[0]).data
        offset = builder.mul(values[1], _INT64(source.width))
        address = builder.bitcast(builder.gep(data, [offset]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, _INT32(0), _INT32(locality), _INT32(1)])  # a read of data
        return context.get_dummy_value()

    return types.void(source, types.intp), lower


@intrinsic
def prefetch(typing: Any, source: Any, item: Any) -> Any:
    """Start to load the cache line of a span's item, which may lie outside the array."""
    return _prefetch(source, 3)


@intrinsic
def prefetch_far(typing: Any, source: Any, item: Any) -> Any:
    """The same into L2, for what is needed so much later that it would only crowd L1."""
    return _prefetch(source, 2)


@infer_global(len)
class _Length(AbstractTemplate):
    def generic(self, args: Any, keywords: Any) -> Any:
        return types.intp(*args) if isinstance(args[0], SpanType) else None


@lower_builtin(len, SpanType)
def _length(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    span = signature.args[0]
    return builder.sdiv(open_window(context, builder, span, values[0]).high, _INT64(span.width))


@infer_global(operator.getitem)
class _GetItem(AbstractTemplate):
    def generic(self, args: Any, keywords: Any) -> Any:
        span = args[0]
        if not isinstance(span, SpanType):
            return None
        # Indices come out as intp, so that arithmetic on them never changes type.
        return (types.intp if isinstance(span.item, types.Integer) else span.item)(span, types.intp)


@infer_global(operator.setitem)
class _SetItem(AbstractTemplate):
    def generic(self, args: Any, keywords: Any) -> Any:
        span = args[0]
        return types.void(span, types.intp, span.item) if isinstance(span, SpanType) else None


def _item_address(context: Any, builder: Any, span: SpanType, values: Any) -> Any:
    offset = builder.mul(values[1], _INT64(span.width), flags=["nsw"])
    return checked_address(
        context, builder, open_window(context, builder, span, values[0]), offset, span.item
    )


@lower_builtin(operator.getitem, SpanType, types.Integer)
def _load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    span = signature.args[0]
    address = _item_address(context, builder, span, values)
    item = builder.load(address, align=span.dtype.bitwidth // 8)
    return context.cast(builder, item, span.item, signature.return_type)


@lower_builtin(operator.setitem, SpanType, types.Integer, types.Any)
def _store(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    span = signature.args[0]
    address = _item_address(context, builder, span, values)
    builder.store(values[2], address, align=span.dtype.bitwidth // 8)
    return context.get_dummy_value()
