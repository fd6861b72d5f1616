"""Work that would not fit is refused with its size, before it takes the memory."""

import ctypes
import gc
import sys

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from blocksolve._runtime import cgroups, memory
from blocksolve.backends.cpu.host import usable_cores
from tests import patterns
from tests.environment import run_python
from tests.oracles import assert_close
from tests.problems import B, S, X, make_problem
from tests.promises.jobs import make_job
from tests.targets import open_target

MB = 10**6
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def version_2(limit, used=0, cached=0):
    stat = f"anon 1\nactive_file {cached // 2}\ninactive_file {cached // 2}"
    return {"memory.max": limit, "memory.current": used, "memory.stat": stat}


def version_1(limit, used=0, cached=0):
    stat = f"active_file 1\ntotal_active_file {cached // 2}\ntotal_inactive_file {cached // 2}"
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}


def release_freed_pages():
    """An array that reuses them takes no more memory, so a job that is barely too large fits."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@pytest.fixture
def contain(tmp_path, monkeypatch):
    """Makes up the system's files: a machine with 1 GB available, and this process's groups."""

    def write(membership, groups):
        (tmp_path / "cgroup").write_text(membership)
        for folder, files in groups.items():
            (tmp_path / "mount" / folder).mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                (tmp_path / "mount" / folder / name).write_text(f"{content}\n")

    (tmp_path / "meminfo").write_text("MemTotal: 2000000 kB\nMemAvailable:    1000000 kB\n")
    monkeypatch.setattr(memory, "MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path / "mount")
    release_freed_pages()
    return write


@pytest.fixture
def container(contain, monkeypatch):
    """One of `ROOM` bytes that counts, as a real one does, the pages that are written from now."""

    def resident():
        return 1024 * cgroups.read_counters(memory.STATUS)["VmRSS:"]

    limit = resident() + ROOM
    monkeypatch.setattr(memory, "memory_rooms", lambda: [min(ROOM, limit - resident())])


CONTAINERS = {
    "none": ("", {}, 1024),
    "2": ("0::/", {".": version_2(500 * MB, 300 * MB, 100 * MB)}, 300),
    "2, no limit": ("0::/", {".": version_2("max", 300 * MB)}, 1024),
    "2, over it": ("0::/", {".": version_2(500 * MB, 501 * MB)}, 0),
    "2, a job": ("0::/a/b", {"a": version_2(900 * MB), "a/b": version_2(200 * MB)}, 200),
    "2, a parent": ("0::/a/b", {"a": version_2(900 * MB, 800 * MB), "a/b": version_2("max")}, 100),
    "2, another's": ("0::/a", {"b": version_2(MB)}, 1024),
    "1": ("5:cpu:/\n4:memory:/a\n0::/", {"memory/a": version_1(500 * MB, 200 * MB, 100 * MB)}, 400),
    "1, no limit": ("4:memory:/", {"memory": version_1(2**63 - 4096)}, 1024),
    "1, named from outside": ("4:memory:/docker/1f", {"memory": version_1(500 * MB)}, 500),
    "unreadable": ("0::/\nnonsense", {".": {"memory.max": MB}}, 1024),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_the_tightest_limit_is_the_free_memory(contain, kind):
    membership, groups, free = CONTAINERS[kind]
    contain(membership, groups)
    assert memory.free_bytes() == free * MB


@pytest.mark.parametrize(
    ("membership", "folder", "files", "limits"),
    [
        ("0::/a/b", "a", {"cpu.max": "50000 100000"}, True),
        ("0::/", ".", {"cpu.max": "max 100000"}, False),
        ("3:cpu,cpuacct:/a", "cpu/a", {"cpu.cfs_quota_us": 9, "cpu.cfs_period_us": 10}, True),
        ("3:cpu,cpuacct:/", "cpu", {"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 10}, False),
    ],
)
def test_a_quota_limits_the_threads(contain, membership, folder, files, limits):
    cores = usable_cores()
    contain(membership, {folder: files})
    assert usable_cores() == (1 if limits else cores)


def ones(*shape):
    """An array of any size that takes no memory."""
    return np.broadcast_to(1.0, shape)


def batch(worlds):
    A = make_problem(patterns.mesh(2, 4, dofs=3)).matrix
    return A.with_values(np.broadcast_to(A.data, (worlds, A.nnz)))


def empty(n):
    return sp.coo_array((n, n))


EYE = sp.eye_array(12_000, format="csr")
TOO_LARGE = {
    "analysis": lambda: bs.analyze(empty(10**8)),
    "analysis of a dense matrix": lambda: bs.analyze(ones(6000, 6000)),
    "fill": lambda: bs.factor(make_problem(patterns.arrow(12_000)).matrix, ordering="natural"),
    "batch": lambda: bs.factor(batch(10**6)),
    "columns": lambda: bs.solve(S, ones(2, 10**8)),
    "columns and their copy": lambda: bs.solve(S, ones(2, 10**7)),
    "columns to refine": lambda: bs.factor(S, assume_a="sym").solve(np.zeros((2, 6 * 10**6))),
    "schur": lambda: bs.factor(EYE).schur(EYE),
    "schur's workspace": lambda: bs.factor(EYE).schur(EYE[:2500]),
    "product": lambda: bs.CSR(S) @ ones(2, 10**8),
    "restart": lambda: bs.gmres(EYE, ones(12_000), restart=12_000),
    "solver": lambda: bs.KrylovSolver(EYE).solve(ones(12_000, 1000)),
    "ilu0": lambda: bs.ilu0(batch(10**6)),
    "sgs": lambda: bs.sgs(batch(10**6)),
    "jacobi's blocks": lambda: bs.jacobi(EYE, 12_000),
    "quantize": lambda: bs.quantize(batch(10**6)),
    "conversion": lambda: bs.BSR(EYE, blocksize=12_000),
    "assembler": lambda: bs.Assembler(100, np.zeros((2000, 100), int)),
    "assembler's nodes": lambda: bs.Assembler(10**7, [[0, 1]]),
    "assemble": lambda: bs.Assembler(2, [[0, 1]]).assemble(ones(10**8, 1, 2, 2)),
    "hessian's pattern": lambda: bs.hessian(EYE, sp.csr_array(ones(1, 12_000)), [1.0]),
    "dense hessian": lambda: bs.hessian(EYE, ones(1, 1, 12_000), [1.0]),
}
ROOM = 250 * MB


@on_linux
@pytest.mark.parametrize("job", TOO_LARGE)
def test_a_job_too_large_for_its_container_is_refused_with_its_size(container, job):
    with pytest.raises(MemoryError, match=r"needs at least [\d,]+\.\d\d GB, but 0\.\d\d GB are"):
        TOO_LARGE[job]()


def test_so_is_a_file(contain, tmp_path):
    contain("0::/", {".": version_2(ROOM)})
    (tmp_path / "A.mtx").write_text("%%MatrixMarket matrix coordinate real general\n9 9 10000000\n")
    with pytest.raises(MemoryError, match=r"A\.mtx.* at least 0\.44 GB, but 0\.25 GB"):
        bs.load(tmp_path / "A.mtx")


def test_and_an_archive_whose_arrays_fit_only_singly(contain, tmp_path, monkeypatch):
    sp.save_npz(tmp_path / "A.npz", EYE)
    monkeypatch.setattr(memory, "UNCHECKED_BYTES", 0)
    contain("0::/", {".": version_2(EYE.data.nbytes + 1)})
    monkeypatch.setattr(sp, "load_npz", lambda stream: pytest.fail("it was read"))
    with pytest.raises(MemoryError, match=r"A\.npz"):
        bs.load(tmp_path / "A.npz")


@on_linux
def test_a_large_array_counts_as_taken_before_its_owner_writes_it(container):
    array = memory.allocate((100 * MB,), np.dtype(np.uint8), np.zeros)
    with pytest.raises(MemoryError, match=r"at least 0\.20 GB, but 0\.15 GB"):
        memory.allocate((200 * MB,), array.dtype)
    assert not array.any()
    del array
    assert memory.free_bytes() == pytest.approx(ROOM, abs=4 * MB)


@on_linux
def test_a_refused_call_leaves_its_object_usable(container):
    F, solver = bs.factor(S), bs.KrylovSolver(S)
    for solve in F.solve, lambda b: solver.solve(b).x:
        with pytest.raises(MemoryError):
            solve(ones(2, 10**7))
        assert_close(solve(B), X)

    F, b = bs.factor(EYE, ordering="natural"), np.ones(12_000)
    with pytest.raises(MemoryError):
        F.refactor(make_problem(patterns.arrow(12_000)).matrix)
    assert_close(F.solve(b), b)


def test_a_small_job_asks_the_system_nothing(name, monkeypatch, tmp_path, empty_cache):
    monkeypatch.setattr(memory, "memory_rooms", lambda: pytest.fail("the limits were read"))
    with open_target("cpu") as cpu:
        make_job(name, cpu, worlds=500).run(cpu)
    (tmp_path / "A.mtx").write_text("%%MatrixMarket matrix coordinate real general\n1 1 1\n1 1 2\n")
    assert bs.load(tmp_path / "A.mtx").data == 2


@on_linux
def test_ulimit_counts_too():
    script = """
        import resource
        import numpy as np
        import blocksolve as bs
        from blocksolve._runtime.cgroups import read_counters
        from blocksolve._runtime.memory import STATUS

        for kind, counter in (resource.RLIMIT_AS, "VmSize:"), (resource.RLIMIT_DATA, "VmData:"):
            before = resource.getrlimit(kind)
            resource.setrlimit(kind, (1024 * read_counters(STATUS)[counter] + 10**8, before[1]))
            try:
                bs.Assembler(10**7, [[0, 1]])
            except MemoryError as error:
                print(error)
            resource.setrlimit(kind, before)
    """
    assert run_python(script).count("needs at least 0.36 GB, but 0.10 GB are free") == 2
