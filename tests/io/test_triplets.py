"""Lines of `i j value`: read where they have one meaning, and otherwise refused with a cure."""

import itertools

import pytest

A = [[4, 1], [2.5, 3]]
FROM_1, FROM_0 = "1 1 4|1 2 1|2 1 2.5|2 2 3", "0 0 4|0 1 1|1 0 2.5|1 1 3"
DIAGONAL = [[2, 0, 0], [0, 4, 0], [0, 0, 8]]


@pytest.fixture
def read(load_dense):
    return lambda lines: load_dense(lines.replace("|", "\n") + "\n")


def test_either_base_under_any_line_of_sizes_and_any_separator(read):
    tops = "", "2 2 4|", "2 2|", "2 4|", "2|", "4|", "i j value|", "% a comment|A title|2 2 4||"
    for top, entries, separator in itertools.product(tops, (FROM_1, FROM_0), " \t,;"):
        if entries == FROM_0 and "2 2 4" in top:
            continue  # which may be an entry of a 3 × 3 matrix
        assert read((top + entries).replace(" ", separator)) == A, (top, entries, separator)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("1 1 2|2 2 4|3 3 8", DIAGONAL),
        ("3 3 3|3 3 8|1 1 2|2 2 4", DIAGONAL),
        ("1.0e+00 1.0e+00 2|2.0e+00 2.0e+00 4|3.0e+00 3.0e+00 8", DIAGONAL),
        ("1 1 1|2 2 4|3 3 8|1 1 1", DIAGONAL),
        ("col row value|" + FROM_1, [[4, 2.5], [1, 3]]),
        ("1 1 4|1 2 1|2 1 1|3 3 0", [[4, 1, 0], [1, 0, 0], [0, 0, 0]]),  # for spconvert
        ("2 3 3|0 0 4|0 1 1|0 2 7", [[4, 1, 7], [0, 0, 0]]),
        ("row col value|1 1 4|2 1 1|2 2 3", [[4, 0], [1, 3]]),
        (",value,j,i,note|0,4,1,1,ok|1,3,2,1,ok|2,5,2,2,new", [[4, 3], [0, 5]]),
        ("k i j|4 1 1|1 1 2|2.5 2 1|3 2 2", A),
        ("j k value|" + FROM_1, A),
        ("1 1 4", [[4]]),
    ],
)
def test_what_has_one_meaning_is_read(lines, expected, read):
    assert read(lines) == expected


@pytest.mark.parametrize(
    "lines",
    [
        "4 1 0|1 3 1|0 1 2",
        "2 0 0|0 4 0|0 0 8",
        "1 0 0|0 1 0|0 0 1",
        "1 2 3|2 1 5|2 2 7",
        "2 -1 0|-1 2 -1|0 -1 2",
        "1.5 2 3|4 5 6|7 8 9",
        "1 2 3|4 5 6|7 8 9|10 11 12",
        "4 1|1 3",
        "4 1 0 0|1 4 1 0|0 1 4 1|0 0 1 4",
    ],
)
def test_a_dense_table_is_never_taken_for_triplets(lines, read):
    with pytest.raises(ValueError, match=r"save a dense matrix as \.npy"):
        read(lines)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("1 1 4|2 1 1|2 2 3", [[4, 0], [1, 3]]),
        ("0 1 4|1 0 1|0 0 3", [[3, 4], [1, 0]]),
        ("1 1 4|3 3 1", [[4, 0, 0], [0, 0, 0], [0, 0, 1]]),
    ],
)
def test_the_line_of_sizes_that_a_refusal_asks_for_cures_it(lines, expected, read):
    with pytest.raises(ValueError, match="a line of just their two sizes"):
        read(lines)
    assert read(f"{len(expected)} {len(expected)}|{lines}") == expected


def test_a_base_that_the_entries_do_not_show_is_asked_for(read):
    with pytest.raises(ValueError, match=r"from 0 or from 1.*'0 0 0'.*'2 2 0'"):
        read("2 2|1 1 5")
    assert read("2 2|1 1 5|0 0 0") == [[0, 0], [0, 5]]
    assert read("2 2|1 1 5|2 2 0") == [[5, 0], [0, 0]]
    with pytest.raises(ValueError, match=r"from 0 or from 1.*first two sizes"):
        read("4 4 2|1 1 5|2 2 5")


@pytest.mark.parametrize(
    ("first", "rest", "with_entry", "with_sizes"),
    [
        ("2 2 3", "2 1 2.5|1 2 1|1 1 4", A, [[4, 1], [2.5, 0]]),
        ("2 2 3", "1 1 2|1 2 4|2 1 8", [[2, 4], [8, 3]], [[2, 4], [8, 0]]),
        ("2 2 4", FROM_0, [[4, 1, 0], [2.5, 3, 0], [0, 0, 4]], A),
    ],
)
def test_a_first_line_that_may_be_an_entry_or_the_sizes(first, rest, with_entry, with_sizes, read):
    with pytest.raises(ValueError, match="move an entry to the end, or"):
        read(f"{first}|{rest}")
    assert read(f"{rest}|{first}") == with_entry
    assert read(f"2 2|{rest}") == with_sizes


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("2 2 5|" + FROM_1, "declare 5 entries where 4 follow"),
        ("2 2 3|1 1 1|2 2 1|3 3 1", "may be an entry, or declare"),
        ("2 5|" + FROM_1, "sizes has 2 5, but its 4 entries"),
        ("2 2|0 0 1|2 2 1", "make a 3 × 3 matrix"),
        (FROM_0 + "|2 2 0", "no entry in row 2"),
        ("2 2 1|3 3 1", "no entry in row 1"),
        ("i j value imag|1 1 4 1|2 2 4 1", "not triplets"),
        ("value x y|1 1 1|2 2 2", "call them i, j and value"),
        ("2,2,|1,1,4|1,2,1", "line 1: a value is missing"),
        ("%%MatrixMarkt matrix coordinate real symmetric|2 2 2|1 1 4|2 2 1", "banner must start"),
        ("n/a 1 4|" + FROM_1, "line 1: .* a value missing"),
        ("# c|1 1 4||2 1.5 1", "line 4: 1.5 is not an index"),
        (FROM_1 + "|2 2", "line 5: expected 3 numbers"),
    ],
)
def test_bad_triplets_are_refused(lines, cause, read):
    with pytest.raises(ValueError, match=cause):
        read(lines)
