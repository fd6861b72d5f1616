"""Rows that are coupled to nothing. See diagonal.cu."""

from collections.abc import Iterator

from blocksolve._runtime.memory import require_memory
from blocksolve.analysis.symbolic.groups import Diagonals
from blocksolve.backends.cuda.direct.work import as_work
from blocksolve.backends.cuda.runtime.arguments import Struct
from blocksolve.backends.cuda.runtime.device import Device
from blocksolve.backends.cuda.runtime.launch import cover, in_both_types, instance, upload
from blocksolve.backends.cuda.runtime.streams import Launch
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.direct import Call, Profile, Sizes

FILE = "direct/diagonal.cu"
INSTANCES: dict[str, tuple[str, ...]] = {
    FILE: (*in_both_types("run_diagonal"), *in_both_types("profile_diagonal"))
}


class DiagonalPart:
    def __init__(self, device: Device, tables: Diagonals, sizes: Sizes, memo: Memo) -> None:
        self._device, self._sizes, self._count = device, sizes, len(tables.rows)
        require_memory(device.free_bytes, sizes.worlds * self._count * sizes.dtype.itemsize)
        self._tables = Struct(memo.get((Diagonals, device), lambda: upload(device, tables)))
        self._run = device.kernel(FILE, instance("run_diagonal", sizes.dtype))
        self.storage = device.empty(sizes.worlds * self._count, sizes.dtype)

    @property
    def nbytes(self) -> int:
        return self.storage.nbytes

    def launches(self, call: Call) -> Iterator[Launch]:
        work = as_work(call, self._sizes)
        arguments = self._tables, self._count, self.storage, work
        yield self._run.prepare(*cover(self.storage.size), *arguments)

    def profile(self, out: Profile) -> None:
        worlds, n, _, dtype, _, _ = self._sizes
        kernel = self._device.kernel(FILE, instance("profile_diagonal", dtype))
        kernel(*cover(self.storage.size), self._tables, self._count, self.storage, worlds, n, out)
