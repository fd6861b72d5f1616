"""blocksolve as PETSc's preconditioner on each rank.

petsc4py is imported only when PETSc calls in: importing it starts PETSc and MPI, and a program
must be free to do that itself, with its own command line.
"""

import contextlib
import functools
import logging
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import LinAlgWarning

import blocksolve as bs
from blocksolve.analysis.ordering.search import ORDERINGS
from blocksolve.backends.cpu.host import usable_cores
from blocksolve.backends.cpu.runtime.threads import default_count
from blocksolve.matrix.input.indices import check_choice
from blocksolve.matrix.input.petsc import Reader, read_modes, read_rows

__all__ = ["Preconditioner"]

# Each `assume_a` by the name that PETSc's users know. The option takes either.
_NAMES = {"auto": "auto", "pos": "cholesky", "sym": "ldlt", "gen": "lu"}
_FACTORS = {name: kind for kind, name in _NAMES.items()} | {kind: kind for kind in _NAMES}
_INCOMPLETE: dict[str, Callable[..., Any]] = {
    name: getattr(bs, name) for name in ("jacobi", "sgs", "ilu0", "amg")
}
_QUANTIZED = "sgs", "amg"  # the types that read integers


class _NoHalvesError(Exception):
    """The preconditioner cannot be split into two halves."""


# What can befall one rank and not another, and PETSc's name for it. Raising these would leave the
# other ranks waiting for ever.
_FAILURES: dict[type[Exception], str] = {
    bs.NotPositiveDefiniteError: "FACTOR_NUMERIC_ZEROPIVOT",
    bs.SingularMatrixError: "FACTOR_NUMERIC_ZEROPIVOT",
    LinAlgWarning: "FACTOR_NUMERIC_ZEROPIVOT",  # where warnings are errors
    bs.NotSymmetricError: "FACTOR_OTHER",
    bs.NonFiniteError: "FACTOR_OTHER",
    bs.DeviceError: "FACTOR_OTHER",
    _NoHalvesError: "FACTOR_OTHER",
    MemoryError: "FACTOR_OUTMEMORY",
}

# Where the launchers of MPICH and Intel MPI, of Open MPI and of MVAPICH count a node's ranks.
_RANKS_ON_NODE = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE")
_PROCESSES = Path("/proc")


def __dir__() -> list[str]:
    return __all__


class _Settings(NamedTuple):
    """The options `-pc_blocksolve_<name>`."""

    type: str = "auto"
    ordering: str = "auto"
    device: str = "cpu"
    storage: str = "exact"


