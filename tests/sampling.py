"""Run a sample of each large product of parameters, in which every pair of values still occurs.

An *axis* is one `parametrize` mark or one parametrized fixture. With one or two axes every case is
a pair of its own, so a list of distinct cases is never thinned, and runs on every target. The
sample depends only on the test's own name and axes.
"""

import collections
import itertools
import random


def left_out(items):
    """The cases that are not in their test's sample."""
    tests = collections.defaultdict(list)
    for item in items:
        if hasattr(item, "callspec"):
            tests[item.parent, item.originalname].append(item)
    dropped = set()
    for (_, name), cases in tests.items():
        axes = _axes(cases[0])
        if len(axes) > 2:
            kept = cover([_values(case, axes) for case in cases], seed=name)
            dropped.update(case for place, case in enumerate(cases) if place not in kept)
    return dropped


def cover(rows, seed):
    """The places of a few rows that hold every pair of values in `rows`, chosen greedily."""
    places = list(range(len(rows)))
    random.Random(seed).shuffle(places)
    pairs = {place: set(itertools.combinations(enumerate(rows[place]), 2)) for place in places}
    missing, kept = set().union(*pairs.values()), set()
    while missing:
        best = max(places, key=lambda place: len(pairs[place] & missing))
        kept.add(best)
        missing -= pairs[best]
    return kept


def _axes(case):
    """The names of the arguments that vary together."""
    marked = [mark.args[0] for mark in case.iter_markers("parametrize")]
    axes = [n.replace(",", " ").split() if isinstance(n, str) else list(n) for n in marked]
    fixtures = case.callspec.params.keys() - itertools.chain(*axes)
    return axes + [[name] for name in sorted(fixtures)]


def _values(case, axes):
    """Cases share their parameters' objects, which need not be comparable."""
    return [tuple(id(case.callspec.params[name]) for name in axis) for axis in axes]
