"""Reads the matrices of petsc4py, which it does not import."""

import re
from typing import Any, NamedTuple

import numpy as np

from blocksolve.analysis.pattern import Uplo
from blocksolve.matrix.formats import BSR, CSR, Compressed


class Form(NamedTuple):
    """What a factor cannot change."""

    n: int
    blocksize: int
    upper: bool  # SBAIJ, whose products ignore all below the diagonal, even in diagonal blocks


class Rows(NamedTuple):
    """A copy of a PETSc matrix, by scalar rows."""

    form: Form
    indptr: np.ndarray
    indices: np.ndarray
    values: np.ndarray


class Reader:
    """Turns PETSc's rows into our matrices, with index work only when the pattern changes."""

    matrix: Compressed  # the one last read

    def __init__(self, form: Form, in_blocks: bool) -> None:
        self.form = form
        self._in_blocks = in_blocks and (form.blocksize > 1 or form.upper)
        self._pattern: tuple[np.ndarray, ...] = ()

    def read(self, rows: Rows) -> Compressed:
        pattern = rows.indices, rows.indptr
        if not (self._pattern and all(map(np.array_equal, pattern, self._pattern))):
            self._lay_out(rows)
            self._pattern = pattern
        values = np.insert(rows.values, 0, 0)[self._sources] if self._in_blocks else rows.values
        self.matrix = self.matrix.with_values(values)
        return self.matrix

    def _lay_out(self, rows: Rows) -> None:
        uplo: Uplo = "U" if self.form.upper else None
        if not self._in_blocks:
            self.matrix = CSR((rows.values, rows.indices, rows.indptr), uplo=uplo)
            return
        # Entries numbered from 1 show where the conversion puts each. Padding gets 0.
        numbers = np.arange(1, len(rows.values) + 1, dtype=np.float64)
        numbered = CSR((numbers, rows.indices, rows.indptr), uplo=uplo)
        blocks = BSR(numbered, blocksize=self.form.blocksize)
        self._sources = blocks.data.astype(np.intp)
        self.matrix = BSR(blocks, dtype=rows.values.dtype)


def read_rows(mat: Any) -> Rows:
    kind, ranks = mat.getType(), mat.getComm().getSize()
    if ranks > 1:
        raise TypeError(
            f"blocksolve solves on one rank, but this matrix is spread over {ranks}; use -pc_type "
            "bjacobi -sub_pc_type python -sub_pc_python_type blocksolve.petsc.Preconditioner"
        )
    if not re.match("(seq|mpi)(s?b)?aij", kind):
        raise TypeError(f"blocksolve needs an AIJ, BAIJ or SBAIJ matrix, not {kind}; convert it")
    if (shape := mat.getSize())[0] != shape[1]:
        raise ValueError(f"blocksolve needs a square matrix, not one of shape {shape}")
    form = Form(shape[0], mat.getBlockSize(), "sbaij" in kind)
    if form.upper:  # reading SBAIJ takes an option, which the caller's matrix must not be left with
        mat = mat.copy()
        mat.setOption(mat.Option.GETROW_UPPERTRIANGULAR, True)
    rows = Rows(form, *mat.getValuesCSR())
    if rows.values.dtype not in (np.float32, np.float64):
        raise TypeError(
            f"blocksolve computes in float32 or float64, but this PETSc is built for "
            f"{rows.values.dtype}; use a build with real scalars"
        )
    return rows


def read_modes(mat: Any) -> np.ndarray | None:
    """The vectors of its near null space, or else of its null space, as columns."""
    for space in mat.getNearNullSpace(), mat.getNullSpace():
        if space and (n := mat.getSize()[0]):
            vectors = [vector.array_r for vector in space.getVecs()]
            if vectors := [np.ones(n)] * space.hasConstant() + vectors:
                return np.column_stack(vectors)
    return None
