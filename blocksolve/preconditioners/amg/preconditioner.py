"""The object that `amg` returns. It checks matrices and modes, and hands them to a `Hierarchy`."""

from typing import Any, NamedTuple, Self

import numpy as np

from blocksolve.analysis.pattern import Pattern
from blocksolve.backends import to_host, transfer
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.arrays import Array, DType
from blocksolve.backends.protocols.iterative import Matvec
from blocksolve.backends.protocols.multigrid import Modes
from blocksolve.direct.options import Options
from blocksolve.errors import NotPositiveDefiniteError
from blocksolve.matrix.input.arrays import FLOAT64
from blocksolve.matrix.input.staging import Buffers
from blocksolve.matrix.quantized import Quantizer
from blocksolve.matrix.reading import Stored
from blocksolve.preconditioners.amg.graphs import node_size
from blocksolve.preconditioners.amg.hierarchy import Hierarchy, LevelSize
from blocksolve.preconditioners.amg.modes import check_values, read_modes
from blocksolve.preconditioners.base import Preconditioner


class _Layout(NamedTuple):
    """A change in any of these needs new aggregates."""

    pattern: Pattern
    integer: DType | None
    size: int  # of a node, or 0 for the pattern's own
    width: int  # the number of modes, or 0 for one by variable


class Amg(Preconditioner):
    """A V-cycle of smoothed aggregation. Made by `amg`."""

    def __init__(self, shape: tuple[int, int], options: Options, modes: Modes | None) -> None:
        super().__init__(shape, options)
        self._modes: Modes | None = None  # a copy, on the back end
        self._new_modes, self._copies = modes, Buffers(options.backend)

    @property
    def levels(self) -> list[LevelSize]:
        """Each level's `rows` and `entries` in one world, from the finest to the coarsest."""
        return [LevelSize(level.rows, level.entries) for level in self._hierarchy.levels]

    def refactor(self, A: Any, *, coordinates: Any = None, near_null: Any = None) -> Self:
        """Take new values, on the old aggregates.

        Parameters
        ----------
        A : matrix or array
            A stored or a quantized matrix, or values in the stored order of the matrix that was
            last passed. A new pattern gets new aggregates.
        coordinates, near_null : array, optional
            As for `amg`. By default the last ones stay. Pass a body's coordinates as it turns.

        Returns
        -------
        Preconditioner
            This one.
        """
        modes = read_modes(coordinates, near_null, self.shape[0], self._options.batch)
        with self._lock:
            self._new_modes = modes or self._new_modes
            try:
                self._update(A)
            finally:
                self._new_modes = None
        return self

    def __str__(self) -> str:
        levels = self.levels
        lines = [repr(self)[1:-1], f"{'level':>5} {'rows':>12} {'entries':>14}"]
        lines += (f"{k:>5} {rows:>12,} {entries:>14,}" for k, (rows, entries) in enumerate(levels))
        return "\n".join(lines)

    def _state(self) -> tuple[Any, ...]:
        return super()._state(), self._hierarchy.dump()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        super().__setstate__(state[0])
        self._keep_modes()
        self._hierarchy.load(state[1])

    def _settings(self) -> tuple[Modes | None]:
        modes = self._modes
        return (modes and modes._replace(given=np.array(to_host(modes.given))),)

    def _take_quantized(self, quantizer: Quantizer) -> None:
        if (stored := quantizer.follow().stored) is None:
            raise ValueError("amg needs the exact values; quantize with keep_exact=True")
        self._take(stored, Memo(), quantizer.form.integer)

    def _take(
        self, stored: Stored, memo: Memo, layout: Any = None, *rest: Any, **more: Any
    ) -> None:
        """`layout` is the integers of a quantized matrix. They stay for any later matrix."""
        if self._new_modes is not None and self._options.raises:
            self._options.require_host_to_raise()
            check_values(self._new_modes)
        modes, old = self._new_modes or self._modes, self._layout
        integer = old.integer if layout is None and old is not None else layout
        size = modes.given.shape[-1] if modes and modes.rigid else 0
        new = _Layout(stored.pattern, integer, size, modes.width if modes else 0)
        super()._take(stored, memo, new)
        self._keep_modes()  # even if there are no rows or no worlds
        if new != old and self._options.raises:  # most are never refactored; a captured one is
            self._hierarchy.close_work()

    def _keep_modes(self) -> None:
        if (modes := self._new_modes) is not None:
            given = self._copies.get("modes", modes.given.shape, FLOAT64)
            transfer(given, modes.given)
            self._modes, self._new_modes = modes._replace(given=given), None

    def _lay_out(self, layout: _Layout, memo: Memo) -> None:
        size = layout.size or node_size(layout.pattern)
        self._constants = Modes(None, 0, size, False)
        count = layout.width or size
        self._hierarchy = Hierarchy(layout.pattern, size, count, layout.integer, self._options)

    def _fill(self, values: Array) -> None:
        self._keep_modes()
        self._hierarchy.compute(values, self._modes or self._constants, self._failures.lowest)

    def _explain(self, row: int, world: int | None, where: str) -> Exception:
        cause = f"the diagonal block of row {row} is not"
        if row == self.shape[0] - 1:
            cause = (
                "a coarse level is indefinite, or the last diagonal block is. If rows were zeroed "
                "to fix them, zero their columns too"
            )
        message = f"the matrix is not positive definite{where}: {cause}. Try bs.factor or bs.ilu0"
        return NotPositiveDefiniteError(message, row, world)

    def _multiply(self, matvec: Matvec) -> None:
        self._hierarchy.cycle(matvec)

    _multiply_transposed = _multiply
