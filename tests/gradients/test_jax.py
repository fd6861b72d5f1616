"""`blocksolve.jax.solve` against dense solves and finite differences."""

import gc
import importlib
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from blocksolve.gradients import xla
from blocksolve.gradients.solver import find_solver
from tests.cuda_host.standin.foreign import ForeignTensor
from tests.cuda_host.tools import require_module
from tests.environment import THOROUGH
from tests.gradients.cases import CASES, assert_documented, make_case, needs_a_matching

close = partial(np.testing.assert_allclose, rtol=1e-11, atol=1e-13, equal_nan=False)
SHAPES = [(None, None), (3, 2), (3, None), (None, 2)]  # the batch and the columns


@pytest.fixture(scope="module", autouse=True)
def _import():
    """Not while tests are collected, which every process of a run does."""
    global jax, jnp, solve
    jax = require_module("jax", "jax")
    jnp, solve = jax.numpy, importlib.import_module("blocksolve.jax").solve
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


def compiled(function, *arrays):
    """XLA's optimizer would take most of these tests' time."""
    options = {"xla_backend_optimization_level": 0}
    return jax.jit(function, compiler_options=options)(*arrays)


def both(case):
    return partial(solve, case.plan, assume_a=case.kind), partial(case.dense_solve, library=jnp)


def gradients(function, *arrays):
    x, pull_back = jax.vjp(function, *arrays)
    return x, *pull_back(jnp.cos(x))


