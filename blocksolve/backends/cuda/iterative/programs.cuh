// The scalar programs of Krylov methods, which each system runs on its own registers.
#pragma once
#include "../runtime/matvec.cuh"
#include "../runtime/team.cuh"

// As in protocols/iterative.py.
enum Op {
  CONSTANT, TOTAL, ADD, SUBTRACT, MULTIPLY, DIVIDE, SQRT, ABS, LESS, AT_MOST, SELECT, NORMALIZER,
  AXPY, ROTATE, EXTREME
};
constexpr int LARGEST_NORMALIZER = 1000;

struct Scalars {
  double* registers;  // (count, systems)
  double* partials;   // (dots, systems, chunks)
  long long systems;
  int chunks;
  int mask;  // the register that is positive in the systems that take part, or -1 for all
};

struct Extremes {
  const double* values;  // (worlds, 2, parts)
  int columns;
  int parts;
};

struct Program {
  const int* code;  // rows of an Instruction
  int lines;
  const double* constants;
  Extremes extremes;
  int lane_bits;  // of a system's team
};

struct Instruction {
  int op, target, a, b, c;
};

// One system's registers.
struct Registers {
  double* first;
  long long stride;
  __device__ __forceinline__ double& operator[](int index) const { return first[index * stride]; }
};

__device__ __forceinline__ double evaluate(int op, double a, double b, double c) {
  switch (op) {
    case SELECT: return a != 0 ? b : c;
    case MULTIPLY: return a * b;
    case ADD: return a + b;
    case SUBTRACT: return a - b;
    case DIVIDE: return a / b;
    case LESS: return a < b;
    case AT_MOST: return a <= b;
    case SQRT: return sqrt(a);
    case ABS: return fabs(a);
    default:
      return a > 0 && isfinite(a) ? ldexp(1.0, min(-exponent_of(a) - 1, LARGEST_NORMALIZER)) : 1.0;
  }
}

__device__ __forceinline__ void execute(const Instruction& line, const Registers& r,
                                        const double* constants) {
  auto [op, target, a, b, c] = line;
  if (op == CONSTANT) {
    r[target] = constants[a];
  } else if (op == AXPY) {
    if (r[b] == 0) return;
    for (int i = 0; i < c; i++) r[target + i] += r[a + i] * r[b];
  } else if (op == ROTATE) {
    for (int i = 0; i < c; i++) {
      double u = r[target + i], v = r[target + i + 1], cosine = r[a + i], sine = r[b + i];
      r[target + i] = cosine * u + sine * v;
      r[target + i + 1] = cosine * v - sine * u;
    }
  } else {
    r[target] = evaluate(op, r[a], r[b], r[c]);
  }
}

__device__ __forceinline__ double total_of(const Team& team, const double* partials, int chunks) {
  double total = 0;
#pragma unroll 8
  for (int chunk = team.lane; chunk < chunks; chunk += team.lanes) total += partials[chunk];
  return team.sum(total);
}

__device__ __forceinline__ double extreme_of(const Team& team, const Extremes& extremes,
                                             long long system, int kind) {
  long long world = divide(system, extremes.columns);
  const double* parts = extremes.values + (2 * world + kind) * extremes.parts;
  double largest = 0;
#pragma unroll 8
  for (int k = team.lane; k < extremes.parts; k += team.lanes) largest = fmax(largest, parts[k]);
  return team.highest(largest);
}

__device__ __forceinline__ bool takes_part(const Scalars& scalars, long long system) {
  return scalars.mask < 0 || scalars.registers[scalars.mask * scalars.systems + system] > 0;
}

// A team owns a system. All its lanes reduce, and the first alone writes registers.
__device__ __forceinline__ void run_program(const Program& program, const Scalars& scalars,
                                            long long system) {
  Team team(program.lane_bits);
  if (!takes_part(scalars, system)) return;
  team.sync();  // The program may change the mask.
  Registers r = {scalars.registers + system, scalars.systems};
  const Instruction* code = reinterpret_cast<const Instruction*>(program.code);
  Instruction next = code[0];
  for (int at = 0; at < program.lines; at++) {
    Instruction line = next;
    next = code[min(at + 1, program.lines - 1)];  // It arrives while this one runs.
    if (line.op == TOTAL) {
      for (int i = 0; i < line.c; i++) {
        long long first = ((line.a + i) * scalars.systems + system) * scalars.chunks;
        double total = total_of(team, scalars.partials + first, scalars.chunks);
        if (team.lane == 0) r[line.target + i] = total;
      }
    } else if (line.op == EXTREME) {
      double largest = extreme_of(team, program.extremes, system, line.a);
      if (team.lane == 0) r[line.target] = largest;
    } else if (team.lane == 0) {
      execute(line, r, program.constants);
    }
  }
}
