"""What a back end provides: memory, and a small set of kernels over flat arrays and index tables.

Arrays given to a kernel are C-contiguous, live on the back end's device, and are read as flat:
values as `(worlds, slots)` and vectors as `(worlds, rows, columns)`. No kernel returns a result to
the host, and a part allocates only when it first meets a number of columns.
"""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

import numpy as np

from blocksolve._locks import new_lock
from blocksolve.analysis.groups import Diagonals, Trees, Triangles
from blocksolve.analysis.indexing import MAX_INDEX, Gather, table_bytes
from blocksolve.analysis.schedule import Mirrors
from blocksolve.analysis.supernodes import Panels

if TYPE_CHECKING:
    from blocksolve.backends.assembly_protocol import Assembly
    from blocksolve.backends.iterative_protocol import Iterative

Array = Any  # a NumPy or a CuPy array
DType = np.dtype[Any]
Tables = TypeVar("Tables")

# A pivot fails unless it exceeds PIVOT_EPSILONS · ε · |A[r, r]| plus the smallest normal number,
# below which its reciprocal could overflow.
PIVOT_EPSILONS = 4
# A[i, j] and A[j, i] may differ by this many ε · √|A[i, i] A[j, j]|. The diagonal sets the scale
# because an assembled entry can cancel to nothing while its rounding error does not.
MIRROR_EPSILONS = 64
NO_FAILURE = MAX_INDEX
# Asking the system for its free memory takes longer than making a small factor.
UNCHECKED_BYTES = 32 * 2**20


def require_memory(
    free_bytes: Callable[[], int],
    needed: int,
    what: str = "the factor",
    remedy: str = "ordering='auto', float32 or a smaller batch",
) -> None:
    """Refuse now what the system would grant on paper, and kill the process for later."""
    if needed > UNCHECKED_BYTES and needed > (free := free_bytes()):
        raise MemoryError(
            f"{what} needs at least {needed / 1e9:,.2f} GB, but {free / 1e9:,.2f} GB are free; "
            f"try {remedy}"
        )


class Sizes(NamedTuple):
    """What is fixed for the life of a factor."""

    worlds: int
    n: int
    slots: int  # of one world's values, after any merge
    dtype: DType


class Failures(NamedTuple):
    """Where kernels report: each world keeps the lowest rank of a failed row, or NO_FAILURE.

    A bad pivot spoils only rows that are eliminated later, so the lowest rank is a true failure,
    whichever thread gets there first.
    """

    lowest: Array  # int32, by world
    rank: Array  # int32, by row: its place in the elimination order


class Step(NamedTuple):
    """One call's work: factor if there are `values`, then solve if there is a `b`."""

    values: Array | None
    failures: Failures
    b: Array | None
    x: Array | None  # may be `b`
    columns: int


class Profile(NamedTuple):
    """What a factor L D Lᵀ tells of its matrix. Arrays are `(worlds, n)`, by the caller's row."""

    diagonal: Array  # of the matrix
    pivots: Array  # D
    weights: Array  # D[k] Σᵢ L[i, k]² / diagonal[i]: at most the scaled matrix's norm


class Memo:
    """Tables that are derived once and then shared, such as a plan's on one device."""

    def __init__(self) -> None:
        self._tables: dict[object, Any] = {}
        self._lock: threading.Lock = new_lock()
        self.nbytes = 0

    def get(self, key: object, build: Callable[[], Tables]) -> Tables:
        if key not in self._tables:
            tables = build()
            with self._lock:
                self._tables.setdefault(key, tables)
                self.nbytes = table_bytes(list(self._tables.values()))
        return self._tables[key]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Memo, ()


class Part(Protocol):
    """The factor of all blocks that use one family of kernels. It touches only their rows."""

    storage: Array  # the factor's values, flat: all that a copy of this part needs

    @property
    def nbytes(self) -> int:
        """Its storage and workspaces."""

    def run(self, step: Step) -> None: ...

    def profile(self, out: Profile) -> None: ...


class Backend(Protocol):
    """A device. Equal back ends lay out their factors alike, and a back end pickles."""

    @property
    def name(self) -> str:
        """`"cpu"`, or `"cuda:0"` and so on."""

    @property
    def iterative(self) -> "Iterative": ...

    @property
    def assembly(self) -> "Assembly": ...

    # Memory.
    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array: ...

    def is_ready(self, array: Array, dtype: DType) -> bool:
        """Whether kernels can read `array` as it is."""

    def copy(self, target: Array, source: Array) -> None:
        """Copy and cast into a contiguous array of one shape. One of the two is on this device."""

    def upload(self, tables: Tables) -> Tables:
        """Nested tuples of host arrays, as kernels take them."""

    def overlap(self, a: Array, b: Array) -> bool:
        """Whether two arrays on this device may share memory."""

    def address(self, array: Array) -> int: ...

    def free_bytes(self) -> int: ...

    def is_recording(self) -> bool:
        """Whether work is being captured in a graph, rather than done."""

    def require_host_access(self, action: str, remedy: str) -> None:
        """Raise ValueError if work is being recorded, so that `action` cannot happen now."""

    # Matrices. These take uploaded tables.
    def gather(self, gather: Gather, values: Array, out: Array, worlds: int) -> None: ...

    def scale(self, alpha: float, values: Array, out: Array) -> None: ...

    # Factors. These take host tables, and keep what they derive from them in `memo`.
    def diagonal(self, tables: Diagonals, sizes: Sizes, memo: Memo) -> Part: ...

    def dense(self, tables: Triangles, sizes: Sizes, memo: Memo) -> Part: ...

    def tree(self, tables: Trees, sizes: Sizes, memo: Memo) -> Part: ...

    def supernodal(self, tables: Panels, sizes: Sizes, memo: Memo) -> Part: ...

    # Checks. These take uploaded tables.
    def check_mirrors(self, mirrors: Mirrors, sizes: Sizes, step: Step) -> None:
        """Report the later row of each pair of values that differ by more than rounding."""

    def settle(self, perm: Array, status: Array, sizes: Sizes, step: Step) -> None:
        """End a step. If it factored, move its failures to `status`, leaving NO_FAILURE behind.

        If it solved, fill the solution of each world with a non-zero status with NaN.
        """

    # The condition estimate. Results are float64, by world.
    def summarize(self, profile: Profile, sizes: Sizes, logdet: Array, norm: Array) -> None:
        """Sum the pivots' logarithms, and take the largest weight."""

    def start_probe(self, diagonal: Array, sizes: Sizes, x: Array) -> None:
        """x ← S v / √n, where S² is the diagonal and v is one fixed, irregular vector."""

    def advance_probe(self, diagonal: Array, sizes: Sizes, x: Array, growth: Array) -> None:
        """growth ← ‖S x‖, then x ← S² x / growth."""
