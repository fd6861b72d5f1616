"""`blocksolve solve`: reads a system, solves it, and checks the answer."""

import itertools
import os
import warnings
from argparse import Namespace
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

import blocksolve as bs
from blocksolve.backends import choose_backend, to_host
from blocksolve.backends.cpu import CPU
from blocksolve.cli.arguments import direct_flags
from blocksolve.cli.output import check_picture_path, check_solution_path, write_solution
from blocksolve.cli.progress import Progress
from blocksolve.cli.report import Report, describe_matrix, duration, fields
from blocksolve.direct.factor import Factor
from blocksolve.io.files import read_coordinates, read_null_space, read_right_hand_sides

# Tight, and within reach of each type on a fairly conditioned matrix.
DEFAULT_RTOL = {"float64": 1e-8, "float32": 1e-5}
# What is left of b outside a null space is rounding, if it is under this many ε of b.
LOST_EPSILONS = 64

_KINDS = {
    "pos": "pos: positive definite, by Cholesky",
    "sym": "sym: symmetric, by LDLᵀ",
    "gen": "gen: general, by LU",
}
_STOPS = {
    bs.Reason.MAXITER: "ran out of iterations; try a larger --maxiter, another --precond",
    bs.Reason.STAGNATED: "stopped making progress; try another --precond, a larger --rtol",
    bs.Reason.BREAKDOWN: "broke down; try another --method, another --precond",
    bs.Reason.NONFINITE: "met a NaN or an infinity; check the matrix and its scale",
}


class Solution(NamedTuple):
    x: np.ndarray
    report: Report
    history: np.ndarray | None = None
    unreachable: np.ndarray | float = 0.0  # b's part in a null space, which no A x has


def run(arguments: Namespace, progress: Progress) -> Report:
    null_file = None if arguments.null_space == "constant" else arguments.null_space
    inputs = arguments.matrix, arguments.b, arguments.coordinates, null_file
    if arguments.output is not None:
        check_solution_path(arguments.output, inputs)
    if arguments.plot is not None:
        check_picture_path(arguments.plot, inputs)
    device = choose_backend(arguments.device, CPU).name
    with progress.phase("read"):
        A, b = _read_system(arguments)
    method = _solve_directly if arguments.method == "direct" else _iterate
    x, figures, history, unreachable = method(A, b, device, arguments, progress)
    with progress.phase("check"):
        residual, errors = _check(A.T if arguments.transpose else A, b - unreachable, x)
    report = {
        "matrix": arguments.matrix,
        "shape": A.shape,
        "nnz": A.nnz,
        "dtype": A.dtype.name,
        "b": arguments.b,
        "right_hand_sides": 1 if b.ndim == 1 else b.shape[1],
        "method": arguments.method,
        "transpose": arguments.transpose,
        "device": device,
        **figures,
        **errors,
        "output": None,
        "seconds": progress.seconds,
    }
    if "error" not in report and _is_out_of_range(x, report):
        fault = "x underflows" if np.isfinite(x).all() else "x overflows"
        report["error"] = f"{arguments.matrix}: {fault} in {A.dtype}; rescale the system"
    if arguments.output is not None and "error" not in report:
        with progress.phase("write"):
            write_solution(arguments.output, x)
        report["output"] = arguments.output
    if arguments.plot is not None:
        with progress.phase("plot"):
            _draw(arguments.plot, report, x, residual, history)
    return report


def _is_out_of_range(x: np.ndarray, report: Report) -> bool:
    """Whether the check contradicts the solver by more than rounding, which only the range does."""
    is_direct = report["method"] == "direct"
    excess = report["backward_error"] if is_direct else report["residual"] - report["rtol"]
    return not np.isfinite(x).all() or excess > np.sqrt(np.finfo(x.dtype).eps)


@np.errstate(all="ignore")
def _draw(path: str, report: Report, *curves: Any) -> None:
    """A picture that fails costs neither x nor the report."""
    from blocksolve.cli.pictures import draw_solution

    try:
        draw_solution(path, report, *curves)
    except (OSError, ValueError, OverflowError) as error:
        cause = getattr(error, "strerror", None) or error
        report.setdefault("error", f"{path}: the picture could not be drawn ({cause})")


