"""A `KrylovSolver` from one solve to the next."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import blocksolve as bs
from tests import patterns
from tests.backends.cuda.checking import capture
from tests.iterative.systems import (
    FIELDS,
    assert_converged,
    assert_same_result,
    make_system,
    on_host,
    second_difference,
    solve,
    system_for,
)
from tests.oracles import assert_same_bits
from tests.problems import B, S
from tests.targets import fetch

EXACT_AND_INT8 = pytest.mark.parametrize("form", [lambda A: A, bs.quantize], ids=["exact", "int8"])


def test_the_default_method_is_cg(target):
    system = make_system()
    result = bs.KrylovSolver(system.matrix, device=target.device).solve(system.rhs())
    assert_same_result(result, solve(target, "cg", system.matrix, system.rhs()))


@EXACT_AND_INT8
def test_no_solve_leaves_a_trace_in_the_next(target, method, form):
    system = system_for(method)
    A, b = form(system.matrix.to(target.device)), system.rhs()
    M = bs.sgs(A)
    solver, fresh = bs.KrylovSolver(A, method, M=M), solve(target, method, A, b, M=M)
    for earlier in (1e9 * b[::-1], b), (np.nan * b, b), (b, np.inf * b), (system.rhs(2), None):
        solver.solve(*earlier)
        assert_same_result(solver.solve(b), fresh)


@pytest.mark.parametrize("form", [bs.CSR, lambda A: bs.BSR(A, blocksize=3)], ids=["CSR", "BSR"])
@pytest.mark.parametrize("home", ["host", "device"])
def test_the_values_of_our_own_matrices_are_live(target, form, home):
    system = make_system()
    A = form(system.scipy).to(target.device if home == "device" else "cpu")
    solver = bs.KrylovSolver(A, device=target.device)
    before = solver.solve(system.rhs()).x
    if home == "device":
        target.overwrite(A.data, 2 * fetch(A.data))
    else:
        A.data[:] *= 2
    assert_same_bits(solver.solve(system.rhs()).x, before / 2)


def test_an_updated_matrix_and_a_refactored_preconditioner_are_live(target, method):
    old, new = (system_for(method, seed=seed) for seed in (1, 2))
    Q, fresh = (bs.quantize(system.matrix, device=target.device) for system in (old, new))
    M, b = bs.sgs(Q), new.rhs()
    solver = bs.KrylovSolver(Q, method, M=M)
    solver.solve(b)
    M.refactor(Q.update(new.values))
    assert_same_result(solver.solve(b), solve(target, method, fresh, b, M=bs.sgs(fresh)))


def test_symmetry_is_checked_once_at_set_up(target, symmetric_method):
    A = bs.CSR(S.copy())
    solver = bs.KrylovSolver(A, symmetric_method, device=target.device)
    A.data[1] = 1.001
    assert_converged(solver.solve(B), np.array([[4, 1.001], [1, 3]]), B)
    with pytest.raises(bs.NotSymmetricError):
        bs.KrylovSolver(A, symmetric_method, device=target.device)


@pytest.mark.parametrize("place", ["apart", "b", "x0"])
def test_x_goes_to_out(target, method, place):
    system = system_for(method, batch=2)
    b, x0 = system.rhs(), system.rhs(seed=2)
    arrays = {"apart": target.blank(b.shape, b.dtype), "b": target.put(b), "x0": target.put(x0)}
    solver = bs.KrylovSolver(system.matrix, method, device=target.device)
    result = solver.solve(arrays["b"], arrays["x0"], out=arrays[place])
    assert result.x is arrays[place]
    assert_same_result(on_host(result), solve(target, method, system.matrix, b, x0))


@pytest.mark.parametrize(
    "out",
    [
        np.empty(3),
        np.empty(2, np.float32),
        np.empty(4)[::2],
        np.broadcast_to(np.empty(2), 2),
        [0, 0],
    ],
    ids=["shape", "type", "strided", "read-only", "list"],
)
def test_a_bad_out_is_refused(out):
    with pytest.raises((ValueError, TypeError), match="out"):
        bs.KrylovSolver(S).solve(B, out=out)


@EXACT_AND_INT8
def test_out_may_not_be_the_matrix(form):
    A = make_system().matrix
    with pytest.raises(ValueError, match="out"):
        bs.KrylovSolver(form(A)).solve(np.ones(24), out=A.data[:24])


@pytest.mark.parametrize("into_out", [False, True])
def test_a_result_owns_its_arrays_unless_it_was_given_out(target, into_out):
    system = make_system(batch=2)
    solver, b = bs.KrylovSolver(system.matrix, device=target.device), system.rhs(2)
    first = on_host(solver.solve(target.put(b), out=target.put(b) if into_out else None))
    second = solver.solve(target.put(0 * b), out=target.put(b))
    assert not second.iterations.any()
    if into_out:
        assert all(getattr(first, name) is getattr(second, name) for name in FIELDS)
    else:
        assert_same_result(first, solve(target, "cg", system.matrix, b))


@EXACT_AND_INT8
def test_the_guess_may_be_m_times_b(target, method, form):
    system = system_for(method, batch=2)
    A, b = form(system.matrix.to(target.device)), system.rhs(2)
    for M in bs.sgs(A), None:
        x0 = b if M is None else target.multiply(M, b)
        named = getattr(bs, method)(A, b, "Mb", M=M, maxiter=1)
        assert_same_result(named, solve(target, method, A, b, x0, M=M, maxiter=1))
    with pytest.raises(ValueError, match="'Mb'"):
        bs.cg(S, B, x0="b")


@pytest.mark.parametrize("make", [bs.sgs, lambda A: bs.factor(A.to_scipy().astype("float32"))])
def test_memory_is_flat_over_many_numbers_of_right_hand_sides(make):
    A = make_system().matrix
    solver = bs.KrylovSolver(A, M=make(A), maxiter=1)
    solver.solve(np.ones((24, 2)))
    tracemalloc.start()
    try:
        solver.solve(np.ones((24, 200)))
        widest, _ = tracemalloc.get_traced_memory()
        for columns in range(1, 200):
            solver.solve(np.ones((24, columns)))
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 3 * widest


def test_a_graph_keeps_its_workspace_while_others_come_and_go(cuda_target):
    A = bs.CSR(second_difference(4)).to(cuda_target.device)
    solver = bs.KrylovSolver(A, M=bs.sgs(A), maxiter=4)
    b, x = cuda_target.put(np.ones(4)), cuda_target.blank(4, np.float64)
    expected = fetch(solver.solve(b).x)
    graph = capture(cuda_target.xp, lambda: solver.solve(b, out=x))
    for columns in 33, 34, 35:
        solver.solve(np.zeros((4, columns)))
    graph.launch()
    assert_same_bits(fetch(x), expected)
    capture(cuda_target.xp, lambda: solver.solve(b, out=x))  # which may not allocate


def test_a_solver_survives_an_error_in_its_callback(target, method):
    errors = [KeyError("stop")]

    def callback(x):
        if errors:
            raise errors.pop()

    solver = bs.KrylovSolver(S, method, callback=callback, device=target.device)
    with pytest.raises(KeyError, match="stop"):
        solver.solve(B)
    assert_same_result(solver.solve(B), solve(target, method, S, B))


def test_a_callback_that_calls_its_own_solver_is_refused():
    reenters = [True]
    solver = bs.KrylovSolver(S, callback=lambda x: reenters and reenters.pop() and solver.solve(B))
    with pytest.raises(RuntimeError, match="its own callback"):
        solver.solve(B)
    assert_same_result(solver.solve(B), bs.cg(S, B))


def test_threads_take_turns_on_one_solver(method):
    system = system_for(method)
    solver = bs.KrylovSolver(system.matrix, method, M=bs.sgs(system.matrix))
    sides = [system.rhs(seed=seed) for seed in range(32)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(solver.solve, sides))
    for result, b in zip(results, sides, strict=True):
        assert_same_result(result, solver.solve(b))


@EXACT_AND_INT8
def test_a_captured_step_solves_with_the_values_of_the_moment(cuda_target, method, form):
    def step():
        if operator is not A:
            operator.update(A.data)
        M.refactor(operator)
        return solver.solve(b, out=out)

    old, new = (system_for(method, batch=2, seed=seed) for seed in (1, 2))
    limits = {"maxiter": 4, "restart": 4} if method == "gmres" else {"maxiter": 10}
    with cuda_target.xp.cuda.Stream(non_blocking=True) as stream:
        A, b = old.matrix.to(cuda_target.device), cuda_target.put(new.rhs())
        operator, out = form(A), cuda_target.blank(b.shape, b.dtype)
        M = bs.sgs(operator, errors="status")
        solver = bs.KrylovSolver(operator, method, M=M, **limits)
        step()
        stream.begin_capture()
        captured = step()
        graph = stream.end_capture()

        cuda_target.overwrite(A.data, new.values)
        graph.launch(stream)
        replayed = {name: fetch(getattr(captured, name)) for name in ("x", *FIELDS)}
        direct = on_host(step())
    assert_converged(direct, new.dense, new.rhs())
    for name, array in replayed.items():
        assert_same_bits(array, getattr(direct, name))


@pytest.mark.parametrize(
    "options",
    [{"maxiter": None}, {"callback": id}, {"history": True}, {"M": lambda r: r}],
    ids=["maxiter", "callback", "history", "M"],
)
def test_a_solve_that_the_host_steers_cannot_be_captured(cuda_target, options):
    with cuda_target.xp.cuda.Stream(non_blocking=True) as stream:
        solver = bs.KrylovSolver(S, device=cuda_target.device, **{"maxiter": 2, **options})
        b = cuda_target.put(B)
        solver.solve(b, out=b)
        stream.begin_capture()
        with pytest.raises((ValueError, RuntimeError), match=next(iter(options))):
            solver.solve(b, out=b)
        stream.end_capture()


def test_a_solve_that_stagnated_leaves_no_strikes_against_the_next(fast_target, method):
    system = system_for(method, np.float32)
    used, fresh = (
        bs.KrylovSolver(system.matrix, method, rtol=0, maxiter=1000, device=fast_target.device)
        for _ in range(2)
    )
    first = used.solve(system.rhs())
    assert first.reason == bs.Reason.STAGNATED
    assert_same_result(used.solve(system.rhs(), first.x), fresh.solve(system.rhs(), first.x))


def test_a_nan_leaves_no_trace_in_a_workspace_of_whole_vectors(fast_target, method):
    system = system_for(method, pattern=patterns.mesh(5, 5, dofs=3))
    solver = bs.KrylovSolver(system.matrix, method, device=fast_target.device)
    assert solver.solve(np.full(system.n, np.nan)).reason == bs.Reason.NONFINITE
    fresh = solve(fast_target, method, system.matrix, system.rhs())
    assert_converged(fresh, system.dense, system.rhs())
    assert_same_result(solver.solve(system.rhs()), fresh)


@pytest.mark.parametrize("form", ["csr", "coo", "bsr"])
def test_watching_a_solve_changes_no_bit(method, dtype, form):
    """Unwatched, a small solve is one native call."""
    system = system_for(method, dtype)
    A, b = system.scipy.asformat(form), system.rhs(2)
    results = (getattr(bs, method)(A, b, M=bs.jacobi(A), history=h) for h in (False, True))
    assert_same_result(*results)
