"""Importing this loads our kernels, so that every process forked afterwards starts with them."""

from bench.cpu.memory import warm_up
from bench.cpu.solvers import Blocksolve, BlocksolveLU

warm_up(Blocksolve)
warm_up(BlocksolveLU)
