"""What is done on a card, with the most informative work first."""

from typing import NamedTuple

# The worker's exit codes, beyond 0 and 1.
MISSING, NO_GPU = 77, 78


class Stage(NamedTuple):
    module: str | None  # whose `jobs` the worker runs; none for the device tests
    is_timed: bool = True  # if so it has the card to itself, and otherwise many processes share it
    tool: tuple[str, ...] = ()  # the program that the worker runs under
    most_tests: int | None = None


_SANITIZER = "compute-sanitizer", "--error-exitcode", "1", "--tool"
_PROFILER = (
    "ncu",
    "--kernel-id",
    ":::1",
    "--section",
    "SpeedOfLight",
    "--section",
    "InstructionStats",
)

FIRST = "card"
STAGES = {
    FIRST: Stage("card"),
    "kernels": Stage("tour", is_timed=False),  # also fills Numba's and CuPy's caches
    "torch": Stage("with_torch"),
    "jax": Stage("with_jax"),
    "batches": Stage("batches"),
    "calls": Stage("calls"),
    "meshes": Stage("meshes"),
    "engine": Stage("engine"),
    "products": Stage("products"),
    "assembly": Stage("assembly"),
    # These two each end with their peer, so that a large matrix is generated once.
    "int8": Stage("quantized"),
    "cg": Stage("krylov"),
    "first-tests": Stage(None, is_timed=False, most_tests=400),
    "cusolver": Stage("peers.cusolver"),
    "cusparse": Stage("peers.cusparse"),
    "ncu": Stage("batches", tool=_PROFILER),  # the first launch of each kernel
    # CuPy raises for a failed API call, and makes some that fail on purpose.
    "memcheck": Stage("tour", False, (*_SANITIZER, "memcheck", "--report-api-errors", "no")),
    "racecheck": Stage("tour", False, (*_SANITIZER, "racecheck")),
    "cpu": Stage("peers.cpu"),
    "cudss": Stage("peers.cudss"),
    "mujoco-warp": Stage("peers.warp"),
    "csrlsvchol": Stage("peers.csrlsvchol"),
    "tests": Stage(None, is_timed=False),
}
