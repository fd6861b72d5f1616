"""The tables that a back end derives from a pattern, kept for its next use."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

from blocksolve.analysis.indexing import bytes_by_id

Tables = TypeVar("Tables")


class Memo:
    """Tables that are derived once and then shared, such as a plan's on one device.

    A key must hold all that its tables depend on, the pattern aside.
    """

    def __init__(self) -> None:
        self._tables: dict[object, Any] = {}
        self._sizes: dict[int, int] = {}
        self._uncounted: list[Any] = []  # most memos are never asked for their size
        self._scope: object = None

    @property
    def nbytes(self) -> int:
        with contextlib.suppress(IndexError):  # another thread may take the last
            while self._uncounted:
                self._sizes.update(bytes_by_id(self._uncounted.pop()))
        return sum(self._sizes.values())

    def get(self, key: object, build: Callable[[], Tables]) -> Tables:
        if (key := (self._scope, key)) not in self._tables:
            self._uncounted.append(self._tables.setdefault(key, build()))
        return self._tables[key]

    def within(self, scope: object) -> "Memo":
        """The same store, under keys that no other scope shares."""
        view = Memo()
        view.__dict__.update(self.__dict__, _scope=(self._scope, scope))
        return view

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Memo, ()
