"""Right-hand sides, above all as text."""

import numpy as np
import pytest

from blocksolve.io.files import read_right_hand_sides

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def read(tmp_path):
    def read(text, n=3):
        (tmp_path / "b.txt").write_bytes(text.encode())
        return read_right_hand_sides(tmp_path / "b.txt", n).tolist()

    return read


@pytest.mark.parametrize(
    "text",
    [
        "1.5\n-2\n300\n",
        "\ufeff1.5\r\n\r\n-2\r\n300",
        "1.5\r-2\r3D+02\r",
        "1.5 -2\t3E2",
        "1.5,-2,300\n",
        "1.5,\n-2,\n300,\n",
        "[1.5, −2, 300]",
        "1,5;-2;300",
        "Load case 7\n\nforce (N)\n1.5\n-2\n300\n",
        '"b"\n"1.5"\n"-2"\n"300"\n',
        "# b\n1.5 # first\n% more\n-2\n300\n",
        ",0\n0,1.5\n1,-2\n2,300\n",
        '"x"\n"1" 1.5\n"2" -2\n"3" 300\n',
        "       b\n0    1.5\n1   -2.0\n2  300.0\n",
        "Load of 1'000 N\n1.5\n-2\n300\n",
        "# index b\n0 1.5\n1 -2\n2 300\n",
        "row\tb\n1\t1.5\n2\t-2\n3\t300\n",
        "%%MatrixMarket matrix array real general\n3 1\n1.5\n-2\n300\n",
        "%%MatrixMarket matrix coordinate real general\n1 3 3\n1 1 1.5\n1 2 -2\n1 3 300\n",
    ],
)
def test_a_vector_as_people_save_it(text, read):
    assert read(text) == [1.5, -2, 300]


@pytest.mark.parametrize(
    "text", ["1 2\n3 4\n5 6", "1, 2\n3, 4\n5, 6", "x,y\n1.0,2\n3,4\n5,6", "1.0,2\n3,4\n5,6"]
)
def test_each_column_is_a_right_hand_side(text, read):
    assert read(text) == [[1, 2], [3, 4], [5, 6]]


@pytest.mark.parametrize("header", ["", "loads", "# loads", "  x  y", '"x","y"'])
def test_a_column_that_happens_to_count_is_kept(header, read):
    assert read(f"{header}\n1 7\n2 8\n3 9") == [[1, 7], [2, 8], [3, 9]]


@pytest.mark.parametrize("header", ["x,y", '"x","y"', "load,kN"])
def test_commas_that_only_the_header_calls_separators_get_a_warning(header, read):
    with pytest.warns(UserWarning, match="'1,2' is read as 2 numbers"):
        assert read(f"{header}\n1,2\n3,4\n5,6") == [[1, 2], [3, 4], [5, 6]]


@pytest.mark.parametrize(
    ("text", "doubt", "table"),
    [
        ("1 250\n2 300\n7 125", "may group thousands", [[1, 250], [2, 300], [7, 125]]),
        ("b\n1 500\n\n-2 250.5\n13 100\n", "thousands", [[1, 500], [-2, 250.5], [13, 100]]),
        ("force (N)\n1 500\n2 500\n3 500\n", "thousands", [[1, 500], [2, 500], [3, 500]]),
        ("force [N]\n1 500\n2 500\n3 500\n", "thousands", [[1, 500], [2, 500], [3, 500]]),
        ("Load case 7\n1 500\n2 500\n3 500\n", "thousands", [[1, 500], [2, 500], [3, 500]]),
        ("x y\n1 500\n2 000\n3 500\n", "thousands", [[1, 500], [2, 0], [3, 500]]),
        ("5 12 001\n" * 3, "thousands", [[5, 12, 1]] * 3),
        ("x,y\n1,2,3\n4,5,6\n7,8,9\n", "its header names 2", [[1, 2, 3], [4, 5, 6], [7, 8, 9]]),
    ],
)
def test_columns_that_may_be_parts_of_numbers_get_a_warning(text, doubt, table, read):
    with pytest.warns(UserWarning, match=f"is read as {len(table[0])} numbers, but .*{doubt}"):
        assert read(text) == table


