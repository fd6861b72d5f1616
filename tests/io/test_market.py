"""Matrix Market files, clean, as people save them, and malformed."""

import bz2
import gzip
import json
import lzma
import os
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse

import blocksolve as bs
from blocksolve.io import market

GENERAL = "%%MatrixMarket matrix coordinate real general\n"
CLEAN = GENERAL + "2 3 3\n1 1 1.5e2\n2 1 -2.5e-103\n2 3 4\n"
VALUES = [[150, 0, 0], [-2.5e-103, 0, 4]]


@pytest.fixture(params=[market.PIECE_CHARACTERS, 3])
def load(request, tmp_path, monkeypatch):
    """Loads text or bytes in one piece, and a line or so at a time."""
    monkeypatch.setattr(market, "PIECE_CHARACTERS", request.param)

    def load(content):
        path = tmp_path / "A.mtx"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return bs.load(path)

    return load


SAVED = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16, big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "Latin-1 comment": CLEAN.replace("general\n", "general\n% Müller\n").encode("latin-1"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "a blank for the last line end": CLEAN.rstrip() + " ",
    "DOS's end mark": CLEAN + "\x1a",
    "tabs": CLEAN.replace(" ", "\t"),
    "blank lines and indents": "\n" + CLEAN.replace("\n", " \n\n  "),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "upper case": CLEAN.upper(),
    "lower case": CLEAN.lower(),
    "one percent sign": CLEAN[1:],
    "comments": "% first\n" + CLEAN.replace("\n2", " % beside\n% between\n# too\n2"),
    "D exponents": CLEAN.replace("5e2", "5D+02").replace("5e-", "5d-"),
    "exponent with no letter": CLEAN.replace("5e-", "5-"),
    "plus signs": CLEAN.replace(" 4", " +4"),
    "indices as reals": CLEAN.replace("2 1 ", "2.0e0 1.0 "),
    "reals called integer": CLEAN.replace("real", "integer"),
    "gzip": gzip.compress(CLEAN.replace("\n", "\r").encode("utf-8-sig")),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
}


def test_a_file_as_people_save_it_reads_as_the_clean_one(load):
    for name, content in SAVED.items():
        assert load(content).to_scipy().toarray().tolist() == VALUES, name


KINDS = [
    ("matrix coordinate real symmetric", "2 2 2|1 1 4|2 1 3", [[4, 3], [3, 0]]),
    ("matrix coordinate real hermitian", "2 2 2|1 1 4|1 2 3", [[4, 3], [3, 0]]),
    ("matrix coordinate real symmetric", "3 3 2|2 1 4|1 3 5", [[0, 4, 5], [4, 0, 0], [5, 0, 0]]),
    ("matrix coordinate real skew-symmetric", "2 2 1|2 1 3", [[0, -3], [3, 0]]),
    ("matrix coordinate pattern symmetric", "2 2 2|2 1|2 2", [[0, 1], [1, 1]]),
    ("matrix coordinate integer general", "1 1 2|1 1 3|1 1 4", [[7]]),
    ("matrix coordinate real general", "1 2 0", [[0, 0]]),
    ("matrix array real general", "2 3|1|2|3|4|5|6", [[1, 3, 5], [2, 4, 6]]),
    ("matrix array real symmetric", "3 3|1|2|3|4|5|6", [[1, 2, 3], [2, 4, 5], [3, 5, 6]]),
    ("matrix array real skew-symmetric", "3 3|1|2|3", [[0, -1, -2], [1, 0, -3], [2, 3, 0]]),
    ("matrix array real general", "0 0", []),
    ("vector coordinate real general", "3 1|2 5", [[0], [5], [0]]),
    ("vector array real general", "2|7|8", [[7], [8]]),
]


def text_of(banner, lines):
    return f"%%MatrixMarket {banner}\n" + lines.replace("|", "\n") + "\n"


def test_each_kind_of_file_gives_the_whole_matrix(load):
    for banner, lines, expected in KINDS:
        A = load(text_of(banner, lines))
        assert isinstance(A, bs.CSR)
        assert (A.dtype, A.to_scipy().toarray().tolist()) == (np.float64, expected), banner


def test_stored_zeros_stay_in_the_pattern_and_an_arrays_zeros_do_not(load):
    assert load(GENERAL + "2 2 2\n1 1 0\n2 2 1\n").nnz == 2
    assert load(text_of("matrix array real general", "2 1|0|1")).nnz == 1


# SciPy's reader takes most of these for other numbers, and crashes on some.
BAD_LINES = {
    "2 2 1,5\n": "'1,5' is not a number; write a decimal point",
    "2 2 1.5abc\n": "'1.5abc' is not a number",
    "2 2 1.2.3\n": "'1.2.3' is not a number",
    "2 2 1e5.5\n": "'1e5.5' is not a number",
    "2 2 1.#INF\n": "'1.#INF' is not a number",
    "2 2 1_0\n": "'1_0' is not a number",
    "2 2 1\0\n": "is not a number",
    "2 2 1e": "'1e' is not a number",
    "2 1-5\n": "'1-5' is not a number",
    "2 2 1.5 7\n": "expected 3 numbers, but found '2 2 1.5 7'",
    "2 1.5\n": "expected 3 numbers",
    "2 2": "the file is cut short",
    "2 1.5 2\n": "the column is 1.5, but must be a whole number from 1 to 2",
    "0 2 1\n": "the row is 0",
    "2 3 1\n": "the column is 3",
    "4294967297 2 1\n": "the row is 4294967297",
}


