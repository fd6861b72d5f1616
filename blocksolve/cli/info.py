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
from blocksolve.direct.plan import BLOCK_KINDS
from blocksolve.matrix.input.faults import find_mismatch, only_triangle

_SYMMETRIES = {
    "symmetric": "symmetric",
    "lower": "only the lower triangle is stored; for a symmetric matrix, pass --uplo L",
    "upper": "only the upper triangle is stored; for a symmetric matrix, pass --uplo U",
    "skew": "skew-symmetric; solve with --method gmres",
    "pattern": "not symmetric, though its pattern is; solve with --method gmres or bicgstab",
    "none": "not symmetric, nor is its pattern (the tables are for A + Aᵀ); solve with --method "
    "gmres or bicgstab",
    "rectangular": "not square, so it has no factor",
}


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
        report = {
            "matrix": arguments.matrix,
            "shape": A.shape,
            "nnz": A.nnz,
            "dtype": A.dtype.name,
            "non_finite": int(np.count_nonzero(~np.isfinite(whole.data))),
            "symmetry": _symmetry(whole) if is_square else "rectangular",
            "blocksize": bs.BSR(A).blocksize,
            "blocks": {},
            "orderings": {},
        }
    plan = _analyze(A, whole, arguments.ordering, report, progress) if is_square else None
    if arguments.plot is not None:
        with progress.phase("plot"):
            from blocksolve.cli.pictures import draw_patterns

            factor = None if plan is None else factor_density(whole, plan)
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


def _analyze(A: bs.CSR, whole: Any, only: str | None, report: Report, progress: Progress) -> Plan:
    """Fill in the report's orderings and blocks, and return the plan of the first ordering."""
    names = [only] if only else [name for name in ORDERINGS if name != "metis" or has_metis()]
    triangle = scipy.sparse.tril(symmetric_pattern(whole), -1).nnz + A.shape[0]
    for name in names:
        with progress.phase(f"analyze {name}"):
            plan = bs.analyze(A, ordering=name)
        report["orderings"][name] = {
            "factor_nnz": plan.nnz,
            "fill": plan.nnz / triangle if triangle else 1.0,
            "flops": plan.flops,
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


def _describe_cost(cost: Report | None) -> list[str]:
    if cost is None:
        return ["needs pymetis", "-", "-", "-"]
    entries, fill, flops = f"{cost['factor_nnz']:,}", f"{cost['fill']:.2f}", f"{cost['flops']:,}"
    return [entries, fill, flops, duration(cost["seconds"])]
