"""A factor's `Run`: the tasks of all its stages, as one native call."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np

from blocksolve.backends.cpu.direct.work import Work
from blocksolve.backends.cpu.runtime.frames import Frame, writer
from blocksolve.backends.cpu.runtime.scheduler import Task, TaskList, new_board
from blocksolve.backends.cpu.runtime.threads import RECORDING, get_num_threads
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import FULL

MOST_LISTS = 32  # there is one for each number of right-hand sides

# The fields of `Work` that change from call to call come first, and end with this one.
_CALL_FIELDS = Work._fields.index("columns") + 1
_NOTHING = np.empty(0)


class Demand(NamedTuple):
    """All that the choice of tasks depends on, the number of threads aside."""

    factors: bool
    columns: int
    masked: bool


class Stage(Protocol):
    def tasks(self, demand: Demand) -> Iterable[Task]: ...


class Sequence:
    """It asks the stages for their tasks once for each demand. A call rewrites only a few cells."""

    def __init__(self, stages: list[Stage], work: Work) -> None:
        self._stages, self._blank, self._board = stages, work, new_board()
        self._work = Frame(work._replace(board=self._board))
        self._set_call = writer(work[:_CALL_FIELDS])
        self._lists: dict[tuple[bool, int, bool, int], TaskList] = {}

    def __call__(
        self,
        values: Array | None,
        b: Array | None,
        x: Array | None,
        columns: int,
        where: Array | None = None,
        operation: int = FULL,
        rcond: float = 0.0,
    ) -> bool:
        factors, masked = values is not None, where is not None
        values = _NOTHING if values is None else values
        where = _NOTHING if where is None else where
        if b is None or x is None:
            b = x = _NOTHING
        if (recording := RECORDING.get()) is not None:
            work = Frame(self._blank._replace(board=recording.board))
            cells = recording.cells_for(values, b, x, where)
            self._set_call(work.bytes, 0, *cells, factors, operation, rcond, columns)
            recording.add_tasks(self._tasks(Demand(factors, columns, masked)), work)
            return True
        key = factors, columns, masked, get_num_threads()
        tasks = self._lists.get(key) or self._lay_out(key)
        arrays = id(values), values.size, id(b), b.size, id(x), x.size, id(where), where.size
        self._set_call(self._work.bytes, 0, *arrays, factors, operation, rcond, columns)
        return tasks.run()

    def _tasks(self, demand: Demand) -> list[Task]:
        return [task for stage in self._stages for task in stage.tasks(demand)]

    def _lay_out(self, key: tuple[bool, int, bool, int]) -> TaskList:
        tasks = self._tasks(Demand(*key[:3]))
        if len(self._lists) >= MOST_LISTS:
            self._lists.clear()
        self._lists[key] = laid_out = TaskList(tasks, self._work, self._board)
        return laid_out
