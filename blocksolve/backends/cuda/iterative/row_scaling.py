"""The weight of each row of a matrix. See row_scaling.cu."""

from blocksolve.analysis.storage.conversion import Product
from blocksolve.backends.cuda.iterative.products import as_matrix, lane_bits
from blocksolve.backends.cuda.runtime.device import Device
from blocksolve.backends.cuda.runtime.launch import WARP, cover, in_both_types, instance
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.iterative import RowScaling

FILE = "iterative/row_scaling.cu"
INSTANCES: dict[str, tuple[str, ...]] = {FILE: in_both_types("scale_rows")}


def scale_rows(device: Device, rows: Product, values: Array, scaling: RowScaling) -> None:
    if scaling.weights.size:
        worlds, _, parts = scaling.extremes.shape
        A = as_matrix(rows, values, worlds)
        bits = lane_bits(rows.columns.size // A.height) if rows.blocksize == 1 else 0
        kernel = device.kernel(FILE, instance("scale_rows", values.dtype))
        kernel(*cover(worlds * parts * WARP), A, bits, *scaling, worlds, parts)
