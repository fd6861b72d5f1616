"""MuJoCo's inertia and constraints, read from its own arrays. MuJoCo itself is never imported."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import numpy as np

from blocksolve.analysis.indexing import Indices
from blocksolve.matrix.contacts import Jacobian
from blocksolve.matrix.formats import CSR, adopt
from blocksolve.matrix.reading import read_triple

__all__ = ["constraints", "inertia"]

# Of MuJoCo's mjtConstraint. Limits and the other contacts lie between the last two.
_EQUALITY, _LAST_FRICTION_LOSS, _FIRST_CONTACT, _ELLIPTIC = 0, 2, 5, 7
_SPARSE, _AUTO, _LEAST_SPARSE_DOFS = 1, 2, 60  # mjtJacobian, and where "auto" turns sparse


class Constraints(NamedTuple):
    """MuJoCo's constraint rows, in its order, as a `ContactMatrix` takes them.

    Each elliptic cone, and each row that is in none, has a *group* of k rows, padded with zeros.
    Each array is `([batch,] rows)`.

    Attributes
    ----------
    J : Jacobian
        `efc_J`.
    k : int
        The largest cone's dimension, or 1.
    alike : array of int
        At a group's first row, how many rows from it on have its columns. They are whole groups.
    size : array of int
        At a group's first row, how many of its rows are MuJoCo's. Only a cone has several.
    stiffness, reference : array
        `efc_D` and `efc_aref`.
    lower, upper : array
        The bounds on the force of a row that is in no cone. That force is
        `-stiffness * (J @ qacc - reference)`, clipped to them.
    friction : array
        For a cone, its contact's `mu` and then its `friction`.
    """

    J: Jacobian
    k: int
    alike: np.ndarray
    size: np.ndarray
    stiffness: np.ndarray
    reference: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    friction: np.ndarray


def __dir__() -> list[str]:
    return __all__


def inertia(model: Any, data: Any) -> CSR:
    """The joint-space inertia matrix, armature included, as MuJoCo last computed it.

    Call `mj_forward` or `mj_step` first: until then the matrix is all zeros.

    Parameters
    ----------
    model : mujoco.MjModel or mujoco_warp.Model
        The model that `data` was made for.
    data : mujoco.MjData, a sequence of them, or mujoco_warp.Data
        One world, or a batch of them.

    Returns
    -------
    CSR
        With `uplo="L"`. For one `MjData`, and for Warp's `Data` on any device, its values are
        MuJoCo's own memory: they follow the simulation, so one call serves every step. The values
        of a sequence are a copy.
    """
    if not hasattr(model, "dof_parentid"):
        raise TypeError(
            f"model must be an MjModel or MuJoCo Warp's Model, not {type(model).__name__}"
        )
    if hasattr(data, "nworld"):
        field, values = _inertia_of(model, data, "data")
        width = values.shape[1] if values.ndim == 3 else 1
        pattern = _dense_pattern(model, width) if width > 1 else _sparse_pattern(model, field)
        values = values.reshape((data.nworld, math.prod(values.shape[1:])))
    else:
        several = isinstance(data, Iterable)
        field, values = _stacked(model, data) if several else _host_inertia(model, data, "data")
        pattern = _sparse_pattern(model, field)
    _check_size("data", "inertia entries", values.shape[-1], len(pattern[0]))
    stored = read_triple((values, *pattern), None, "csr", 1)
    # Not through `uplo=`, which would take a diagonal matrix's padding for the wrong triangle.
    lower = dataclasses.replace(stored.pattern, uplo="L")
    return cast(CSR, adopt(stored._replace(pattern=lower)))


def constraints(model: Any, data: Any) -> Constraints:
    """The active constraints, as `mj_forward` or `mj_step` last computed them.

    They are equalities, friction loss, limits and contacts. Any other type is a `ValueError`.

    Parameters
    ----------
    model : mujoco.MjModel
        The model that `data` was made for. Its Jacobian may be sparse or dense.
    data : mujoco.MjData, or a sequence of them
        One world, or a batch of them.

    Returns
    -------
    Constraints
        A copy, padded to the world with the most rows.
    """
    if not hasattr(model, "dof_parentid"):
        raise TypeError(f"model must be an MjModel, not {type(model).__name__}")
    several = isinstance(data, Iterable)
    worlds = list(data) if several else [data]
    if not worlds:
        raise ValueError("data is empty; pass at least one MjData")
    for w, world in enumerate(worlds):
        _check_constraints(model, world, f"data[{w}]" if several else "data")
    starts = [np.flatnonzero(_opens(world, _ELLIPTIC)) for world in worlds]
    sizes = [np.diff(start, append=world.nefc) for start, world in zip(starts, worlds, strict=True)]
    entries = [_jacobian_entries(model, world) for world in worlds]
    shape = len(worlds), max(1, *map(len, sizes)), max(each.max(initial=1) for each in sizes)
    width = max(lengths.max(initial=1) for lengths, _, _ in entries)

    values, columns = np.zeros((*shape, width)), np.full((*shape, width), -1, np.int32)
    alike, size = np.zeros((2, *shape), np.int32)
    stiffness, reference, lower, upper, friction = np.zeros((5, *shape))
    for w, (world, start) in enumerate(zip(worlds, starts, strict=True)):
        live, (lengths, indices, numbers) = np.s_[w, : len(start), 0], entries[w]
        group, place = _positions(sizes[w])
        row, at = _positions(lengths)
        size[live] = sizes[w]
        values[w, group[row], place[row], at] = numbers
        columns[w, group[row], place[row], at] = indices
        # Padding repeats its group's columns, so that kernels take the rows together.
        is_padding = np.arange(shape[2]) >= size[w, :, :1]
        columns[w] = np.where(is_padding[..., None], columns[w, :, :1], columns[w])
        alike[live] = shape[2] * _count_alike(columns[live])
        stiffness[w, group, place], reference[w, group, place] = world.efc_D, world.efc_aref
        lower[live], upper[live] = _force_bounds(world, start)
        cone = world.efc_type == _ELLIPTIC
        coefficients = np.column_stack([world.contact.mu, world.contact.friction])
        friction[w, group[cone], place[cone]] = coefficients[world.efc_id[cone], place[cone]]

    chosen = slice(None) if several else 0
    count = np.array([shape[2] * len(start) for start in starts], np.int32)
    rows = (array.reshape(len(worlds), -1, width)[chosen] for array in (values, columns))
    J = Jacobian(*rows, n=model.nv, count=count[chosen, ...])
    arrays = alike, size, stiffness, reference, lower, upper, friction
    return Constraints(
        J, int(shape[2]), *(each.reshape(len(worlds), -1)[chosen] for each in arrays)
    )


def _check_constraints(model: Any, data: Any, name: str) -> None:
    if not isinstance(getattr(data, "efc_type", None), np.ndarray):
        raise TypeError(f"{name} must be MuJoCo's own MjData, not {type(data).__name__}")
    _check_size(name, "degrees of freedom", len(data.qvel), model.nv)
    if (kind := data.efc_type.max(initial=0)) > _ELLIPTIC:
        raise ValueError(
            f"{name} has a constraint of type mjtConstraint({kind}), which is not an equality, "
            "friction loss, a limit or a contact"
        )


def _opens(data: Any, least_type: int) -> np.ndarray:
    """False for each row after the first of a contact, from this type of contact on."""
    opens = data.efc_type < least_type
    opens[~opens] = data.contact.efc_address[data.efc_id[~opens]] == np.flatnonzero(~opens)
    return opens


def _positions(lengths: Indices) -> tuple[Indices, Indices]:
    """For runs of these lengths, end to end: each item's run, and its place in that."""
    run = np.repeat(np.arange(len(lengths)), lengths)
    return run, np.arange(len(run)) - (np.cumsum(lengths) - lengths)[run]


