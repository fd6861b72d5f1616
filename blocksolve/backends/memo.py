"""The tables that a back end derives from a pattern, kept for its next use."""

from collections.abc import Callable
from typing import Any, TypeVar

from blocksolve._locks import new_shared_lock
from blocksolve.analysis.indexing import table_bytes

Tables = TypeVar("Tables")


class Memo:
    """Tables that are derived once and then shared, such as a plan's on one device."""

    def __init__(self) -> None:
        self._tables: dict[object, Any] = {}
        self._lock = new_shared_lock()
        self._sizes: dict[int, int] = {}
        self.nbytes = 0

    def get(self, key: object, build: Callable[[], Tables]) -> Tables:
        if key not in self._tables:
            tables = build()
            with self._lock:
                self._tables.setdefault(key, tables)
                self.nbytes = table_bytes(self._tables[key], self._sizes)
        return self._tables[key]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Memo, ()
