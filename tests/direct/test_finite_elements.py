"""Matrices that scikit-fem assembles, against known solutions."""

import functools

import numpy as np
import pytest

import blocksolve as bs
from tests.cuda_host.tools import require_module
from tests.environment import ORDERINGS, require_ordering
from tests.oracles import assert_close, assert_not_silent, assert_solves


def skfem(submodule=""):
    return require_module(f"skfem{submodule}", "scikit-fem")


@functools.cache
def beam(cells):
    """The stiffness of a free steel beam, 1 m long, and each dof's position and axis."""
    fem, elasticity = skfem(), skfem(".models.elasticity")
    ticks = (np.linspace(0, size, n + 1) for size, n in zip((1, 0.2, 0.3), cells, strict=True))
    basis = fem.Basis(fem.MeshTet.init_tensor(*ticks), fem.ElementVector(fem.ElementTetP1()))
    form = elasticity.linear_elasticity(*elasticity.lame_parameters(210e9, 0.3))
    return form.assemble(basis), basis.doflocs, np.arange(basis.N) % 3


def cantilever(cells):
    """The beam clamped at one end, and a load that pulls it down."""
    K, (x, _, _), axis = beam(cells)
    free = x > 0
    return K[free][:, free], -1.0 * (axis[free] == 2)


def test_quadratic_elements_solve_poissons_equation_exactly(target):
    fem, poisson = skfem(), skfem(".models.poisson")
    basis = fem.Basis(fem.MeshTri().refined(3), fem.ElementTriP2())
    exact = 1 - (basis.doflocs**2).sum(axis=0) / 4
    system = poisson.laplace.assemble(basis), poisson.unit_load.assemble(basis)
    A, b, _, interior = fem.condense(*system, x=exact, D=basis.get_dofs())
    x = target.solve(target.factor(A), b)
    assert_close(x, exact[interior], np.linalg.cond(A.toarray()))


@pytest.mark.parametrize("kind", [bs.CSR, functools.partial(bs.BSR, blocksize=3)])
def test_a_small_cantilever_bends_as_lapack_says(target, dtype, kind):
    K, load = cantilever((6, 2, 2))
    x = target.solve(target.factor(kind(K, dtype=dtype)), load)
    assert_solves(K, x, load)
    assert_close(x, np.linalg.solve(K.toarray(), load), np.linalg.cond(K.toarray()))


@pytest.mark.parametrize("ordering", ORDERINGS)
def test_a_large_cantilever_under_every_ordering(fast_target, ordering):
    require_ordering(ordering)
    K, load = cantilever((30, 6, 6))
    assert_solves(K, fast_target.solve(fast_target.factor(K, ordering=ordering), load), load)


def test_a_batch_of_materials_bends_in_inverse_proportion(target):
    K, load = cantilever((6, 2, 2))
    stiffness = np.array([[1], [1e-3], [1e-6]])
    F = target.factor(bs.CSR((stiffness * K.data, K.indices, K.indptr)))
    for x in stiffness * target.solve(F, [load] * 3):
        assert_solves(K, x, load)


@pytest.mark.parametrize("cells", [(2, 1, 1), (5, 2, 2), (12, 2, 3), (30, 6, 6)], ids=str)
@pytest.mark.parametrize("pins", [0, 1, 2])
def test_a_beam_that_can_still_turn_never_passes_in_silence(fast_target, dtype, rng, cells, pins):
    K, *_ = beam(cells)
    nodes = np.arange(K.shape[0]) // 3
    for ordering in "auto", "natural", "rcm", "amd":
        free = ~np.isin(nodes, rng.choice(nodes[-1], pins, replace=False))
        assert_not_silent(fast_target.factor, K[free][:, free].astype(dtype), ordering=ordering)


def test_poissons_equation_with_no_boundary_never_passes_in_silence(target, dtype):
    fem = skfem()
    basis = fem.Basis(fem.MeshTri.init_circle(3), fem.ElementTriP1())
    assert_not_silent(target.factor, skfem(".models.poisson").laplace.assemble(basis).astype(dtype))
