"""How every kernel takes its arguments.

Arrays are C-contiguous, live on the back end's device, and are read as flat: values as
`(worlds, slots)` and vectors as `(worlds, rows, columns)`. Index tables are uploaded first.
No kernel allocates, and none returns a result to the host.
"""

from typing import Any, TypeVar

import numpy as np

Array = Any  # a NumPy or a CuPy array
DType = np.dtype[Any]
Tables = TypeVar("Tables")
