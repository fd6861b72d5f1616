"""A + B and A += B, and the steps that it shares with `hessian`."""

import dataclasses
import math

import numpy as np

from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.pattern import Format, Pattern, Uplo
from blocksolve.analysis.tiles import BlockPattern, Tiles, read_tiles
from blocksolve.analysis.union import merge
from blocksolve.backends import backend_of
from blocksolve.backends.assembly_protocol import Source
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocol import Backend
from blocksolve.matrix.indices import check_size
from blocksolve.matrix.operands import Operand, Setting, Workspace, find_setting, values_of
from blocksolve.matrix.reading import Stored


class Tiled:
    """A pattern as sorted rows of blocks, and the way from its values to theirs on a back end."""

    def __init__(
        self, pattern: Pattern, block: tuple[int, int], uplo: Uplo, backend: Backend, memo: Memo
    ) -> None:
        key = Tiles, block, pattern.uplo, uplo
        self.blocks, gather = memo.get(key, lambda: read_tiles(pattern, block, uplo))
        self._gather = gather and memo.get((key, backend), lambda: backend.upload(gather))
        self._host_gather, self._area = gather, math.prod(block)
        self._slots = len(self.blocks.columns) * self._area

    def stored_at(self, blocks: Indices) -> Indices:
        """A stored block for each of these, if the pattern is stored in blocks of this size."""
        gather = self._host_gather
        return blocks if gather is None else gather.corners[gather.start[blocks]] // self._area

    def source(self, operand: Operand, setting: Setting, workspace: Workspace) -> Source:
        """The blocks' values. They are copied only if they are not stored that way."""
        source = workspace.source(operand, setting.backend, setting.dtype)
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
    operands, setting = _read_terms(A, B)
    backend, uplo, size = setting.backend, B.pattern.uplo and own.uplo, own.block[0]
    a = Tiled(own, own.block, uplo, backend, a_memo)
    b = Tiled(B.pattern, own.block, uplo, backend, b_memo)
    blocks, union = merge(a.blocks, b.blocks)
    pattern = as_pattern(blocks, own.format, own.shape, size, uplo)

    origins, targets = backend.upload(union)
    values, workspace = setting.empty(pattern.values_shape), Workspace()
    out, kernels = setting.by_world(values), backend.assembly
    kernels.spread_blocks(origins, size**2, a.source(operands[0], setting, workspace), out)
    kernels.add_blocks(targets, size**2, b.source(operands[1], setting, workspace), out)
    return Stored(pattern, values, setting.batch, fixed=join_fixed(A.fixed, B.fixed))


def add_in_place(A: Stored, a_memo: Memo, B: Stored, b_memo: Memo) -> None:
    """Add B to the values of A, which are ready for their back end and apart from B's."""
    own, backend = A.pattern, backend_of(A.values)
    operands, setting = _read_terms(A, B)
    if setting.batch != A.batch:
        raise _no_room("is a batch")
    if own.uplo and not B.pattern.uplo:
        if any(B.pattern.first_slot(triangle) is not None for triangle in "LU"):
            raise _no_room("has no uplo, so it may not be symmetric")
        B = B._replace(pattern=dataclasses.replace(B.pattern, uplo=own.uplo))
    a = Tiled(own, own.block, own.uplo, backend, a_memo)
    b = Tiled(B.pattern, own.block, own.uplo, backend, b_memo)
    blocks, union = merge(a.blocks, b.blocks)
    if len(blocks.columns) > len(a.blocks.columns):
        raise _no_room("has entries outside this one's pattern")
    setting = Setting(backend, A.dtype, A.batch)
    targets = backend.upload(a.stored_at(union.targets))
    source = b.source(operands[1], setting, Workspace())
    backend.assembly.add_blocks(targets, math.prod(own.block), source, setting.by_world(A.values))


def join_fixed(a: bytes | None, b: bytes | None) -> bytes | None:
    if a is None or b is None:
        return b if a is None else a
    return (np.frombuffer(a, np.bool_) | np.frombuffer(b, np.bool_)).tobytes()


def _read_terms(A: Stored, B: Stored) -> tuple[list[Operand], Setting]:
    if A.pattern.shape != B.pattern.shape:
        raise ValueError(f"cannot add matrices of shapes {A.pattern.shape} and {B.pattern.shape}")
    operands = [values_of(A, "one matrix"), values_of(B, "the other")]
    setting = find_setting(operands, np.promote_types(A.dtype, B.dtype))
    setting.backend.require_host_access("add matrices", "use hessian or assemble with out=")
    return operands, setting


def _no_room(reason: str) -> ValueError:
    return ValueError(
        f"+= and -= work in place, but the other matrix {reason}; write A = A + B or A = A - B, "
        "and pass the new A to any solver that had the old one"
    )
