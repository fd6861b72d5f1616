"""A plan's triangle, which it need not keep once its tables are built."""

from collections.abc import Callable

from blocksolve.analysis.indexing import table_bytes
from blocksolve.analysis.lower import Lower
from blocksolve.analysis.nodes import Nodes

Reader = Callable[[], tuple[Lower, Nodes]]


class Triangle:
    """A triangle and its nodes, which take two or three times the room of the pattern.

    Few plans look at them again. So if they can be read anew, they may be dropped until then.
    """

    def __init__(self, lower: Lower, nodes: Nodes, read_again: Reader | None) -> None:
        self._held: tuple[Lower, Nodes] | None = lower, nodes
        self._bytes = table_bytes(self._held)
        self._read_again = None if len(lower.mirrors) else read_again  # each step checks mirrors

    @property
    def nbytes(self) -> int:
        return 0 if self._held is None else self._bytes

    def get(self) -> tuple[Lower, Nodes]:
        held = self._held  # another thread may drop it
        if held is None:
            assert self._read_again is not None
            held = self._held = self._read_again()
        return held

    def drop(self) -> None:
        if self._read_again is not None:
            self._held = None
