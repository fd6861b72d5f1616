"""The kinds of factorization. Nothing outside this folder asks which one a factor holds."""

import numbers
from typing import Any, NamedTuple

from blocksolve.direct.kinds.base import Factorization, Tuning
from blocksolve.direct.kinds.cholesky import Cholesky
from blocksolve.direct.kinds.ldl import LDL
from blocksolve.direct.options import Options
from blocksolve.direct.plan import PlanData
from blocksolve.matrix.input.indices import check_choice, check_count

KINDS: dict[str, type[Factorization]] = {"pos": Cholesky, "sym": LDL}  # by `assume_a`


class Kind(NamedTuple):
    """A kind with its options: all that decides how a plan is factored."""

    method: type[Factorization]
    tuning: Tuning

    def set_up(
        self, plan: PlanData, options: Options, old: Factorization | None = None
    ) -> Factorization:
        return self.method(plan, options, self.tuning, old)


def check_kind(assume_a: Any, pivot_floor: Any, refine: Any) -> Kind:
    method = KINDS[check_choice("assume_a", assume_a, tuple(KINDS))]
    if pivot_floor is not None:
        _check_floor(pivot_floor)
        if method is not Cholesky:
            raise ValueError(
                f"pivot_floor is for assume_a='pos'; assume_a={assume_a!r} perturbs tiny pivots by "
                "itself"
            )
    return Kind(method, Tuning(float(pivot_floor or 0), check_count("refine", refine, 0)))


def _check_floor(floor: Any) -> None:
    if isinstance(floor, bool) or not isinstance(floor, numbers.Real):
        raise TypeError(f"pivot_floor must be a number or None, not {floor!r}")
    if not 0 < float(floor) <= 1:
        raise ValueError(
            f"pivot_floor must be above 0 and at most 1, not {floor}; 4 * np.finfo(dtype).eps "
            "alters only the pivots that would fail"
        )