def _count_alike(rows: Indices) -> Indices:
    """For each row, how many from it on are equal to it."""
    stops = np.append(np.flatnonzero((rows[1:] != rows[:-1]).any(axis=1)) + 1, len(rows))
    return np.repeat(stops, np.diff(stops, prepend=0)) - np.arange(len(rows))


def _jacobian_entries(model: Any, data: Any) -> tuple[Indices, Indices, np.ndarray]:
    """Each row's number of entries, and all their columns and values."""
    form = model.opt.jacobian
    if form == _SPARSE or (form == _AUTO and model.nv >= _LEAST_SPARSE_DOFS):
        row, place = _positions(data.efc_J_rownnz)
        slots = data.efc_J_rowadr[row] + place
        return data.efc_J_rownnz, data.efc_J_colind[slots], data.efc_J[slots]
    J = data.efc_J[: data.nefc * model.nv].reshape(data.nefc, model.nv)
    opens = _opens(data, _FIRST_CONTACT)  # a contact's rows get the same columns
    stored = np.logical_or.reduceat(J != 0, np.flatnonzero(opens))[np.cumsum(opens) - 1]
    return stored.sum(axis=1), np.nonzero(stored)[1], J[stored]


def _force_bounds(data: Any, rows: Indices) -> tuple[np.ndarray, np.ndarray]:
    kind, loss = data.efc_type[rows], data.efc_frictionloss[rows]
    upper = np.where((kind > _EQUALITY) & (kind <= _LAST_FRICTION_LOSS), loss, np.inf)
    return np.where(kind <= _LAST_FRICTION_LOSS, -upper, 0.0), upper


