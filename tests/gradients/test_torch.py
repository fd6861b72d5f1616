"""`blocksolve.torch.solve` against dense solves and finite differences."""

import gc
import importlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.linalg import LinAlgWarning

import blocksolve as bs
from blocksolve.direct.factor import Factor
from blocksolve.gradients import solver
from tests.cuda_host.tools import require_module
from tests.environment import THOROUGH
from tests.gradients.cases import CASES, assert_documented, make_case, needs_a_matching
from tests.problems import B, S, X

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
close = partial(np.testing.assert_allclose, rtol=1e-11, atol=1e-13, equal_nan=False)


@pytest.fixture(scope="module", autouse=True)
def _import():
    """Not while tests are collected, which every process of a run does."""
    global torch, solve
    torch = require_module("torch", "torch")
    solve = importlib.import_module("blocksolve.torch").solve


def leaves(*arrays):
    return [torch.tensor(array, requires_grad=True) for array in arrays]


def both(case, **options):
    ours = partial(solve, case.plan, assume_a=case.kind, **options)
    return ours, partial(case.dense_solve, library=torch)


def gradients(function, *arrays):
    x = function(*(inputs := leaves(*arrays)))
    return x.detach(), *torch.autograd.grad(x.sin().sum(), inputs)


def assert_same(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        close(a.detach(), b.detach())


def count_factors():
    gc.collect()
    return sum(type(thing) is Factor for thing in gc.get_objects())


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("batch", "columns"), [(None, None), (3, None), (None, 2), (3, 2)])
def test_both_modes_and_second_derivatives_match_a_dense_solve(name, batch, columns, rng):
    case = make_case(name, batch, columns)
    inputs = torch.tensor(case.values), torch.tensor(case.b)
    tangents = tuple(torch.tensor(rng.standard_normal(each.shape)) for each in inputs)

    def derivatives(f):
        gradient = torch.func.grad(lambda *given: f(*given).sin().sum(), (0, 1))
        along = lambda *given: torch.func.jvp(f, given, tangents)[1].sin().sum()  # noqa: E731
        yield from gradients(f, case.values, case.b)
        yield from torch.func.jvp(f, inputs, tangents)
        yield from torch.func.jvp(gradient, inputs, tangents)[1]
        yield from torch.func.vjp(gradient, *inputs)[1](tangents)
        yield from torch.func.grad(along, (0, 1))(*inputs)

    assert_same(*map(derivatives, both(case)))


@pytest.mark.parametrize("name", ["pos-ignored-duplicates", "sym-ignored", "gen"])
def test_derivatives_match_finite_differences(name):
    case = make_case(name, 2, 2)
    ours, inputs = both(case)[0], leaves(case.values, case.b)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        assert torch.autograd.gradcheck(ours, inputs, fast_mode=True, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(ours, inputs, fast_mode=True, check_fwd_over_rev=True)


@pytest.mark.parametrize("outer", ["jacfwd", "jacrev"])
@pytest.mark.parametrize("inner", ["jacfwd", "jacrev"])
def test_every_way_to_a_hessian_gives_the_same(outer, inner):
    case = make_case("gen")
    values, b = torch.tensor(case.values), torch.tensor(case.b)
    outer, inner = getattr(torch.func, outer), getattr(torch.func, inner)
    ours, dense = both(case)
    expected = torch.func.jacrev(torch.func.jacrev(lambda v: dense(v, b).sin().sum()))(values)
    close(outer(inner(lambda v: ours(v, b).sin().sum()))(values), expected)
    # A map inside the derivatives, and not around them.
    close(outer(inner(lambda v: torch.vmap(ours)(v[None], b[None]).sin().sum()))(values), expected)


def test_a_step_along_the_gradient_leaves_a_symmetric_matrix():
    rows, columns = [0, 1, 2, 0, 1, 2], [0, 1, 2, 1, 0, 0]  # the last has no mirror
    A = sp.coo_array(([4.0, 5.0, 6.0, 1.0, 1.0, 0.0], (rows, columns)))
    _, gradient, _ = gradients(partial(solve, bs.analyze(A)), A.data, np.array([1.0, 2.0, 3.0]))
    assert gradient[3] == gradient[4] != 0 == gradient[5]


def test_an_ignored_value_may_be_nan_and_its_gradient_is_zero():
    case = make_case("sym-ignored")
    expected = gradients(both(case)[1], case.values, case.b)
    case.values[np.triu_indices(6, 1)] = np.nan
    assert_same(gradients(both(case)[0], case.values, case.b), expected)


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0), (1, 1)])
def test_vmap_maps_either_argument_and_nests_with_a_batch(axes):
    case = make_case("gen", 3, 3)
    inputs = [
        np.stack([array, 1.5 * array], axis) if axis is not None else array
        for array, axis in zip((case.values, case.b), axes, strict=True)
    ]
    assert_same(*(gradients(torch.vmap(f, axes), *inputs) for f in both(case)))
    tensors = [torch.tensor(array) for array in inputs]
    ours, dense = (torch.func.grad(lambda *a, f=f: f(*a).sin().sum()) for f in both(case))
    close(torch.vmap(ours, axes)(*tensors), torch.vmap(dense, axes)(*tensors))


