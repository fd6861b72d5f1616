"""blocksolve inside real PETSc, under MPI: the preconditioner, its example and its benchmark."""

import os
import re
import sys

import pytest

from blocksolve import petsc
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


@pytest.mark.skipif(sys.platform != "linux", reason="needs affinity")
@pytest.mark.parametrize(
    ("cores_of", "counted", "sharers"),
    [
        (lambda rank: range(4 * rank, 4 * rank + 4), "", 1),
        (lambda rank: range(4 * rank, 4 * rank + 4), "4", 1),
        (lambda rank: range(rank % 2, 16, 2), "4", 2),
        (lambda rank: range(8), "4", 4),
        (lambda rank: range(16), "", 4),
        (lambda rank: range(16), "5", 5),
    ],
    ids=["srun", "mpiexec", "sockets", "part of a node", "unbound", "as the launcher says"],
)
def test_only_ranks_on_the_same_cores_share_them(cores_of, counted, sharers, monkeypatch, tmp_path):
    """Processes 0 to 3 are this node's ranks, of 64 in all, and process 4 is their launcher."""
    for process in "self", *"01234":
        (tmp_path / process).mkdir()
        (tmp_path / process / "cmdline").write_text("launch" if process == "4" else "python")
    monkeypatch.setattr(petsc, "_PROCESSES", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(cores_of(process % 4)))
    if counted:
        monkeypatch.setenv("MPI_LOCALNRANKS", counted)
    assert petsc._ranks_on_our_cores(64) == sharers


def test_error_if_not_converged_raises_on_the_rank_that_failed():
    script = """if True:
        from tests.petsc.two_ranks import *
        solve(krylov(to_petsc(BAD_ON_LAST_RANK), ksp_error_if_not_converged=True, **CHOLESKY), B)
    """
    printed = run_on_ranks(2, "-c", script, succeeds=False)
    assert "rank 1: the matrix is not positive definite" in printed
    assert re.search(r"\[1\] .*not converged.*FACTOR_NUMERIC_ZEROPIVOT", printed)


def test_the_beam_sags_as_theory_says_in_the_iterations_of_petscs_cholesky(tmp_path):
    require_module("matplotlib", "matplotlib")
    example = EXAMPLE, "--size", 5, "--output", tmp_path / "beam.png"
    ours = run_on_ranks(2, *example, "-ksp_view", BLOCKSOLVE_NUM_THREADS="", OMP_NUM_THREADS="2")
    theirs = run_on_ranks(2, *example, "-sub_pc_type", "cholesky", "-mat_type", "sbaij")
    (iterations, residual), (reference, _) = (
        map(float, re.search(r"(\d+) iterations reached .* of (\S+)\.", printed).groups())
        for printed in (ours, theirs)
    )
    assert iterations == pytest.approx(reference, abs=1)  # a slender beam magnifies rounding
    assert residual < 2e-8
    sank, theory = map(float, re.search(r"sank by (\S+); .* gives (\S+)\.", ours).groups())
    assert sank == pytest.approx(theory, rel=0.05)
    assert f"threads {min(2, max(1, usable_cores() // 2))}\n" in ours
    assert (tmp_path / "beam.png").read_bytes().startswith(b"\x89PNG")


def test_the_benchmark_runs_and_checks_its_answers():
    printed = run_on_ranks(2, "-m", "bench.ranks", "--tiny")
    assert len(re.findall(r"^\S+ +[\d,]+ +(blocksolve|petsc) +\d", printed, re.MULTILINE)) == 6
