"""A damaged file is read as what it now says, or refused in one line that names it."""

import gzip
import io

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

import blocksolve as bs
from blocksolve.io.files import read_right_hand_sides
from tests.io.test_boeing import boeing
from tests.io.test_matlab import mat
from tests.io.test_numpy_files import saved
from tests.io.test_petsc_binary import matrix, vector
from tests.properties import strategies as any_
from tests.properties.test_malformed_indices import PROBLEM, damaged, damaged_matrices, meaning

BANNER = b"%%MatrixMarket matrix "
ENTRIES = b"1 1 4.5\n2 1 -1e-2\n3 2 .25\n3 3 7\n"
GENERAL = BANNER + b"coordinate real general\n3 3 4\n"
DENSE = np.array([[4.0, 1, 0], [1, 3, 0], [0, 0, 2]])
FILES = [
    GENERAL + ENTRIES,
    BANNER + b"coordinate real symmetric\n% comment\n3 3 4\n" + ENTRIES,
    BANNER + b"coordinate integer skew-symmetric\n3 3 2\n2 1 5\n3 1 -6\n",
    BANNER + b"coordinate pattern general\n3 2 2\n1 1\n3 2\n",
    BANNER + b"array real symmetric\n3 3\n1\n2\n3\n4\n5\n6\n",
    b"%%MatrixMarket vector coordinate real general\n3 1\n2 1.5\n",
    b"x,y\n1,2\n3,4.5\n5,6D0\n",
    b"3 3 4\n" + ENTRIES,
    boeing("RSA", b="F 1\n  1.0  2.0  3.0\n").encode(),
    matrix() + vector(),
    b"MATLAB 5.0".ljust(116) + mat(A=sp.csc_array(DENSE), b=[1, 2, 3])[116:],  # with no date
    gzip.compress(GENERAL + ENTRIES, mtime=0),
    saved(np.save, DENSE),
    saved(sp.save_npz, sp.csr_array(DENSE), compressed=False),
]
# No few of these spell a size that takes much memory and yet is not refused.
TOKENS = [*(bytes([byte]) for byte in b"0139 \t\r\n.,eED+-%#_'(\0\xff"), b"", b"nan", b"inf"]
TOKENS += [b"1e999", b"9" * 25, "−".encode(), "٣".encode(), "\u2028".encode()]


@st.composite
def mutated(draw, content):
    content = bytearray(content)
    for _ in range(draw(st.integers(1, 3))):
        at = len(content) - draw(st.integers(0, len(content)))  # the simplest place is the end
        removed = draw(st.sampled_from([1, 1, 0, 0, 4, len(content)]))
        content[at : at + removed] = draw(st.sampled_from(TOKENS))
    return bytes(content)


@pytest.fixture
def attempt(tmp_path):
    def attempt(content, read=bs.load):
        """What `read` makes of a file, or None if it refuses it as it should."""
        (path := tmp_path / "file").write_bytes(content)
        try:
            return read(path)
        except (ValueError, TypeError, MemoryError) as error:
            message = str(error)
        assert message.startswith(f"{path}: ")
        assert len(message.splitlines()) == 1
        return None

    return attempt


@any_.examples(3)
@given(content=st.sampled_from(FILES).flatmap(mutated))
def test_any_file_gives_a_sound_matrix_or_one_line(attempt, content):
    if (A := attempt(content)) is not None:
        A.to_scipy().check_format()
    if (b := attempt(content, lambda path: read_right_hand_sides(path, 3))) is not None:
        assert len(b) == 3
        assert np.isfinite(b).all()


def read_strictly(text):
    """The 3 × 3 matrix of four entries, as Python reads numbers; or None."""
    lines = [line.split() for line in text.splitlines() if line.strip()]
    dense = np.zeros((3, 3))
    try:
        for i, j, value in lines:
            with np.errstate(all="ignore"):
                dense[[1, 2, 3].index(int(i)), [1, 2, 3].index(int(j))] += float(value)
    except ValueError:
        return None
    return dense if len(lines) == 4 and b"_" not in text else None


@any_.examples(2)
@given(entries=mutated(ENTRIES))
def test_entries_that_are_still_well_formed_are_read_as_they_stand(attempt, entries):
    A, expected = attempt(GENERAL + entries), read_strictly(entries)
    if expected is not None:
        np.testing.assert_array_equal(A.to_scipy().toarray(), expected)
    elif A is not None:  # it is written as people write, but it is all there
        assert 1 <= A.nnz <= 4 <= len(entries.splitlines())


@any_.examples(1)
@given(A=damaged_matrices())
def test_an_archive_means_what_its_arrays_say_or_is_refused(attempt, A):
    arrays = {"row": A.row, "col": A.col} if A.format == "coo" else {}
    arrays = arrays or {"indices": A.indices, "indptr": A.indptr}
    loaded = attempt(saved(np.savez, format=A.format, shape=A.shape, data=A.data, **arrays))
    if (dense := meaning(A)) is None:
        assert loaded is None
    else:
        np.testing.assert_allclose(loaded.to_scipy().toarray(), dense)


@any_.examples(0.5)
@given(data=st.data(), format=st.sampled_from(["csr", "csc", "coo", "bsr", "dia"]))
def test_an_archive_with_any_damaged_array_is_sound_or_refused(attempt, data, format):
    arrays = dict(np.load(io.BytesIO(saved(sp.save_npz, PROBLEM.scipy.asformat(format)))))
    name = data.draw(st.sampled_from([name for name in arrays if arrays[name].dtype.kind == "i"]))
    arrays[name] = data.draw(damaged(arrays[name]))
    if (A := attempt(saved(np.savez, **arrays))) is not None:
        A.to_scipy().check_format()