def assert_same(derive, functions, *arrays):
    found, expected = (jax.tree.leaves(compiled(partial(derive, f), *arrays)) for f in functions)
    for a, b in zip(found, expected, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        close(a, b)


@pytest.mark.parametrize(
    ("name", "batch", "columns"),
    [
        (name, *shape)
        for k, name in enumerate(CASES)
        for shape in (SHAPES if THOROUGH else [SHAPES[k % 4]])
    ],
)
def test_both_modes_and_second_derivatives_match_a_dense_solve(name, batch, columns, rng):
    case = make_case(name, batch, columns)
    tangents = tuple(rng.standard_normal(each.shape) for each in (case.values, case.b))

    def derivatives(f, *inputs):
        return jax.jvp(partial(gradients, f), inputs, tangents)

    assert_same(derivatives, both(case), case.values, case.b)


@pytest.mark.parametrize("name", ["pos-ignored-duplicates", "sym-duplicates", "gen"])
def test_a_gradient_matches_finite_differences(name, rng):
    case = make_case(name, 3, 2)
    (ours, _), step = both(case), 1e-5
    along = case.direction(rng), rng.standard_normal(case.b.shape)
    ahead, behind = (
        np.sin(ours(case.values + h * along[0], case.b + h * along[1])).sum() for h in (step, -step)
    )
    found = compiled(partial(gradients, ours), case.values, case.b)[1:]
    close(sum(map(np.vdot, found, along)), (ahead - behind) / (2 * step), rtol=1e-7)


def test_every_way_to_a_hessian_gives_the_same():
    case, ways = make_case("gen"), (jax.jacfwd, jax.jacrev)
    ours, dense = (lambda v, f=f: jnp.sin(f(v, case.b)).sum() for f in both(case))
    expected = compiled(jax.hessian(dense), case.values)
    for found in compiled(lambda v: [a(b(ours))(v) for a in ways for b in ways], case.values):
        close(found, expected)


@pytest.mark.parametrize("axes", [(1, 1), (0, None), (None, 0)])
def test_vmap_makes_one_call_and_nests_with_a_batch(axes):
    case = make_case("gen", 3, 3)
    inputs = [
        np.stack([array, 1.5 * array], axis) if axis is not None else array
        for array, axis in zip((case.values, case.b), axes, strict=True)
    ]
    assert_same(lambda f, *a: jax.vmap(partial(gradients, f), axes)(*a), both(case), *inputs)
    program = jax.jit(jax.vmap(both(case)[0], axes)).lower(*inputs).as_text()
    assert (program.count("custom_call"), program.count("while")) == (1, 0)


def simulate(f, values, x, steps=100):
    def step(x, time):
        return x + 0.05 * f(values * (1 + time + jnp.mean(x**2)), jnp.cos(x)), None

    return jax.lax.scan(step, x, 0.01 * np.arange(steps))[0]


def test_a_scan_has_the_right_gradient_and_runs_no_python():
    case = make_case("gen-duplicates", 3)
    functions = [partial(simulate, f) for f in both(case)]
    assert_same(gradients, functions, case.values, case.b)
    program = jax.jit(partial(gradients, functions[0])).lower(case.values, case.b).as_text()
    assert "callback" not in program


def test_a_compiled_function_outlives_its_plan_and_threads_share_it():
    case = make_case("pos", 3)
    ours, dense = (
        jax.jit(partial(simulate, f)).lower(case.values, case.b).compile() for f in both(case)
    )
    inputs = [(scale * case.values, case.b) for scale in np.linspace(1, 2, 16)]
    del case
    bs.cache_clear()
    jax.clear_caches()
    gc.collect()
    with ThreadPoolExecutor(4) as pool:
        for pair, x in zip(inputs, pool.map(lambda a: np.array(ours(*a)), inputs), strict=True):
            close(x, dense(*pair))


def test_a_factor_is_freed_after_its_programs_but_not_while_one_runs():
    def forget():
        jax.clear_caches()
        gc.collect()
        bs.cache_clear()

    case, rest = make_case("pos", 3), np.zeros(1000)  # XLA would not leave a small program running
    x = compiled(
        lambda v, b, rest: simulate(both(case)[0], v, b, 200_000) + rest.sum(),
        *(case.values, case.b, rest),
    )
    forget()
    assert np.isfinite(x).all()
    forget()
    assert not xla._jobs


def test_a_program_whose_factor_is_absent_gets_an_error():
    case = make_case("pos")
    solve(case.plan, case.values, case.b)
    call = jax.ffi.ffi_call("blocksolve", jax.ShapeDtypeStruct((1, 6), float))
    with pytest.raises(Exception, match="compile it in the process that runs it"):
        np.array(call(case.values, case.b[None], key=5, transpose=0))


@pytest.mark.parametrize("keeps", [False, True])
def test_no_result_depends_on_an_earlier_call(keeps, monkeypatch):
    monkeypatch.setattr(xla, "FLOPS_PER_KEPT_VALUE", 0 if keeps else 10**9)
    case, b = make_case("gen", 3, 2), np.ones((3, 6, 2))
    plan = bs.analyze(case.matrix(case.values[0]), ordering=np.roll(np.arange(6), keeps))
    first = case.matrix(case.values)
    nudged, failing = first.copy(), first * np.nan
    nudged[-1, -1, -1] += 1
    sequence = [0 * first, first, first, nudged, failing, failing, first]
    found = [np.array(solve(plan, A, b, assume_a="gen")) for A in sequence]
    for A, x in zip(sequence, found, strict=True):
        assert np.isnan(x).all() if A is failing or not A.any() else np.allclose(A @ x, b)
    assert np.array_equal(found[1], found[2])
    assert np.array_equal(found[1], found[-1])


def test_shard_map_sums_the_gradient_of_what_its_devices_share():
    case, P = make_case("pos"), jax.sharding.PartitionSpec
    mesh = jax.sharding.Mesh(jax.devices(), ("worlds",))
    mapped = [
        jax.shard_map(f, mesh=mesh, in_specs=(P(), P("worlds")), out_specs=P("worlds"))
        for f in both(case)
    ]
    assert_same(gradients, mapped, case.values, case.b)
    assert "psum" in str(jax.make_jaxpr(partial(gradients, mapped[0]))(case.values, case.b))


def test_on_a_gpu_the_kernels_go_on_xlas_stream(cuda_target):
    """JAX has no GPU here, so the test stands in for it."""
    case, module = make_case("gen", 3, 2), sys.modules["blocksolve.jax"]
    traced = jax.jit(both(case)[0]).trace(case.values, case.b)
    assert "gpu_callback" in traced.lower(lowering_platforms=("cuda",)).as_text()
    arrays = [cuda_target.put(array) for array in (0 * case.b, case.values, case.b)]
    cuda_target.xp.cuda.get_current_stream().synchronize()
    stream = cuda_target.xp.cuda.Stream(non_blocking=True)
    for transpose, A in enumerate([case.matrix(case.values), case.matrix(case.values).mT]):
        buffers = (
            map(partial(ForeignTensor, stream=stream), arrays) if cuda_target.machine else arrays
        )
        execution = SimpleNamespace(stream=stream.ptr)
        module._launch(find_solver(case.plan, "gen"), transpose, execution, *buffers)
        assert not (cuda_target.machine and np.allclose(A @ arrays[0].get(), case.b))  # no wait
        stream.synchronize()
        close(A @ arrays[0].get(), case.b)


@pytest.mark.parametrize("fault", ["indefinite", "nan", "nan in b"])
def test_a_failed_world_is_nan_and_has_no_gradient_unless_it_is_used(fault):
    case = make_case("pos", 3, 2)
    ours, dense = both(case)
    used = np.array([1.0, 0.0, 1.0])[:, None, None] * np.ones_like(case.b)
    expected = jax.vjp(dense, case.values, case.b)[1](used)
    (case.b if fault == "nan in b" else case.values)[1] *= -1 if fault == "indefinite" else np.nan
    x, pull_back = jax.vjp(ours, case.values, case.b)
    for pair in zip(pull_back(used), expected, strict=True):
        close(*pair)
    for result in x, *pull_back(np.ones_like(case.b)):
        assert np.isnan(result).reshape(3, -1).all(axis=1).tolist() == [False, True, False]


def test_a_factor_lends_its_pivots():
    A = needs_a_matching()
    F, b = bs.factor(A), np.cos(np.arange(2 * A.shape[0])).reshape(2, -1)
    values = np.stack([1.1 * A.data, A.data + 0.1])

    def dense(v, b):
        return jnp.linalg.solve(jnp.zeros(A.shape).at[A.tocoo().coords].set(v), b)

    assert_same(gradients, [partial(solve, F), jax.vmap(dense)], values, b)
    assert np.isnan(solve(F.plan, values, b, assume_a="gen")).all()


def test_x_has_the_type_of_the_values_and_any_size_will_do():
    case = make_case("pos", 3, 2)
    x = solve(case.plan, case.values.astype(np.float32), case.b)
    assert x.dtype == np.float32
    close(x, case.dense_solve(case.values, case.b), rtol=0, atol=1e-6)
    with jax.disable_jit():
        close(solve(bs.analyze(np.eye(2)), [[2, 0], [0, 4]], [2, 2]), [1, 0.5])
    for arrays in (case.values[:0], case.b[:0]), (case.values, case.b[..., :0]):
        x, *found = compiled(partial(gradients, both(case)[0]), *arrays)
        assert [each.shape for each in found] == [each.shape for each in arrays]
        assert not found[0].any()


def test_the_reference_has_the_signature():
    assert_documented(solve)


def test_bad_arguments_are_named():
    case = make_case("pos", 3)
    for arguments, error, message in [
        ((np.eye(6), case.values, case.b), TypeError, "what blocksolve.analyze returns"),
        ((case.plan, case.values, 1j * case.b), TypeError, "must be real"),
        ((case.plan, case.values.astype(np.float16), case.b), TypeError, "not float16"),
        ((case.plan, case.values[:, 1:], case.b), ValueError, r"values must have shape \(18,\)"),
        ((case.plan, case.values, case.b[0]), ValueError, r"b must have shape \(3, 6\)"),
    ]:
        with pytest.raises(error, match=message):
            solve(*arguments)
    with pytest.raises(TypeError, match=r"traced by JAX.*blocksolve\.jax"):
        jax.grad(lambda b: bs.solve(np.eye(2), b).sum())(np.ones(2))


@pytest.mark.parametrize("form", ["csr", "coo"])
def test_values_of_a_matrix_that_was_sorted_since_are_refused(form):
    A = sp.csr_array(([1.0, 4, 3], [1, 0, 1], [0, 2, 3])).asformat(form)
    plan = bs.analyze(A)
    close(solve(plan, A.data, np.array([5.0, 3]), assume_a="gen"), [1, 1])
    A.sum_duplicates()
    with pytest.raises(ValueError, match="sum_duplicates"):
        solve(plan, A.data.copy(), np.ones(2), assume_a="gen")
