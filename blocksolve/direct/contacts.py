"""The `Factor` of a `ContactMatrix`. Its plan and values are M's, and J and d come beside them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from blocksolve.backends import to_host
from blocksolve.backends.protocols.arrays import Array
from blocksolve.direct.arguments import Shift
from blocksolve.direct.factor import Factor, Plan
from blocksolve.direct.kinds import Kind
from blocksolve.direct.kinds.islands import Islands
from blocksolve.direct.options import Options
from blocksolve.errors import Failure, NotSymmetricError
from blocksolve.matrix.assembly.operands import Setting, Workspace
from blocksolve.matrix.contact_operators import explain_non_finite
from blocksolve.matrix.contacts import ContactMatrix, mass_of, parts_on, refuse_uplo
from blocksolve.matrix.input.faults import name_world
from blocksolve.matrix.reading import Stored, check_update


def read_mass(H: ContactMatrix, uplo: Any, assume_a: Any) -> Stored:
    refuse_uplo(uplo)
    if assume_a in ("sym", "gen"):
        raise ValueError(
            f"a ContactMatrix is factored as assume_a='pos'; for {assume_a!r}, factor "
            "bs.hessian(M, J, d)"
        )
    return mass_of(H)


class ContactFactor(Factor):
    """A `Factor` by islands. `refactor` and `factor_solve` take a `ContactMatrix` of its shape."""

    _pending: Any = None  # the matrix of the call at hand, and its rows as kernels take them
    _matrix: ContactMatrix | None = None  # the last one, for a native handle to read

    def __init__(
        self, plan: Plan, H: ContactMatrix, options: Options, kind: Kind, keep: bool
    ) -> None:
        self._options, self._contact_buffers = options, Workspace()
        kind = Kind(Islands, kind.tuning._replace(widens=False))
        super().__init__(plan, self._stage_contacts(H), options, kind, keep)

    @property
    def islands(self) -> Array:
        """For each dof, the first dof of its island in the last factorization, as `H.islands()`.

        It is an int32 array that each factorization writes in place. A world with a bad index has
        -1, and so has an island that is too large.
        """
        islands = self._workspace.factorization
        assert isinstance(islands, Islands)
        view = islands.first[0] if self._options.batch is None else islands.first[:]
        if isinstance(view, np.ndarray):
            view.setflags(write=False)
        return view

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._contact_buffers = Workspace()
        super().__setstate__(state)

    def _stage_contacts(self, H: ContactMatrix) -> Stored:
        setting = Setting(*self._options[:3])
        mass, contacts = parts_on(H, setting, self._contact_buffers)
        self._pending = H, contacts
        return mass

    def _own_values(self) -> Callable[[], Array]:
        H, islands = self._matrix, self._workspace.factorization
        if H is None:
            raise ValueError("a copy of a factor has no ContactMatrix to read; call refactor first")
        assert isinstance(islands, Islands)

        def stage() -> Array:
            mass, contacts = parts_on(H, Setting(*self._options[:3]), self._contact_buffers)
            islands.take(contacts, H.max_island)
            return mass.values

        return stage

    def _read(self, A: Any) -> Stored:
        if not isinstance(A, ContactMatrix):
            raise TypeError(f"this factor takes a ContactMatrix, not {type(A).__name__}")
        _, dtype, batch = self._options[:3]
        if A.batch != batch:
            raise ValueError(f"the matrix had the batch {batch}, but this one has {A.batch}")
        check_update(mass_of(A)._replace(batch=batch), self.shape, batch, dtype)
        return self._stage_contacts(A)

    def _are_ready_values(self, A: Any) -> bool:
        return False

    def _factor(
        self,
        values: Array,
        mask: Array | None,
        shift: Shift = None,
        b: Array = None,
        x: Array = None,
        columns: int = 0,
    ) -> bool:
        (H, contacts), islands = self._pending, self._workspace.factorization
        assert isinstance(islands, Islands)
        try:
            self._matrix = H
            islands.take(contacts, H.max_island)
            return super()._factor(values, mask, shift, b, x, columns)
        finally:
            self._pending = None

    def _diagnose(self, stored: Stored, mask: Array | None) -> Exception:
        """`stored` is M. The kernels found the kind of fault, and the host looks for its place."""
        islands, (_, dtype, batch) = self._workspace.factorization, self._options[:3]
        (world, row), H = islands.verdicts.first_failed() or (0, 0), self._pending[0]
        code, where = to_host(islands.verdicts.failure)[world], name_world(batch, world)
        try:
            whole = H.to_scipy(None if batch is None else world)
        except ValueError as bad_index:
            return bad_index
        if code == Failure.NOT_SYMMETRIC:
            fault = islands.find_fault(stored, world, np.ones(self.shape[0], np.bool_))
            return fault or NotSymmetricError(
                f"a block of d{where} is not symmetric, at row {row} of M"
            )
        if code == Failure.NONFINITE:
            return explain_non_finite(stored, dtype, batch, world)
        message = (
            f"the matrix is not positive definite{where}: the pivot of row {row}, whose diagonal "
            f"is {whole[row, row]!s}, is negative or lost in rounding. M must be definite and d "
            "must not be negative. If stiff contacts round the mass away, use float64"
        )
        return islands.error_type(message, row, None if batch is None else world)