def simulate(f, values, x, steps=100):
    for step in range(steps):
        x = x + 0.05 * f(values * (1 + 0.01 * step + x.square().mean()), x.cos())
    return x


def test_an_unrolled_simulation_keeps_each_steps_factor_until_its_graph_is_freed(monkeypatch):
    case = make_case("pos-lower", 2)
    ours, dense = both(case)
    bs.cache_clear()
    before, inputs = count_factors(), leaves(case.values, case.b)
    loss = simulate(ours, *inputs).sin().sum()
    assert count_factors() == before + 100
    for name in "refactor", "factor_solve":
        monkeypatch.delattr(Factor, name)
    loss.backward()
    assert count_factors() == before + solver.MOST_IDLE  # while `loss` still lives
    expected = gradients(partial(simulate, dense), case.values, case.b)[1:]
    assert_same([each.grad for each in inputs], expected)


def test_a_graph_whose_saved_tensors_are_copied_or_dropped_factors_again():
    case = make_case("gen")
    ours, dense = (partial(simulate, f, steps=3) for f in both(case))
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        found = gradients(ours, case.values, case.b)
    assert_same(found, gradients(dense, case.values, case.b))
    checkpointed = partial(torch.utils.checkpoint.checkpoint, ours, use_reentrant=False)
    assert_same(gradients(checkpointed, case.values, case.b), found)


def test_threads_share_a_plan():
    cases = [make_case("pos", 2, seed=seed) for seed in range(4)]

    def run(case, which=0):
        return gradients(partial(simulate, both(case)[which], steps=10), case.values, case.b)

    with ThreadPoolExecutor(4) as pool:
        for case, found in zip(cases, pool.map(run, cases), strict=True):
            assert_same(found, run(case, 1))


@pytest.mark.parametrize("backend", ["aot_eager", *["inductor"] * THOROUGH])
def test_compile_makes_one_graph_that_follows_its_plans_and_never_raises(backend):
    first, second = make_case("pos", 3), make_case("gen-duplicates", 3)
    fixed = torch.tensor(second.values)

    def step(plan, kind, values, b):
        x = solve(second.plan, fixed, b, assume_a="gen")
        return solve(plan, values, solve(plan, 2 * values, x, assume_a=kind), assume_a=kind)

    compiled = torch.compile(step, fullgraph=True, backend=backend)
    for case in first, make_case("pos", 3, order=[5, 0, 3, 1, 4, 2]), second, first:
        functions = (partial(f, case.plan, case.kind) for f in (compiled, step))
        assert_same(*(gradients(f, case.values, case.b) for f in functions))
    first.values[1] *= -1
    x = compiled(first.plan, "pos", *leaves(first.values, first.b))
    assert x.isnan().all(dim=1).tolist() == [False, True, False]