def _inertia_of(model: Any, data: Any, name: str) -> tuple[str, Any]:
    """The name of the field that holds the inertia, which tells its order, and its values."""
    field = "M" if hasattr(data, "M") and hasattr(model, "M_colind") else "qM"
    if not (hasattr(data, field) and hasattr(data, "qvel")):
        others = ", a sequence of them, or MuJoCo Warp's Data" if name == "data" else ""
        raise TypeError(f"{name} must be an MjData{others}, not {type(data).__name__}")
    _check_size(name, "degrees of freedom", data.qvel.shape[-1], model.nv)
    return field, getattr(data, field)


def _host_inertia(model: Any, data: Any, name: str) -> tuple[str, Any]:
    field, values = _inertia_of(model, data, name)
    if not isinstance(values, np.ndarray) or values.ndim != 1:
        raise TypeError(f"{name} must be MuJoCo's own MjData, not {type(data).__name__}")
    return field, values


def _stacked(model: Any, datas: Iterable[Any]) -> tuple[str, Any]:
    worlds = [_host_inertia(model, data, f"data[{k}]") for k, data in enumerate(datas)]
    if not worlds:
        raise ValueError("data is empty; pass at least one MjData")
    field = worlds[0][0]
    entries = model.nC if field == "M" else model.nM
    for k, (_, values) in enumerate(worlds):
        _check_size(f"data[{k}]", "inertia entries", len(values), entries)
    return field, np.array([values for _, values in worlds])


def _check_size(name: str, what: str, found: int, expected: int) -> None:
    if found != expected:
        raise ValueError(
            f"{name} has {found} {what}, but the model has {expected}; "
            "pass the model that it was made for"
        )


def _sparse_pattern(model: Any, field: str) -> tuple[Indices, Indices]:
    """`M` is compressed rows, in which a simple dof, such as a free ball's, has only its diagonal.

    `qM`, of older versions, holds each dof and then all of its ancestors, simple or not.
    """
    if field == "M":
        columns = _on_host(model.M_colind)
        return columns, np.append(_on_host(model.M_rowadr), len(columns))
    chains = _chains(model)
    columns = np.array([dof for chain in chains for dof in chain], np.int32)
    return columns, np.cumsum([0, *map(len, chains)])


def _dense_pattern(model: Any, width: int) -> tuple[Indices, Indices]:
    """A pattern over every slot of the padded square that MuJoCo Warp once used for small models.

    Slots outside the tree's lower triangle are given the last column, where `uplo` never reads
    them. So the factor has the tree's pattern, and nothing is copied. In the last row they add to
    the diagonal, but there they hold only structural zeros and zero padding.
    """
    columns = np.full((width, width), model.nv - 1, np.int32)
    for dof, chain in enumerate(_chains(model)):
        columns[dof, chain] = chain
    return columns.ravel(), np.append(width * np.arange(model.nv), width**2)


def _chains(model: Any) -> list[list[int]]:
    """Each dof, followed by its ancestors."""
    chains: list[list[int]] = []
    for dof, parent in enumerate(_on_host(model.dof_parentid).tolist()):
        chains.append([dof, *(chains[parent] if parent >= 0 else [])])
    return chains


def _on_host(array: Any) -> Indices:
    return array if isinstance(array, np.ndarray) else array.numpy()
