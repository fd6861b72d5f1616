"""A + B, and the tiling that it shares with `hessian`."""

import math

import numpy as np

from blocksolve.analysis.assembly.tiles import BlockPattern, Tiles, read_tiles
from blocksolve.analysis.assembly.union import merge
from blocksolve.analysis.pattern import Format, Pattern, Uplo
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.assembly import Source
from blocksolve.backends.protocols.backend import Backend
from blocksolve.matrix.assembly.operands import Operand, Setting, Workspace, find_setting, values_of
from blocksolve.matrix.input.indices import check_size
from blocksolve.matrix.reading import Stored


class Tiled:
    """A pattern as sorted rows of blocks, and the way from its values to theirs on a back end."""

    def __init__(
        self, pattern: Pattern, block: tuple[int, int], uplo: Uplo, backend: Backend, memo: Memo
    ) -> None:
        key = Tiles, block, pattern.uplo, uplo
        self.blocks, gather = memo.get(key, lambda: read_tiles(pattern, block, uplo))
        self._gather = gather and memo.get((key, backend), lambda: backend.upload(gather))
        self._slots = len(self.blocks.columns) * math.prod(block)

    def stage(self, operand: Operand, setting: Setting, workspace: Workspace) -> Source:
        """The blocks' values. They are copied only if they are not stored that way."""
        source = workspace.stage(operand, setting.backend, setting.dtype)
        if self._gather is None:
            return source
        own = setting._replace(batch=operand.batch)
        blocks = workspace.keep((operand.name, own), lambda: own.empty((self._slots,)))
        setting.backend.assembly.gather_blocks(self._gather, source, own.by_world(blocks))
        return Source(blocks, self._slots if operand.batch else 0)


def as_pattern(
    blocks: BlockPattern, format: Format, shape: tuple[int, int], size: int, uplo: Uplo
) -> Pattern:
    check_size(max(shape), len(blocks.columns) * size**2)
    indices = blocks.start.tobytes(), blocks.columns.tobytes()
    return Pattern(format, shape, *indices, (size, size), uplo)


def add(A: Stored, a_memo: Memo, B: Stored, b_memo: Memo) -> Stored:
    """A + B in the format of A, which is CSR or BSR. It has A's `uplo` if B is symmetric too."""
    own = A.pattern
    if B.pattern.shape != own.shape:
        raise ValueError(f"cannot add matrices of shapes {own.shape} and {B.pattern.shape}")
    operands = [values_of(A, "one matrix"), values_of(B, "the other")]
    setting = find_setting(operands, np.promote_types(A.dtype, B.dtype))
    backend, uplo, size = setting.backend, B.pattern.uplo and own.uplo, own.block[0]
    backend.require_host_access("add matrices", "use hessian or assemble with out=")
    a = Tiled(own, own.block, uplo, backend, a_memo)
    b = Tiled(B.pattern, own.block, uplo, backend, b_memo)
    blocks, union = merge(a.blocks, b.blocks)
    pattern = as_pattern(blocks, own.format, own.shape, size, uplo)

    origins, targets = backend.upload(union)
    values, workspace = setting.empty(pattern.values_shape), Workspace()
    out, kernels = setting.by_world(values), backend.assembly
    kernels.spread_blocks(origins, size**2, a.stage(operands[0], setting, workspace), out)
    kernels.add_blocks(targets, size**2, b.stage(operands[1], setting, workspace), out)
    return Stored(pattern, values, setting.batch, fixed=join_fixed(A.fixed, B.fixed))


def join_fixed(a: bytes | None, b: bytes | None) -> bytes | None:
    if a is None or b is None:
        return b if a is None else a
    return (np.frombuffer(a, np.bool_) | np.frombuffer(b, np.bool_)).tobytes()
