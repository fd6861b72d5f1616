"""MuJoCo's inertia matrix, read from its own arrays. MuJoCo itself is never imported."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, cast

import numpy as np

from blocksolve.analysis.indexing import Indices
from blocksolve.matrix.formats import CSR, adopt
from blocksolve.matrix.reading import read_triple

__all__ = ["inertia"]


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
