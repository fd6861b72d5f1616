"""Right-hand sides, above all as text."""

import re

import numpy as np
import pytest

from blocksolve.io.files import read_right_hand_sides

pytestmark = pytest.mark.filterwarnings("error")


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
        "[\n  1.5,\n  -2,\n  300\n]\n",
        "=====\nforce\n-----\n1.5\n-2\n300\n",
        "Load case 7\n\nforce (N)\n1.5\n-2\n300\n",
        '"b"\n"1.5"\n"-2"\n"300"\n',
        "# b\n1.5 # first\n% more\n-2\n300\n",
        ",0\n0,1.5\n1,-2\n2,300\n",
        '"x"\n"1" 1.5\n"2" -2\n"3" 300\n',
        "       b\n0    1.5\n1   -2.0\n2  300.0\n",
        "Load of 1'000 N\n1.5\n-2\n300\n",
        "# index b\n0 1.5\n1 -2\n2 300\n",
        "b;node\n1,5;1\n-2;2\n300;3\n",
        "row\tb\n1\t1.5\n2\t-2\n3\t300\n",
        "%%MatrixMarket matrix array real general\n3 1\n1.5\n-2\n300\n",
        "%%MatrixMarket matrix coordinate real general\n1 3 3\n1 1 1.5\n1 2 -2\n1 3 300\n",
    ],
)
def test_a_vector_as_people_save_it(text, read_b):
    assert read_b(text) == [1.5, -2, 300]


@pytest.mark.parametrize(
    "text", ["1 2\n3 4\n5 6", "1, 2\n3, 4\n5, 6", "x,y\n1.0,2\n3,4\n5,6", "1.0,2\n3,4\n5,6"]
)
def test_each_column_is_a_right_hand_side(text, read_b):
    assert read_b(text) == [[1, 2], [3, 4], [5, 6]]


def advised(read_b, text):
    """What each `--columns` gives that the refusal of `text` names."""
    with pytest.raises(ValueError, match="--columns") as refusal:
        read_b(text)
    return [
        read_b(text, 3, flag) for flag in re.findall(r"--columns ([\d,]*\d)", str(refusal.value))
    ]


@pytest.mark.parametrize("header", ["", "loads", "# loads", "  x  y", "n,u", "i,j", '"x","y"'])
@pytest.mark.parametrize("separator", [" ", ",", ";", "\t"])
def test_a_first_column_that_counts_is_refused_with_both_cures(header, separator, read_b):
    text = header + "\n1 10\n2 20\n3 30".replace(" ", separator)
    assert advised(read_b, text) == [[10, 20, 30], [[1, 10], [2, 20], [3, 30]]]


@pytest.mark.parametrize(
    "text", ["3 30\n1 10\n2 20", "node f\n7 30\n8 10\n9 20", ",f\n0,1.5\n2,1\n5,1"]
)
def test_row_numbers_out_of_order_are_refused(text, read_b):
    with pytest.raises(ValueError, match=r"sort the lines .* --columns 2"):
        read_b(text)


@pytest.mark.parametrize(
    ("text", "table"),
    [
        ("1,2\n3,4\n5,6", [[1, 2], [3, 4], [5, 6]]),
        ("load,kN\n1,2\n3,4\n5,6", [[1, 2], [3, 4], [5, 6]]),
        ("1 250\n2 300\n7 125", [[1, 250], [2, 300], [7, 125]]),
        ("Total load\n1 500\n\n-2 250.5\n13 100\n", [[1, 500], [-2, 250.5], [13, 100]]),
        ("x,y\n1,2,3\n4,5,6\n7,8,9\n", [[1, 2, 3], [4, 5, 6], [7, 8, 9]]),
    ],
)
def test_columns_that_may_be_parts_of_numbers_must_be_asked_for(text, table, read_b):
    assert advised(read_b, text) == [table]


@pytest.mark.parametrize("header", ["", "n u\n", "node u\n"])
@pytest.mark.parametrize(
    ("nodes", "last"),
    [([101, 102, 103], 30), ([7, 5, 6], 30), ([101, 105, 110], 30), ([10, 20, 30], 0.5)],
)
def test_node_numbers_from_any_start_are_refused_with_both_cures(header, nodes, last, read_b):
    table = [list(row) for row in zip(nodes, [10, 20, last], strict=True)]
    text = header + "".join(f"{node} {value}\n" for node, value in table)
    assert advised(read_b, text) == [[10, 20, last], table]


@pytest.mark.parametrize("header", ["fx,fy", '"fx","fy"', "# fx,fy", "Loads\nf x,f y"])
def test_a_header_shows_that_commas_separate_whole_numbers(header, read_b):
    assert read_b(header + "\n5,10\n8,20\n9,30\n") == [[5, 10], [8, 20], [9, 30]]
    assert read_b(",f\n0,10\n1,20\n2,30\n") == [10, 20, 30]


def test_row_numbers_are_seen_in_any_column(read_b):
    assert advised(read_b, "10 1\n20 2\n30 3") == [[10, 20, 30], [[10, 1], [20, 2], [30, 3]]]


@pytest.mark.parametrize(
    "text",
    ["4.5 kN\n5 kN\n6 kN", "joint;f\nhip;4,5\nleft knee;5\ntoe;6", "f,note\n4.5,a\n5,b\n6,c"],
)
def test_columns_of_text_must_be_left_out(text, read_b):
    assert advised(read_b, text) == [[4.5, 5, 6]]
    with pytest.raises(ValueError, match="holds text, and not numbers"):
        read_b(text, 3, "1,2")


