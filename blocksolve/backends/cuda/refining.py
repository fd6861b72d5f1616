"""Equilibration and iterative refinement. See `Refining`, and kernels/refining.cu."""

from blocksolve.analysis.rows import Rows
from blocksolve.backends.cuda.device import Device
from blocksolve.backends.cuda.work import as_work, cover, in_both_types, instance, team_bits
from blocksolve.backends.protocol import Array, Sizes, Step
from blocksolve.backends.refining_protocol import Balanced, Systems

FILE = "refining.cu"
INSTANCES: dict[str, tuple[str, ...]] = {
    FILE: tuple(
        typed
        for name in ("rescale", "balance", "residual", "judge", "correct", "report", "deliver")
        for typed in in_both_types(name)
    )
}


class CudaRefining:
    def __init__(self, device: Device) -> None:
        self._device = device

    def rescale(self, rows: Rows, old: Array | None, new: Array, sizes: Sizes, step: Step) -> None:
        self._launch("rescale", new.size, sizes, step, rows, old, new)

    def balance(self, matrix: Balanced, sizes: Sizes, step: Step) -> None:
        self._launch("balance", matrix.scales.size, sizes, step, matrix)

    def residual(
        self, matrix: Balanced, systems: Systems, first: bool, sizes: Sizes, step: Step
    ) -> None:
        self._launch("residual", systems.x.size, sizes, step, matrix, systems, first)

    def judge(
        self, systems: Systems, status: Array, first: bool, final: bool, sizes: Sizes, step: Step
    ) -> None:
        bits = team_bits(sizes.blocks * step.columns)
        self._launch(
            "judge", sizes.worlds << bits, sizes, step, systems, status, first, final, bits
        )

    def correct(self, matrix: Balanced, systems: Systems, sizes: Sizes, step: Step) -> None:
        self._launch("correct", systems.x.size, sizes, step, matrix.scales, systems)

    def report(self, systems: Systems, status: Array, sizes: Sizes, step: Step) -> None:
        bits = team_bits(sizes.blocks)
        self._launch("report", systems.spoiled.size << bits, sizes, step, systems, status, bits)

    def deliver(self, systems: Systems, sizes: Sizes, step: Step) -> None:
        self._launch("deliver", systems.x.size, sizes, step, systems)

    def _launch(
        self, name: str, threads: int, sizes: Sizes, step: Step, *arguments: object
    ) -> None:
        kernel = self._device.kernel(FILE, instance(name, sizes.dtype))
        kernel(*cover(threads), *arguments, as_work(step, sizes))
