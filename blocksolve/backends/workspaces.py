"""Workspaces by number of right-hand sides, in memory that does not grow with use."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import TypeVar

Workspace = TypeVar("Workspace")
Key = tuple[int, Hashable]  # the number of columns, and all else that a workspace depends on

# The latest two stay whatever their size, and a few earlier ones while they have few columns in
# all. So a step that takes turns among some shapes allocates nothing.
LATEST, EARLIER, EARLIER_COLUMNS = 2, 6, 32


class Workspaces(OrderedDict[Key, Workspace]):
    """Keeps the recently used ones, and for good those that a graph has captured."""

    def __init__(self) -> None:
        super().__init__()
        self._captured: set[Key] = set()

    def use(self, key: Key, captured: bool, build: Callable[[], Workspace]) -> Workspace:
        if key not in self:
            self._make_room()
            self[key] = build()
        if captured:
            self._captured.add(key)
        self.move_to_end(key)
        return self[key]

    def _make_room(self) -> None:
        earlier = [key for key in self if key not in self._captured][: 1 - LATEST]
        while len(earlier) > EARLIER or sum(columns for columns, _ in earlier) > EARLIER_COLUMNS:
            del self[earlier.pop(0)]
