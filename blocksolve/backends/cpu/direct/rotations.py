"""The rotation that turns a symmetric 2×2 pivot into two ordinary ones."""

import math

from blocksolve._runtime.jit import inline


@inline
def diagonalize(a: float, b: float, d: float) -> tuple[float, float, float, float]:
    """Jacobi's c and s for [[a, b], [b, d]] with b ≠ 0, and its eigenvalues, the larger first.

    Rows u and v become c u − s v and s u + c v.
    """
    half_cotangent = (d - a) / (2 * b)
    t = math.copysign(1 / (abs(half_cotangent) + math.hypot(half_cotangent, 1.0)), half_cotangent)
    c, first, second = 1 / math.sqrt(1 + t * t), a - t * b, d + t * b
    return (c, t * c, first, second) if abs(first) >= abs(second) else (t * c, -c, second, first)
