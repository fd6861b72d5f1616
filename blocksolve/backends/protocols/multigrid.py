"""The kernels of smoothed aggregation. Arguments are as in `arrays.py`.

A level's matrix A has diagonal blocks L Lᵀ, and is kept as Â = L⁻¹ A L⁻ᵀ. So block Jacobi on it is
Richardson's iteration, and its entries are at most 1 whatever the units: they fit a float32, or an
integer on one scale. A level's *weight* w brings the eigenvalues of w Â under 1.

Vectors, and all that a coarser level is computed from, are float64. Only the matrices that a cycle
reads are rounded, so the cycle is a symmetric linear operator to the precision of float64.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from blocksolve.analysis.storage.conversion import Product
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.iterative import Matvec

# A block's column is one vector on a CPU, which may read this far past an array of blocks.
LARGEST_BLOCK = 16
# A pivot of a diagonal block fails unless it is over this share of its diagonal entry: 4ε.
LEAST_PIVOT = 2.0**-50
# A row of Â whose other entries add up to under this is fixed, or held by a penalty.
HELD_ROW = 0.1
# In an aggregate, a mode depends on the earlier ones if they leave under this share of it.
DEPENDENT_SHARE = 1e-10
# Lanczos finds the largest eigenvalue from below, in this many steps to well within the margin.
LANCZOS_STEPS, EIGENVALUE_MARGIN = 8, 1.1
BISECTIONS = 24
# Of the prolongator's smoothing: 4/3 over the largest eigenvalue minimises its energy.
DAMPING = 4 / 3 * EIGENVALUE_MARGIN


class Blocks(NamedTuple):
    """Compressed rows of blocks, each stored column after column."""

    start: Array
    columns: Array
    values: Array  # float32, int8 or int16; flat, with LARGEST_BLOCK of padding after all worlds
    height: int
    width: int


class Sum(NamedTuple):
    """y ← scale · M x + first_scale · first + second_scale · second. y may be either, but not x."""

    scale: float
    first: Array = None
    first_scale: float = 1.0
    second: Array = None
    second_scale: float = 1.0


class Exact(NamedTuple):
    """A level in float64. Its pattern is symmetric and sorted, and has every diagonal block."""

    start: Array
    columns: Array
    mirror: Array  # by block: the one in the transposed place
    values: Array  # (worlds, blocks, size, size)
    size: int
    nodes: int
    worlds: int


class Modes(NamedTuple):
    """The vectors that a level's coarser levels must hold, in float64."""

    given: Array  # (1 or worlds, n, width); coordinates; or None, for a constant by variable
    stride: int  # from one world's to the next, or 0 if all share them
    width: int  # their number
    rigid: bool  # whether `given` is coordinates: the modes are translations, and then rotations


class Aggregates(NamedTuple):
    """The aggregates of a level's nodes, and the modes on them."""

    of_node: Array  # -1 for a node that is coupled to no other
    start: Array
    members: Array
    modes: Array  # (worlds, n, width), in the variables of Â
    relaxed: Array  # the same after a step of Jacobi in the `HELD_ROW`s; 0 outside the aggregates
    triangles: Array  # (worlds, aggregates, width, width): R of relaxed = Q R, the coarse modes
    inverses: Array  # their inverses. A dependent mode has a zero row in both
    width: int  # the number of modes


class Transfer(NamedTuple):
    prolongator: Blocks
    restrictor: Blocks  # its transpose
    place: Array  # by block of the prolongator: where it is in the restrictor
    widest: int  # the most blocks in a row of the restrictor times Â


class Multigrid(Protocol):
    # The cycle. Each block row of y has one owner, and a system whose gate is shut is left out.
    def combine(self, M: Blocks, weights: Array | None, terms: Sum, matvec: Matvec) -> None:
        """`terms.scale` is multiplied by each world's weight."""

    def transform(self, inverse: Array, weights: Array | None, matvec: Matvec) -> None:
        """y ← L⁻¹ x; or with `weights`, w L⁻ᵀ x. Either vector may be float32.

        `inverse` is L⁻¹, as `(worlds, nodes, size, size)`.
        """

    # The set-up, in order. A world's `lowest` falls to a row that fails, but not under `blame`.
    def load(self, rows: Product, values: Array, A: Exact) -> None:
        """Sum scalar rows into the blocks of `A`. A node has one owner."""

    def factor_diagonal(
        self,
        A: Exact,
        shift: float,
        inverse: Array,
        modes: Modes,
        scaled: Array | None,
        lowest: Array,
        blame: int,
    ) -> None:
        """Find L⁻¹, and `scaled` ← Lᵀ modes. Each diagonal entry d first gains shift · (1 + d)."""

    def scale(
        self,
        A: Exact,
        source: Array,
        inverse: Array,
        diagonal: float,
        lowest: Array,
        blame: int,
        rounded: Array | None,
    ) -> None:
        """A ← Â of the symmetric part of `source`, which may be A's values, and `rounded` ← Â.

        The diagonal blocks become `diagonal` · I. A node owns the blocks left of its diagonal and
        their mirrors, and fails if they are not finite.
        """

    def quantize(self, rounded: Array, integers: Array) -> None:
        """Each number, clipped to ±1, times the largest integer."""

    def lanczos(self, step: int, v: Array, image: Array, last: Array, sums: Array) -> None:
        """`last` ← the vector after `v`, whose `image` is Â v. Step -1 makes the first one.

        No vector is normalised. `sums`, `(worlds, LANCZOS_STEPS, 2, chunks)`, gets v·v and v·image
        over each chunk of rows, which has one owner.
        """

    def weigh(self, sums: Array, weights: Array) -> None:
        """1 over the largest Ritz value and its margin. A world's owner may spoil its sums."""

    def coarsener(
        self, A: Exact, aggregates: Aggregates, transfer: Transfer, weights: Array, coarse: Exact
    ) -> Callable[[], None]:
        """The step from Â to the next level, in three kernels. It owns any workspace.

        1. An aggregate's owner fills `relaxed`, `triangles` and `inverses`, by Givens rotations.
        2. P ← (I − `DAMPING` · w Â) Q, and its transpose. A neighbour whose aggregate is not in the
           row's pattern counts as one of the row's own. So P R is the smoothed modes, however few
           blocks P has.
        3. coarse ← w Pᵀ Â P. Whoever owns a block left of the diagonal writes its mirror too.
        """

    def report(self, status: Array, lowest: Array, blame: int) -> None:
        """Pass on the failures of the coarsest level's factor."""
