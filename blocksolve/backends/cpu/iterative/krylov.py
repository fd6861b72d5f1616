"""The two kernels that Krylov methods are made of: a pass over vectors, and scalar programs.

A chunk of rows has one owner. Its sums run in lanes of a fixed width, and chunks are added in
order, so no bit depends on the threads.
"""

import math
from typing import NamedTuple

import numpy as np

from blocksolve._runtime.jit import inline
from blocksolve.analysis.indexing import Indices
from blocksolve.backends.cpu.llvm.floats import convert
from blocksolve.backends.cpu.llvm.spans import Span, numbers, vectors
from blocksolve.backends.cpu.llvm.vectors import (
    Vector,
    absolute,
    at_least,
    fma,
    fold,
    lanes_of,
    splat,
)
from blocksolve.backends.cpu.runtime.scheduler import parallel
from blocksolve.backends.cpu.runtime.shares import share_of
from blocksolve.backends.cpu.runtime.threads import workers_for
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.iterative import (
    LARGEST_NORMALIZER,
    Op,
    Program,
    Space,
    VectorPass,
)

CHUNK_ROWS = 1024  # so many that adding the chunks' sums costs nothing
# A pass does all its work on this many rows before it goes on. Its vectors thus stream from memory
# side by side, which is much faster than one after another.
LANES = lanes_of(32)
NANOSECONDS_PER_NUMBER, NANOSECONDS_PER_INSTRUCTION = 0.4, 1.5


class _Chunk(NamedTuple):
    """One system's share of a chunk."""

    rows: Span  # of vector 0
    length: int  # from one vector to the next
    registers: Span
    systems: int  # from one register to the next
    sums: Span  # of dot 0
    apart: int  # from one dot's sum to the next
    weights: Span  # of the rows


def run_pass(vector_pass: VectorPass, space: Space) -> None:
    touched = (len(vector_pass.terms) + len(vector_pass.dots) + 1) * space.vectors[0].size
    workers = workers_for(NANOSECONDS_PER_NUMBER * touched, space.partials[0].size)
    vectors, registers, partials, (weights, _) = space
    _run_pass(workers, *vector_pass, vectors, registers, partials, weights)


def compute(program: Program, space: Space) -> None:
    systems = space.registers.shape[1]
    workers = workers_for(NANOSECONDS_PER_INSTRUCTION * len(program.code) * systems, systems)
    _compute(workers, *program, space.registers, space.partials, space.scaling.extremes)


@parallel
def _run_pass(
    worker: int,
    workers: int,
    out: int,
    gate: int,
    terms: Indices,
    dots: Indices,
    space: Array,
    registers: Array,
    partials: Array,
    weights: Array,
) -> None:
    """See `VectorPass`, and `Space` for the layout. A worker owns chunks, and their partials."""
    pass_share(worker, workers, out, gate, terms, dots, space, registers, partials, weights)


@inline
def pass_share(
    worker: int,
    workers: int,
    out: int,
    gate: int,
    terms: Indices,
    dots: Indices,
    space: Array,
    registers: Array,
    partials: Array,
    weights: Array,
) -> None:
    """One column goes in lanes, and several by rows."""
    (_, worlds, n, columns), chunks = space.shape, partials.shape[2]
    length, systems = worlds * n * columns, worlds * columns
    begin, end = share_of(worlds * chunks, worker, workers)
    for job in range(begin, end):
        world, place = divmod(job, chunks)
        count = min(CHUNK_ROWS, n - place * CHUNK_ROWS)
        in_lanes = count - count % len(LANES) if columns == 1 else 0
        for column in range(columns):
            system = world * columns + column
            if registers[gate, system] == 0:
                continue
            first = world * n + place * CHUNK_ROWS
            rows = numbers(space, first * columns + column)
            own, sums = numbers(registers, system), numbers(partials, system * chunks + place)
            chunk = _Chunk(
                rows, length, own, systems, sums, systems * chunks, numbers(weights, first)
            )
            for d in range(len(dots)):
                sums[d * chunk.apart] = 0
            for i in range(0, in_lanes, len(LANES)):
                if out >= 0:
                    _combine_lanes(chunk, out, terms, i)
                _dot_lanes(chunk, dots, i)
            if out >= 0:
                _combine_rest(chunk, out, terms, in_lanes, count, columns)
            _dot_rest(chunk, dots, in_lanes, count, columns)


@inline
def _lanes(chunk: _Chunk, vector: int, i: int) -> Vector:
    return convert(vectors(chunk.rows, vector * chunk.length + i, LANES)[0], 0.0)


@inline
def _combine_lanes(chunk: _Chunk, out: int, terms: Indices, i: int) -> None:
    term, total = numbers(terms, 0), splat(np.float64(0), LANES)
    for t in range(len(terms)):
        weight = chunk.registers[term[2 * t] * chunk.systems]
        if weight != 0:
            total = fma(total, weight, _lanes(chunk, term[2 * t + 1], i))
    vectors(chunk.rows, out * chunk.length + i, LANES)[0] = convert(total, chunk.rows[0])


