"""The decorators of `_runtime/jit.py`, for short loops that do little but follow indices.

Numba tests every signed index, so that it may count from the end. Here a computed index is never
negative, and is read as unsigned. A constant one, such as `start[-1]`, keeps its usual meaning.
Nor are loops unrolled or vectorised, which here gains nothing and takes long to compile.
"""

from typing import Any

import llvmlite.binding
from numba.core import ir, types
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.typed_passes import NopythonRewrites

from blocksolve._runtime import jit
from blocksolve._runtime.jit import Function


def kernel(function: Function) -> Function:
    return jit.kernel(function, _Compiler)


def inline(function: Function) -> Function:
    return jit.inline(function, _Compiler)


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
                if isinstance(state.typemap[node.index.name], types.Literal):
                    continue
                if isinstance(array, types.Array) and isinstance(index, types.Integer):
                    del state.calltypes[node]
                    state.calltypes[node] = signature.replace(args=(array, types.uintp, *value))
        return True


class _PlainLoops(jit.Library):
    """Code that is optimised once, after its inline functions are linked in, not three times."""

    def _optimize_final_module(self) -> None:
        if not (hasattr(self.codegen, "_tm") and hasattr(self, "_final_module")):
            return super()._optimize_final_module()  # they are private to Numba
        options = llvmlite.binding.create_pipeline_tuning_options(2)
        options.loop_unrolling = options.loop_interleaving = False
        options.loop_vectorization = options.slp_vectorization = False
        builder = llvmlite.binding.create_pass_builder(self.codegen._tm, options)
        builder.getModulePassManager().run(self._final_module, builder)


class _Compiler(jit.Compiler):
    library_class = _PlainLoops

    def define_pipelines(self) -> list[Any]:
        (passes,) = super().define_pipelines()
        passes.add_pass_after(_UnsignedIndices, NopythonRewrites)
        passes.finalize()
        return [passes]
