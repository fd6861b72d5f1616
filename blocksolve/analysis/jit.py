"""The decorators of `blocksolve._jit`, for loops in which a computed index is never negative.

Numba tests every signed index, so that it may count from the end. Graph algorithms do little but
follow indices, and those tests are a large part of their time. Here an index is read as unsigned.
A constant one, such as `start[-1]`, keeps its usual meaning.
"""

from typing import Any

from numba.core import ir, types
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.typed_passes import NopythonRewrites

from blocksolve import _jit
from blocksolve._jit import Function


def kernel(function: Function) -> Function:
    return _indexing_forwards(_jit.kernel(function))


def step(function: Function) -> Function:
    return _indexing_forwards(_jit.step(function))


def _indexing_forwards(dispatcher: Any) -> Any:
    dispatcher._compiler.pipeline_class = _Compiler
    return dispatcher


@register_pass(mutates_CFG=False, analysis_only=False)
class _UnsignedIndices(FunctionPass):
    """Retype each access to an array. Lowering then casts its index."""

    _name = "blocksolve_unsigned_indices"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        for node, signature in list(state.calltypes.items()):
            if isinstance(node, ir.SetItem) or getattr(node, "op", None) == "getitem":
                array, index, *value = signature.args
                if isinstance(array, types.Array) and isinstance(index, types.Integer):
                    del state.calltypes[node]
                    state.calltypes[node] = signature.replace(args=(array, types.uintp, *value))
        return True


class _Compiler(CompilerBase):
    def define_pipelines(self) -> list[Any]:
        passes = DefaultPassBuilder.define_nopython_pipeline(self.state)
        passes.add_pass_after(_UnsignedIndices, NopythonRewrites)
        passes.finalize()
        return [passes]