@inline
def _weighting(chunk: _Chunk, register: int) -> tuple[float, float]:
    """The least weight of a dot's rows, and the factor on their own."""
    if register < 0:
        return 1.0, 0.0
    pair = numbers(chunk.registers, register * chunk.systems)
    return pair[0], pair[chunk.systems]


@inline
def _dot_lanes(chunk: _Chunk, dots: Indices, i: int) -> None:
    dot = numbers(dots, 0)
    for d in range(len(dots)):
        left, right, (least, factor) = dot[3 * d], dot[3 * d + 1], _weighting(chunk, dot[3 * d + 2])
        if least == 1 and factor == 0:
            u = _lanes(chunk, left, i)
            total = fold(absolute(u) if right < 0 else u * _lanes(chunk, right, i))
        else:
            w = at_least(vectors(chunk.weights, i, LANES)[0] * factor, least)
            u = w * _lanes(chunk, left, i)
            total = fold(absolute(u) if right < 0 else u * (w * _lanes(chunk, right, i)))
        chunk.sums[d * chunk.apart] += total


@inline
def _combine_rest(
    chunk: _Chunk, out: int, terms: Indices, first: int, stop: int, stride: int
) -> None:
    term = numbers(terms, 0)
    for i in range(first, stop):
        row, total = numbers(chunk.rows, i * stride), 0.0
        for t in range(len(terms)):
            weight = chunk.registers[term[2 * t] * chunk.systems]
            if weight != 0:
                total += weight * row[term[2 * t + 1] * chunk.length]
        row[out * chunk.length] = total


@inline
def _dot_rest(chunk: _Chunk, dots: Indices, first: int, stop: int, stride: int) -> None:
    dot = numbers(dots, 0)
    for d in range(len(dots)):
        u, other = numbers(chunk.rows, dot[3 * d] * chunk.length), dot[3 * d + 1]
        v, total = numbers(chunk.rows, other * chunk.length), 0.0
        least, factor = _weighting(chunk, dot[3 * d + 2])
        for i in range(first, stop):
            w = max(factor * chunk.weights[i], least) if factor != 0 else least
            entry = w * u[i * stride]
            total += abs(entry) if other < 0 else entry * (w * v[i * stride])
        chunk.sums[d * chunk.apart] += total


@parallel
def _compute(
    worker: int,
    workers: int,
    code: Indices,
    constants: Array,
    registers: Array,
    partials: Array,
    extremes: Array,
) -> None:
    """See `Op`. A worker owns the registers of a range of systems."""
    compute_share(worker, workers, code, constants, registers, partials, extremes)


@inline
def compute_share(
    worker: int,
    workers: int,
    code: Indices,
    constants: Array,
    registers: Array,
    partials: Array,
    extremes: Array,
) -> None:
    """Take the systems through one instruction at a time."""
    first, stop = share_of(registers.shape[1], worker, workers)
    for line in range(len(code)):
        op, target = code[line, 0], code[line, 1]
        a, b, c = code[line, 2], code[line, 3], code[line, 4]
        for s in range(first, stop):
            r = registers[:, s]
            if op == Op.CONSTANT:
                r[target] = constants[a]
            elif op == Op.TOTAL:
                for i in range(c):
                    r[target + i] = 0
                    for chunk in range(partials.shape[2]):
                        r[target + i] += partials[a + i, s, chunk]
            elif op == Op.EXTREME:
                world, r[target] = s * len(extremes) // registers.shape[1], 0
                for part in range(extremes.shape[2]):
                    r[target] = max(r[target], extremes[world, a, part])
            elif op == Op.AXPY:
                for i in range(c if r[b] != 0 else 0):
                    r[target + i] += r[a + i] * r[b]
            elif op == Op.ROTATE:
                for i in range(c):
                    u, v, cosine, sine = r[target + i], r[target + i + 1], r[a + i], r[b + i]
                    r[target + i], r[target + i + 1] = cosine * u + sine * v, cosine * v - sine * u
            else:
                r[target] = _evaluate(op, r[a], r[b], r[c])


@inline
def _evaluate(op: int, a: float, b: float, c: float) -> float:
    if op == Op.SELECT:
        return b if a != 0 else c
    if op == Op.MULTIPLY:
        return a * b
    if op == Op.ADD:
        return a + b
    if op == Op.SUBTRACT:
        return a - b
    if op == Op.DIVIDE:
        return a / b
    if op == Op.LESS:
        return a < b
    if op == Op.AT_MOST:
        return a <= b
    if op == Op.SQRT:
        return math.sqrt(a)
    if op == Op.ABS:
        return abs(a)
    return math.ldexp(1.0, min(-math.frexp(a)[1], LARGEST_NORMALIZER)) if 0 < a < math.inf else 1.0