class Preconditioner:
    """A Python preconditioner for a sequential AIJ, BAIJ or SBAIJ matrix of PETSc.

    `-pc_type bjacobi -sub_pc_type python -sub_pc_python_type blocksolve.petsc.Preconditioner`
    puts one on every rank, and so does `asm`. PETSc calls its methods. It reads these options under
    its own prefix, which is `sub_` in that case:

    -pc_blocksolve_type {auto, cholesky, ldlt, lu, jacobi, sgs, ilu0, amg}
        A factor, or a preconditioner over the matrix's own blocks. The default, auto, takes the
        first of the three factors that suits the values. They are also called pos, sym and gen.
        amg takes its modes from the matrix's near null space.
    -pc_blocksolve_ordering {auto, natural, rcm, amd, metis}
        A factor's order of elimination.
    -pc_blocksolve_device {cpu, cuda, cuda:N, auto}
        Where to compute.
    -pc_blocksolve_storage {exact, int8, int16}
        What sgs sweeps over, and what amg smooths with.

    Notes
    -----
    Values that cannot be factored do not raise: the solve ends with `DIVERGED_PC_FAILED` on every
    rank, the cause is logged to `blocksolve.petsc`, and the next set-up tries again.
    """

    def __init__(self) -> None:
        self._settings = _Settings()
        self.reset(None)

    def reset(self, pc: Any) -> None:
        """Let go of the matrix and its factor."""
        self._reader: Reader | None = None
        self._inverse: Any = None
        self._is_ready = False  # whether the last set-up succeeded
        self._failure: str | None = None

    def setFromOptions(self, pc: Any) -> None:
        """Read PETSc's options. One that is absent keeps its value."""
        settings = _read_settings(pc.getOptionsPrefix() or "", self._settings)
        if settings != self._settings:
            self._settings = settings
            self.reset(pc)

    def setUp(self, pc: Any) -> None:
        """Factor the present values, with the old plan if the pattern is unchanged."""
        _share_cores()
        self.setFromOptions(pc)
        rows = read_rows(mat := pc.getOperators()[1])
        modes = {"near_null": read_modes(mat)} if self._settings.type == "amg" else {}
        if self._reader is None or self._reader.form != rows.form:
            self.reset(pc)
            self._reader = Reader(rows.form, in_blocks=self._settings.type in _INCOMPLETE)
        self._failure, self._is_ready = None, False
        pc.setFailedReason(pc.FailedReason.NOERROR)
        try:
            self._update(self._reader.read(rows), modes)
            self._is_ready = True
        except tuple(_FAILURES) as error:
            self._fail(pc, error)

    def apply(self, pc: Any, b: Any, x: Any, transpose: bool = False, half: bool = False) -> None:
        """Solve for one vector."""
        with b.getBuffer(readonly=True) as source, x.getBuffer() as target:
            self._solve(pc, source, target, transpose, half)

    def applyTranspose(self, pc: Any, b: Any, x: Any) -> None:
        """Solve with the transpose for one vector."""
        self.apply(pc, b, x, transpose=True)

    def applySymmetricLeft(self, pc: Any, b: Any, x: Any) -> None:
        """`C⁻¹ b`, where a Cholesky factor is `C Cᵀ`. Any other type fails."""
        self.apply(pc, b, x, half=True)

    def applySymmetricRight(self, pc: Any, b: Any, x: Any) -> None:
        """`C⁻ᵀ b`, likewise."""
        self.apply(pc, b, x, transpose=True, half=True)

    def matApply(self, pc: Any, B: Any, X: Any, transpose: bool = False) -> None:
        """Solve for all the columns of a dense matrix at once."""
        columns = np.empty(X.getSize(), (target := X.getDenseArray()).dtype)
        self._solve(pc, B.getDenseArray(readonly=True), columns, transpose)
        target[...] = columns  # PETSc stores by columns, and `out=` by rows

    def matApplyTranspose(self, pc: Any, B: Any, X: Any) -> None:
        """Solve with the transpose for all the columns of a dense matrix at once."""
        self.matApply(pc, B, X, transpose=True)

    def view(self, pc: Any, viewer: Any) -> None:
        """Describe the settings, the plan and any failure, for `-ksp_view`."""
        if viewer.getType() != "ascii":
            return
        kind, _, device, _ = self._settings
        if kind == "auto" and self._inverse is not None:
            kind = f"auto ({self._kind()})"
        lines = [f"type {kind}, device {device}, threads {bs.get_num_threads()}"]
        if self._inverse is not None:
            lines += str(getattr(self._inverse, "plan", self._inverse)).splitlines()
        if self._failure is not None:
            lines.append(f"failed: {self._failure}")
        for line in lines:
            viewer.printfASCII(f"  {line}\n")

    def _kind(self) -> str:
        """The type in use, by the name that PETSc's users know."""
        if self._settings.type in _INCOMPLETE:
            return self._settings.type
        return _NAMES[self._inverse.assume_a]

    def _update(self, matrix: Any, modes: dict[str, Any]) -> None:
        kind, _, device, storage = self._settings
        if storage != "exact":
            matrix = bs.quantize(matrix, storage, device=device)
        try:
            if self._inverse is None:
                self._inverse = self._invert(matrix, kind, **modes)
            else:
                self._inverse.refactor(matrix, **modes)
        except bs.NotSymmetricError:
            if kind != "auto":
                raise
            # A factor will not guess what a lone triangle means, but in AIJ it is the whole matrix.
            self._inverse = self._invert(matrix, "lu")

    def _invert(self, matrix: Any, kind: str, **modes: Any) -> Any:
        _, ordering, device, _ = self._settings
        if kind in _INCOMPLETE:
            return _INCOMPLETE[kind](matrix, device=device, **modes)
        return bs.factor(matrix, assume_a=_FACTORS[kind], ordering=ordering, device=device)

    def _solve(
        self, pc: Any, b: np.ndarray, x: np.ndarray, transpose: bool, half: bool = False
    ) -> None:
        if self._reader is None:  # PCSetFromOptions makes a new object, and calls no set-up
            self.setUp(pc)
        try:
            if self._is_ready:
                if half:
                    self._solve_half(b, x, transpose)
                elif self._settings.type in _FACTORS:
                    # As a preconditioner, whose answers PETSc judges.
                    x[...] = (self._inverse.rmatvec if transpose else self._inverse.matvec)(b)
                else:
                    self._inverse.solve(b, out=x, transpose=transpose)
                return
        except tuple(_FAILURES) as error:
            self._fail(pc, error)
        x.fill(np.inf)  # the next norm carries this to every rank

    def _solve_half(self, b: np.ndarray, x: np.ndarray, transpose: bool) -> None:
        if (kind := self._kind()) != "cholesky":
            raise _NoHalvesError(
                f"symmetric preconditioning needs a Cholesky factor, not {kind}; precondition from "
                "the left or the right, or for a positive definite matrix pass assume_a='pos'"
            )
        self._inverse.half_solve(b, transpose=transpose, out=x)

    def _fail(self, pc: Any, error: Exception) -> None:
        from petsc4py import PETSc

        reason = next(name for kind, name in _FAILURES.items() if isinstance(error, kind))
        pc.setFailedReason(getattr(pc.FailedReason, reason))
        option = f"-{pc.getOptionsPrefix() or ''}pc_blocksolve_type"
        self._failure = re.sub(
            r"assume_a='(\w+)'", lambda found: f"{option} {_NAMES[found[1]]}", str(error)
        )
        # Only text is logged: a traceback would keep the caller's PETSc objects alive on one rank.
        where = f"the local matrix of rank {PETSc.COMM_WORLD.rank}"
        logging.getLogger(__name__).warning("blocksolve failed on %s: %s", where, self._failure)


