"""Refuses a `uplo` that names the wrong triangle, which would leave a diagonal matrix."""

import numpy as np

from blocksolve.analysis.assembly.tiles import side_of
from blocksolve.analysis.pattern import Pattern, Uplo
from blocksolve.backends import backend_of, to_host
from blocksolve.backends.protocols.arrays import Array

NAMES = {"L": "lower", "U": "upper"}
OTHER = {"L": "U", "U": "L"}


def check_entries(pattern: Pattern, uplo: Uplo) -> None:
    """Judge by the pattern."""
    if uplo and lacks_only(pattern, uplo):
        raise _wrong_triangle(uplo, "entry")


def lacks_only(pattern: Pattern, triangle: str) -> bool:
    """Whether all entries off the diagonal are in the other triangle, and there are some.

    A BSR's diagonal blocks reach into both triangles, so its blocks count.
    """
    graph = pattern.of_blocks if 1 < pattern.block[0] == pattern.block[1] else pattern
    return graph.first_slot(triangle) is None and graph.first_slot(OTHER[triangle]) is not None


def check_values(pattern: Pattern, uplo: Uplo, values: Array) -> None:
    """Judge by the values of all worlds, for a pattern with both triangles, as a dense one has.

    NaN and infinity in the other triangle are no matrix, but a mark that it is not to be read.
    """
    if not uplo or not values.size or (slot := pattern.first_slot(uplo)) is None:
        return
    if isinstance(values, np.ndarray) and values.flat[slot]:
        return
    if pattern.first_slot(OTHER[uplo]) is None or backend_of(values).is_recording():
        return
    worlds = values.reshape(-1, pattern.nnz)
    if any(to_host(worlds[0, run])[named].any() for run, named in pattern.scan(uplo)):
        return
    sides, worlds = side_of(uplo) * np.sign(pattern.diagonals(0, pattern.nnz)), to_host(worlds)
    if worlds[:, sides > 0].any():
        return
    ignored = worlds[:, sides < 0]
    if ignored[np.isfinite(ignored)].any():
        raise _wrong_triangle(uplo, "value")


def _wrong_triangle(uplo: str, what: str) -> ValueError:
    other = OTHER[uplo]
    return ValueError(
        f'uplo="{uplo}" reads the {NAMES[uplo]} triangle, but every {what} off the diagonal is in '
        f'the {NAMES[other]} one; pass uplo="{other}". If you do mean a diagonal matrix, pass only '
        "its diagonal, as scipy.sparse.diags_array does"
    )
