"""A step as a list of launches: the check of symmetry, the parts, and `settle`. See checks.cu."""

from collections.abc import Callable
from functools import partial
from typing import Any

from blocksolve.analysis.symbolic.schedule import Mirrors
from blocksolve.backends.cuda.direct.work import NO_BLOCK_STATUS, as_work
from blocksolve.backends.cuda.runtime.device import Device
from blocksolve.backends.cuda.runtime.kernel import Template
from blocksolve.backends.cuda.runtime.launch import cover, in_both_types, instance
from blocksolve.backends.cuda.runtime.streams import Launch
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import FULL, BlockStatus, Call, Failures, Sizes, Stages

KEPT_SHAPES = 16  # more than a loop takes turns among, and only a few KB each

FILE = "direct/checks.cu"
INSTANCES: dict[str, tuple[str, ...]] = {
    FILE: (*in_both_types("check_mirrors"), *in_both_types("settle"))
}


class Sequence:
    """See `Run`.

    A part has `launches(call)` if they take the call's arrays whole, and depend on nothing else
    that changes. They are then checked and packed once for each shape of call. Any other has `run`.
    """

    def __init__(
        self,
        device: Device,
        stages: Stages,
        sizes: Sizes,
        failures: Failures,
        block_status: BlockStatus | None,
    ) -> None:
        self._device, self._stages, self._sizes = device, stages, sizes
        self._failures, self._block_status = failures, block_status
        self._steps: dict[tuple[Any, ...], list[Callable[..., None]]] = {}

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
        arrays = (values, b, x, where) if columns else (values, None, None, where)
        mask = None if where is None else where.size
        shape = values is None, b is None, columns, mask, operation, rcond
        if shape not in self._steps:
            if len(self._steps) == KEPT_SHAPES:
                self._steps.clear()
            self._steps[shape] = self._prepare(arrays, columns, operation, rcond)
        for issue in self._steps[shape]:
            issue(*arrays)
        return False

    def _prepare(
        self, arrays: tuple[Array, ...], columns: int, operation: int, rcond: float
    ) -> list[Callable[..., None]]:
        device, sizes, (mirrors, _, perm, status) = self._device, self._sizes, self._stages
        parts: list[Any] = self._stages.parts
        blank = Call(None, self._failures, None, None, columns, self._block_status, None)
        blank = blank._replace(operation=operation, rcond=rcond)
        models = [None if array is None else array[...] for array in arrays]
        call, launches = _filled(blank, *models), []
        steps: list[Callable[..., None]] = []
        if call.values is not None and mirrors is not None:
            launches.append(_check_mirrors(device, mirrors, sizes, call))
        for part in parts:
            if hasattr(part, "launches"):
                launches += part.launches(call)
            else:
                steps += Template(device, launches, models), partial(_run_part, part, blank)
                launches = []
        if status is not None:
            launches.append(_settle(device, perm, status, sizes, call))
        return [*steps, Template(device, launches, models)]


def _filled(call: Call, values: Array, b: Array, x: Array, where: Array) -> Call:
    return call._replace(values=values, b=b, x=x, where=where)


def _run_part(part: Any, blank: Call, *arrays: Array) -> None:
    part.run(_filled(blank, *arrays))


def _check_mirrors(device: Device, mirrors: Mirrors, sizes: Sizes, call: Call) -> Launch:
    kernel = device.kernel(FILE, instance("check_mirrors", sizes.dtype))
    entries = mirrors.lower.slots.size
    return kernel.prepare(*cover(sizes.worlds * entries), *mirrors, entries, as_work(call, sizes))


def _settle(device: Device, perm: Array | None, status: Array, sizes: Sizes, call: Call) -> Launch:
    kernel = device.kernel(FILE, instance("settle", sizes.dtype))
    _, _, records, _, floored, failure = call.block_status or NO_BLOCK_STATUS
    arguments = perm, status, records, floored, failure, as_work(call, sizes)
    return kernel.prepare(*cover(sizes.worlds), *arguments)
