"""Equilibration and iterative refinement. See `Refining`, and refining.cu."""

from blocksolve.analysis.storage.rows import Rows
from blocksolve.backends.cuda.direct.work import as_work
from blocksolve.backends.cuda.runtime.device import Device
from blocksolve.backends.cuda.runtime.launch import cover, in_both_types, instance, team_bits
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import Call, Sizes
from blocksolve.backends.protocols.refining import Balanced, Combination, Systems

FILE = "direct/refining.cu"
_FOR_FACTORS = "rescale", "balance", "equilibrate", "combine", "choose"
_FOR_SOLVES = "residual", "judge", "correct", "report", "deliver"
INSTANCES: dict[str, tuple[str, ...]] = {
    FILE: tuple(typed for name in _FOR_FACTORS + _FOR_SOLVES for typed in in_both_types(name))
}


class CudaRefining:
    def __init__(self, device: Device) -> None:
        self._device = device

    def rescale(self, rows: Rows, old: Array | None, new: Array, sizes: Sizes, call: Call) -> None:
        self._launch("rescale", new.size, sizes, call, rows, old, new)

    def balance(self, matrix: Balanced, scaled: Array, sizes: Sizes, call: Call) -> None:
        self._launch("balance", matrix.left.size, sizes, call, matrix, scaled)

    def equilibrate(
        self,
        rows: Rows,
        old: Array | None,
        new: Array,
        kept: Array | None,
        sizes: Sizes,
        call: Call,
    ) -> None:
        self._launch("equilibrate", new.size, sizes, call, rows, old, new, kept)

    def combine(
        self, combination: Combination, source: Array, out: Array, where: Array | None
    ) -> None:
        kernel = self._device.kernel(FILE, instance("combine", out.dtype))
        kernel(*cover(out.size), combination, source, source.shape[1], out, *out.shape, where)

    def choose(self, doubts: Array, out: Array, sizes: Sizes, call: Call) -> None:
        self._launch("choose", out.size, sizes, call, doubts, out)

    def residual(
        self, matrix: Balanced, systems: Systems, first: bool, sizes: Sizes, call: Call
    ) -> None:
        self._launch("residual", systems.x.size, sizes, call, matrix, systems, first)

    def judge(
        self, systems: Systems, status: Array, first: bool, final: bool, sizes: Sizes, call: Call
    ) -> None:
        bits = team_bits(sizes.blocks * call.columns)
        self._launch(
            "judge", sizes.worlds << bits, sizes, call, systems, status, first, final, bits
        )

    def correct(self, matrix: Balanced, systems: Systems, sizes: Sizes, call: Call) -> None:
        self._launch("correct", systems.x.size, sizes, call, matrix, systems)

    def report(self, systems: Systems, status: Array, sizes: Sizes, call: Call) -> None:
        bits = team_bits(sizes.blocks)
        self._launch("report", systems.spoiled.size << bits, sizes, call, systems, status, bits)

    def deliver(self, systems: Systems, sizes: Sizes, call: Call) -> None:
        self._launch("deliver", systems.x.size, sizes, call, systems)

    def _launch(
        self, name: str, threads: int, sizes: Sizes, call: Call, *arguments: object
    ) -> None:
        kernel = self._device.kernel(FILE, instance(name, sizes.dtype))
        kernel(*cover(threads), *arguments, as_work(call, sizes))
