"""Gates, for operators whose own kernels can only leave out whole worlds. See gates.cu."""

from blocksolve.backends.cuda.runtime.device import Device
from blocksolve.backends.cuda.runtime.launch import (
    C_TYPES,
    cover,
    cover_matvec,
    in_both_types,
    instance,
)
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.iterative import Matvec

FILE = "iterative/gates.cu"
INSTANCES: dict[str, tuple[str, ...]] = {
    FILE: (
        "find_open_worlds",
        *in_both_types("copy_systems", "float"),
        *in_both_types("copy_systems", "double"),
    )
}


def find_open_worlds(device: Device, gate: Array, where: Array) -> None:
    if worlds := where.size:
        kernel = device.kernel(FILE, "find_open_worlds")
        kernel(*cover(worlds), gate, worlds, gate.size // worlds, where)


def copy_systems(device: Device, matvec: Matvec) -> None:
    x, y, worlds, columns = matvec[:4]
    if y.size:
        kernel = device.kernel(FILE, instance("copy_systems", y.dtype, C_TYPES[x.dtype]))
        n = y.size // (worlds * columns)
        kernel(*cover_matvec(device, matvec, y.size), x, n, matvec._replace(x=None))
