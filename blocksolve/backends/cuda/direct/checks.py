"""A step as a list of launches: the check of symmetry, the parts, and `settle`. See checks.cu."""

from typing import Any, NamedTuple

from blocksolve.analysis.symbolic.schedule import Mirrors
from blocksolve.backends.cuda.direct.work import NO_BLOCK_STATUS, as_work
from blocksolve.backends.cuda.runtime.device import Device
from blocksolve.backends.cuda.runtime.launch import cover, in_both_types, instance
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import FULL, BlockStatus, Call, Failures, Sizes, Stages

FILE = "direct/checks.cu"
INSTANCES: dict[str, tuple[str, ...]] = {
    FILE: (*in_both_types("check_mirrors"), *in_both_types("settle"))
}


class Sequence(NamedTuple):
    """See `Run`."""

    device: Device
    stages: Stages
    sizes: Sizes
    failures: Failures
    block_status: BlockStatus | None

    def __call__(
        self,
        values: Array | None,
        b: Array | None,
        x: Array | None,
        columns: int,
        where: Array | None = None,
        operation: int = FULL,
        rcond: float = 0.0,
    ) -> bool:
        mirrors, _, perm, status = self.stages
        parts: list[Any] = self.stages.parts
        vectors = (b, x) if columns else (None, None)
        call = Call(
            values, self.failures, *vectors, columns, self.block_status, where, operation, rcond
        )
        if values is not None and mirrors is not None:
            _check_mirrors(self.device, mirrors, self.sizes, call)
        for part in parts:
            part.run(call)
        if status is not None:
            _settle(self.device, perm, status, self.sizes, call)
        return False


def _check_mirrors(device: Device, mirrors: Mirrors, sizes: Sizes, call: Call) -> None:
    kernel = device.kernel(FILE, instance("check_mirrors", sizes.dtype))
    entries = mirrors.lower.slots.size
    kernel(*cover(sizes.worlds * entries), *mirrors, entries, as_work(call, sizes))


def _settle(device: Device, perm: Array, status: Array, sizes: Sizes, call: Call) -> None:
    kernel = device.kernel(FILE, instance("settle", sizes.dtype))
    _, _, records, _, floored, failure = call.block_status or NO_BLOCK_STATUS
    kernel(*cover(sizes.worlds), perm, status, records, floored, failure, as_work(call, sizes))
