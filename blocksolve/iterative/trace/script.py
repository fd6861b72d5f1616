"""Lays a whole solve out as a `Script`, which the CPU runs without returning to Python."""

import numpy as np

from blocksolve.backends.cpu.iterative.script import Do, Script, is_for_one_thread, run_script
from blocksolve.backends.protocols.fusing import Rowwise
from blocksolve.backends.protocols.iterative import Program, Space, VectorPass
from blocksolve.iterative.trace.recorder import Apply, Operators, Scalar, Trace

LINE_CELLS = 7


class _Table:
    """Joins tables. Those that are the first rows of one table share its place."""

    def __init__(self, width: int) -> None:
        self._parts, self._rows = [np.empty((0, width), np.int32)], 0
        self._places: dict[int, int] = {}
        self.longest = 0

    def add(self, table: np.ndarray) -> tuple[int, int]:
        """Its range of rows."""
        whole = table if table.base is None else table.base
        if id(whole) not in self._places:
            self._places[id(whole)], self._rows = self._rows, self._rows + len(whole)
            self._parts.append(whole)
        first, self.longest = self._places[id(whole)], max(self.longest, len(table))
        return first, first + len(table)

    def joined(self) -> np.ndarray:
        return np.concatenate(self._parts)


class Scripted:
    """`start`; then `iterations` in turn, while any system is `active`; and then `finish`."""

    def __init__(
        self, start: Trace, iterations: tuple[Trace, ...], active: Scalar, finish: Trace
    ) -> None:
        self._lines: list[list[int]] = []
        self._calls: dict[int, Apply] = {}  # by line
        tables = terms, dots, code = _Table(2), _Table(3), _Table(5)
        self._add(start, *tables)
        top, exits = len(self._lines), [[Do.TURN, active.register] for _ in iterations]
        for line, trace in zip(exits, iterations, strict=True):
            self._lines.append(line)
            self._add(trace, *tables)
        self._lines.append([Do.JUMP, top])
        for line in exits:
            line.append(len(self._lines))
        self._add(finish, *tables)
        lines = np.array([line + [0] * (LINE_CELLS - len(line)) for line in self._lines], np.int32)
        self._script = Script(lines, *(table.joined() for table in tables))
        self._longest = max(terms.longest, dots.longest) + 1, code.longest

    def suits(self, space: Space) -> bool:
        return is_for_one_thread(space, *self._longest)

    def run(self, space: Space, operators: Operators, turns: int) -> None:
        A = operators["exact"]
        stored = (A.tables, A.values) if isinstance(A, Rowwise) else (None, None)
        for line in run_script(self._script, space, turns, *stored):
            call = self._calls[line]
            operators[call.operator](call.matvec(space))

    def _add(self, trace: Trace, terms: _Table, dots: _Table, code: _Table) -> None:
        for operation in trace:
            line: list[int] = []
            self._lines.append(line)
            if isinstance(operation, Program):
                line += Do.PROGRAM, *code.add(operation.code)
            elif isinstance(operation, VectorPass):
                ranges = *terms.add(operation.terms), *dots.add(operation.dots)
                line += Do.PASS, operation.out, operation.gate, *ranges
            elif isinstance(operation, Apply):
                name, *operands, rhs = self._calls[len(self._lines) - 1] = operation
                line += Do.PRODUCT if name == "exact" else Do.CALL, *operands
                line.append(-1 if rhs is None else rhs)
            else:
                self._add(operation.body, terms, dots, code)
                line += Do.WHEN, operation.flag, len(self._lines)
