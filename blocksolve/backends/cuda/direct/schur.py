"""The two ends of a Schur complement. See schur.cu."""

from blocksolve.analysis.storage.rows import Rows
from blocksolve.backends.cuda.runtime.device import Device
from blocksolve.backends.cuda.runtime.launch import WARP, cover, in_both_types, instance
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import GRAM_COLUMNS, Sizes

FILE = "direct/schur.cu"
INSTANCES: dict[str, tuple[str, ...]] = {
    FILE: (*in_both_types("spread"), *in_both_types("mix"), *in_both_types("gram"))
}
# A tile of the result gets a warp for each of this many rows, so that a robot needs only one.
ROWS_PER_WARP, GRAM_WARPS = 128, 16


def spread(
    device: Device, rows: Rows, values: Array, shared: bool, sizes: Sizes, out: Array, mixed: Array
) -> None:
    (worlds, n, width), m = out.shape, rows.start.size - 1
    slots = 0 if shared else values.size // worlds
    kernel = device.kernel(FILE, instance("spread", sizes.dtype))
    device.fill_bytes(out)
    kernel(*cover(worlds * m * WARP), rows, m, values, slots, out, worlds, n, width)
    mix(device, out, m, mixed)


def mix(device: Device, Jt: Array, m: int, mixed: Array) -> None:
    kernel = device.kernel(FILE, instance("mix", Jt.dtype))
    kernel(*cover(mixed.size), Jt, m, Jt.shape[2], mixed, mixed.size)


def gram(
    device: Device, left: Array, right: Array, symmetric: bool, sizes: Sizes, out: Array
) -> None:
    worlds, n, width = left.shape
    bands, warps = width // GRAM_COLUMNS, min(1 + n // ROWS_PER_WARP, GRAM_WARPS)
    kernel = device.kernel(FILE, instance("gram", sizes.dtype))
    kernel(worlds * bands**2, warps * WARP, left, right, symmetric, n, width, out, out.shape[1])
