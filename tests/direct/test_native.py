"""`F.native()`: its steps are the factor's own, bit for bit, and it refuses what is wrong."""

import copy
import ctypes
import gc
import pickle
import re
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest
import scipy.sparse as sp
from numba.core.errors import TypingError

import blocksolve as bs
from blocksolve.backends.cpu.direct import handle
from blocksolve.direct.kinds.cholesky import Cholesky
from tests import patterns
from tests.constraints import MAKERS, jointed_chain, kkt
from tests.contacts import make_scene
from tests.environment import run_python
from tests.oracles import assert_same_bits, assert_solves
from tests.problems import B, S, X, make_problem
from tests.promises.watching import no_set_up
from tests.targets import open_target

STALE, BUSY, INVALID = -1, -2, -3
HEADER = Path(bs.get_include(), "blocksolve.h").read_text()


def from_c(h, name, *arrays, flags=0):
    """One of the struct's functions, which needs no compiling for each sort of argument."""
    address = ctypes.c_int64.from_address(h.address + 8 * handle.Header._fields.index(name)).value
    kind = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * (1 + len(arrays)), ctypes.c_int64)
    return kind(address)(h.address, *(a if a is None else a.ctypes.data for a in arrays), flags)


def assert_same_steps(F, twin, matrices, b):
    """Take F through every step by its handle, and its twin by Python.

    `matrices()` gives new values for the handle, and the same for the twin.
    """
    h, rng = F.native(), np.random.default_rng(5)
    x, expected, worlds = np.zeros_like(b), np.zeros_like(b), b.shape[:-1]
    by_block = rng.random((*worlds, len(F.plan.blocks))) < 0.6
    masks = [(None, 0), (by_block, handle.WHERE_BY_BLOCK)]
    masks += [(np.arange(*worlds) % 3 != 1, 0)] if worlds else []
    added = rng.uniform(0, 0.01, b.shape).astype(b.dtype)
    shifts = [(None, 0), (added, 0), (np.array(0.01, b.dtype), handle.SHIFT_SCALAR)]
    shifts.append((added.reshape(-1, b.shape[-1])[0], handle.SHIFT_SHARED))

    def check(failed):
        assert_same_bits(x, expected)
        assert_same_bits(np.c_[F.status, F.failure], np.c_[twin.status, twin.failure])
        assert failed == np.count_nonzero(twin.failure)

    for where, by in masks:
        for shift, shared in shifts:
            values, A = matrices()
            twin.factor_solve(A, b, out=expected, where=where, shift=shift)
            check(from_c(h, "factor_solve", values, b, x, where, shift, flags=by | shared))
            values, A = matrices()
            twin.refactor(A, where=where, shift=shift)
            check(from_c(h, "refactor", values, where, shift, flags=by | shared))
        for transpose in False, True:
            twin.solve(expected, out=expected, where=where, transpose=transpose)
            check(from_c(h, "solve", x, x, where, flags=by | transpose))
    assert_same_bits(F.solve(b), twin.solve(b))
    assert_same_bits(np.array([F.logdet(), F.rcond()]), np.array([twin.logdet(), twin.rcond()]))


@pytest.mark.parametrize("batch", [None, 9])
@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("family", ["tree", "packed", "mixed"])
def test_every_step_has_the_bits_and_the_codes_of_pythons(family, kind, batch):
    def matrices():
        values = MAKERS[kind](family, batch=batch, seed=next(seeds)).values
        if batch and next(seeds) % 3 == 0:
            values[2, 0] = np.nan
        return values, values

    seeds, problem = iter(range(1, 99)), MAKERS[kind](family, batch=batch)
    F, twin = (bs.factor(problem.matrix, assume_a=kind, errors="status") for _ in range(2))
    assert_same_steps(F, twin, matrices, problem.rhs())


@pytest.mark.parametrize("kind", ["sym", "gen"])
def test_planned_pivots_duplicates_and_refinement(kind, rng):
    A = sp.coo_array(kkt(*jointed_chain(30, rng, 1e4)) + 0 * sp.eye_array(270))
    rows, columns = (np.r_[index, index, :270] for index in A.coords)
    A = sp.coo_array((np.r_[A.data / 4, 3 * A.data / 4, np.zeros(270)], (rows, columns)))

    def matrices():
        units = rng.uniform(0.5, 2, 270)
        return [A.data * (units[rows] * units[columns])] * 2

    F, twin = (bs.factor(A, assume_a=kind, errors="status") for _ in range(2))
    assert_same_steps(F, twin, matrices, rng.standard_normal(270))


