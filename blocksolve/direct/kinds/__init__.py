"""The kinds of factorization. `Factor` never asks which one it holds."""

import numbers
from typing import Any, NamedTuple

import numpy as np

from blocksolve.analysis.symbolic.schedule import sample_slots
from blocksolve.direct.kinds.base import Factorization, Tuning
from blocksolve.direct.kinds.cholesky import Cholesky
from blocksolve.direct.kinds.ldl import LDL
from blocksolve.direct.kinds.lu import LU
from blocksolve.direct.options import Options
from blocksolve.direct.plan import PlanData
from blocksolve.errors import NotPositiveDefiniteError, NotSymmetricError
from blocksolve.matrix.input.faults import allowed_gaps, lone_triangle
from blocksolve.matrix.input.indices import check_choice, check_count
from blocksolve.matrix.input.triangles import lacks_only
from blocksolve.matrix.reading import Stored

KINDS: dict[str, type[Factorization]] = {kind.name: kind for kind in (Cholesky, LDL, LU)}
# From this cost on, a glance at the values takes far less than a Cholesky that is bound to fail.
GLANCED_FLOPS = 20_000


class Kind(NamedTuple):
    """A kind with its options: all that decides how a plan is factored."""

    method: type[Factorization]
    tuning: Tuning

    def set_up(
        self, plan: PlanData, options: Options, old: Factorization | None = None
    ) -> Factorization:
        return self.method(plan, options, self.tuning, old)

    def after_a_glance(self, plan: PlanData, stored: Stored) -> "Kind":
        """The kind to start with. A few values may show that the narrowest will not do."""
        if not self.tuning.widens or plan.flops < GLANCED_FLOPS:
            return self
        if not isinstance(stored.values, np.ndarray) or not plan.symbolic.triangle.has_mirrors:
            return self
        slots = plan.memo.get(sample_slots, lambda: sample_slots(plan.symbolic))
        entry, mirror, own, far = np.where(slots < 0, 0.0, stored.values.flat[slots])
        with np.errstate(all="ignore"):
            differ = abs(entry - mirror) > 2 * allowed_gaps(entry, mirror, own, far, stored.dtype)
        if differ.any():  # the narrowest kind finds out whether it is a lone triangle
            beside = slots[0] != slots[1]  # the diagonal
            has_both = entry[beside].any() and mirror[beside].any()
            is_general = has_both and not any(lacks_only(stored.pattern, side) for side in "LU")
            return self._replace(method=LU) if is_general else self
        return self._replace(method=LDL) if (own <= 0).any() else self

    def widened(self, error: Exception, stored: Stored) -> "Kind | None":
        """The next kind to try on a matrix for which this one has an error, if any may help."""
        if not self.tuning.widens:
            return None
        if isinstance(error, NotPositiveDefiniteError):
            return self._replace(method=LDL)
        if isinstance(error, NotSymmetricError):
            return None if lone_triangle(stored, stored.dtype, 0) else self._replace(method=LU)
        return None


def check_kind(assume_a: Any, pivot_floor: Any, refine: Any, options: Options) -> Kind:
    method = KINDS.get(check_choice("assume_a", assume_a, ("auto", *KINDS)), Cholesky)
    if pivot_floor is not None:
        _check_floor(pivot_floor)
        if method is not Cholesky:
            raise ValueError(
                f"pivot_floor is for assume_a='pos'; assume_a={assume_a!r} chooses its own pivots"
            )
    # One world may not change another's method, and a step that never raises cannot look.
    widens = assume_a == "auto" and options.batch is None and options.raises and not pivot_floor
    return Kind(method, Tuning(float(pivot_floor or 0), check_count("refine", refine, 0), widens))


def _check_floor(floor: Any) -> None:
    if isinstance(floor, bool) or not isinstance(floor, numbers.Real):
        raise TypeError(f"pivot_floor must be a number or None, not {floor!r}")
    if not 0 < float(floor) <= 1:
        raise ValueError(
            f"pivot_floor must be above 0 and at most 1, not {floor}; 4 * np.finfo(dtype).eps "
            "alters only the pivots that would fail"
        )
