"""The type that a matrix computes in never drops an imaginary part."""

import numpy as np
import pytest

from blocksolve.matrix.input.arrays import float_type


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128, object])
def test_a_type_that_is_not_real_is_refused(dtype):
    with pytest.raises(TypeError, match="A must be real"):
        float_type(np.dtype(dtype), "A")
