"""Ropes swing and come to rest in a C++ engine, which solves through a factor's native handle.

Python analyses the pattern once and passes on an address. `cpp_engine.cpp` includes `blocksolve.h`,
and links nothing.

Run it with `python examples/cpp_engine.py`. It needs a compiler: `c++`, or the one that CXX names.
"""

import argparse
import ctypes
import os
import shlex
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from _common import at_least

import blocksolve as bs

NODES, MASS, REST, GRAVITY = 20, 0.05, 0.05, 9.81  # a rope of 1 kg and 1 m


def compile_engine(folder: str) -> Any:
    source, library = Path(__file__).with_suffix(".cpp"), Path(folder, "engine.so")
    options = "-O2", "-shared", "-fPIC", "-I", bs.get_include(), "-o", library
    try:
        subprocess.run([*shlex.split(os.environ.get("CXX", "c++")), *options, source], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise SystemExit(f"The engine could not be compiled: {error}") from None
    simulate, array = ctypes.CDLL(str(library)).simulate, np.ctypeslib.ndpointer(float, flags="C")
    simulate.argtypes = [ctypes.c_void_p, ctypes.c_int64, *[ctypes.c_double] * 2, *[array] * 3]
    simulate.restype = ctypes.c_int64
    return simulate


def make_factor(worlds: int) -> Any:
    """Any definite values will do, since the engine brings its own at each step."""
    chain = scipy.sparse.diags_array(
        [-1.0, 3, -1], offsets=[-1, 0, 1], shape=(NODES, NODES)
    ).tocsr()
    blocks = np.tile(chain.data[:, None, None] * np.eye(2), (worlds, 1, 1, 1))
    return bs.factor(bs.BSR((blocks, chain.indices, chain.indptr)), assume_a="pos")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--worlds", type=at_least(1), default=64, help="how many ropes")
    parser.add_argument("--steps", type=at_least(1), default=2000, help="of 10 ms each")
    worlds, steps = vars(parser.parse_args()).values()

    factor, stiffness = make_factor(worlds), np.geomspace(200, 5000, worlds)
    position, velocity = np.zeros((2, worlds, NODES, 2))
    position[..., 0] = REST * np.arange(1, NODES + 1)  # released from the horizontal
    with tempfile.TemporaryDirectory() as folder:
        simulate, handle = compile_engine(folder), factor.native()
        start = time.perf_counter()
        code = simulate(handle.address, steps, MASS, REST, stiffness, position, velocity)
        seconds = time.perf_counter() - start
    if code:
        raise SystemExit(f"A step returned {code}, with the failures {np.unique(factor.failure)}.")

    hanging = NODES * REST + MASS * GRAVITY / stiffness * NODES * (NODES + 1) / 2
    error = np.hypot(position[:, -1, 0], position[:, -1, 1] + hanging).max()
    print(f"{steps} steps of {worlds} ropes took {1e6 * seconds / steps / worlds:.2f} µs a rope.")
    print(f"Every tip is within {error:.1e} m of where Hooke's law has it hang.")


if __name__ == "__main__":
    main()