def test_asking_for_the_first_column_does_not_make_a_decimal_comma_a_separator(read_b):
    with pytest.raises(ValueError, match="a comma and a blank"):
        read_b("1,5\n2,5\n4,5", columns="1")
    assert read_b("1, 5\n2, 5\n4, 5", columns="1") == [1, 2, 4]


def test_columns_that_cannot_be_thousands_are_read(read_b):
    assert read_b("1  200\n3\t400\n5 600") == [[1, 200], [3, 400], [5, 600]]
    assert read_b("1 200 300") == [1, 200, 300]
    assert read_b("1.5e-3 012 1") == [1.5e-3, 12, 1]


@pytest.mark.parametrize(
    "text",
    [
        "n,f x,u (m)\n1,4,7\n2,5,8\n3,6,9",
        'A title\nn "f x" u (m)\n1 4 7\n2 5 8\n3 6 9',
        "# n\tf x\tu\n1\t4\t7\n2\t5\t8\n3\t6\t9",
        '"f x" "u"\n"1" 4 7\n"2" 5 8\n"3" 6 9',
    ],
)
def test_columns_by_name_and_by_number(text, read_b):
    assert read_b(text, 3, "u,f x") == read_b(text, 3, "3,2") == [[7, 4], [8, 5], [9, 6]]
    for columns, cause in ("0", "from 1 to 3"), ("4", "no column 4"), ("v", "names .*'f x'"):
        with pytest.raises(ValueError, match=cause):
            read_b(text, 3, columns)


def test_a_number_that_is_also_a_name_does_not_pick_the_row_numbers(read_b):
    with pytest.raises(ValueError, match="pass --columns 3"):
        read_b(text := ",0,1\n0,4,7\n1,5,8\n2,6,9", 3, "1")
    assert read_b(text, 3, "3") == [7, 8, 9]


@pytest.mark.parametrize(
    "word", ["n/a", "NA", "-", "#N/A", "#DIV/0!", '"null"', "*****", "--", '""']
)
def test_a_missing_value_is_never_a_header_or_a_comment(word, read_b):
    with pytest.raises(ValueError, match=r"line 1: .* a value missing.* put a #"):
        read_b(f"{word}\n10\n20\n30\n")
    assert read_b(f"# {word}\n10\n20\n30\n") == [10, 20, 30]
    with pytest.raises(ValueError, match=r"line 2: (.* is not a number|a value is missing)"):
        read_b(f"10\n{word}\n20\n30\n")
    with pytest.raises(ValueError, match=r"line 2: .* a value missing"):
        read_b(f"force\n{word}\n10\n20\n30\n")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("b\n1,5\n2,5\n3,5\n", "line 2: '1,5' is ambiguous"),
        ("1\n2,5\n3\n", "line 2: '2,5' is ambiguous"),
        ("1,234.5\n2,345.5\n3,456.5\n", "line 1: '1,234.5' is ambiguous"),
        ("Load, kN\n1,5\n2,5\n3,5\n", "line 2: '1,5' is ambiguous"),
        ("1'500\n2'500\n3'500\n", "line 1: .* may be one number or two"),
        ("b\n1\xa0500\n2\xa0500\n3\xa0500\n", "line 2: .* may be one number or two"),
        ("1 000\n2 000\n3 000\n", "line 1: '1 000' may be one number or two"),
        ("b\n1 500\n2 000\n3 500\n", "line 3: .* may be one number or two"),
        ("1 500\n2 250 300\n3 100", "line 2: expected 2 numbers"),
        ("–1\n2\n3\n4\n", "line 1: '–1' is not a number"),
        ("0\n1\n2\n3\n", "4 × 1 values.* if its first line is a header"),
        ("1,234;2;3", "'1,234' is ambiguous"),
        ('x,y\n"1,5",1\n"2,5",2\n"3,5",3', "line 2: '1,5' is ambiguous"),
        ("1 234,5;1\n2 234,5;2\n3 234,5;3", "line 1: it has both blanks and commas"),
        ("1.5,,2,3", "line 1: a value is missing"),
        ("1.O\n2\n3\n4\n", "line 1: '1.O' is not a number"),
        ("1\n2\nn/a\n3\n", "line 3: 'n/a' is not a number"),
        ("1 2\n3\n4 5\n", "line 2: expected 2 numbers"),
        ("1\n2\n", "2 × 1 values, but the matrix has 3 rows"),
        ("nan\n2\n3\n", r"b\[0\] is nan"),
        ("x 5\n1 2\n3 4\n5 6\n", "line 1: .* a value missing"),
        ("1.250000\n2.250000\n3.2", "line 3: .* cut short inside its last number"),
        ("1.250000,2.250000,3.2", "line 1: .* cut short inside its last number"),
        (",-2\n1.5,2\n3,4\n5,6\n", "line 1: .* a value missing"),
        ("force\n", "no line of numbers"),
    ],
)
def test_an_ambiguous_or_bad_vector_is_refused(text, cause, read_b):
    with pytest.raises(ValueError, match=rf"file: .*{cause}"):
        read_b(text)


def test_complex_text_is_refused(read_b):
    with pytest.raises(TypeError, match="line 1: the values are complex"):
        read_b(" (1.0+2.0j)\n (1.0+0.0j)\n (3.0+0.0j)\n")


@pytest.mark.parametrize("shape", [(3,), (3, 1), (1, 3)])
def test_a_row_or_a_column_is_one_vector(shape, tmp_path):
    np.save(tmp_path / "b.npy", np.arange(3).reshape(shape))
    assert read_right_hand_sides(tmp_path / "b.npy", 3).tolist() == [0, 1, 2]