def _read_settings(prefix: str, defaults: _Settings) -> _Settings:
    from petsc4py import PETSc

    prefix += "pc_blocksolve_"
    options = PETSc.Options(prefix)
    settings = _Settings(*(options.getString(*option) for option in defaults._asdict().items()))
    check_choice(f"-{prefix}type", settings.type, (*_FACTORS, *_INCOMPLETE))
    check_choice(f"-{prefix}ordering", settings.ordering, ORDERINGS)
    storages = ("exact", "int8", "int16") if settings.type in _QUANTIZED else ("exact",)
    check_choice(f"With the type {settings.type}, -{prefix}storage", settings.storage, storages)
    return settings


@functools.cache
def _share_cores() -> None:
    """Lower the default number of threads to this rank's share of its cores. Once."""
    from petsc4py import PETSc

    if not os.environ.get("BLOCKSOLVE_NUM_THREADS") and bs.get_num_threads() == default_count():
        share = usable_cores() // _ranks_on_our_cores(PETSc.COMM_WORLD.size)
        bs.set_num_threads(max(1, min(share, default_count())))


def _ranks_on_our_cores(ranks: int) -> int:
    """Found with no message to the other ranks, which may never set a preconditioner up."""
    if sys.platform != "linux":
        return ranks
    cores = os.sched_getaffinity(0)
    counts = [os.environ[name] for name in _RANKS_ON_NODE if name in os.environ]
    if counts and len(cores) == os.cpu_count():
        return int(counts[0])
    # Launchers bind ranks to cores, to sockets or to the job's part of a node, and few say which.
    # So we count the processes with our command line that may run on our cores.
    command, found = (_PROCESSES / "self" / "cmdline").read_bytes(), 0
    for process in _PROCESSES.glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if cores & os.sched_getaffinity(int(process.name)):
                found += (process / "cmdline").read_bytes() == command
    return max(1, min(found, ranks))
