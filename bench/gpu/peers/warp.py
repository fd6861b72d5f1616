"""MuJoCo Warp on the humanoids, through the fused routine that its own step calls."""

from functools import partial

import cupy
import mujoco
import mujoco_warp
import warp
from mujoco_warp._src.smooth import factor_solve_i

from bench import robots
from bench.gpu import workloads
from bench.gpu.timing import scales, time_replays
from bench.gpu.workloads import Jobs, Problem, Result, Sizes


def jobs(sizes: Sizes) -> Jobs:
    yield partial(factor_and_solve, workloads.humanoids(sizes))


def factor_and_solve(problem: Problem) -> Result:
    warp.init()
    with warp.ScopedStream(warp.Stream(cuda_stream=cupy.cuda.get_current_stream().ptr)):
        values, b = problem.A.values, problem.b
        host = mujoco.MjModel.from_xml_path(str(robots.HUMANOID))
        model, data = mujoco_warp.put_model(host), mujoco_warp.make_data(host, nworld=len(b))
        copies = [
            [warp.array(array, dtype=float) for array in (values, b, b)]
            for _ in scales(values.nbytes + b.nbytes)
        ]

        def steps() -> None:
            for M, x, force in copies:
                factor_solve_i(model, data, M, data.qLD, data.qLDiagInv, x, force)

        def poison() -> None:
            for _, x, _ in copies:
                x.fill_(float("nan"))

        steps()  # compiles
        with warp.ScopedCapture() as capture:
            steps()
        timing = time_replays(partial(warp.capture_launch, capture.graph), len(copies), poison)
        error = max(problem.check(x.numpy()) for _, x, _ in copies)
    return {"work": problem.name, "solver": "mujoco-warp", "error": error, **timing}
