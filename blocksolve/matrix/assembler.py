"""`Assembler`: element matrices and vectors, summed in an order that the mesh fixes."""

from typing import Any

import numpy as np

from blocksolve._locks import new_lock
from blocksolve._version import Stamp
from blocksolve.analysis.elements import Sums, matrix_sums, vector_sums
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocol import Array
from blocksolve.matrix.arrays import as_array, float_type
from blocksolve.matrix.formats import adopt
from blocksolve.matrix.indices import check_blocksize, check_count
from blocksolve.matrix.meshes import is_list_of_arrays, read_elements, read_fixed
from blocksolve.matrix.operands import (
    Operand,
    Setting,
    Workspace,
    check_out_array,
    find_setting,
    read_operand,
    read_out_matrix,
)
from blocksolve.matrix.reading import Stored
from blocksolve.matrix.sums import as_pattern


class Assembler:
    """Sums the matrices and vectors of a mesh's elements, with the same bits at every run.

    The pattern is sorted, holds every diagonal block, and never changes. Symmetric element matrices
    give an exactly symmetric matrix. The work is done where the values live.

    Parameters
    ----------
    n_nodes : int
        The nodes of the mesh. Each has `blocksize` adjacent rows.
    elements : array of int, or a list of them
        `(n_elements, nodes_each)`. The arrays of a list may differ in `nodes_each`.
    blocksize : int
        The unknowns of a node.
    fixed : array, optional
        Node indices, or a bool array `(n_nodes,)`, `(n_nodes, blocksize)` or `(n,)`. Fixed rows and
        columns become those of the identity, and fixed vector entries zero. See `CSR.fixed`.

    Examples
    --------
    >>> springs = Assembler(3, [[0, 1], [1, 2]], fixed=[0])
    >>> springs.assemble([[[2, -2], [-2, 2]], [[3, -3], [-3, 3]]]).to_scipy().toarray()
    array([[ 1.,  0.,  0.],
           [ 0.,  5., -3.],
           [ 0., -3.,  3.]])
    """

    def __init__(
        self, n_nodes: int, elements: Any, *, blocksize: int = 1, fixed: Any = None
    ) -> None:
        nodes, size = check_count("n_nodes", n_nodes, 0), check_blocksize(blocksize)
        self._listed = is_list_of_arrays(elements)
        groups = read_elements(self._named(elements, "elements"), nodes, size)
        mask = read_fixed(fixed, nodes, size)
        self._fixed = mask.tobytes()
        blocks, self._matrix_sums = matrix_sums(groups, mask)
        self._vector_sums = vector_sums(groups, mask)
        self._shapes = [(len(group), group.shape[1] * size) for group in groups]
        n = nodes * size
        self._pattern = as_pattern(blocks, "bsr" if size > 1 else "csr", (n, n), size, None)
        self._start()

    def assemble(self, element_matrices: Any, *, diagonal: Any = None, out: Any = None) -> Any:
        """Sum the element matrices.

        Parameters
        ----------
        element_matrices : array, or a list with one for each array of elements
            `(n_elements, m, m)` or `(batch, n_elements, m, m)`, with `m = nodes_each * blocksize`.
        diagonal : array, optional
            `(n,)` or `(batch, n)`, added to the diagonal of the rows that are not fixed.
        out : CSR or BSR, optional
            An earlier result, whose values are replaced.

        Returns
        -------
        BSR, or CSR if `blocksize` is 1
            In the type of the element matrices. It is batched if any input is, and on a GPU if any
            input is.
        """
        pattern = self._pattern
        shapes = [(count, m, m) for count, m in self._shapes]
        operands = self._read(element_matrices, shapes, "element_matrices")
        dtype = _common_type(operands)
        if diagonal is not None:
            operands.append(read_operand(diagonal, pattern.shape[:1], "diagonal"))
        setting = find_setting(operands, dtype)
        if out is None:
            stored = Stored(pattern, setting.empty(pattern.values_shape), setting.batch)
            out = adopt(stored, self._pattern_memo)
        else:
            stored = read_out_matrix(out, "assemble")
            if stored.pattern != pattern:
                raise ValueError("out has another pattern; pass a matrix that assemble returned")
            check_out_array(stored.values, pattern.values_shape, setting, operands)
        out._set_fixed(self._fixed)
        self._sum("matrix", self._matrix_sums, operands, setting, stored.values)
        return out

    def assemble_vector(self, element_vectors: Any, *, out: Any = None) -> Array:
        """Sum the element vectors.

        Parameters
        ----------
        element_vectors : array, or a list with one for each array of elements
            `(n_elements, m)` or `(batch, n_elements, m)`, with `m = nodes_each * blocksize`.
        out : array, optional
            Where to put the result.

        Returns
        -------
        array
            `(n,)` or `(batch, n)`, in the type of the element vectors and where they live.
        """
        operands = self._read(element_vectors, self._shapes, "element_vectors")
        setting, shape = find_setting(operands, _common_type(operands)), self._pattern.shape[:1]
        if out is None:
            out = vector = setting.empty(shape)
        else:
            vector = check_out_array(out, shape, setting, operands)
        self._sum("vector", self._vector_sums, operands, setting, vector)
        return out

    def __repr__(self) -> str:
        size, elements = self._pattern.block[0], sum(count for count, _ in self._shapes)
        nodes = self._pattern.shape[0] // size
        return f"<Assembler {nodes} nodes, {elements} elements, blocks of {size}>"

    def __getstate__(self) -> dict[str, Any]:
        local = "_pattern_memo", "_workspace", "_lock"
        kept = {name: value for name, value in vars(self).items() if name not in local}
        return {"stamp": Stamp(), **kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(item for item in state.items() if item[0] != "stamp")
        self._start()

    def _start(self) -> None:
        self._pattern_memo, self._workspace, self._lock = Memo(), Workspace(), new_lock()

    def _named(self, given: Any, name: str) -> dict[str, Any]:
        if not self._listed:
            return {name: given}
        return {f"{name}[{k}]": array for k, array in enumerate(given)}

    def _read(self, given: Any, shapes: list[Any], name: str) -> list[Operand]:
        if self._listed and not (isinstance(given, list | tuple) and len(given) == len(shapes)):
            raise ValueError(
                f"{name} must be a list of {len(shapes)} arrays, one for each array of elements"
            )
        operands = []
        for (label, thing), shape in zip(self._named(given, name).items(), shapes, strict=True):
            array = as_array(thing, label)
            # A list with no elements in it cannot show their shape.
            if shape[0] == 0 and array.ndim and array.shape[0] == 0 and array.ndim <= len(shape):
                array = array.reshape(shape)
            operands.append(read_operand(array, shape, label))
        return operands

    def _sum(
        self, kind: str, sums: Sums, operands: list[Operand], setting: Setting, values: Array
    ) -> None:
        """`operands` has an array for each gather, and then the diagonal if there is one."""
        backend, out = setting.backend, setting.by_world(values)
        kernels, workspace = backend.assembly, self._workspace
        with self._lock:
            sums = workspace.keep((kind, backend), lambda: backend.upload(sums))
            sources = [workspace.source(operand, backend, setting.dtype) for operand in operands]
            for gather, source, targets in zip(sums.gathers, sources, sums.targets, strict=False):
                kernels.gather_blocks(gather, source, out, targets)
            if len(sources) > len(sums.gathers):
                kernels.add_blocks(sums.diagonal, 1, sources[-1], out)
            kernels.fill_slots(sums.zeros, 0.0, out)
            kernels.fill_slots(sums.ones, 1.0, out)


def _common_type(operands: list[Operand]) -> np.dtype[Any]:
    """An empty array, whose type is often an accident, counts only if all are empty."""
    counted = [operand for operand in operands if operand.array.size] or operands
    return np.result_type(*(float_type(operand.array.dtype, operand.name) for operand in counted))
