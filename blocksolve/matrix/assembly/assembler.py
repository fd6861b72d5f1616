"""`Assembler`: element matrices and vectors, summed in an order that the mesh fixes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from blocksolve._runtime.memory import require_tables
from blocksolve._version import Stamp
from blocksolve.analysis.assembly.elements import Sums, matrix_sums, vector_sums
from blocksolve.analysis.indexing import Indices
from blocksolve.backends import to_host
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.assembly import Source
from blocksolve.matrix.assembly.operands import (
    Operand,
    Setting,
    Workspace,
    check_out_array,
    find_setting,
    read_operand,
    read_out_matrix,
)
from blocksolve.matrix.assembly.sums import as_pattern
from blocksolve.matrix.formats import adopt, set_fixed
from blocksolve.matrix.input.arrays import as_array, float_type
from blocksolve.matrix.input.indices import MAX_ENTRIES, check_blocksize, check_count
from blocksolve.matrix.input.staging import Buffers
from blocksolve.matrix.reading import Stored

BYTES_PER_BLOCK = 36  # of an element matrix: the least that an assembler takes while it is made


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
        self._listed = _is_list_of_arrays(elements)
        groups = _read_elements(self._named(elements, "elements"), nodes, size)
        mask = _read_fixed(fixed, nodes, size)
        self._fixed = mask.tobytes()
        blocks, self._matrix_sums = matrix_sums(groups, mask)
        self._vector_sums = vector_sums(groups, mask)
        self._shapes = [(len(group), group.shape[1] * size) for group in groups]
        n = nodes * size
        self._pattern = as_pattern(blocks, "bsr" if size > 1 else "csr", (n, n), size, None)
        self._start()

    def assemble(
        self, element_matrices: Any, *, diagonal: Any = None, project: bool = False, out: Any = None
    ) -> Any:
        """Sum the element matrices.

        Parameters
        ----------
        element_matrices : array, or a list with one for each array of elements
            `(n_elements, m, m)` or `(batch, n_elements, m, m)`, with `m = nodes_each * blocksize`.
        diagonal : array, optional
            `(n,)` or `(batch, n)`, added to the diagonal of the rows that are not fixed.
        project : bool
            Sum the nearest symmetric positive semidefinite matrix to each element's, which is its
            symmetric part with the negative eigenvalues set to zero. `diagonal` is added as it is.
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
        set_fixed(out, self._fixed)
        self._sum("matrix", self._matrix_sums, operands, setting, stored.values, project)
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
        local = "_pattern_memo", "_workspace"
        kept = {name: value for name, value in vars(self).items() if name not in local}
        return {"stamp": Stamp(), **kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(item for item in state.items() if item[0] != "stamp")
        self._start()

    def _start(self) -> None:
        self._pattern_memo, self._workspace = Memo(), Workspace()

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
        self,
        kind: str,
        sums: Sums,
        operands: list[Operand],
        setting: Setting,
        values: Array,
        project: bool = False,
    ) -> None:
        """`operands` has an array for each gather, and then the diagonal if there is one."""
        backend, out = setting.backend, setting.by_world(values)
        kernels, workspace = backend.assembly, self._workspace
        with workspace.lock:
            sums = workspace.keep((kind, backend), lambda: backend.upload(sums))
            sources = [workspace.stage(operand, backend, setting.dtype) for operand in operands]
            for gather, source, targets in zip(sums.gathers, sources, sums.targets, strict=False):
                terms = self._projected(source, gather.stride, setting) if project else source
                kernels.gather_blocks(gather, terms, out, targets)
            if len(sources) > len(sums.gathers):
                kernels.add_blocks(sums.diagonal, 1, sources[-1], out)
            kernels.fill_slots(sums.zeros, 0.0, out)
            kernels.fill_slots(sums.ones, 1.0, out)

    def _projected(self, source: Source, m: int, setting: Setting) -> Source:
        """The projections of these element matrices, in a buffer that all their arrays share."""
        (backend, dtype, _), keep = setting, self._workspace.keep
        if not (source.values.size and setting.worlds):
            return source
        buffers = keep(("projected", backend, dtype), lambda: Buffers(backend))
        project = keep(
            ("project", backend, dtype, m), lambda: backend.assembly.projection(m, dtype)
        )
        projected = buffers.get("elements", source.values.shape, dtype)
        project(source.values, projected)
        return Source(projected, source.stride)