def test_a_small_lu_that_is_in_doubt_is_refined(rng):
    """Wilkinson's matrix doubles its last column at each pivot."""
    growing = np.eye(40) - np.tri(40, k=-1)
    growing[:, -1] = 1
    A, b = rng.standard_normal((9, 40, 40)), rng.standard_normal((9, 40))
    h, x = bs.factor(A, assume_a="gen").native(), np.empty_like(b)
    A[4] = growing
    assert from_c(h, "factor_solve", A, b, x, None, None) == 0
    assert_solves(sp.block_diag(A), x.ravel(), b.ravel(), 9)


def test_float32_and_many_threads(set_threads):
    set_threads(3)
    problem = make_problem("tree", np.float32, 40)
    F, twin = (bs.factor(problem.matrix, errors="status") for _ in range(2))
    assert_same_steps(F, twin, lambda: [problem.values] * 2, problem.rhs())


@pytest.mark.parametrize("is_staged", [False, True])
def test_the_arrays_of_a_contact_matrix_are_read_at_each_call(is_staged):
    def matrices():
        make_scene(5, seed=next(seeds)).write_into(cpu, H)
        H.J.count[3] += 99 * (next(seeds) % 3 == 0)
        return None, H

    scene, seeds = make_scene(5), iter(range(1, 99))
    with open_target("cpu") as cpu:
        H = scene.on(cpu)
        if is_staged:
            H = bs.ContactMatrix(H.M, H.J, np.asfortranarray(H.d, np.float32))
        F, twin = (bs.factor(H, errors="status") for _ in range(2))
        assert_same_steps(F, twin, matrices, scene.rhs())


def test_a_handle_for_contacts_takes_no_values_and_grows_no_storage():
    columns = np.array([[0, 1], [2, 3]], np.int32)
    J = bs.Jacobian(np.array([[1.0, -1], [1, -1]]), columns, n=4)
    F = bs.factor(H := bs.ContactMatrix(sp.eye_array(4), J, np.ones(2), max_island=2))
    h, x = F.native(), np.empty(4)
    assert h.factor_solve(None, np.arange(4.0), x) == 0
    assert_solves(H.to_scipy(), x, np.arange(4.0))
    with pytest.raises(TypingError, match="values must be None"):
        h.refactor(x)
    with pytest.raises(ValueError, match="no ContactMatrix to read"):
        copy.copy(F).native()
    columns[1] = 1, 2
    assert h.factor_solve(None, np.arange(4.0), x) == 1
    assert F.failure == bs.Failure.CAPACITY
    F.refactor(H)
    assert h.factor_solve(None, np.arange(4.0), x) == STALE


@numba.njit(nogil=True)
def simulate(h, values, x, steps):
    """Return how many calls did nothing."""
    refused = 0
    for _ in range(steps):
        refused += h.factor_solve(values, x, x) < 0
    return refused


def test_numba_passes_on_masks_and_shifts(rng):
    @numba.njit
    def steps(h, A, b, worlds, blocks, shift):
        x = np.zeros((4, *b.shape))
        h.factor_solve(A, b, x[0], shift=1)
        h.factor_solve(A, b, x[1], worlds, shift[0])
        h.refactor(A, shift=shift)
        h.solve(b, x[2], transpose=True)
        h.solve(b, x[3], where=blocks)
        return x, h

    problem = MAKERS["gen"](patterns.side_by_side(*[patterns.full(3)] * 2), batch=2)
    F, b, shift = bs.factor(problem.matrix, assume_a="gen"), problem.rhs(), rng.random((2, 6))
    worlds, blocks = np.array([False, True]), np.array([[True, False], [False, True]])
    x, same = steps(h := F.native(), problem.values, b, worlds, blocks, shift)
    assert same is h
    assert_same_bits(x[0], F.factor_solve(problem.values, b, shift=1))
    assert_same_bits(x[1], F.factor_solve(problem.values, b, where=worlds, shift=shift[0]))
    assert_same_bits(x[2], F.refactor(problem.values, shift=shift).solve(b, transpose=True))
    assert_same_bits(x[3], F.solve(b, where=blocks))


