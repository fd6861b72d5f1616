"""The two kernels that Krylov methods are made of: a pass over vectors, and scalar programs.

A chunk of rows has one owner. Its sums run in lanes of a fixed width, and chunks are added in
order, so no bit depends on the threads.
"""

import math

import numpy as np

from blocksolve._jit import kernel, step
from blocksolve.analysis.indexing import Indices
from blocksolve.backends.cpu import threads
from blocksolve.backends.cpu.floats import convert
from blocksolve.backends.cpu.simd import absolute, fma, horizontal_sum, lanes_of, splat
from blocksolve.backends.cpu.spans import Span, numbers, vectors
from blocksolve.backends.cpu.threads import share_of
from blocksolve.backends.iterative_protocol import Op, Program, Space, Sweep
from blocksolve.backends.protocol import Array

# A chunk of each of some twenty vectors stays in L2 between a sweep's sum and its dots.
CHUNK_ROWS = 1024
LANES = lanes_of(16)  # four AVX2 registers, which hide the latency of a sum
NANOSECONDS_PER_NUMBER, NANOSECONDS_PER_INSTRUCTION = 0.4, 1.5


def sweep(sweep: Sweep, space: Space) -> None:
    touched = (len(sweep.terms) + len(sweep.dots) + 1) * space.vectors[0].size
    workers = threads.workers_for(NANOSECONDS_PER_NUMBER * touched, space.partials[0].size)
    threads.run(_sweep, workers, *sweep, *space)


def compute(program: Program, space: Space) -> None:
    systems = space.registers.shape[1]
    workers = threads.workers_for(
        NANOSECONDS_PER_INSTRUCTION * len(program.code) * systems, systems
    )
    threads.run(_compute, workers, *program, space.registers, space.partials)


@kernel
def _sweep(
    worker: int,
    workers: int,
    out: int,
    gate: int,
    terms: Indices,
    dots: Indices,
    space: Array,
    registers: Array,
    partials: Array,
) -> None:
    (_, worlds, n, columns), chunks = space.shape, partials.shape[2]
    length, (begin, end) = worlds * n * columns, share_of(worlds * chunks, worker, workers)
    for job in range(begin, end):
        world, chunk = divmod(job, chunks)
        count = min(CHUNK_ROWS, n - chunk * CHUNK_ROWS)
        in_lanes = count - count % len(LANES) if columns == 1 else 0
        for column in range(columns):
            system = world * columns + column
            if registers[gate, system] == 0:
                continue
            rows = numbers(space, (world * n + chunk * CHUNK_ROWS) * columns + column)
            if out >= 0:
                weights = numbers(registers, system)
                _combine_lanes(rows, length, out, terms, weights, registers.shape[1], in_lanes)
                for i in range(in_lanes, count):
                    total = 0.0
                    for t in range(len(terms)):
                        if registers[terms[t, 0], system] != 0:
                            term = rows[terms[t, 1] * length + i * columns]
                            total += registers[terms[t, 0], system] * term
                    rows[out * length + i * columns] = total
            for d in range(len(dots)):
                u, v = numbers(rows, dots[d, 0] * length), numbers(rows, dots[d, 1] * length)
                partials[d, system, chunk] = _dot(u, v, dots[d, 1] < 0, in_lanes, count, columns)


@step
def _combine_lanes(
    rows: Span, length: int, out: int, terms: Indices, weights: Span, systems: int, count: int
) -> None:
    term = numbers(terms, 0)
    for i in range(0, count, len(LANES)):
        total = splat(np.float64(0), LANES)
        for t in range(len(terms)):
            weight = weights[term[2 * t] * systems]
            if weight != 0:
                numbers_in = vectors(rows, term[2 * t + 1] * length + i, LANES)[0]
                total = fma(total, weight, convert(numbers_in, weight))
        vectors(rows, out * length + i, LANES)[0] = convert(total, rows[0])


@step
def _dot(u: Span, v: Span, magnitudes: bool, in_lanes: int, count: int, stride: int) -> float:
    zero = np.float64(0)
    sums = splat(zero, LANES)
    for i in range(0, in_lanes, len(LANES)):
        a = convert(vectors(u, i, LANES)[0], zero)
        sums = (
            sums + absolute(a)
            if magnitudes
            else fma(sums, a, convert(vectors(v, i, LANES)[0], zero))
        )
    total = horizontal_sum(sums)
    for i in range(in_lanes, count):
        entry = np.float64(u[i * stride])
        total += abs(entry) if magnitudes else entry * v[i * stride]
    return total


@kernel
def _compute(
    worker: int, workers: int, code: Indices, constants: Array, registers: Array, partials: Array
) -> None:
    first, stop = share_of(registers.shape[1], worker, workers)
    for line in range(len(code)):
        op, target, a, b, c = (
            code[line, 0],
            code[line, 1],
            code[line, 2],
            code[line, 3],
            code[line, 4],
        )
        for s in range(first, stop):
            r = registers[:, s]
            if op == Op.CONSTANT:
                r[target] = constants[a]
            elif op == Op.TOTAL:
                for i in range(c):
                    r[target + i] = 0
                    for chunk in range(partials.shape[2]):
                        r[target + i] += partials[a + i, s, chunk]
            elif op == Op.AXPY:
                for i in range(c if r[b] != 0 else 0):
                    r[target + i] += r[a + i] * r[b]
            elif op == Op.ROTATE:
                for i in range(c):
                    u, v, cosine, sine = r[target + i], r[target + i + 1], r[a + i], r[b + i]
                    r[target + i], r[target + i + 1] = cosine * u + sine * v, cosine * v - sine * u
            else:
                r[target] = _evaluate(op, r[a], r[b], r[c])


@step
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
    return math.ldexp(1.0, min(-math.frexp(a)[1], 1000)) if 0 < a < math.inf else 1.0