@pytest.mark.parametrize(
    "text",
    [
        "x y\n1 200\n3 400\n5 600",
        "x (N) y [N]\n1 200\n3 400\n5 600",
        "[x] [y]\n1 200\n3 400\n5 600",
        "1  200\n3\t400\n5 600",
    ],
)
def test_columns_that_cannot_be_thousands_are_read(text, read):
    assert read(text) == [[1, 200], [3, 400], [5, 600]]
    assert read("1 200 300") == [1, 200, 300]
    assert read("1.5e-3 012 1") == [1.5e-3, 12, 1]


def test_thousands_that_happen_to_count_never_pass_for_row_numbers_in_silence(read):
    assert read("node force (N)\n1 500\n2 250\n3 125") == [500, 250, 125]
    with pytest.warns(UserWarning, match="thousands"):
        assert read('"load"\n1 500\n2 250\n3 125') == [500, 250, 125]
    with pytest.warns(UserWarning, match="thousands"):
        assert read("# node loads\n1 000\n2 000\n3 000") == [0, 0, 0]
    with pytest.raises(ValueError, match="thousands"):
        read('"load"\n1 000\n2 000\n3 000')


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("b\n1,5\n2,5\n3,5\n", "line 2: '1,5' is ambiguous"),
        ("1\n2,5\n3\n", "line 2: '2,5' is ambiguous"),
        ("1,234.5\n2,345.5\n3,456.5\n", "line 1: '1,234.5' is ambiguous"),
        ("Load, kN\n1,5\n2,5\n3,5\n", "line 2: '1,5' is ambiguous"),
        ("1'500\n2'500\n3'500\n", "line 1: .* may be one number or two"),
        ("b\n1\xa0500\n2\xa0500\n3\xa0500\n", "line 2: .* may be one number or two"),
        ("1 000\n2 000\n3 000\n", "line 1: the blanks in '1 000' may group thousands"),
        ("b\n1 500\n2 000\n3 500\n", "line 3: .* may group thousands"),
        ("1 500\n2 250 300\n3 100", "line 2: expected 2 numbers"),
        ("–1\n2\n3\n4\n", "line 1: '–1' is not a number"),
        ("0\n1\n2\n3\n", "4 × 1 values.* if its first line is a header"),
        ("1,234;2;3", "'1,234' is ambiguous"),
        ('x,y\n"1,5",1\n"2,5",2\n"3,5",3', "line 2: '1,5' is ambiguous"),
        ("1 234,5;1\n2 234,5;2\n3 234,5;3", "line 1: a value has a blank inside"),
        ("1.5,,2,3", "line 1: a value is missing"),
        ("1.O\n2\n3\n4\n", "line 1: '1.O' is not a number"),
        ("1\n2\nn/a\n3\n", "line 3: 'n/a' is not a number"),
        ("1 2\n3\n4 5\n", "line 2: expected 2 numbers"),
        ("1\n2\n", "2 × 1 values, but the matrix has 3 rows"),
        ("nan\n2\n3\n", r"b\[0\] is nan"),
        ("force\n", "no line of numbers"),
    ],
)
def test_an_ambiguous_or_bad_vector_is_refused(text, cause, read):
    with pytest.raises(ValueError, match=rf"b\.txt: .*{cause}"):
        read(text)


def test_complex_text_is_refused(read):
    with pytest.raises(TypeError, match="line 1: the values are complex"):
        read(" (1.0+2.0j)\n (1.0+0.0j)\n (3.0+0.0j)\n")


@pytest.mark.parametrize("shape", [(3,), (3, 1), (1, 3)])
def test_a_row_or_a_column_is_one_vector(shape, tmp_path):
    np.save(tmp_path / "b.npy", np.arange(3).reshape(shape))
    assert read_right_hand_sides(tmp_path / "b.npy", 3).tolist() == [0, 1, 2]


def test_row_numbers_do_not_hide_what_may_be_decimal_commas(read):
    table = [[2, 5], [3, 5], [4, 5]]
    with pytest.warns(UserWarning, match="its header names 2"):
        assert read("idx,x\n1,2,5\n2,3,5\n3,4,5") == table
    assert read('"x","y"\n"1",2,5\n"2",3,5\n"3",4,5') == table
    assert read("idx,x\n1,2\n2,3\n3,4") == [2, 3, 4]