def test_a_cached_function_serves_other_factors_in_another_process(tmp_path):
    (tmp_path / "engine.py").write_text(
        "import numba\n@numba.njit(cache=True)\ndef step(h, A, x): return h.factor_solve(A, x, x)"
    )
    script = """
        import sys
        import numpy as np
        import blocksolve as bs
        sys.path.insert(0, sys.argv[1])
        from engine import step

        A, x = 4 * np.eye(n := int(sys.argv[2])), np.ones(n)
        failed = step(bs.factor(A / 2).native(), A, x)
        print(failed, x.sum(), len(step.stats.cache_hits))
    """
    assert [run_python(script, tmp_path, n) for n in (2, 6)] == ["0 0.5 0", "0 1.5 1"]


def test_a_step_allocates_nothing_and_its_handle_alone_keeps_the_factor():
    problem = make_problem("tree", batch=400)
    F, x = bs.factor(problem.matrix), problem.rhs()
    h, alive = F.native(), weakref.ref(F)
    del F
    simulate(h, problem.values, x, 0)
    gc.collect()
    with no_set_up():
        assert simulate(h, problem.values, x, 1) == 0
    problem.assert_solved(x, problem.rhs())
    assert alive() is not None
    del h
    assert alive() is None


def test_threads_have_a_handle_each():
    def run(problem, h):
        x = problem.rhs()
        return simulate(h, problem.values, x, 50), x

    problems = [make_problem("tree", batch=8, seed=seed) for seed in range(4)]
    handles = [bs.factor(problem.matrix).native() for problem in problems]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(run, problems, handles))
    for (refused, x), problem, h in zip(together, problems, handles, strict=True):
        assert refused == 0
        assert_same_bits(x, run(problem, h)[1])


def test_python_waits_for_a_handle_and_a_handle_does_not_wait():
    def spoil():
        while not done.is_set():
            simulate(h, other, np.zeros_like(b), 20)

    problem, other = make_problem("tree", batch=64), make_problem("tree", batch=64, seed=1).values
    F, b, done = bs.factor(problem.matrix), problem.rhs(), threading.Event()
    h, expected, x = F.native(), F.solve(b), problem.rhs()
    with F._lock:
        assert from_c(h, "solve", b, x, None) == BUSY
    assert_same_bits(x, b)
    simulate(h, other, x, 0)
    with ThreadPoolExecutor(1) as pool:
        spoiling = pool.submit(spoil)
        try:
            for _ in range(100):
                assert_same_bits(F.factor_solve(problem.values, b), expected)
        finally:
            done.set()
        spoiling.result()


CHAIN = sp.csr_array(sp.diags_array([-1.0, 3, -1], offsets=[-1, 0, 1], shape=(300, 300)))


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("pos", lambda F: F.refactor(CHAIN + 0.1 * (CHAIN @ CHAIN))),
        ("pos", lambda F: F.refactor(sp.eye_array(300, format="csr"))),
        ("pos", lambda F: F.refactor(sp.coo_array(CHAIN.tocsc()))),
        ("auto", lambda F: F.refactor(-CHAIN)),
        ("gen", lambda F: F.refactor(CHAIN, replan=True)),
    ],
    ids=["plan", "part", "order", "kind", "pivots"],
)
def test_a_handle_is_stale_after_a_change_of(kind, change):
    F, x = bs.factor(CHAIN, assume_a=kind), np.ones(300)
    h = F.native()
    F.refactor(2 * CHAIN).solve(np.ones((300, 5)))
    assert from_c(h, "factor_solve", CHAIN.data, x, x, None, None) == 0
    before, expected = x.copy(), change(F).solve(x)
    assert from_c(h, "factor_solve", CHAIN.data, x, x, None, None) == STALE
    assert_same_bits(x, before)
    assert from_c(F.native(), "solve", x, x, None) == 0
    assert_same_bits(x, expected)


def test_an_interrupted_factorization_is_not_solved_with(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    F, x = bs.factor(S), np.zeros(2)
    h = F.native()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Cholesky, "run", interrupt)
        F.refactor(S)
    assert from_c(h, "solve", B, x, None) == STALE
    F.refactor(S)
    assert from_c(h, "solve", B, x, None) == 0


