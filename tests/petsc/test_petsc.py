"""blocksolve inside real PETSc, under MPI: the preconditioner, its example and its benchmark."""

import re

import pytest

from blocksolve.backends.cpu.host import usable_cores
from tests.cuda_host.tools import require_module
from tests.environment import run_python
from tests.petsc.launch import run_on_ranks

EXAMPLE = "examples/distributed_elasticity.py"


@pytest.mark.parametrize(("ranks", "name"), [(1, "one_rank"), (2, "two_ranks")])
def test_the_suites_that_need_mpi(ranks, name):
    options = "-q", "-x", "-p", "no:cacheprovider", "-p", "no:benchmark"
    assert " passed" in run_on_ranks(ranks, "-m", "pytest", f"tests/petsc/{name}.py", *options)


def test_importing_the_preconditioner_does_not_start_petsc():
    assert run_python("import sys, blocksolve.petsc; print('petsc4py' in sys.modules)") == "False"


def test_error_if_not_converged_raises_on_the_rank_that_failed():
    script = """if True:
        from tests.petsc.two_ranks import *
        ours = {"sub_pc_type": "python", "sub_pc_python_type": OURS}
        solve(krylov(to_petsc(BAD_ON_LAST_RANK), ksp_error_if_not_converged=True, **ours), B)
    """
    printed = run_on_ranks(2, "-c", script, succeeds=False)
    assert "rank 1: the matrix is not positive definite" in printed
    assert re.search(r"\[1\] .*not converged.*FACTOR_NUMERIC_ZEROPIVOT", printed)


def test_the_beam_sags_as_theory_says_in_the_iterations_of_petscs_cholesky(tmp_path):
    require_module("matplotlib", "matplotlib")
    example = EXAMPLE, "--size", 5, "--output", tmp_path / "beam.png"
    ours = run_on_ranks(2, *example, "-ksp_view", BLOCKSOLVE_NUM_THREADS="")
    theirs = run_on_ranks(2, *example, "-sub_pc_type", "cholesky", "-mat_type", "sbaij")
    (iterations, residual), (reference, _) = (
        map(float, re.search(r"(\d+) iterations reached .* of (\S+)\.", printed).groups())
        for printed in (ours, theirs)
    )
    assert iterations == pytest.approx(reference, abs=1)  # a slender beam magnifies rounding
    assert residual < 2e-8
    sank, theory = map(float, re.search(r"sank by (\S+); .* gives (\S+)\.", ours).groups())
    assert sank == pytest.approx(theory, rel=0.05)
    assert f"threads {max(1, usable_cores() // 2)}\n" in ours
    assert (tmp_path / "beam.png").read_bytes().startswith(b"\x89PNG")


def test_the_benchmark_runs_and_checks_its_answers():
    printed = run_on_ranks(2, "-m", "bench.ranks", "--tiny")
    assert len(re.findall(r"^\S+ +[\d,]+ +(blocksolve|petsc) +\d", printed, re.MULTILINE)) == 6
