"""Whether a world is too stiff to iterate on in integers. See stiffness.cu."""

from blocksolve.analysis.storage.block_rows import BlockRows
from blocksolve.backends.cuda.runtime.block_rows import as_rows
from blocksolve.backends.cuda.runtime.device import Device
from blocksolve.backends.cuda.runtime.launch import WARP, cover, in_both_types, instance
from blocksolve.backends.protocols.arrays import Array

FILE = "quantized/stiffness.cu"
INSTANCES: dict[str, tuple[str, ...]] = {FILE: in_both_types("find_stiff")}


def find_stiff(
    device: Device,
    rows: BlockRows,
    values: Array,
    asymmetric: Array,
    mass: float,
    share: float,
    stiff: Array,
) -> None:
    kernel, worlds = device.kernel(FILE, instance("find_stiff", values.dtype)), stiff.size
    kernel(*cover(worlds * WARP), as_rows(rows), values, asymmetric, mass, share, stiff, worlds)
