"""A step as a list of launches."""

from typing import Any, NamedTuple

from blocksolve.backends.cuda import checks
from blocksolve.backends.cuda.device import Device
from blocksolve.backends.protocol import Array, Failures, Ledger, Sizes, Stages, Step


class Sequence(NamedTuple):
    """See `Run`."""

    device: Device
    stages: Stages
    sizes: Sizes
    failures: Failures
    ledger: Ledger | None

    def __call__(
        self,
        values: Array | None,
        b: Array | None,
        x: Array | None,
        columns: int,
        where: Array | None = None,
        half: bool = False,
        rcond: float = 0.0,
    ) -> bool:
        mirrors, _, perm, status = self.stages
        parts: list[Any] = self.stages.parts
        vectors = (b, x) if columns else (None, None)
        step = Step(values, self.failures, *vectors, columns, self.ledger, where, half, rcond)
        if values is not None and mirrors is not None:
            checks.check_mirrors(self.device, mirrors, self.sizes, step)
        for part in parts:
            part.run(step)
        if status is not None:
            checks.settle(self.device, perm, status, self.sizes, step)
        return False
