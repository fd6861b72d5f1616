"""Harwell-Boeing and Rutherford-Boeing files."""

import numpy as np
import pytest
import scipy.io
import scipy.sparse

import blocksolve as bs

LOWER = np.array([[4, 0, 0], [-1.5, 3, 0], [0, -0.25, 2e-102]])
VALUES = "  4.00D+00 -1.50D+00  3.00D+00\n -2.50D-01  2.00-102\n"


def boeing(type="RUA", format="(3D10.2)", values=VALUES, b="", sizes="3 3 5"):
    """A file whose indices touch. `b` is the line that describes it, and then its numbers."""
    description, line_end, numbers = b.partition("\n")
    return (
        f"{'1A TITLE':72}KEY\n{5:14}{1:14}{2:14}{2:14}{b.count(chr(10)):14}\n"
        f"{type:14}{''.join(f'{int(size):14}' for size in sizes.split())}{0:14}\n"
        f"{'(16I5)':16}{'(3I1)':16}{format:20}{'(4F5.1)' * bool(b)}\n{description}{line_end}"
        f"    1    3    5    6\n122\n33\n{values}{numbers}"
    )


def test_each_type_gives_the_whole_matrix(load_dense):
    symmetric = LOWER + np.tril(LOWER, -1).T
    assert load_dense(boeing()) == LOWER.tolist()
    assert load_dense(boeing("RSA")) == load_dense(boeing("rha")) == symmetric.tolist()
    assert load_dense(boeing("RRA", sizes="4 3 5")) == [*LOWER.tolist(), [0, 0, 0]]
    assert load_dense(boeing("PSA", "", "")) == (symmetric != 0).tolist()
    assert load_dense(boeing("iua", "(5I2)", " 4-1 3-210\n")) == [
        [4, 0, 0],
        [-1, 3, 0],
        [0, -2, 10],
    ]
    skew = boeing("RZA", "(5F3.0)", " 0. 1. 0. 2. 0.\n")
    assert load_dense(skew) == [[0, -1, 0], [1, 0, -2], [0, 2, 0]]


def test_formats_and_layouts_that_programs_write(load_dense):
    clean = boeing()
    formats = "(1P3D10.2)", "(1p,3e10.2)", "(3(1X,1PE9.2))", "( 3ES10.2E2 )", "(3G10.2)"
    files = [boeing(format=format) for format in formats]
    files += [boeing(format="(5E8.1)", values="4.00E 00-1.5E+003.00E+00-2.5E-012.00-102\n")]
    files += [clean.replace("\n", "  \r\n"), clean.rstrip(), clean + "\n\x1a", "\ufeff" + clean]
    files += [clean.replace(f"{2:14}{0:14}", f"{2:14}")]  # as Rutherford-Boeing counts its lines
    for content in files:
        assert load_dense(content) == LOWER.tolist(), content


def test_scipys_files_keep_every_bit(tmp_path, rng):
    A = scipy.sparse.csc_matrix(rng.normal(size=(30, 30)) * (rng.random((30, 30)) < 0.3))
    scipy.io.hb_write(tmp_path / "A.hb", A)
    np.testing.assert_array_equal(bs.load(tmp_path / "A.hb").to_scipy().toarray(), A.toarray())


def test_right_hand_sides_inside_the_file(load_dense, read_b):
    full = boeing(
        b="FGN  2  0\n  1.0  2.0  3.0-10.0\n-20.0-30.0\n  9.0  9.0  9.0  9.0\n  9.0  9.0\n"
    )
    assert load_dense(full) == LOWER.tolist()
    assert read_b(full) == [[1, -10], [2, -20], [3, -30]]
    assert read_b(full, columns="2") == [-10, -20, -30]
    assert read_b(boeing(b="M  1  2\n    1    3\n13\n  7.0  8.0\n")) == [7, 0, 8]
    with pytest.raises(ValueError, match="a matrix and no right-hand side"):
        read_b(boeing())


REFUSED = {
    "unassembled": boeing("RSE"),
    "in another file": boeing("qsa"),
    "cannot be 4 × 3": boeing("RSA", sizes="4 3 5"),
    "index outside": boeing(sizes="2 3 5"),
    "pointers do not rise": boeing().replace("    3    5", "    5    3"),
    "not a whole number": boeing().replace("    3    5", "  2.5    5"),
    "call it 'RUA'": boeing("RSA").replace("122", "121"),
    "line 10: '7' is more than": boeing() + "7\n",
    "expected 3 formats": boeing(format=""),
    r"format '\(3A10\)'": boeing(format="(3A10)"),
    "line 8: .* found '3.OOD": boeing().replace("3.00", "3.OO"),
    "line 8: '125' is ambiguous": boeing(format="(5F5.2)", values="  125" * 5 + "\n"),
    "line 8: '1.25' is ambiguous": boeing(format="(1P5E5.2)", values=" 1.25" * 5 + "\n"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_or_ambiguous_file_is_refused(cause, load):
    with pytest.raises(ValueError, match=cause):
        load(REFUSED[cause])


def test_complex_values_are_refused(load):
    with pytest.raises(TypeError, match="complex"):
        load(boeing("CUA"))


def test_a_file_that_is_cut_anywhere_is_refused(load):
    content = boeing()
    for end in range(content.index("(16I5)") + 1, len(content) - 1):
        with pytest.raises(ValueError, match=r"cut short|expected|ambiguous"):
            load(content[:end])
