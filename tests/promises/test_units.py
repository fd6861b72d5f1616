"""Promise 6: units do not matter."""

import numpy as np
import pytest

import blocksolve as bs
from tests.oracles import assert_close
from tests.problems import make_problem
from tests.promises.jobs import make_job


@pytest.mark.parametrize("exponents", [(-200, -100), (200, 300)], ids=["small", "large"])
def test_scaling_the_inputs_of_any_step_only_scales_its_result(target, name, exponents):
    job = make_job(name, target)
    if None in job.powers:  # the inputs are added, so they have one unit
        exponents = exponents[0], exponents[0]
    inputs = [np.ldexp(array, e) for array, e in zip(job.inputs, exponents, strict=True)]
    growth = sum(e * (power or 0) for e, power in zip(exponents, job.powers, strict=True))
    summed_in = np.float32 if "int8" in name else np.float64
    assert_close(np.ldexp(job.run(target, *inputs), -growth).astype(summed_in), job.run(target))


@pytest.mark.parametrize("direction", [-1, 1])
def test_scaling_the_system_only_scales_the_solution(target, family, dtype, direction):
    problem = make_problem(family, dtype)
    scale = dtype.type(1e25 if dtype == np.float32 else 1e250) ** direction
    F, b = target.factor(problem.matrix), problem.rhs()
    scaled = target.factor(problem.with_values(scale * problem.values).matrix)
    x, condition = target.solve(F, b), np.linalg.cond(problem.dense)
    assert_close(target.solve(scaled, b) * scale, x, condition)
    assert_close(target.solve(scaled, b * scale), x, condition)
    assert_close(target.solve(F, b * scale) / scale, x, condition)
    assert_close(np.array(scaled.rcond(), dtype), F.rcond(), condition)


@pytest.mark.parametrize("scale", [1e-250, 1e250])
def test_scaling_hides_no_fault(target, scale):
    with pytest.raises(bs.NotSymmetricError):
        target.factor(scale * np.array([[4, 1], [1.001, 3]]), assume_a="pos")
    with pytest.raises(bs.NotPositiveDefiniteError):
        target.factor(scale * np.array([[1, 2], [2, 3.999]]), assume_a="pos")
