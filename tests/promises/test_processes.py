"""Threads, `fork` and `spawn`: the right answer each time, with the same bits, and no hang."""

import hashlib
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import blocksolve as bs
from tests import patterns
from tests.environment import TIMEOUT_SECONDS, run_python
from tests.oracles import assert_same_bits
from tests.problems import make_problem
from tests.promises.jobs import JOBS, LARGE, SMALL, make_job
from tests.targets import fetch, open_target
from tests.thresholds import lowered

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@lowered(["integers"])
def digests(place):
    """All the bits of every kind of step, and of a factor that is ordered by dissection."""
    with open_target(place) as target:
        results = [
            make_job(name, target, pattern=SMALL if "hessian" in name else LARGE).run(target)
            for name in JOBS
        ]
        problem = make_problem(patterns.mesh(12, 12, 12, dofs=3), np.float32)
        F = target.factor(problem.matrix)
        results.append(np.append(target.solve(F, problem.rhs()), [F.logdet(), F.rcond()]))
    return [hashlib.sha256(result).hexdigest()[:12] for result in results]


def test_a_spawned_process_gets_the_same_bits(fast_target, monkeypatch):
    place = "cpu" if fast_target.device == "cpu" else "gpu"
    monkeypatch.setenv("BLOCKSOLVE_NUM_THREADS", "3")
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert digests(place) == pool.apply_async(digests, [place]).get(TIMEOUT_SECONDS)


def test_eight_threads_share_one_object_of_each_kind(fast_target, set_threads):
    set_threads(3)
    problem = make_problem(SMALL, batch=4)
    A = problem.matrix.to(fast_target.device)
    Q, F, P = bs.quantize(A), bs.factor(A, assume_a="sym"), bs.ilu0(A)
    assembler = bs.Assembler(problem.n, np.arange(problem.n)[:, None])
    solver = bs.KrylovSolver(Q, "gmres", M=P)
    calls = [
        A.matvec,
        Q.matvec,
        F.solve,
        P.solve,
        lambda b: solver.solve(b).x,
        lambda b: bs.cg(A, b, M=F).x,
        lambda b: F.schur(b[:, None]),
        lambda b: assembler.assemble_vector(b[..., None]),
        lambda b: bs.hessian(A, b[:, None], b[:, :1]),
    ]

    def work(turn):  # a strided b goes through the object's own buffers
        return fetch(calls[turn // 16](np.asfortranarray(problem.rhs(seed=turn))))

    turns = range(16 * len(calls))
    with ThreadPoolExecutor(8) as pool:
        for turn, result in zip(turns, list(pool.map(work, turns)), strict=True):
            assert_same_bits(result, work(turn))


def test_eight_threads_each_have_their_own(fast_target, set_threads, empty_cache):
    def work(name):
        return make_job(name, fast_target).run(fast_target)

    set_threads(3)
    with ThreadPoolExecutor(8) as pool:
        for name, result in zip(JOBS, list(pool.map(work, JOBS)), strict=True):
            assert_same_bits(result, work(name))


@needs_fork
def test_a_child_can_repeat_any_step_that_another_thread_was_in():
    script = """
        import os, signal, threading
        import blocksolve as bs
        from blocksolve.backends.cpu.runtime import threads
        from tests.problems import family_pattern
        from tests.promises.jobs import JOBS, SMALL, make_job
        from tests.targets import open_target

        def keep_stepping():
            while not done.is_set():
                job.run(cpu, *(3 * array for array in job.inputs))

        bs.set_num_threads(3)
        threads.NANOSECONDS_PER_WORKER = 1
        with open_target("cpu") as cpu:
            meshes = [("factor_solve", family_pattern("mixed"))] * 3
            for name, pattern in [*meshes, *((name, SMALL) for name in JOBS)]:
                job, done = make_job(name, cpu, 20, pattern), threading.Event()
                expected, other = job.run(cpu), threading.Thread(target=keep_stepping)
                other.start()
                done.wait(0.003)
                if os.fork() == 0:
                    signal.alarm(60)
                    os._exit(int((job.run(cpu) != expected).any()))
                done.set()
                other.join()
                assert os.wait()[1] == 0, name
                assert (job.run(cpu) == expected).all(), name
    """
    run_python(script)


@needs_fork
def test_children_fill_an_empty_kernel_cache_at_once_while_their_parent_compiles(tmp_path):
    script = """
        import multiprocessing, signal, threading
        import numba, numpy as np
        from numba.core import event
        import blocksolve as bs

        def multiply(dtype, may_compile):
            signal.alarm(300)
            together.wait()
            with event.install_recorder("numba:compile") as compilations:
                assert (bs.CSR((np.full(1, 3, dtype), [0], [0, 1])) @ [2]).tolist() == [6]
            assert may_compile or not compilations.buffer

        class Announcer(event.Listener):
            def on_start(self, _): compiling.set()
            def on_end(self, _): pass

        context, compiling = multiprocessing.get_context("fork"), threading.Event()
        together = context.Barrier(3)
        event.register("numba:compile", Announcer())
        threading.Thread(target=numba.njit(lambda: 1)).start()
        compiling.wait()
        for may_compile in True, False:
            children = [
                context.Process(target=multiply, args=(dtype, may_compile))
                for dtype in ("f4", "f8", "f8")
            ]
            for child in children:
                child.start()
            for child in children:
                child.join()
                print(child.exitcode, end="")
    """
    assert run_python(script, NUMBA_CACHE_DIR=str(tmp_path)) == "000000"
    assert {path.suffix for path in tmp_path.glob("*/*")} == {".nbc"}  # and no drafts
