"""What a back end provides if a kernel costs so much to start that Krylov methods must share them.

The terms are those of `iterative.py`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from blocksolve.analysis.storage.block_rows import BlockDiagonal
from blocksolve.analysis.storage.conversion import Product
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.iterative import Matvec, Program, VectorPass

NO_MASK = -1


@dataclass(frozen=True, slots=True)
class Rowwise:
    """An operator, `apply`, that is just `product` or `multiply_blocks` on these arrays."""

    apply: Callable[[Matvec], None]
    tables: Product | BlockDiagonal
    values: Array
    failed: Array | None = None  # an int32 for each world, whose result is NaN unless it is 0

    def __call__(self, matvec: Matvec) -> None:
        self.apply(matvec)


class Stage(NamedTuple):
    """What one kernel does, in this order. Any of it may be missing.

    The owner of a chunk takes it through the passes and the operator without waiting for others.
    So neither pass may write the operator's `x`, and only the last one can have dots.
    """

    first: VectorPass | None = None
    operator: tuple[Rowwise, Matvec] | None = None
    second: VectorPass | None = None
    program: Program | None = None


class Fuser(Protocol):
    """Makes stages on one `Space` into calls, which keep their arrays alive."""

    def prepare(self, stages: Sequence[Stage]) -> Callable[[], None]: ...

    def repeat(self, stages: Sequence[Stage], times: int, mask: int) -> Callable[[], None]:
        """A call that costs the host as much as one stage.

        Each stage leaves out the systems whose register `mask` is not positive when it starts.
        """