@pytest.mark.parametrize("fault", ["indefinite", "nan", "nan in b"])
def test_a_failed_world_is_nan_and_has_no_gradient_unless_it_is_used(fault):
    case = make_case("pos", 3, 2)
    ours, dense = both(case, errors="status")
    expected = gradients(lambda *a: dense(*a)[::2], case.values, case.b)
    (case.b if fault == "nan in b" else case.values)[1] *= -1 if fault == "indefinite" else np.nan
    assert_same(gradients(lambda *a: ours(*a)[::2], case.values, case.b), expected)
    x = ours(*(inputs := leaves(case.values, case.b)))
    (gradient,) = torch.autograd.grad(x.sum(), inputs[0])
    for result in x.flatten(1), gradient:
        assert result.isnan().all(dim=1).tolist() == [False, True, False]


def test_by_default_a_failure_raises_or_warns_and_leaves_no_trace():
    case = make_case("pos", 3)
    values, b = leaves(case.values, case.b)
    before = solve(case.plan, values, b)
    with pytest.raises(bs.NotPositiveDefiniteError, match="world 1"):
        solve(case.plan, values * torch.tensor([[1], [-1], [1]]), b)
    assert torch.equal(solve(case.plan, values, b), before)
    nearly_singular = np.array([[1, 1], [1, 1 + 3e-15]])
    with pytest.warns(LinAlgWarning):
        solve(bs.analyze(nearly_singular), *leaves(nearly_singular, [1.0, 0.0]))


def test_a_factor_lends_its_pivots_and_no_call_changes_anothers():
    A = needs_a_matching()
    F, b = bs.factor(A), np.cos(np.arange(2 * A.shape[0])).reshape(2, -1)
    values, solved = np.stack([1.1 * A.data, A.data + 0.1]), F.solve(b[0])
    places = tuple(torch.tensor(index) for index in A.tocoo().coords)

    def dense(v, b):
        return torch.linalg.solve(v.new_zeros(A.shape).index_put(places, v), b)

    expected = gradients(torch.vmap(dense), values, b)
    assert_same(gradients(partial(solve, F, errors="status"), values, b), expected)
    assert_same(gradients(partial(solve, F.plan, assume_a="gen"), values, b), expected)
    assert solve(F.plan, *leaves(values, b), assume_a="gen", errors="status").isnan().all()
    assert np.array_equal(F.solve(b[0]), solved)
    with pytest.raises(TypeError, match="planned in float64"):
        solve(F, *leaves(values.astype(np.float32), b))
    with pytest.raises(ValueError, match="the factor has assume_a='gen'"):
        solve(F, *leaves(values, b), assume_a="sym")


def test_on_a_gpu_a_loan_serves_the_backward_pass_on_the_callers_stream(cuda_target):
    """What the operator calls, since the stand-in for CuPy cannot make a CUDA tensor."""
    case = make_case("gen", 3, 2)
    A, own = case.matrix(case.values), solver.find_solver(case.plan, "gen")
    values, b, x, adjoint = map(cuda_target.put, [case.values, case.b, 0 * case.b, 0 * case.b])
    cuda_target.xp.cuda.get_current_stream().synchronize()
    stream = cuda_target.xp.cuda.Stream(non_blocking=True)
    loan = own.solve((values, b, x), stream.ptr, raises=True)
    assert own.solve((values, b, x), stream.ptr) is not loan
    assert own.solve((values, b, adjoint), stream.ptr, transpose=True, loan=loan) is loan
    assert not (cuda_target.machine and adjoint.get().any())  # nothing has waited for it
    stream.synchronize()
    close(A @ x.get(), case.b)
    close(A.mT @ adjoint.get(), case.b)


def test_x_has_the_type_of_the_values_and_any_strides_or_sizes_will_do():
    case = make_case("pos", 3, 2)
    values, b = torch.tensor(case.values.T.copy()).T, torch.tensor(case.b.mT.copy()).mT
    x = solve(case.plan, values.float(), b)
    assert x.dtype == torch.float32
    close(x, case.dense_solve(case.values, case.b), rtol=0, atol=1e-6)
    for arrays in (case.values[:0], case.b[:0]), (case.values, case.b[..., :0]):
        x, *found = gradients(both(case)[0], *arrays)
        assert [each.shape for each in found] == [each.shape for each in arrays]
        assert not found[0].any()


