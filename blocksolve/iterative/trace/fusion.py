"""Runs traces in few kernels, on a back end where each costs microseconds to start.

Adjacent operations are joined into *stages*. A stage ends only where all of a vector must be known:
before a product reads it, and after a dot. An iteration of `cg` with Jacobi is four of them.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.fusing import Fuser, Rowwise, Stage
from blocksolve.backends.protocols.iterative import Program, Space, VectorPass
from blocksolve.iterative.trace.recorder import Apply, Operators, Trace, Waits, When


class Fusion:
    """One workspace's traces as stages. They are kept for as long as the operators' arrays are."""

    def __init__(self, fuser: Fuser, space: Space, address: Callable[[Array], int]) -> None:
        self._fuser, self._space, self._address = fuser, space, address
        self._rowwise: dict[str, Rowwise] = {}
        self._fused: dict[tuple[int, Waits], tuple[Trace, Trace]] = {}  # each with its original
        self._loop: tuple[Callable[[], None], Callable[[], None]] | None = None

    def follow(self, operators: Operators) -> bool:
        """Take the operators of a solve, and say whether stages can do the work of them all."""
        rowwise = {name: each for name, each in operators.items() if isinstance(each, Rowwise)}
        if self._places(rowwise) != self._places(self._rowwise):
            self._fused, self._loop, self._rowwise = {}, None, rowwise
        return len(rowwise) == len(operators)

    def fuse(self, trace: Trace, waits: Waits) -> Trace:
        """The same work, as prepared calls between the operations that the host must take."""
        if (key := (id(trace), waits)) not in self._fused:
            looks = waits == "always" or (waits == "seldom" and _has_waits(trace))
            parts = self._join(trace if looks else _inline(trace))
            fused: list[Any] = []
            for kind, group in itertools.groupby(parts, type):
                run = list(group)
                fused += [self._fuser.prepare(run)] if kind is Stage else run
            self._fused[key] = trace, tuple(fused)
        return self._fused[key][1]

    def iterate(
        self, traces: tuple[Trace, ...], count: int, pending: int, read: Callable[[int], np.ndarray]
    ) -> None:
        """Take iterations, `count` to a host call, until the register `pending` is 0 in all.

        Each trace ends in a checkpoint, which is left out. A system that is due for it rests until
        the host has seen that. It restarts the method, so any of the traces can come next.
        """
        if self._loop is None:
            # What follows an iteration's last program shares a stage with the start of the next.
            halves = [_split(trace) for trace in traces]
            rotated = [operation for head, tail in halves for operation in tail[:-1] + head]
            stages, ending = (list(self._join(_inline(each))) for each in (rotated, halves[0][1]))
            repeated = self._fuser.repeat(stages, count // len(traces), pending)
            self._loop = repeated, self._fuser.prepare(ending)
        iterations, checkpoint = self._loop
        iterations()
        while (work := read(pending)).any():
            if work.min() < 0:
                checkpoint()
            if work.max() > 0:
                iterations()

    def _places(self, operators: dict[str, Rowwise]) -> dict[str, tuple[int, ...]]:
        return {
            name: (id(each.tables), self._address(each.values), id(each.failed))
            for name, each in operators.items()
        }

    def _join(self, operations: Iterable[Any]) -> Iterator[Any]:
        """Stages, and between them whatever cannot be in one."""
        stage, source = Stage(), None  # the vector that its operator reads
        for operation in operations:
            kind = type(operation)
            joins = kind in (Program, VectorPass) or (
                kind is Apply and operation.operator in self._rowwise
            )
            if any(stage) and not (joins and _has_room(stage, source, operation)):
                yield stage
                stage, source = Stage(), None
            if not joins:
                yield operation
            elif kind is Program:
                stage = stage._replace(program=operation)
            elif kind is Apply:
                operator = self._rowwise[operation.operator], operation.matvec(self._space)
                stage, source = stage._replace(operator=operator), operation.source
            else:
                stage = stage._replace(second=operation) if any(stage) else Stage(operation)
        if any(stage):
            yield stage


def _has_room(stage: Stage, source: int | None, operation: Any) -> bool:
    """A pass with dots is followed by the program that totals them, so it is always the last."""
    if stage.program or type(operation) is Program:
        return not stage.program
    if type(operation) is VectorPass:
        return not stage.second and operation.out != source
    writes_source = stage.first is not None and stage.first.out == operation.source
    return not (stage.operator or stage.second or writes_source)


def _inline(trace: Iterable[Any]) -> Iterator[Any]:
    """With the body of each `When` in its place."""
    for operation in trace:
        yield from _inline(operation.body) if type(operation) is When else [operation]


def _has_waits(trace: Trace) -> bool:
    return any(
        type(each) is When and (each.worth_a_wait or _has_waits(each.body)) for each in trace
    )


def _split(trace: Trace) -> tuple[Trace, Trace]:
    """Up to its last program, and from there on."""
    cut = max(place for place, operation in enumerate(trace) if type(operation) is Program) + 1
    return trace[:cut], trace[cut:]
