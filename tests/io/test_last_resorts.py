"""Files that get past our own checks, and that the reader beneath them refuses."""

import io
import sys

import numpy as np
import pytest
import scipy.io

from blocksolve.io import binary
from blocksolve.io.table import read_table


def test_a_table_that_only_numpy_finds_fault_with_is_still_refused():
    with pytest.raises(ValueError, match="newline"):
        read_table("1\r2\n", 1)


@pytest.mark.skipif(sys.platform != "linux", reason="only there is the reader's memory capped")
def test_a_matlab_file_that_unpacks_to_more_than_memory_holds(monkeypatch):
    file = io.BytesIO()
    scipy.io.savemat(file, {"A": np.zeros((2000, 2000))}, do_compression=True)
    file.seek(0)
    monkeypatch.setattr(binary, "free_bytes", lambda: 16 * 2**20)
    with pytest.raises(MemoryError, match="MATLAB file declares more than memory holds"):
        binary.read_mat(file, "A")
