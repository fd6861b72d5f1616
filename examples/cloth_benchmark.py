"""What changing contacts cost the cloth, and what assembly costs against SciPy's.

Each timed step of a rollout is solved twice: as `cloth.py` solves it, and as if its pattern had
always been there, through `out=` and bare values on a factor analysed for just that pattern.

Run it with `python examples/cloth_benchmark.py`.
"""

import argparse
import time
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from _common import at_least, progress
from cloth import Cloth, Terms

import blocksolve as bs


class Step(NamedTuple):
    """Times in seconds, and what the step did."""

    physics: float  # forces, element matrices and the search for contacts
    changing: float  # assemble, add the contacts, refactor and solve
    fixed: float  # the same, with nothing new
    reused_plan: bool
    pairs: np.ndarray


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def solve_changing(cloth: Cloth, terms: Terms) -> np.ndarray:
    H, momentum = cloth.system(terms, cloth.jacobian(terms))
    return cloth.factor.refactor(H).solve(momentum)


def fixed_pattern_solver(cloth: Cloth, terms: Terms) -> Callable[[], np.ndarray]:
    J = cloth.jacobian(terms)
    H, velocity = cloth.system(terms, J)
    factor = bs.factor(H)
    bs.cache_clear()  # so that the rollout never finds this analysis ready

    def solve() -> np.ndarray:
        _, momentum = cloth.system(terms, J, out=H)
        return factor.refactor(H.data).solve(momentum, out=velocity)

    solve()  # A first call may allocate.
    return solve


def time_step(cloth: Cloth) -> Step:
    plan = cloth.factor.plan
    physics, terms = timed(cloth.terms)
    changing, velocity = timed(solve_changing, cloth, terms)
    fixed, expected = timed(fixed_pattern_solver(cloth, terms))
    if not abs(velocity - expected).max() <= 1e-9 * abs(expected).max():
        raise SystemExit("The two ways of taking a step disagree.")
    cloth.move(velocity)
    return Step(physics, changing, fixed, cloth.factor.plan is plan, terms.pairs)


def report_steps(steps: list[Step]) -> None:
    physics, changing, fixed = 1e3 * np.mean([step[:3] for step in steps], axis=0)
    reused = sum(step.reused_plan for step in steps)
    contacts = np.mean([len(step.pairs) for step in steps])
    print(f"{len(steps)} timed steps changed their contacts, of which they had {contacts:.0f}.")
    print(f"{reused} reused the plan, and {len(steps) - reused} replaced it.\n")
    print(f"{'mean ms':<14}{'changing':>10}{'fixed':>10}{'ratio':>8}")
    for name, rest in {"whole step": physics, "solver alone": 0.0}.items():
        ours, reference = changing + rest, fixed + rest
        print(f"{name:<14}{ours:>10.2f}{reference:>10.2f}{ours / reference:>8.2f}")


def report_assembly(cloth: Cloth) -> None:
    """SciPy is given its triplets ready made, so only its conversion is timed."""
    matrices, rows, columns = cloth.terms().matrices, [], []
    for elements in cloth.springs, np.arange(cloth.size**2)[:, None]:
        dofs = (3 * elements[:, :, None] + np.arange(3)).reshape(len(elements), -1).astype(np.int32)
        rows.append(np.repeat(dofs, dofs.shape[1], axis=1))
        columns.append(np.tile(dofs, dofs.shape[1]))
    values, rows, columns = (np.concatenate(part, axis=None) for part in (matrices, rows, columns))

    def ours() -> bs.BSR:
        return cloth.assembler.assemble(matrices, out=cloth.A)

    def scipys() -> scipy.sparse.csr_array:
        return scipy.sparse.coo_array((values, (rows, columns))).tocsr()

    if not abs(scipys() - ours().to_scipy()).max() <= 1e-13 * abs(values).max():
        raise SystemExit("The two assembled matrices disagree.")
    fast, slow = (1e3 * np.median(timeit.repeat(f, number=1, repeat=15)) for f in (ours, scipys))
    print(f"\nassemble takes {fast:.2f} ms, and SciPy's COO route {slow:.2f}: {slow / fast:.1f}×.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=at_least(8), default=64, help="nodes along each side")
    parser.add_argument("--skip", type=at_least(1), default=120, help="steps before the timing")
    parser.add_argument("--steps", type=at_least(1), default=60, help="steps to time")
    options = parser.parse_args()

    cloth, changed = Cloth(options.size), []
    print(f"{options.size}×{options.size} nodes, {bs.get_num_threads()} threads.")
    for _ in progress(options.skip):
        pairs = cloth.step()
    for _ in progress(options.steps):
        step = time_step(cloth)
        if not np.array_equal(step.pairs, pairs):
            changed.append(step)
        pairs = step.pairs
    if not changed:
        raise SystemExit("No timed step changed its contacts; try another --skip, or more --steps.")
    report_steps(changed)
    report_assembly(cloth)


if __name__ == "__main__":
    main()
