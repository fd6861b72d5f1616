"""How every kernel takes its arguments.

Arrays are C-contiguous, live on the back end's device, and are read as flat: values as
`(worlds, slots)` and vectors as `(worlds, rows, columns)`. No kernel returns a result to the host.
"""

from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

if TYPE_CHECKING:
    pass


Array = Any  # a NumPy or a CuPy array
DType = np.dtype[Any]
Tables = TypeVar("Tables")
