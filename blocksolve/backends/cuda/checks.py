"""The check of symmetry, and the end of a step. See kernels/checks.cu."""

from blocksolve.analysis.schedule import Mirrors
from blocksolve.backends.cuda.device import Device
from blocksolve.backends.cuda.work import NO_LEDGER, as_work, cover, in_both_types, instance
from blocksolve.backends.protocol import Array, Sizes, Step

FILE = "checks.cu"
INSTANCES: dict[str, tuple[str, ...]] = {
    FILE: (*in_both_types("check_mirrors"), *in_both_types("settle"))
}


def check_mirrors(device: Device, mirrors: Mirrors, sizes: Sizes, step: Step) -> None:
    kernel = device.kernel(FILE, instance("check_mirrors", sizes.dtype))
    entries = mirrors.lower.slots.size
    kernel(*cover(sizes.worlds * entries), *mirrors, entries, as_work(step, sizes))


def settle(device: Device, perm: Array, status: Array, sizes: Sizes, step: Step) -> None:
    kernel = device.kernel(FILE, instance("settle", sizes.dtype))
    _, _, records, _, floored, failure = step.ledger or NO_LEDGER
    kernel(*cover(sizes.worlds), perm, status, records, floored, failure, as_work(step, sizes))