def _is_list_of_arrays(elements: Any) -> bool:
    """Whether these are several arrays of elements, rather than the rows of one."""
    if not isinstance(elements, list | tuple) or not elements:
        return False
    first = as_array(elements[0], "elements[0]")
    return first.ndim >= 2 or (first.ndim == 1 and not first.size)


def _read_elements(named: dict[str, Any], nodes: int, size: int) -> list[Indices]:
    """A private int32 copy of each array, of shape `(n_elements, nodes_each)`."""
    groups, values = [], nodes * size**2
    for name, elements in named.items():
        array = to_host(as_array(elements, name))
        if array.shape == (0,):
            array = array.reshape(0, 1)
        if array.ndim != 2 or not array.shape[1]:
            raise ValueError(f"{name} must have shape (n_elements, nodes_each), not {array.shape}")
        values += max(len(array), 1) * (array.shape[1] * size) ** 2
        if values > MAX_ENTRIES:
            raise ValueError(
                f"the element matrices and the diagonal blocks have at least {values:,} values "
                f"a world; the limit is {MAX_ENTRIES:,}"
            )
        groups.append(_node_numbers(array, nodes, name))
    blocks = nodes + sum(group.size * group.shape[1] for group in groups)
    require_tables(BYTES_PER_BLOCK * blocks, "the assembler", "a smaller mesh")
    return groups


def _read_fixed(fixed: Any, nodes: int, size: int) -> NDArray[np.bool_]:
    """Which rows are fixed, as `(nodes, size)`."""
    mask = np.zeros((nodes, size), np.bool_)
    if fixed is None:
        return mask
    array = to_host(as_array(fixed, "fixed"))
    if array.dtype.kind == "b" and array.shape in [(nodes, size), (nodes,)]:
        mask[array] = True
    elif array.dtype.kind == "b" and array.shape == (mask.size,):
        mask[:] = array.reshape(mask.shape)
    elif array.shape in [(nodes,), (mask.size,)] and _may_be_mask(array):
        raise ValueError(
            f"fixed has {array.size} zeros and ones of type {array.dtype}, which may be a mask or "
            "the nodes 0 and 1. For a mask, pass np.asarray(fixed, bool); for nodes, list each once"
        )
    elif array.dtype.kind != "b" and array.ndim <= 1:
        mask[_node_numbers(array.reshape(-1), nodes, "fixed")] = True
    else:
        raise ValueError(
            f"fixed must be a list of nodes or a bool array of shape {(nodes, size)}, "
            f"not {array.dtype} of shape {array.shape}"
        )
    return mask


def _may_be_mask(array: NDArray[Any]) -> bool:
    """Nothing but zeros and ones, with the repeats that a list of nodes would not have."""
    return bool(((array == 0) | (array == 1)).all()) and len(np.unique(array)) < array.size


def _node_numbers(array: NDArray[Any], nodes: int, name: str) -> Indices:
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, not {array.dtype}")
    if array.size and (array.min() < 0 or int(array.max()) >= nodes):
        worst = array.argmin() if array.min() < 0 else array.argmax()
        at = np.unravel_index(worst, array.shape)
        raise ValueError(
            f"{name}[{', '.join(map(str, at))}] is {array[at]}, "
            f"but a node must be at least 0 and below n_nodes, {nodes}"
        )
    return array.astype(np.int32, order="C")


def _common_type(operands: list[Operand]) -> np.dtype[Any]:
    """An empty array, whose type is often an accident, counts only if all are empty."""
    counted = [operand for operand in operands if operand.array.size] or operands
    return np.result_type(*(float_type(operand.array.dtype, operand.name) for operand in counted))
