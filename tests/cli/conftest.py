"""The command, run in this process, in a folder that holds a small system."""

import json
from typing import NamedTuple

import numpy as np
import pytest
import scipy.io
import scipy.sparse

from blocksolve.cli.main import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def report(self):
        return json.loads(self.out, parse_constant=pytest.fail)

    def failed_with(self, *causes):
        return self.status == 1 and self.err.count("\n") == 1 and all(c in self.err for c in causes)


@pytest.fixture
def system(tmp_path, monkeypatch):
    """A dense copy of A.mtx, and b.txt's vector."""
    monkeypatch.chdir(tmp_path)
    A = scipy.sparse.diags_array([-1.0, 2.5, -1.0], offsets=[-1, 0, 1], shape=(30, 30))
    b = np.sin(np.arange(30.0))
    scipy.io.mmwrite("A.mtx", A)
    np.savetxt("b.txt", b)
    return A.toarray(), b


@pytest.fixture
def matrices(system):
    """A regular matrix of each sort, which is also saved under its name."""
    A = system[0]
    convective = A + 0.5 * np.eye(30, k=1)
    named = {
        "definite": A,
        "indefinite": A - np.diag(5.0 * (np.arange(30) % 2)),
        "convective": convective,
        "shifted": np.roll(convective, 7, axis=0),  # its diagonal is zero
        "triangular": np.tril(A),
    }
    for name, matrix in named.items():
        np.save(name, matrix)
    return named


@pytest.fixture
def command(system, capsys):
    def run(line):
        try:
            status = main(line.split())
        except SystemExit as exit:
            status = exit.code
        return Outcome(status, *capsys.readouterr())

    return run
