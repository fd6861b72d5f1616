"""Starts PETSc in processes of its own: MPI must not start in one that later forks."""

import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from tests.cuda_host.tools import missing
from tests.environment import ROOT, TIMEOUT_SECONDS


def find_petsc():
    """`mpiexec`, and the Python that has petsc4py: `BLOCKSOLVE_PETSC_PYTHON`, or else this one."""
    python = os.environ.get("BLOCKSOLVE_PETSC_PYTHON")
    if not python and not (find_spec("petsc4py") and find_spec("mpi4py")):
        missing("petsc4py and mpi4py")
    python = Path(python or sys.executable)
    mpiexec = shutil.which("mpiexec", path=python.parent) or shutil.which("mpiexec")
    return mpiexec or missing("mpiexec"), python


def run_on_ranks(ranks, *arguments, succeeds=True, **variables):
    """What `python -m mpi4py *arguments` prints."""
    mpiexec, python = find_petsc()
    # With this environment's Numba, the ranks share the kernels that the other tests compile.
    search_path = os.pathsep.join([str(ROOT), sysconfig.get_path("platlib")])
    done = subprocess.run(
        [mpiexec, "-n", str(ranks), python, "-m", "mpi4py", *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": search_path, "OMP_NUM_THREADS": "1"} | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done.stdout + done.stderr
