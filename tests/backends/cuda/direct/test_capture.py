"""Steps on the caller's streams, and in the caller's graphs."""

import importlib.util

import numpy as np
import pytest

import blocksolve as bs
from tests import patterns
from tests.backends.cuda.checking import capture
from tests.cuda_host import ForeignTensor, real_gpu_present, stand_in
from tests.oracles import assert_same_bits
from tests.problems import SMALL_FAMILIES, make_problem
from tests.targets import fetch


@pytest.mark.parametrize("name", SMALL_FAMILIES)
@pytest.mark.parametrize("fused", [True, False])
def test_a_new_factor_can_be_captured_with_no_warm_up(cuda_target, name, fused):
    old, new = (make_problem(name, batch=3, seed=seed) for seed in (0, 1))
    F, b = cuda_target.factor(old.matrix, errors="status"), new.rhs(2)
    values, x = cuda_target.put(old.values), cuda_target.blank(b.shape, b.dtype)
    if fused:
        graph = capture(cuda_target.xp, lambda: F.factor_solve(values, x, out=x))
    else:
        graph = capture(cuda_target.xp, lambda: F.refactor(values).solve(x, out=x))

    broken = new.values.copy()
    broken[1, new.slot(4, 4)] = np.nan
    for contents, status in (broken, [0, 5, 0]), (new.values, [0, 0, 0]):
        cuda_target.overwrite(values, contents)
        cuda_target.overwrite(x, b)
        graph.launch()
        assert fetch(F.status).tolist() == status
    new.assert_solved(fetch(x), b)


def test_what_needs_the_host_is_refused_and_spoils_nothing(cuda_target):
    problem = make_problem(patterns.chain(9))
    other, b = make_problem(patterns.arrow(9)).matrix.to("cuda"), problem.rhs()
    A = problem.matrix.to("cuda")
    raising, quiet = bs.factor(A), bs.factor(A, errors="status")
    x = cuda_target.put(b)

    def step():
        with pytest.raises(ValueError, match=r"capture.*errors='status'"):
            raising.refactor(A.data)
        with pytest.raises(ValueError, match="change the pattern"):
            quiet.refactor(other)
        quiet.solve(x, out=x)

    capture(cuda_target.xp, step).launch()
    problem.assert_solved(fetch(x), b)
    problem.assert_solved(raising.solve(b), b)


@pytest.mark.parametrize("name", SMALL_FAMILIES)
def test_two_streams_with_two_factors_of_one_plan(cuda_target, name):
    problems = [make_problem(name, batch=5, seed=seed) for seed in (0, 1)]
    plan, b = bs.analyze(problems[0].matrix), problems[0].rhs()
    streams = [cuda_target.xp.cuda.Stream(non_blocking=True) for _ in problems]
    steps = []
    for problem, stream in zip(problems, streams, strict=True):
        with bs.stream(stream):
            values = cuda_target.put(problem.values)
            steps.append((plan.factor(values, errors="status"), values, cuda_target.put(b)))
    for phase in (lambda F, values, x: F.refactor(values)), (lambda F, _, x: F.solve(x, out=x)):
        for stream, arguments in zip(streams, steps, strict=True):
            with bs.stream(stream):
                phase(*arguments)
    for problem, stream, (_, _, x) in reversed([*zip(problems, streams, steps, strict=True)]):
        with bs.stream(stream):
            problem.assert_solved(fetch(x), b)


def test_a_step_on_another_librarys_tensors_is_captured(machine):
    import cupy

    problem = make_problem("tree", "float32", batch=3)
    b = problem.rhs()
    arrays = [cupy.asarray(array) for array in (problem.values, b, np.zeros_like(b))]
    values, force, out = map(ForeignTensor, arrays)
    F = bs.analyze(problem.matrix).factor(values, errors="status")
    graph = capture(cupy, lambda: F.factor_solve(values, force, out=out))
    assert not arrays[2].get().any()
    graph.launch()
    problem.assert_solved(arrays[2].get(), b)


@pytest.mark.gpu
def test_a_step_is_captured_inside_a_pytorch_graph():
    if not real_gpu_present():
        pytest.skip("needs a GPU")
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a PyTorch that was built for CUDA")
    old, new = (make_problem("tree", "float32", batch=70, seed=seed) for seed in (0, 1))
    b = new.rhs()
    values, force = torch.tensor(old.values, device="cuda"), torch.tensor(b, device="cuda")
    doubled, x, halved = (torch.zeros_like(force) for _ in range(3))

    def step():  # PyTorch's kernels on both sides show that ours are in order with them.
        torch.mul(force, 2, out=doubled)
        with bs.stream(torch.cuda.current_stream()):
            assert F.factor_solve(values, doubled, out=x) is x
        torch.mul(x, 0.5, out=halved)

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        with bs.stream(side):
            F = bs.analyze(old.matrix).factor(values, errors="status")
        step()
    torch.cuda.synchronize()
    warm = halved.cpu().numpy()
    old.assert_solved(warm, b)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        step()
    values.copy_(torch.tensor(new.values))
    torch.cuda.synchronize()
    assert_same_bits(halved.cpu().numpy(), warm)  # capturing ran nothing
    graph.replay()
    torch.cuda.synchronize()
    new.assert_solved(halved.cpu().numpy(), b)
    assert not F.status.get().any()


@pytest.fixture
def example(pytestconfig):
    path = pytestconfig.rootpath / "examples" / "gpu_worlds.py"
    specification = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


def test_the_example_replays_a_graph(cuda_target, example, capsys):
    example.main(["--worlds", "33", "--steps", "3"])
    assert "33 worlds took 3 steps on cuda:0" in capsys.readouterr().out
    if cuda_target.machine:
        assert cuda_target.machine.graph_launches == 2


def test_the_example_runs_with_no_gpu(example, capsys):
    with stand_in(devices=0):
        example.main(["--worlds", "33"])
    assert "on cpu" in capsys.readouterr().out
