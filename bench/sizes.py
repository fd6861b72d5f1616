"""How large the problems are in each of the suite's modes."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from bench import problems, solids

Builders = dict[str, Callable[[], sp.csr_array]]
RAPTOR = "sofa_raptor_19409"  # the largest real solid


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
    channel: int  # in cells, as is the next
    mixed: int
    small_flow: int  # the Euler Jacobian, for LU
    large_cube: int  # Poisson in 3-D, for multigrid
    beam: int  # the cells across a cantilever, which is six times as long
    race_seconds: float  # a race takes more than its fewest turns only within this time
    corpus: bool = False

    def meshes(self) -> Builders:
        """The builders of the positive definite matrices for direct solves, by name."""
        return {
            "poisson2d": partial(problems.poisson, *[self.square] * 2),
            "poisson3d": partial(problems.poisson, *[self.cube] * 3),
            "solid": partial(problems.springs, *[self.solid] * 3),
            "cloth": partial(problems.springs, *[self.cloth] * 2),
        } | self._real("spd")

    def nonsymmetric(self) -> Builders:
        """The same for LU."""
        elements = {"oseen": partial(problems.channel_flow, self.channel, reynolds=100)}
        euler = {"small_euler": lambda: problems.euler((self.small_flow,) * 3).tocsr()}
        return (elements if find_spec("skfem") else {}) | euler | self._real("nonsym")

    def indefinite(self) -> Builders:
        """The same for "sym"."""
        elements = {
            "stokes": partial(problems.channel_flow, self.channel),
            "mixed_poisson": partial(problems.mixed_poisson, self.mixed),
        }
        return (elements if find_spec("skfem") else {}) | self._real("indefinite")

    def block_matrices(self) -> dict[str, Callable[[], sp.bsr_array]]:
        """The builders of the matrices for Krylov solves, by name."""
        return {
            "euler": partial(problems.euler, (self.flow,) * 3),
            "springs": partial(problems.soft_solid, self.soft_solid),
        }

    def large_meshes(self) -> dict[str, Callable[[], tuple[sp.csr_array, np.ndarray | None]]]:
        """The builders of the matrices for multigrid, and of a solid's points, by name."""
        paths = problems.corpus_files("meshes") if self.corpus else []
        return {
            "large_poisson": lambda: (problems.poisson(*[self.large_cube] * 3), None),
            "cantilever": partial(solids.cantilever, 6 * self.beam, self.beam, self.beam),
        } | {path.stem: partial(solids.stored, path) for path in paths if path.stem == RAPTOR}

    def _real(self, folder: str) -> Builders:
        return problems.corpus_matrices(folder) if self.corpus else {}


MODES = {
    "full": Sizes(
        4096, 500, 40, 22, 200, 52, 60, 15, 100, 60, 150, 16, 80, 20, race_seconds=1.0, corpus=True
    ),
    "quick": Sizes(512, 60, 12, 7, 24, 12, 12, 7, 30, 10, 20, 5, 24, 6, race_seconds=0.0),
    "tiny": Sizes(20, 12, 5, 3, 6, 4, 3, 3, 4, 4, 6, 3, 8, 2, race_seconds=0.0),
}
