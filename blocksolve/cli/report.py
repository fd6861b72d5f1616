"""A command's report, which is printed as JSON or laid out as text."""

from collections.abc import Sequence
from typing import Any

Report = dict[str, Any]


def describe_matrix(report: Report) -> str:
    rows, columns = report["shape"]
    entries = f"{report['nnz']:,} stored entries"
    return f"{report['matrix']}: {rows:,} × {columns:,}, {entries}, {report['dtype']}"


def fields(pairs: Sequence[tuple[str, str]]) -> str:
    """A line for each name and its value, with the values under one another."""
    width = max(len(name) for name, _ in pairs)
    return "\n".join(f"{name:{width}}  {value}" for name, value in pairs)


def table(rows: Sequence[Sequence[str]]) -> str:
    """Names on the left, and figures aligned on the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"
