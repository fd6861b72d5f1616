"""METIS leaves the process its signals and its random numbers, and orders as it always does."""

import platform
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.environment import ROOT, TIMEOUT_SECONDS, require_ordering, run_python

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")

# No kernel runs, so the process is inside METIS for nearly all the time that it orders.
SET_UP = textwrap.dedent("""
    import ctypes, os, resource, signal, threading
    import numpy as np, pymetis, scipy.sparse as sp
    from blocksolve.analysis.graph.adjacency import Graph

    def dissect(graph):
        from blocksolve.analysis.ordering import metis  # which relinks METIS

        return metis.dissect(graph)

    def grid(side):
        path = sp.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(side, side))
        A = sp.csr_array(sp.kronsum(path, path))
        return Graph(A.indptr, A.indices, np.ones(side**2, np.int32))

    libc = ctypes.CDLL(None)
""")


@pytest.fixture(autouse=True)
def metis():
    require_ordering("metis")


@pytest.mark.parametrize(
    ("name", "handled", "on_main"),
    [
        ("SIGTERM", False, True),
        ("SIGTERM", True, False),
        ("SIGABRT", True, True),
        ("SIGINT", True, False),
    ],
)
def test_a_signal_during_an_ordering_reaches_the_process(name, handled, on_main):
    script = f"""
        def order():
            graph = grid(200)
            dissect(graph)
            print(flush=True)
            for _ in range(50):
                dissect(graph)

        if {handled}:
            signal.signal(signal.{name}, lambda *_: os._exit(7))
        other = threading.Thread(target=threading.Event().wait if {on_main} else order, daemon=True)
        other.start()
        order() if {on_main} else other.join()
    """
    command = [sys.executable, "-c", SET_UP + textwrap.dedent(script)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.03)
        process.send_signal(number := getattr(signal, name))
        assert process.wait(TIMEOUT_SECONDS) == (7 if handled else -number)


def test_handlers_random_numbers_and_orders_are_as_they_were():
    script = """
        def state():
            actions = [(ctypes.c_uint64 * 19)() for _ in range(2)]
            for number, action in zip([signal.SIGTERM, signal.SIGABRT], actions):
                libc.sigaction(number, None, action)
            return [(action[0], action[1], action[17] & 0xFFFFFFFF) for action in actions]

        graph = grid(40)
        adjacency = pymetis.CSRAdjacency(graph.start.tolist(), graph.neighbours.tolist())
        expected = list(pymetis.nested_dissection(adjacency)[0])
        for number in signal.SIGTERM, signal.SIGABRT:
            signal.signal(number, print)
        libc.srand(5)
        before, draw = state(), libc.rand()
        libc.srand(5)
        assert dissect(graph).tolist() == dissect(graph).tolist() == expected
        assert (state(), libc.rand()) == (before, draw)
    """
    run_python(SET_UP + textwrap.dedent(script))


def test_running_out_of_memory_inside_metis_is_an_error():
    script = """
        from blocksolve._runtime.cgroups import read_counters
        from blocksolve._runtime.memory import STATUS

        graph = grid(700)
        dissect(grid(5))
        libc.malloc_trim(0)
        copy = graph.neighbours.size * pymetis.zero_copy_dtype().itemsize
        room = 1024 * read_counters(STATUS)["VmSize:"] + 3 * copy
        resource.setrlimit(resource.RLIMIT_AS, (room, resource.getrlimit(resource.RLIMIT_AS)[1]))
        try:
            dissect(graph)
        except MemoryError as error:
            print(error)
    """
    assert "ordering='amd'" in run_python(SET_UP + textwrap.dedent(script))