def test_python_learns_what_a_handle_has_factored():
    F = bs.factor(S, assume_a="pos")
    h = F.native()
    assert h.refactor(-S) == 1
    for factor in F, pickle.loads(pickle.dumps(F)):
        with pytest.raises(bs.NotPositiveDefiniteError, match="native handle"):
            factor.solve(B)
    assert h.refactor(S * np.nan) == 1
    with pytest.raises((bs.NonFiniteError, bs.NotPositiveDefiniteError)):
        F.logdet()
    with pytest.raises(bs.NotPositiveDefiniteError):
        F.refactor(-S)
    assert h.refactor(S) == 0
    assert F.solve(B) == pytest.approx(X)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"values": np.ones((2, 3))}, ValueError, "values does not have"),
        ({"b": np.ones(3)}, ValueError, "b does not have"),
        ({"x": np.ones(1)}, ValueError, "x does not have"),
        ({"where": np.ones(2, bool)}, ValueError, "where does not have"),
        ({"shift": np.ones(1)}, ValueError, "shift does not have"),
        ({"values": None}, TypingError, "values must be a C-contiguous 2-d array of float64"),
        ({"values": S.T}, TypingError, "values must be a C-contiguous"),
        ({"b": np.ones((2, 1))}, TypingError, "b must be a C-contiguous 1-d"),
        ({"x": np.ones(2, np.float32)}, TypingError, "array of float64"),
        ({"x": np.frombuffer(B.tobytes())}, TypingError, "x is read-only"),
        ({"where": np.ones(1)}, TypingError, "array of bool"),
    ],
)
def test_numba_refuses_the_wrong_shape_or_type(wrong, error, message):
    x = np.zeros(2)
    with pytest.raises(error, match=message):
        bs.factor(S).native().factor_solve(**{"values": S, "b": B, "x": x} | wrong)
    assert not x.any()


def test_arrays_that_are_missing_or_overlap_are_refused():
    h, memory = bs.factor(S).native(), np.r_[S.ravel(), B]
    with pytest.raises(ValueError, match="x shares memory"):
        h.factor_solve(memory[:4].reshape(2, 2), B, memory[2:4])
    assert from_c(h, "solve", memory[4:], memory[3:], None) == INVALID
    assert from_c(h, "solve", B, None, None) == from_c(h, "refactor", None, None, None) == INVALID
    assert from_c(h, "solve", B, memory, None, flags=16) == INVALID
    assert_same_bits(memory, np.r_[S.ravel(), B])


def test_a_shift_that_needs_other_pivots_must_come_from_python_first():
    A = sp.csr_array(CHAIN[np.roll(np.arange(300), 7)])
    F, x = bs.factor(A, assume_a="gen"), np.ones(300)
    with pytest.raises(ValueError, match="refactor with one before native"):
        F.native().factor_solve(A.data, x, x, shift=0.1)
    assert F.refactor(A, shift=0.1).native().factor_solve(A.data, x, x, shift=0.2) == 0
    assert_solves(A + 0.2 * sp.eye_array(300), x, np.ones(300))


@pytest.mark.parametrize("shape", [(0, 0), (0, 2, 2), (3, 0, 0)])
@pytest.mark.parametrize("kind", MAKERS)
def test_nothing_to_solve(kind, shape):
    A, x = np.empty(shape), np.empty(shape[:-1])
    assert from_c(bs.factor(A, assume_a=kind).native(), "factor_solve", A, x, x, None, None) == 0


def test_there_is_no_handle_on_a_gpu_and_no_copy_of_one():
    with open_target("executor") as gpu, pytest.raises(ValueError, match="capture a graph"):
        bs.factor(S, device=gpu.device).native()
    with pytest.raises(TypeError, match="copy its factor"):
        pickle.dumps(bs.factor(S).native())


def test_the_header_declares_the_struct_and_the_constants_that_there_are():
    declared = re.findall(r"BLOCKSOLVE_(\w+)(?: =)? (-?\d+)", HEADER)
    ours = vars(handle) | dict(bs.Failure.__members__) | {"HANDLE_VERSION": handle.VERSION}
    assert len(declared) == 8 + len(bs.Failure)
    assert all(ours[name] == int(value) for name, value in declared)
    members = re.findall(r"^    (?:const )?int\d+_t \(?\*?(\w+)[;)]", HEADER, re.M)
    assert tuple(members) == handle.Header._fields[:-3]
