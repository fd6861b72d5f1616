"""Real structures and flows, from the folder that BLOCKSOLVE_CORPUS names."""

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from bench.problems import corpus_files, vectors
from tests.environment import THOROUGH
from tests.iterative.systems import assert_honest

RTOL = 1e-8
MOST_ITERATIONS, RESTART = 2000, 40  # the whole corpus then takes under a minute

CASES = [
    pytest.param(path, method, id=f"{path.stem}-{method}")
    for folder, methods in {"spd": ("cg", "minres"), "nonsym": ("bicgstab", "gmres")}.items()
    for k, path in enumerate(corpus_files(folder))
    for method in (methods if THOROUGH else [methods[k % 2]])
]
pytestmark = pytest.mark.skipif(not CASES, reason="BLOCKSOLVE_CORPUS is not set")


def preconditioner_for(Q):
    """Jacobi, unless the diagonal has zeros, as that of an incompressible flow does."""
    M = bs.jacobi(Q, errors="status")
    return None if M.status else M


@pytest.mark.parametrize(("path", "method"), CASES)
def test_int8_is_honest_and_keeps_up_with_the_exact_matrix(monkeypatch, path, method):
    monkeypatch.undo()  # the solver's own choice is under test
    A = sp.csr_array(sp.load_npz(path), dtype=np.float64)
    Q, b = bs.quantize(A), A @ vectors(A.shape[0])
    options = {"rtol": RTOL, "maxiter": MOST_ITERATIONS, "M": preconditioner_for(Q)}
    if method == "gmres":
        options |= {"maxiter": MOST_ITERATIONS // RESTART, "restart": RESTART}
    exact, quantized = (getattr(bs, method)(operator, b, **options) for operator in (A, Q))
    for result in exact, quantized:
        assert_honest(result, A, b, RTOL)
    if exact.converged and exact.iterations <= MOST_ITERATIONS / 2:
        assert quantized.converged
        assert quantized.iterations <= 1.3 * exact.iterations + 10