def test_the_reference_has_the_signature():
    assert_documented(solve)


def test_bad_arguments_are_named():
    case = make_case("pos", 3)
    values, b = leaves(case.values, case.b)
    for arguments, error, message in [
        ((np.eye(6), values, b), TypeError, "what blocksolve.analyze returns"),
        ((bs.analyze(sp.eye_array(6).tolil()), values, b), TypeError, "no stored order"),
        ((case.plan, case.values, b), TypeError, "values must be a dense tensor"),
        ((case.plan, values, 1j * b), TypeError, "b must be a dense tensor of real"),
        ((case.plan, values.half(), b), TypeError, "float32 or float64, not float16"),
        ((case.plan, values[:, 1:], b), ValueError, r"values must have shape \(18,\)"),
        ((case.plan, values, b[0]), ValueError, r"b must have shape \(3, 6\)"),
        ((case.plan, values, b.to("meta")), ValueError, "b is on meta"),
    ]:
        with pytest.raises(error, match=message):
            solve(*arguments)
    for option in "assume_a", "errors":
        with pytest.raises(ValueError, match=f"{option} must be"):
            solve(case.plan, values, b, **{option: "auto"})


def test_a_plain_call_refuses_to_lose_a_derivative():
    A, b = leaves(np.eye(2), np.ones(2))
    F, dual = bs.factor(A.detach()), torch.autograd.forward_ad
    with dual.dual_level():
        for call in (
            lambda: bs.factor(A),
            lambda: F.solve(b),
            lambda: F.solve(b.detach(), out=b),
            lambda: bs.cg(np.eye(2), b),
            lambda: F.solve(dual.make_dual(b.detach(), b.detach())),
        ):
            with pytest.raises(TypeError, match=r"requires a gradient.*blocksolve\.torch"):
                call()


def transform(name, function, example):
    if name == "trace":
        return torch.jit.trace(function, example)
    if name == "make_fx":
        return importlib.import_module("torch.fx.experimental.proxy_tensor").make_fx(function)(
            example
        )
    if name == "compile":
        return torch.compile(function, backend="eager")
    if name == "vmap":
        return lambda b: torch.vmap(function)(b[None])[0]
    return torch.func.functionalize(function)


@pytest.mark.parametrize("name", ["trace", "make_fx", "compile", "vmap", "functionalize"])
def test_a_plain_call_refuses_a_transform_that_would_miss_it(name):
    F, b = bs.factor(S), torch.tensor(B)
    with pytest.raises(TypeError, match=r"traced or transformed.*blocksolve\.torch"):
        transform(name, lambda b: torch.as_tensor(F.solve(b)), b)(b)


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize("name", ["trace", "make_fx", "compile", "vmap"])
def test_the_operator_is_not_refused_there(name, monkeypatch):
    """On a GPU it hands over its tensors, which must then pass for plain ones."""
    plan, values, run = bs.analyze(sp.csr_array(S)), torch.tensor(S.ravel()), solver.Solver.solve

    def with_tensors(own, arrays, *rest, **options):
        return run(own, [torch.from_numpy(array) for array in arrays], *rest, **options)

    monkeypatch.setattr(solver.Solver, "solve", with_tensors)
    function = transform(name, lambda b: solve(plan, values, b), torch.ones(2, dtype=torch.float64))
    close(function(torch.tensor(B)), X)


def test_a_plain_call_runs_where_the_compiler_is_disabled():
    plain = torch.compiler.disable(bs.factor(S).solve)
    function = transform("compile", lambda b: torch.as_tensor(plain(2 * b)), None)
    close(function(torch.tensor(B)), 2 * X)


def test_a_tensor_with_the_zero_bit_is_read_as_zeros_and_cannot_be_written():
    F, zeros = bs.factor(S), torch._efficientzerotensor(2, dtype=torch.float64)
    F.solve(torch.tensor(B))  # it leaves other numbers in freed memory
    assert F.solve(zeros).tolist() == [0, 0]
    with pytest.raises(ValueError, match="zero bit"):
        F.solve(B, out=zeros)
