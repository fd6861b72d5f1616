"""A script that turns a MATLAB file on its input into a `.npz` or a `.npy` on its output.

Its arguments are the name to look for, and the bytes of memory that it may take. A failure is one
line of error and the status 1. It does not import blocksolve, so that it starts quickly.
"""

import contextlib
import io
import sys
import warnings
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse


def convert(content: bytes, name: str) -> bytes:
    variables = scipy.io.loadmat(io.BytesIO(content))
    matrix, output = _choose(variables, name), io.BytesIO()
    if scipy.sparse.issparse(matrix):
        scipy.sparse.save_npz(output, matrix, compressed=False)
    else:
        np.save(output, matrix, allow_pickle=False)
    return output.getvalue()


def _choose(variables: dict[str, Any], name: str) -> Any:
    """`Problem.name`, or the variable `name`, or the only matrix."""
    problem = variables.get("Problem")
    is_problem = isinstance(problem, np.ndarray) and problem.size == 1
    if is_problem and (fields := variables["Problem"].dtype.names):
        variables = {field: variables["Problem"][field].item() for field in fields}
    matrices = {key: value for key, value in variables.items() if _is_matrix(value)}
    if name in matrices:
        return matrices[name]
    if len(matrices) == 1 and not is_problem:
        return matrices.popitem()[1]
    found = ", ".join(key for key in variables if not key.startswith("__")) or "nothing"
    sys.exit(f"it has no matrix Problem.{name} or {name}, but holds {found}")


def _is_matrix(value: Any) -> bool:
    is_dense = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    return is_dense or scipy.sparse.issparse(value)


def _limit_memory(free: int) -> None:
    """Make a header that declares too much fail at once, where the system can."""
    if sys.platform == "linux":
        import resource

        with contextlib.suppress(OSError, ValueError), open("/proc/self/statm") as pages:
            limit = int(pages.read().split()[0]) * resource.getpagesize() + free
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def main() -> None:
    warnings.simplefilter("ignore")
    _limit_memory(int(sys.argv[2]))
    try:
        sys.stdout.buffer.write(convert(sys.stdin.buffer.read(), sys.argv[1]))
    except MemoryError:
        sys.exit("this MATLAB file declares more than memory holds")
    except Exception as error:  # SciPy's reader raises a dozen kinds
        sys.exit(f"this MATLAB file is damaged or cut short ({' '.join(str(error).split())})")


if __name__ == "__main__":
    main()
