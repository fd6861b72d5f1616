"""Why a factorization failed, or is not to be trusted. Kernels report only a row and a code."""

import numpy as np

from blocksolve.backends.protocols.arrays import Array
from blocksolve.direct.verdicts import warn_of_condition
from blocksolve.direct.workspace import Workspace
from blocksolve.errors import Failure, NonFiniteError, NotSymmetricError
from blocksolve.matrix.input.faults import find_non_finite, name_world, read_world
from blocksolve.matrix.reading import Stored

_ERRORS = {
    Failure.NONFINITE: NonFiniteError,
    Failure.NOT_SYMMETRIC: NotSymmetricError,
    Failure.BAD_INDEX: ValueError,
    Failure.CAPACITY: ValueError,
}


def diagnose(workspace: Workspace, stored: Stored, mask: Array | None) -> Exception:
    """The error for the first world whose factorization failed."""
    factorization, (_, dtype, batch, _, _) = workspace.factorization, workspace.options
    world, row = factorization.verdicts.first_failed() or (0, 0)
    rows, where = factorization.verdicts.chosen_rows(mask, world), name_world(batch, world)
    if not rows[row]:
        message = f"row {row}{where} failed in an earlier call, and the mask leaves it out"
    elif fault := (
        find_non_finite(stored, dtype, world, rows) or factorization.find_fault(stored, world, rows)
    ):
        return fault
    else:
        message = factorization.explain_pivot(read_world(stored, dtype, world), row, where)
    return factorization.error_type(message, row, None if batch is None else world)


def diagnose_handle(workspace: Workspace) -> Exception | None:
    """The same, if any, for a native handle's factorization, whose values are not at hand."""
    factorization, batch = workspace.factorization, workspace.options.batch
    if not (failed := factorization.verdicts.first_failed()):
        return None
    (world, row), code = failed, Failure(factorization.verdicts.failure[failed[0]])
    message = (
        f"a native handle's factorization failed at row {row}{name_world(batch, world)}, as "
        f"{code.name}; for the cause, pass the same values to refactor"
    )
    if code in _ERRORS:
        return _ERRORS[code](message)
    return factorization.error_type(message, row, None if batch is None else world)


def diagnose_condition(workspace: Workspace, stored: Stored, rcond: np.ndarray) -> Exception | None:
    """Warn if a world is singular to working precision, unless an error explains why."""
    factorization, options = workspace.factorization, workspace.options
    singular = np.flatnonzero(rcond < factorization.singular_epsilons * options.epsilon)
    if not len(singular):
        return None
    first, where = int(singular[0]), ""
    if fault := factorization.find_fault(stored, first, np.ones(stored.pattern.shape[0], np.bool_)):
        return fault
    if options.batch is not None:
        where = f" in {len(singular)} of {len(rcond)} worlds, first in world {first}"
    warn_of_condition(
        f"the matrix is singular to {options.dtype} precision{where} (rcond ≈ {rcond[first]:.1e}), "
        "so its solutions may have no correct digits",
        options.dtype,
    )
    return None
