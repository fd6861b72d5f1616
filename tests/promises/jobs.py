"""Every kind of step as a function of arrays, so that one test holds them all to a promise."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

import blocksolve as bs
from tests import patterns
from tests.iterative.systems import make_system
from tests.targets import fetch
from tests.thresholds import lowered

SMALL = patterns.mesh(2, 4, dofs=3)
# With supernodes, several chunks of a Krylov pass, and levels that threads can share.
LARGE = patterns.mesh(8, 8, 6, dofs=3)


class Job(NamedTuple):
    """`step(first, second, out=None)`. The inputs and the result have a leading axis of worlds."""

    step: Callable
    inputs: tuple  # on the host
    powers: tuple  # to which the result grows with each input

    def run(self, target, *inputs):
        """One step on the device, from and to the host."""
        return fetch(numbers(self.step(*map(target.put, inputs or self.inputs))))


def make_job(name, target, worlds=2, pattern=SMALL, seed=0):
    system = make_system(batch=worlds, pattern=pattern, seed=seed)
    A = system.matrix.with_values(target.put(system.values))
    return JOBS[name](A, system, target)


def numbers(result):
    return result.data if isinstance(result, bs.CSR | bs.BSR) else result


def _fused(A, system, target):
    return Job(bs.factor(A, errors="status").factor_solve, (system.values, system.rhs()), (-1, 1))


def _inverse(make, columns=None):
    def build(A, system, target):
        def step(values, b, out=None):
            return F.refactor(values).solve(b, out=out)

        F = make(A, errors="status")
        return Job(step, (system.values, system.rhs(columns)), (-1, 1))

    return build


def _multigrid(A, **options):
    with lowered(["levels"]):
        return bs.amg(A, **options)


def _schur(A, system, target):
    def step(values, J, out=None):
        return F.refactor(values).schur(J, out=out)

    F = bs.factor(A, errors="status")
    return Job(step, (system.values, system.rhs(3).swapaxes(1, 2).copy()), (-1, 2))


def _matvec(A, system, target):
    def step(values, x, out=None):
        target.xp.copyto(A.data, values)
        return A.matvec(x, out=out)

    return Job(step, (system.values, system.rhs()), (1, 1))


def _int8_matvec(A, system, target):
    def step(values, x, out=None):
        return Q.update(values).matvec(x, out=out)

    Q = bs.quantize(A)
    return Job(step, (system.values, system.rhs()), (1, 1))


def _krylov(method, precondition, quantized=False):
    def build(A, system, target):
        def step(values, b, out=None):
            target.xp.copyto(A.data, values)
            M.refactor(operator.update(A.data) if quantized else A.data)
            return solver.solve(b, out=out).x

        operator = bs.quantize(A) if quantized else A
        M = precondition(operator, errors="status")
        options = {"restart": 3, "maxiter": 1} if method == "gmres" else {"maxiter": 3}
        solver = bs.KrylovSolver(operator, method, M=M, **options)
        return Job(step, (system.values, system.rhs()), (-1, 1))

    return build


def _assembly(of_vectors):
    """Springs along the edges of the pattern's nodes. The second input is ignored or a diagonal."""

    def build(A, system, target):
        def step(elements, diagonal, out=None):
            if of_vectors:
                return assembler.assemble_vector(elements, out=out)
            return assembler.assemble(elements, diagonal=diagonal, out=out)

        edges = np.transpose(sp.tril(system.pattern[::3, ::3], -1).nonzero())
        assembler = bs.Assembler(system.n // 3, edges, blocksize=3)
        shape = (len(system.values), len(edges), 6, *[6] * (not of_vectors))
        return Job(step, (np.resize(system.values, shape), system.rhs()), (1, None))

    return build


def _hessian(by_world):
    def build(A, system, target):
        def step(values, d, out=None):
            target.xp.copyto(A.data, values)
            return bs.hessian(A, J, d, out=out)

        J = sp.eye_array(4, system.n, k=2) + sp.eye_array(4, system.n, k=15)
        J = target.put(J.toarray()) if by_world else bs.CSR(J).to(target.device)
        return Job(step, (system.values, system.rhs()[:, :4].copy()), (1, None))

    return build


JOBS = {
    "factor_solve": _fused,
    "solve": _inverse(bs.factor, columns=4),
    "sym": _inverse(functools.partial(bs.factor, assume_a="sym", refine=1)),
    "gen": _inverse(functools.partial(bs.factor, assume_a="gen", refine=1)),
    "schur": _schur,
    "jacobi": _inverse(bs.jacobi),
    "sgs": _inverse(bs.sgs),
    "ilu0": _inverse(bs.ilu0),
    "amg": _inverse(_multigrid),
    "matvec": _matvec,
    "int8 matvec": _int8_matvec,
    "cg": _krylov("cg", bs.jacobi),
    "minres": _krylov("minres", bs.sgs),
    "gmres": _krylov("gmres", bs.ilu0),
    "int8 bicgstab": _krylov("bicgstab", bs.sgs, quantized=True),
    "assemble": _assembly(of_vectors=False),
    "assemble_vector": _assembly(of_vectors=True),
    "hessian": _hessian(by_world=False),
    "dense hessian": _hessian(by_world=True),
}
KRYLOV_JOBS = "cg", "minres", "gmres", "int8 bicgstab"