def _read_system(arguments: Namespace) -> tuple[bs.CSR, np.ndarray]:
    A = bs.load(arguments.matrix)
    n, columns = A.shape
    if n != columns:
        raise ValueError(f"{arguments.matrix}: the matrix is {n:,} × {columns:,}, and not square")
    if arguments.b is None:
        b = np.ones(n)
    else:
        is_one_file = os.path.samefile(arguments.matrix, arguments.b)
        b = read_right_hand_sides(arguments.b, n, arguments.columns, holds_matrix=is_one_file)
    return bs.CSR(A, uplo=arguments.uplo), b


def _solve_directly(
    A: bs.CSR, b: np.ndarray, device: str, arguments: Namespace, progress: Progress
) -> Solution:
    ordering, assume_a = arguments.ordering or "auto", arguments.assume_a or "auto"
    with progress.phase("analyze"):
        plan = bs.analyze(A, ordering=ordering)
    with progress.phase("factor", f"{plan.nnz:,} entries, {plan.flops:.2g} flops planned"):
        F = plan.factor(A, assume_a=assume_a, device=device)
        figures = {"ordering": ordering, **_inspect(F)}
    with progress.phase("solve"):
        x = F.solve(b, transpose=arguments.transpose)
    if figures["floored"]:  # the library takes "sym" as leave to solve a singular system
        warnings.warn(
            f"the matrix is singular to {A.dtype} precision, so x is one solution of many",
            scipy.linalg.LinAlgWarning,
            stacklevel=1,
        )
    return Solution(x, figures)


def _inspect(F: Factor) -> Report:
    """Pivots change a factor's size from its plan's, and rounding a singular one's inertia."""
    is_as_planned = F.assume_a == "pos"
    has_inertia = F.assume_a != "gen" and F.rcond() >= np.finfo(F.dtype).eps
    return {
        "assume_a": F.assume_a,
        "inertia": [int(count) for count in F.inertia] if has_inertia else None,
        "floored": int(to_host(F.floored)),
        "factor_nnz": F.plan.nnz if is_as_planned else None,
        "flops": F.plan.flops if is_as_planned else None,
        "factor_bytes": int(F.nbytes),
    }


def _iterate(
    A: bs.CSR, b: np.ndarray, device: str, arguments: Namespace, progress: Progress
) -> Solution:
    method, precond = arguments.method, arguments.precond or "none"
    rtol = DEFAULT_RTOL[A.dtype.name] if arguments.rtol is None else arguments.rtol
    needs_symmetry = method in ("cg", "minres")
    operator: Any = A.T if arguments.transpose and not needs_symmetry else A
    M, modes, null_space, n = None, {}, None, A.shape[0]
    with progress.phase("read"):
        if arguments.coordinates is not None:
            modes["coordinates"] = read_coordinates(arguments.coordinates, n)
        if arguments.null_space == "constant":
            null_space = np.ones((n, 1))
        elif arguments.null_space is not None:
            null_space = read_null_space(arguments.null_space, n)
    if arguments.storage is not None:
        with progress.phase("quantize"):
            operator = bs.quantize(operator, arguments.storage, device=device)
    if precond != "none":
        with progress.phase("precondition"):
            M = getattr(bs, precond)(operator, device=device, **modes)
    turns = itertools.count(1)

    def show_turn(_: np.ndarray) -> None:
        progress.count(f"{'cycle' if method == 'gmres' else 'iteration'} {next(turns):,}")

    with progress.phase("solve"):
        result = bs.KrylovSolver(
            operator,
            method,
            rtol=rtol,
            maxiter=arguments.maxiter,
            restart=arguments.restart,
            M=M,
            null_space=null_space,
            callback=show_turn if progress.is_shown else None,
            history=arguments.plot is not None,
            device=device,
        ).solve(b)
    reason = bs.Reason(int(np.max(result.reason)))
    figures = {
        "precond": precond,
        "storage": arguments.storage,
        "null_part": None,
        "rtol": rtol,
        "converged": reason is bs.Reason.CONVERGED,
        "reason": reason.name.lower(),
        "iterations": int(np.max(result.iterations)),
        "exact_iterations": int(np.max(result.exact_iterations)),
    }
    if reason is not bs.Reason.CONVERGED:
        stop = _STOPS[reason] + f", or {direct_flags(arguments)}" * (reason != bs.Reason.NONFINITE)
        figures["error"] = f"{arguments.matrix}: did not converge, as {method} {stop}"
    if null_space is None:
        return Solution(result.x, figures, result.history)
    unreachable = _part_in(null_space, A if arguments.transpose else A.T, b)
    figures["null_part"] = float(np.linalg.norm(unreachable) / (np.linalg.norm(b) or 1))
    rest, whole = (np.linalg.norm(v, axis=0) for v in (b - unreachable, b))
    if np.any(is_lost := rest < LOST_EPSILONS * np.finfo(A.dtype).eps * whole):
        message = "all of b lies in the null space, so x is 0"
        warnings.warn(message, scipy.linalg.LinAlgWarning, stacklevel=1)
        return Solution(
            np.where(is_lost, 0, result.x),
            figures,
            result.history,
            np.where(is_lost, b, unreachable),
        )
    return Solution(result.x, figures, result.history, unreachable)


