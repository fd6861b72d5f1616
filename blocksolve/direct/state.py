"""What a factor holds from one step to the next, and how new values and patterns change it."""

from typing import Any

import numpy as np

from blocksolve.analysis.pattern import Pattern
from blocksolve.analysis.storage.changes import map_part
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.iterative import Matvec
from blocksolve.direct import spares
from blocksolve.direct.condition import Probe
from blocksolve.direct.diagnosis import check_solve, diagnose
from blocksolve.direct.growth import grow_plan
from blocksolve.direct.indefinite import Indefinite
from blocksolve.direct.intake import Intake
from blocksolve.direct.inverse import INTERRUPTED, Inverse
from blocksolve.direct.masks import check_mask
from blocksolve.direct.numeric import Numeric
from blocksolve.direct.options import Options
from blocksolve.direct.plain import Plain
from blocksolve.direct.plan import Plan
from blocksolve.matrix.input.sources import Source, if_unsorted
from blocksolve.matrix.input.staging import Buffers, Vectors, overwrites_input
from blocksolve.matrix.reading import Stored, read_update

ONLY_STATUS = "make the factor with errors='status'"


class FactorState(Inverse):
    """A numeric factor, the pattern that values follow, and why the last step failed, if it did.

    The caller of each step holds the lock.
    """

    _rcond: np.ndarray | None = None  # kept only while the first values stand
    _loan: tuple[spares.Spare, spares.Lease] | None = None
    _source: Source | None = None  # whose order a bare array follows, if SciPy may yet sort it

    def _start(self, plan: Plan, options: Options) -> Probe | None:
        """Return the workspace of a condition estimate, if there is one at hand."""
        super().__init__(plan._pattern.shape, options)
        self._plain, self._buffers = Plain(self.shape[0], options), Buffers(options.backend)
        if not spares.is_small(plan, options):
            self._numeric, self._intake = self._set_up(plan)
            return None
        spare, _ = self._loan = spares.borrow(plan, options)
        self._numeric, self._intake = spare.numeric, spare.intake
        return spare.probe

    def __getstate__(self) -> tuple[Any, ...]:
        with self._lock:
            contents, pattern = self._numeric.dump(), self._intake.pattern
            return self._numeric.plan, self._options, pattern, contents, self._failure, self._rcond

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        plan, options, pattern, contents, failure, rcond = state
        self._start(plan, options)
        self._follow(pattern, masked=False)
        self._numeric.load(contents)
        self._failure = INTERRUPTED if isinstance(failure, RuntimeError) else failure
        self._rcond = rcond

    def _set_up(self, plan: Plan, old: Numeric | None = None) -> tuple[Numeric, Intake]:
        kind = Indefinite if self._options.pivoting.indefinite else Numeric
        return kind(plan, self._options, old), Intake(plan, self._options)

    def _read(self, A: Any) -> Stored:
        options = self._options
        pattern = self._intake.pattern
        return read_update(A, pattern, options.uplo, options.batch, options.dtype, self._source)

    def _mask(self, mask: Any, name: str) -> Array | None:
        if mask is None:
            return None
        return self._staging.mask(check_mask(mask, name, self._numeric.plan, self._options))

    def _follow(self, pattern: Pattern, masked: bool) -> None:
        """Get ready for values of this pattern. If that raises, the factor is as it was."""
        if self._intake.resume(pattern):
            return
        remedy = "refactor with this pattern before the capture"
        self._options.backend.require_host_access("change the pattern", remedy)
        match = self._numeric.plan._match(pattern)
        if match.is_part:
            self._intake.follow(pattern, map_part(match, self._numeric.plan._slots))
        elif masked:
            raise ValueError(
                "the matrix has entries that the plan does not know, so nothing of the old factor "
                "can be kept; leave out the mask"
            )
        else:
            plan = grow_plan(self._numeric.plan, pattern, match)
            numeric, intake = self._set_up(plan, self._numeric)
            # In one statement, so that no Ctrl-C leaves empty storage passing for a factor.
            self._numeric, self._intake, self._failure = numeric, intake, INTERRUPTED

    def _factor(
        self,
        stored: Stored,
        values: Array,
        mask: Array | None = None,
        b: Array = None,
        x: Array = None,
        columns: int = 0,
    ) -> bool:
        backend, raises = self._options.backend, self._options.raises
        if raises:
            backend.require_host_access("raise errors", ONLY_STATUS)
        if self._failure is INTERRUPTED and mask is not None:
            raise RuntimeError("the last factorization was interrupted; refactor with no mask")
        self._follow(stored.pattern, mask is not None)
        self._source = if_unsorted(stored.source)
        if self._failure is INTERRUPTED:
            self._numeric.forget_failures()
        return self._compute(values, mask, b, x, columns)

    def _is_plain(self, A: Any) -> bool:
        shape = self._intake.pattern.values_shape
        takes_values = self._intake.pattern.takes_values and self._plain.takes_values(A, shape)
        if takes_values and self._source is not None:
            self._source.check_order(A)
        return takes_values and self._failure is None

    def _compute(
        self, values: Array, mask: Array | None, b: Array = None, x: Array = None, columns: int = 0
    ) -> bool:
        """Return as `Run` does."""
        self._failure, self._rcond = INTERRUPTED, None
        sound = self._numeric.run(self._intake.merge(values, mask), b, x, columns, mask)
        if self._options.raises and not sound:
            stored = Stored(self._intake.pattern, values, self._options.batch)
            self._failure = diagnose(stored, self._numeric, mask)
            self._require_factor()
        self._failure = None
        return sound

    def _stage(self, vectors: Vectors) -> tuple[Array, Array]:
        """What a solve reads and writes. If it may raise, it must not have overwritten `b`."""
        source, target = self._staging.vectors(vectors, in_place=True)
        if self._options.raises:
            self._options.backend.require_host_access("raise errors", ONLY_STATUS)
            if target is vectors.target and overwrites_input(vectors):
                target = self._buffers.get("x", target.shape, target.dtype)
        return source, target

    def _check(self, b: Array, mask: Array | None = None, warns: bool = True) -> None:
        """After a solve that is not known to be sound."""
        if self._options.raises:
            check_solve(self._numeric, self._options, mask, b, "b", warns)

    def _status(self) -> Array:
        return self._numeric.status

    def _counts(self, by_world: Array) -> Array:
        if self._loan is not None:
            self._loan[0].is_withdrawn = True
        return super()._counts(by_world)

    def _run(self, matvec: Matvec) -> None:
        self._numeric.run(None, matvec.x, matvec.y, matvec.columns)
