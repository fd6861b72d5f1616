"""Index tables for a pattern that may change from call to call."""

from typing import Generic, TypeVar, cast

from blocksolve.backends.protocol import Backend

Key = TypeVar("Key")
Tables = TypeVar("Tables")


class LastTables(Generic[Key, Tables]):
    """The uploaded tables of the last key. Those that a graph has recorded are kept for life."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._last: tuple[Key, Tables] | None = None
        self._recorded: dict[int, Tables] = {}

    def holds(self, key: Key) -> bool:
        return self._last is not None and (self._last[0] is key or self._last[0] == key)

    def replace(self, key: Key, tables: Tables) -> None:
        self._last = key, self._backend.upload(tables)

    def use(self) -> Tables:
        tables = cast(tuple[Key, Tables], self._last)[1]
        if self._backend.is_recording():
            self._recorded[id(tables)] = tables
        return tables
