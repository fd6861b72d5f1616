"""What every reader refuses from a header alone, before it reads the data."""

from blocksolve._memory import require_tables
from blocksolve.matrix.indices import check_size

# At the peak of loading, an entry is held as a triple twice and in compressed rows once.
BYTES_PER_ENTRY = 44
# A row's pointer, in SciPy's copy and in ours.
BYTES_PER_ROW = 12

COMPLEX = "the values are complex, and blocksolve solves real systems only"


def check_declared(shape: tuple[int, ...], entries: int) -> None:
    """Refuse a matrix that is too large for memory, or for our indices."""
    what = f"a {' × '.join(f'{n:,}' for n in shape)} matrix of {entries:,} entries"
    check_bytes(what, BYTES_PER_ENTRY * entries + BYTES_PER_ROW * max(shape))
    check_size(max(shape), entries)


def check_bytes(what: str, needed: int) -> None:
    require_tables(needed, f"the header declares {what}, which", "a machine with more memory")
