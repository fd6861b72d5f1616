"""The vector kernels of the condition estimate. See condition.cu."""

from blocksolve.backends.cuda.runtime.device import Device
from blocksolve.backends.cuda.runtime.launch import WARP, in_both_types, instance
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import Profile, Sizes, Summary

FILE = "direct/condition.cu"
INSTANCES: dict[str, tuple[str, ...]] = {
    FILE: (
        *in_both_types("summarize"),
        *in_both_types("start_probe"),
        *in_both_types("advance_probe"),
    )
}
# A world gets a warp for each of this many rows, so that a small one pays for no idle warps.
ROWS_PER_WARP, MOST_WARPS = 256, 16


def summarize(device: Device, profile: Profile, sizes: Sizes, summary: Summary) -> None:
    _launch(device, "summarize", sizes, profile.pivots, profile.weights, sizes.n, summary)


def start_probe(device: Device, diagonal: Array, sizes: Sizes, x: Array) -> None:
    _launch(device, "start_probe", sizes, diagonal, sizes.n, x)


def advance_probe(device: Device, diagonal: Array, sizes: Sizes, x: Array, growth: Array) -> None:
    _launch(device, "advance_probe", sizes, diagonal, sizes.n, x, growth)


def _launch(device: Device, name: str, sizes: Sizes, *arguments: object) -> None:
    warps = min(1 + sizes.n // ROWS_PER_WARP, MOST_WARPS)
    device.kernel(FILE, instance(name, sizes.dtype))(sizes.worlds, warps * WARP, *arguments)
