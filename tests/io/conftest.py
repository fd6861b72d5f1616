"""The two readers, on a file that holds the given text or bytes."""

import pytest

import blocksolve as bs
from blocksolve.io.files import read_right_hand_sides


@pytest.fixture
def write(tmp_path):
    def write(content):
        (tmp_path / "file").write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "file"

    return write


@pytest.fixture
def load(write):
    return lambda content: bs.load(write(content))


@pytest.fixture
def load_dense(load):
    return lambda content: load(content).to_scipy().toarray().tolist()


@pytest.fixture
def read_b(write):
    def read_b(content, n=3, columns=None):
        return read_right_hand_sides(write(content), n, columns and columns.split(",")).tolist()

    return read_b