def test_a_bad_entry_is_named_with_its_line(load):
    for line, cause in BAD_LINES.items():
        with pytest.raises(ValueError, match=rf"A\.mtx: line 5: .*{re.escape(cause)}"):
            load(GENERAL + "% comment\n2 2 2\n1 1 1\n" + line)


BAD_FILES = [
    ("matrix coordinate real general", "2 2 2|1 1 1", "cut short: it has 1 of the 2 entries"),
    ("matrix coordinate real general", "2 2 1|1 1 1|2 2 1", "more than the 1 entries"),
    ("matrix coordinate real general", "% only this", "ends before the line of sizes"),
    ("matrix coordinate real general", "2 -2 1", "line 2: expected the sizes"),
    ("matrix coordinate real general", "2 2", r"sizes \(rows, columns, entries\)"),
    ("matrix coordinate real", "1 1 0", "four words"),
    ("matrix coordinate real symetric", "1 1 0", "the symmetry is 'symetric'"),
    ("matrix coordinate real symmetric", "2 2 2|2 1 1|1 2 1", r"both \(2, 1\) and \(1, 2\)"),
    ("matrix coordinate real skew-symmetric", "2 2 1|2 2 1", r"\(2, 2\) .* must be zero"),
    ("matrix coordinate pattern general", "2 2 1|1 1 5", "line 3: expected 2 numbers"),
    ("matrix array pattern general", "1 1|1", "cannot be a pattern"),
    ("matrix array real general", "2 2|1 2|3 4", "line 3: expected 1 number,"),
    ("matrix array real general", "0 1|1", "more than the 0 entries"),
    ("matrix array real symmetric", "3 1|1|2|3", "cannot be 3 × 1"),
    ("matrix array real symmetric", "2 2|1|2", "cut short"),
    ("matrix array real symmetric", "2 2|1|2|2|3", "call it 'general'"),
]


def test_a_malformed_or_ambiguous_file_is_refused(load):
    for banner, lines, cause in BAD_FILES:
        with pytest.raises(ValueError, match=rf"A\.mtx: .*{cause}"):
            load(text_of(banner, lines))
    with pytest.raises(ValueError, match="line 6: 'more' is not a number"):
        load(CLEAN + "more\n")
    with pytest.raises(ValueError, match="line 1: 'title' comes before"):
        load("title\n" + CLEAN)
    with pytest.raises(TypeError, match=r"A\.mtx: the values are complex"):
        load(text_of("matrix coordinate complex general", "1 1 1|1 1 1 2"))


def test_a_header_that_declares_more_than_memory_holds_is_refused(load):
    for format, sizes in ("coordinate", f"9 9 {10**14}"), ("coordinate", f"{10**14} 1 0"):
        with pytest.raises(MemoryError, match=r"A\.mtx: the header declares .* GB"):
            load(text_of(f"matrix {format} real general", sizes))
    with pytest.raises(MemoryError, match="10,000,000 × 10,000,000"):
        load(text_of("matrix array real general", "10000000 10000000|1"))


def test_a_file_that_is_cut_inside_its_last_number_is_refused(write):
    def load(content):
        return bs.load(write(content))

    content = GENERAL + "2 2 2\n1 1 -1.250000e+00\n2 2 3.125000e-02"
    for lost in range(1, 12):
        with pytest.raises(ValueError, match=r"line 4: .*(cut short|not a number)"):
            load(content[:-lost])
    assert load(content).data.tolist() == [-1.25, 0.03125]
    assert load(content[:-10] + "\n").data.tolist() == [-1.25, 3]  # as the error advises


@pytest.mark.parametrize("field", ["real", "pattern", "array"])
def test_a_large_clean_file_keeps_every_bit(field, tmp_path, rng):
    A = scipy.sparse.random_array((100, 100), density=0.3, random_state=rng).toarray()
    A = (A != 0) * 1.0 if field == "pattern" else A * 10.0 ** rng.integers(-200, 200, A.shape)
    written = A if field == "array" else scipy.sparse.coo_array(A)
    scipy.io.mmwrite(tmp_path / "A.mtx", written, field=field.replace("array", "real"))
    content = (tmp_path / "A.mtx").read_bytes()
    for saved in content, gzip.compress(content.replace(b"\n", b"\r\n"), 1):
        (tmp_path / "A.mtx").write_bytes(saved)
        np.testing.assert_array_equal(bs.load(tmp_path / "A.mtx").to_scipy().toarray(), A)
    (tmp_path / "A.mtx").write_bytes(saved[: len(saved) * 3 // 4])
    with pytest.raises(ValueError, match="cut short"):
        bs.load(tmp_path / "A.mtx")


def test_the_corpus_reads_to_its_known_sums():
    if "BLOCKSOLVE_CORPUS" not in os.environ:
        pytest.skip("BLOCKSOLVE_CORPUS is not set")
    folder = Path(os.environ["BLOCKSOLVE_CORPUS"], "formats")
    samples = json.loads((folder / "expected.json").read_text())
    del samples["_about"]
    for name, known in samples.items():
        if "complex" in known["covers"]:
            with pytest.raises(TypeError, match="complex"):
                bs.load(folder / name)
            continue
        A = bs.load(folder / name)
        assert (list(A.shape), np.count_nonzero(A.data)) == (known["shape"], known["nnz"]), name
        assert [A.data.sum(), abs(A.data).sum()] == pytest.approx([known["sum"], known["abs_sum"]])
