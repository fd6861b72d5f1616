"""How large the problems are in each of the suite's modes."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import scipy.sparse as sp

from bench import problems


class Sizes(NamedTuple):
    """A grid is given by the nodes along its side."""

    worlds: int
    square: int  # Poisson in 2-D
    cube: int  # Poisson in 3-D
    solid: int
    cloth: int
    flow: int  # the Euler Jacobian
    soft_solid: int  # for `cg`
    body: int  # for `schur`
    contacts: int
    race_seconds: float  # a race takes more than its fewest turns only within this time
    corpus: bool = False

    def meshes(self) -> dict[str, Callable[[], sp.csr_array]]:
        """The builders of the matrices for direct solves, by name."""
        return {
            "poisson2d": partial(problems.poisson, *[self.square] * 2),
            "poisson3d": partial(problems.poisson, *[self.cube] * 3),
            "solid": partial(problems.springs, *[self.solid] * 3),
            "cloth": partial(problems.springs, *[self.cloth] * 2),
        } | (problems.corpus_matrices() if self.corpus else {})

    def block_matrices(self) -> dict[str, Callable[[], sp.bsr_array]]:
        """The builders of the matrices for Krylov solves, by name."""
        return {
            "euler": partial(problems.euler, (self.flow,) * 3),
            "springs": partial(problems.soft_solid, self.soft_solid),
        }


MODES = {
    "full": Sizes(4096, 500, 40, 22, 200, 52, 60, 15, 100, race_seconds=1.0, corpus=True),
    "quick": Sizes(512, 60, 12, 7, 24, 12, 12, 7, 30, race_seconds=0.0),
    "tiny": Sizes(20, 12, 5, 3, 6, 4, 3, 3, 4, race_seconds=0.0),
}
