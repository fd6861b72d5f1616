"""Each world's verdict: the arrays that kernels report to, and the errors that they stand for.

Kernels report only a row or a block. The cause and the advice are found here, on the host.
"""

import inspect
import os
import warnings

import numpy as np
from scipy.linalg import LinAlgWarning

from blocksolve.analysis.indexing import inverse
from blocksolve.analysis.symbolic.schedule import Mirrors
from blocksolve.backends import to_host, transfer
from blocksolve.backends.protocols.arrays import Array, DType
from blocksolve.backends.protocols.direct import (
    GROWTH,
    NO_FAILURE,
    OVERFLOW,
    BlockStatus,
    Call,
    Failures,
    Part,
    Run,
    Sizes,
    Stages,
)
from blocksolve.direct.options import Options
from blocksolve.direct.plan import PlanData
from blocksolve.errors import Failure, NonFiniteError
from blocksolve.matrix.input.arrays import BOOL, FLOAT64, INT32
from blocksolve.matrix.input.faults import name_world

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Verdicts:
    """`status`, `floored` and `failure` by world, and what they are summed from by block."""

    def __init__(self, plan: PlanData, options: Options) -> None:
        def integers(each: int) -> Array:
            return options.backend.empty((options.worlds * each,), INT32)

        def upload() -> tuple[Array, Array, Array]:
            perm = plan.symbolic.perm
            return options.backend.upload((perm, inverse(perm), plan.symbolic.block_of_row))

        self._perm, rank, block_of_row = plan.memo.get((Verdicts, options.backend), upload)
        self._options, self._block_of_row = options, plan.symbolic.block_of_row
        self.status, self.floored, self.failure = integers(1), integers(1), integers(1)
        self.failures, blocks = Failures(integers(1), rank), plan.block_count
        by_block = integers(2 * blocks), integers(2 * blocks), integers(blocks)
        self.block_status = BlockStatus(block_of_row, *by_block, self.floored, self.failure)
        self.clear()

    @property
    def nbytes(self) -> int:
        arrays = self.failures.lowest, self.status, *self.block_status[1:]
        return sum(array.nbytes for array in arrays)

    @property
    def contents(self) -> list[Array]:
        """What a copy needs."""
        return [self.status, *self.block_status[2:]]

    def link(
        self, sizes: Sizes, parts: list[Part], mirrors: Mirrors | None = None, settles: bool = True
    ) -> Run:
        """The call that takes a step through these stages, which report here."""
        stages = Stages(mirrors, parts, self._perm, self.status if settles else None)
        return self._options.backend.sequence(stages, sizes, self.failures, self.block_status)

    def call(
        self,
        values: Array | None,
        where: Array | None,
        b: Array | None = None,
        x: Array | None = None,
        columns: int = 0,
    ) -> Call:
        """The arguments of a single kernel that reports here."""
        return Call(values, self.failures, b, x, columns, self.block_status, where)

    def clear(self) -> None:
        """Forget all that has been reported. Every block must then be factored."""
        transfer(self.failures.lowest, np.full(self._options.worlds, NO_FAILURE, INT32))
        for array in self.status, *self.block_status[1:]:
            self._options.backend.clear(array)

    def factored(self) -> np.ndarray:
        """Whether each world has a factor, on the host."""
        return to_host(self.status) == 0

    def first_failed(self) -> tuple[int, int] | None:
        """The first world whose factorization failed, and its row."""
        status = to_host(self.status)
        if not np.count_nonzero(status):
            return None
        world = int(np.flatnonzero(status)[0])
        return world, int(status[world]) - 1

    def first_with(self, finding: int, mask: Array | None) -> tuple[int, int] | None:
        """The first world in which a chosen block has this finding, and that block's first row."""
        if to_host(self.failure).max(initial=0) <= Failure.FLOORED:
            return None
        worlds = self._options.worlds
        found = to_host(self.block_status.findings).reshape(worlds, -1) & finding != 0
        if mask is not None:
            found &= to_host(mask).reshape(worlds, -1)
        if not found.any():
            return None
        world, block = divmod(int(found.argmax()), found.shape[1])
        return world, int((self._block_of_row == block).argmax())

    def chosen_rows(self, mask: Array | None, world: int) -> np.ndarray:
        """A bool for each row of one world, on the host."""
        if mask is None:
            return np.ones(len(self._block_of_row), BOOL)
        own = to_host(mask).reshape(self._options.worlds, -1)[world]
        return own[self._block_of_row % len(own)]

    def check_solve(self, mask: Array | None, given: Array, name: str, warns: bool) -> None:
        """Raise or warn for what a solve has just found. `given` is the caller's b or J."""
        dtype, batch, raises = self._options[1:4]
        if raises and (place := self.first_with(OVERFLOW, mask)):
            where = name_block(batch, *place)
            raise NonFiniteError(_describe_overflow(to_host(given), name, dtype, where))
        if raises and warns and (place := self.first_with(GROWTH, mask)):
            warn_of_condition(
                f"the matrix is singular or ill-conditioned in {dtype}{name_block(batch, *place)}, "
                "so this solution may have under two correct digits",
                dtype,
            )


def warn_of_condition(problem: str, dtype: DType) -> None:
    frame, levels = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, levels = frame.f_back, levels + 1
    advice = f"Look for a body or a variable that nothing holds{or_float64(dtype)}."
    warnings.warn(f"{problem}. {advice}", LinAlgWarning, stacklevel=levels)


def name_block(batch: int | None, world: int, row: int) -> str:
    return f"{name_world(batch, world)}, in the block of row {row}"


def or_float64(dtype: DType) -> str:
    return "" if dtype == FLOAT64 else ", or use a float64 matrix"


def _describe_overflow(given: np.ndarray, name: str, dtype: DType, where: str) -> str:
    largest = np.fmax.reduce(abs(given), axis=None, initial=0)
    if np.isinf(largest):
        return f"{name} holds an infinity; check the code that fills it"
    remedy = f"scale {name} down{or_float64(dtype)}"
    if largest > np.finfo(dtype).max:
        return f"{name} holds {largest:.3g}, which overflows the matrix's type, {dtype}; {remedy}"
    return f"the solution overflows {dtype}{where}; {remedy}"
