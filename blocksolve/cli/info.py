"""`blocksolve info`: a matrix's symmetry and blocks, and its factor's cost in each ordering."""

from argparse import Namespace
from typing import Any

import numpy as np
import scipy.sparse

import blocksolve as bs
from blocksolve.analysis.ordering.search import ORDERINGS, has_metis
from blocksolve.cli.density import block_kinds, factor_density, matrix_density, symmetric_pattern
from blocksolve.cli.output import check_picture_path
from blocksolve.cli.progress import Progress
from blocksolve.cli.report import Report, describe_matrix, duration, fields, table
from blocksolve.direct.factor import Plan
from blocksolve.direct.kinds.matching import match
from blocksolve.direct.plan import BLOCK_KINDS
from blocksolve.matrix.input.faults import find_mismatch, only_triangle

_SYMMETRIES = {
    "symmetric": "symmetric",
    "lower": "only the lower triangle is stored; pass --uplo L if the matrix is symmetric, or "
    "solve with --assume-a gen if it is triangular",
    "upper": "only the upper triangle is stored; pass --uplo U if the matrix is symmetric, or "
    "solve with --assume-a gen if it is triangular",
    "skew": "skew-symmetric",
    "pattern": "not symmetric, though its pattern is",
    "none": "not symmetric, nor is its pattern",
    "rectangular": "not square, so it has no factor",
}
_NEED_LU = "skew", "pattern", "none"


def run(arguments: Namespace, progress: Progress) -> Report:
    if arguments.plot is not None:
        check_picture_path(arguments.plot, [arguments.matrix])
    with progress.phase("read"):
        A = bs.load(arguments.matrix)
    is_square = A.shape[0] == A.shape[1]
    if is_square or arguments.uplo:
        A = bs.CSR(A, uplo=arguments.uplo)
    with progress.phase("inspect"):
        whole = scipy.sparse.csr_array(A.to_scipy())
        report: Report = {
            "matrix": arguments.matrix,
            "shape": A.shape,
            "nnz": A.nnz,
            "dtype": A.dtype.name,
            "non_finite": int(np.count_nonzero(~np.isfinite(whole.data))),
            "symmetry": _symmetry(whole) if is_square else "rectangular",
            "zero_diagonals": int(np.count_nonzero(whole.diagonal() == 0)),
            "structurally_singular": None,
            "blocksize": bs.BSR(A).blocksize,
            "blocks": {},
            "orderings": {},
        }
        factored = _match_rows(whole, report)
    A = A if factored is whole else bs.CSR(factored)
    plan = _analyze(A, factored, arguments.ordering, report, progress) if is_square else None
    if arguments.plot is not None:
        with progress.phase("plot"):
            from blocksolve.cli.pictures import draw_patterns

            factor = None if plan is None else factor_density(factored, plan)
            draw_patterns(arguments.plot, report, matrix_density(whole, plan), factor)
    return report


def _symmetry(A: Any) -> str:
    """A key of `_SYMMETRIES`. Values may differ by the rounding that a factor allows."""
    if not find_mismatch(A):
        return "symmetric"
    if name := only_triangle(A):
        return name
    if not find_mismatch(A, sign=-1):
        return "skew"
    return "pattern" if symmetric_pattern(A).nnz == A.nnz else "none"


def _match_rows(A: Any, report: Report) -> Any:
    """The matrix that is factored: an LU first exchanges rows to fill a diagonal that has zeros.

    The same matching tells the report whether the zeros alone make the matrix singular.
    """
    if report["non_finite"] or report["symmetry"] not in ("symmetric", *_NEED_LU):
        return A
    report["structurally_singular"] = False
    if not report["zero_diagonals"]:
        return A
    if (matching := match(A)) is None:
        report["structurally_singular"] = True
        return A
    return A[matching.row_of] if report["symmetry"] in _NEED_LU else A


def _analyze(A: bs.CSR, whole: Any, only: str | None, report: Report, progress: Progress) -> Plan:
    """Fill in the report's orderings and blocks, and return the plan of the first ordering."""
    names = [only] if only else [name for name in ORDERINGS if name != "metis" or has_metis()]
    n, is_lu = A.shape[0], report["symmetry"] in _NEED_LU
    given = whole.nnz if is_lu else scipy.sparse.tril(symmetric_pattern(whole), -1).nnz + n
    for name in names:
        with progress.phase(f"analyze {name}"):
            plan = bs.analyze(A, ordering=name)
        entries = 2 * plan.nnz - n if is_lu else plan.nnz
        report["orderings"][name] = {
            "factor_nnz": entries,
            "fill": entries / given if given else 1.0,
            "flops": 2 * plan.flops if is_lu else plan.flops,
            "seconds": progress.seconds[f"analyze {name}"],
        }
        if name == names[0]:
            first = plan
    if not only and "metis" not in names:
        report["orderings"]["metis"] = None
    kinds, sizes = block_kinds(first), np.bincount(first.block_of_row)
    for kind in np.unique(kinds):
        of = sizes[kinds == kind]
        figures = {"count": len(of), "rows": int(of.sum()), "largest": int(of.max())}
        report["blocks"][BLOCK_KINDS[kind]] = figures
    return first


def describe(report: Report) -> str:
    lines = [
        ("matrix", describe_matrix(report)),
        ("symmetry", _SYMMETRIES[report["symmetry"]]),
        ("block size", str(report["blocksize"])),
    ]
    if report["orderings"]:
        lines.append(("factor", _describe_factor(report)))
    if report["structurally_singular"]:
        lines.append(("singular", "by its zeros alone; an equation or a variable is missing"))
    if report["non_finite"]:
        lines.append(("not finite", f"{report['non_finite']:,} of the entries"))
    parts = [fields(lines)]
    if blocks := report["blocks"]:
        rows = [[kind, *(f"{n:,}" for n in of.values())] for kind, of in blocks.items()]
        parts.append(table([["class", "blocks", "rows", "largest"], *rows]))
    if orderings := report["orderings"]:
        rows = [[name, *_describe_cost(cost)] for name, cost in orderings.items()]
        parts.append(table([["ordering", "factor entries", "fill", "flops", "analysis"], *rows]))
    return "\n\n".join(parts)


def _describe_factor(report: Report) -> str:
    """What a direct solve makes, and so what the tables are for."""
    if report["symmetry"] in _NEED_LU:
        kind = "LU"
    elif report["symmetry"] != "symmetric":
        return "as for the symmetric matrix"
    elif not report["zero_diagonals"]:
        return "Cholesky if it is positive definite; otherwise LDLᵀ, whose pivots may add fill"
    else:
        kind = "LDLᵀ"
    zeros = f", with {report['zero_diagonals']:,} of the diagonal's entries zero"
    return f"{kind}{zeros * bool(report['zero_diagonals'])}; its pivots may add fill"


def _describe_cost(cost: Report | None) -> list[str]:
    if cost is None:
        return ["needs pymetis", "-", "-", "-"]
    entries, fill, flops = f"{cost['factor_nnz']:,}", f"{cost['fill']:.2f}", f"{cost['flops']:,}"
    return [entries, fill, flops, duration(cost["seconds"])]
