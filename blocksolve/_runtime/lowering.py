"""How a `for` over a `range` becomes LLVM's code: as the loop that C would have.

Numba counts the turns, and steps under a branch. LLVM often makes that branch into arithmetic, and
then no longer sees a counter: each turn takes a few more instructions, and no index is reduced to
a pointer. Here a step of 0 takes no turn, and the stop plus the step must fit their signed type.
"""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.compiler_machinery import register_pass
from numba.core.lowering import Lower
from numba.core.typed_passes import NativeLowering


class CountedLoops(Lower):
    def lower_expr(self, result: Any, expr: Any) -> Any:
        if expr.op in ("getiter", "iternext"):
            kind, name = self.typeof(expr.value.name), expr.value.name
            if isinstance(kind, types.RangeType) and result == kind.iterator_type:
                return self._start(self._open(kind, self.loadvar(name)), self._open(result))
            if isinstance(kind, types.RangeIteratorType) and expr.op == "iternext":
                return self._step(self._open(kind, self.loadvar(name)), self._open(result))
        return super().lower_expr(result, expr)

    def _open(self, kind: Any, value: Any = None) -> Any:
        return self.context.make_helper(self.builder, kind, value)

    def _start(self, bounds: Any, iterator: Any) -> Any:
        iterator.iter = cgutils.alloca_once_value(self.builder, bounds.start)
        iterator.stop, iterator.step = bounds.stop, bounds.step
        return iterator._getvalue()

    def _step(self, iterator: Any, turn: Any) -> Any:
        builder, counter, stop, step = self.builder, iterator.iter, iterator.stop, iterator.step
        turn.first = now = builder.load(counter)
        below, above = (builder.icmp_signed(order, now, stop) for order in "<>")
        falls, rises = (builder.icmp_signed(order, step, step.type(0)) for order in "<>")
        turn.second = builder.select(rises, below, builder.and_(falls, above))
        builder.store(builder.add(now, step, flags=["nsw"]), counter)
        return turn._getvalue()


@register_pass(mutates_CFG=True, analysis_only=False)
class Lowering(NativeLowering):
    _name = "blocksolve_lowering"
    lowering_class = CountedLoops