def _part_in(null_space: np.ndarray, transposed: bs.CSR, b: np.ndarray) -> np.ndarray:
    """What the solver takes out of b: nothing, unless the transpose has that null space too."""
    matrix, limit = transposed.to_scipy(), np.sqrt(np.finfo(transposed.dtype).eps)
    images, bounds = abs(matrix @ null_space), abs(matrix) @ abs(null_space)
    if (images.max(axis=0, initial=0) > limit * bounds.max(axis=0, initial=0)).any():
        return np.zeros_like(b)
    vectors = null_space / np.maximum(abs(null_space).max(axis=0, initial=0), np.finfo(float).tiny)
    return vectors @ np.linalg.lstsq(vectors, b)[0]


@np.errstate(all="ignore")
def _check(A: bs.CSR, b: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, Report]:
    """`b − A x` by SciPy in float64, and its two measures in the worst column."""
    matrix = A.to_scipy().astype(np.float64)
    b, x = (v[:, None] if v.ndim == 1 else v for v in (b, x.astype(np.float64)))
    residual = b - matrix @ x

    def length(columns: np.ndarray) -> np.ndarray:  # BLAS's norm neither overflows nor underflows
        return np.array([scipy.linalg.norm(column, check_finite=False) for column in columns.T])

    def largest(columns: np.ndarray) -> np.ndarray:
        return abs(columns).max(axis=0, initial=0)

    def worst(errors: np.ndarray, scales: np.ndarray) -> float:
        return float(np.where(errors == 0, 0, errors / scales).max())

    norm = largest(abs(matrix) @ np.ones(len(b)))
    return residual, {
        "residual": worst(length(residual), length(b)),
        "backward_error": worst(largest(residual), norm * largest(x)),
    }


def describe(report: Report) -> str:
    count = report["right_hand_sides"]
    lines = [
        ("matrix", describe_matrix(report) + ", transposed" * report["transpose"]),
        ("b", (report["b"] or "all ones") + f": {count:,} right-hand sides" * (count > 1)),
        *(_describe_direct if report["method"] == "direct" else _describe_iterative)(report),
        ("residual", f"{report['residual']:.2e}" + " in the worst column" * (count > 1)),
        ("backward error", f"{report['backward_error']:.2e}"),
        ("time", ", ".join(f"{name} {duration(s)}" for name, s in report["seconds"].items())),
        ("x", report["output"] or "not written" + "; pass -o FILE" * ("error" not in report)),
    ]
    return fields(lines)


def _describe_direct(report: Report) -> list[tuple[str, str]]:
    cost = f"{report['factor_bytes'] / 1e6:,.2f} MB with its workspace"
    if report["factor_nnz"] is not None:
        cost = f"{report['factor_nnz']:,} entries, {report['flops']:,} flops, {cost}"
    lines = [
        ("method", f"direct, ordering {report['ordering']}, on {report['device']}"),
        ("kind", _KINDS[report["assume_a"]]),
        (
            "factor",
            cost + f", {report['floored']:,} of its pivots replaced" * bool(report["floored"]),
        ),
    ]
    if report["inertia"] is not None:
        lines.append(("inertia", "{:,} positive, {:,} negative".format(*report["inertia"])))
    return lines


def _describe_iterative(report: Report) -> list[tuple[str, str]]:
    method, iterations = report["method"], f"{report['iterations']:,}"
    if report["storage"]:
        method += f" in {report['storage']}"
        iterations += f" ({report['exact_iterations']:,} on the exact values)"
    lines = [
        ("method", f"{method}, preconditioner {report['precond']}, on {report['device']}"),
        ("iterations", f"{iterations}, {report['reason']}, rtol {report['rtol']:g}"),
    ]
    if report["null_part"] is not None:
        lines.append(("null space", f"{report['null_part']:.2e} of b lay in it, and was left out"))
    return lines
