"""What the CPU back end assumes of the machine, and of the arrays that it is handed."""

from unittest.mock import Mock

import llvmlite.binding
import numpy as np
import pytest

from blocksolve.backends.cpu import host
from blocksolve.backends.cpu.runtime.frames import Frame


@pytest.mark.parametrize(
    ("features", "size"),
    [
        ({"avx": True, "avx512f": True}, 64),
        ({"avx": True, "avx512f": False}, 32),
        ({"neon": True}, 16),
        (RuntimeError("LLVM cannot tell"), 16),
    ],
)
def test_vectors_are_as_wide_as_the_registers(monkeypatch, features, size):
    monkeypatch.setattr(llvmlite.binding, "get_host_cpu_features", Mock(side_effect=[features]))
    assert host.vector_bytes() == size


def test_a_frame_takes_no_strided_array():
    with pytest.raises(ValueError, match="must be contiguous"):
        Frame((np.zeros(4)[::2],))
