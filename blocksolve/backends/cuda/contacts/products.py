"""J x and Jᵀ f. See products.cu."""

from typing import NamedTuple

from blocksolve.backends.cuda.contacts.rows import flatten
from blocksolve.backends.cuda.runtime.device import Device
from blocksolve.backends.cuda.runtime.kernel import Kernel
from blocksolve.backends.cuda.runtime.launch import C_TYPES, WARP, instance, team_bits, whole_warps
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.assembly import Contacts

ROW_THREADS, SPAN_COLUMNS, SPAN_WARPS = 512, 256, 4  # as in products.cu, which gives the reasons
PLACES_PER_LANE = 8  # a sector of float32; with fewer, a team's shuffles cost more than they save

FILE = "contacts/products.cu"
INSTANCES: dict[str, tuple[str, ...]] = {
    FILE: tuple(
        f"{name}<{types}>"
        for name in ("jacobian_product", "transposed_product")
        for types in ("float, float", "float, double", "double, double")
    )
}


class _Vectors(NamedTuple):
    given: Array
    out: Array
    where: Array | None
    worlds: int
    columns: int


def multiply(
    device: Device, contacts: Contacts, x: Array, out: Array, weighs: bool, where: Array | None
) -> None:
    worlds, rows, columns = out.shape
    bits = team_bits(contacts.width // PLACES_PER_LANE)
    threads = min(whole_warps(rows * columns << bits), ROW_THREADS)
    arguments = flatten(contacts), _Vectors(x, out, where, worlds, columns), weighs, bits
    _kernel(device, "jacobian_product", contacts, out)(worlds, threads, *arguments)


def multiply_transposed(
    device: Device, contacts: Contacts, f: Array, out: Array, adds: bool, where: Array | None
) -> None:
    worlds, n, columns = out.shape
    spans = -(-n // SPAN_COLUMNS)
    grid = -(-worlds * spans * columns // SPAN_WARPS)
    arguments = flatten(contacts), _Vectors(f, out, where, worlds, columns), adds, spans
    _kernel(device, "transposed_product", contacts, out)(grid, SPAN_WARPS * WARP, *arguments)


def _kernel(device: Device, name: str, contacts: Contacts, out: Array) -> Kernel:
    return device.kernel(FILE, instance(name, contacts.J.values.dtype, C_TYPES[out.dtype]))
