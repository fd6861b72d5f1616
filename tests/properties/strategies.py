"""What Hypothesis draws: patterns with structure, options, storage and masks.

Values come from a drawn seed, since the library's paths follow the pattern.
"""

import numpy as np
import scipy.sparse as sp
from hypothesis import settings
from hypothesis import strategies as st

import blocksolve as bs
from tests import patterns
from tests.constraints import MAKERS
from tests.direct.kinds.test_pivot_floor import altered
from tests.direct.test_engine_steps import MODES
from tests.environment import ORDERINGS
from tests.storage import FORMS, unsorted_bsr, unsorted_csr
from tests.thresholds import LOWERED


def examples(share, **options):
    """Settings for a test that takes this share of the profile's examples."""
    return settings(max_examples=max(1, round(share * settings().max_examples)), **options)


seeds = st.integers(0, 2**16)
generators = seeds.map(np.random.default_rng)
dtypes = st.sampled_from(["float64", "float32"])
modes = st.sampled_from(list(MODES))
methods = st.sampled_from(["auto", "sparse", "dense"])
columns = st.sampled_from([None, 1, 2, 3, 17])
thread_counts = st.sampled_from([2, 3, 5])
thresholds = st.sets(st.sampled_from(list(LOWERED))).map(lambda kept: sorted(set(LOWERED) - kept))


@st.composite
def blocks(draw, largest):
    """A graph whose vertices have one row each, or the same few, or any few."""
    n, small, rng = draw(st.integers(1, largest)), draw(st.integers(1, 5)), draw(generators)
    graph = draw(
        st.sampled_from(
            [
                lambda: patterns.scattered(n, small, rng),
                lambda: patterns.mesh(-(-n // small), small),
                lambda: patterns.kinematic_tree(patterns.random_parents(n + 1, rng)),
                lambda: patterns.cliques(small, -(-n // (2 * small)), n // 2),
                lambda: patterns.band(n, small),
                lambda: patterns.arrow(n),
                lambda: patterns.full(n),
                lambda: patterns.diagonal(n),
            ]
        )
    )()
    least, most = draw(st.sampled_from([(1, 1), (2, 2), (3, 3), (1, 4)]))
    vertex = np.arange(graph.shape[0]).repeat(rng.integers(least, most + 1, graph.shape[0]))
    return graph.toarray()[np.ix_(vertex, vertex)]


@st.composite
def symmetric_patterns(draw, largest):
    """Some blocks, with copies that share a pack, and with rows that may be interleaved."""
    parts = draw(st.lists(blocks(largest), min_size=1, max_size=3))
    parts += [parts[0]] * min(draw(st.sampled_from([0, 1, 4])), 4 * largest // len(parts[0]))
    pattern = patterns.side_by_side(*map(sp.csr_array, parts))
    return patterns.shuffled(pattern, draw(seeds)) if draw(st.booleans()) else pattern


def orderings(n):
    return st.sampled_from(ORDERINGS) | generators.map(lambda rng: rng.permutation(n))


@st.composite
def masks(draw, batch, blocks):
    """None, or a mask of worlds or of blocks."""
    shape = draw(st.sampled_from([None, *([(batch,), (batch, blocks)] if batch else [(blocks,)])]))
    density = draw(st.sampled_from([0.5, 0.1, 0.9]))
    return None if shape is None else draw(generators).random(shape) < density


def chosen_rows(mask, plan, batch):
    """A bool for each row of each world."""
    by_block = np.ones((batch or 1, len(plan.blocks)), bool)
    if mask is not None:
        by_block &= mask.reshape(batch or 1, -1)
    return by_block[:, plan.block_of_row]


@st.composite
def stored(draw, problem):
    """The problem in any form, and its `uplo`. A triangle that is not read is missing or NaN."""
    uplo, spoiled = draw(st.sampled_from([None, "L", "U"])), draw(st.booleans())
    worlds = [_triangle(world, uplo, spoiled) for world in problem.worlds]
    if problem.values.ndim == 1:
        names = [name for name in FORMS if problem.n % 2 == 0 or "bsr" not in name]
        names = [name for name in names if name != "dia" or problem.n <= 50]  # SciPy would warn
        return FORMS[draw(st.sampled_from(names))](worlds[0]), uplo
    size = draw(st.sampled_from([size for size in (1, 2, 3) if problem.n % size == 0]))
    if size > 1:
        worlds = [unsorted_bsr(world, size) for world in worlds]
    elif draw(st.booleans()):
        worlds = [unsorted_csr(world) for world in worlds]
    triple = np.array([world.data for world in worlds]), worlds[0].indices, worlds[0].indptr
    return (bs.BSR if size > 1 else bs.CSR)(triple), uplo


def _triangle(A, uplo, spoiled):
    if uplo is None:
        return A
    if not spoiled:
        return sp.csr_array((sp.tril if uplo == "L" else sp.triu)(A))
    rows, columns = A.tocoo().coords
    A.data[rows < columns if uplo == "L" else rows > columns] = np.nan
    return A


def make(mode, pattern, dtype, batch, seed):
    return MAKERS[MODES[mode].get("assume_a", "pos")](pattern, dtype, batch, seed)


def factored(problem, mode, perm):
    """The stack of dense matrices that the problem's factor stands for."""
    dense = problem.dense.reshape(-1, problem.n, problem.n)
    floor = MODES[mode].get("pivot_floor")
    return np.array([altered(A, perm, floor)[0] for A in dense]) if floor else dense
