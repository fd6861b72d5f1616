"""Index tables for a pattern that may change from call to call."""

from typing import Generic, TypeVar

from blocksolve.backends.protocols.backend import Backend

Key = TypeVar("Key")
Tables = TypeVar("Tables")


class LastTables(Generic[Key, Tables]):
    """The uploaded tables of the last few keys. Those that a graph recorded are kept for life."""

    def __init__(self, backend: Backend, room: int = 1) -> None:
        self._backend, self._room = backend, room
        self._recent: list[tuple[Key, Tables]] = []  # the current one comes first
        self._recorded: dict[int, Tables] = {}

    def select(self, key: Key) -> bool:
        """Make `key`'s tables the current ones if they are held, and say whether they were."""
        for place, (held, _) in enumerate(self._recent):
            if held is key or held == key:
                self._recent.insert(0, self._recent.pop(place))
                return True
        return False

    def add(self, key: Key, tables: Tables) -> None:
        self._recent = [(key, self._backend.upload(tables)), *self._recent][: self._room]

    def use(self) -> Tables:
        tables = self._recent[0][1]
        if self._backend.is_recording():
            self._recorded[id(tables)] = tables
        return tables
