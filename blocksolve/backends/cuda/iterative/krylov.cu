// The two kernels that Krylov methods are made of: a pass over vectors, and scalar programs.
// The order of every sum is fixed by the number of rows and of columns.
#include "../runtime/matvec.cuh"
#include "../runtime/team.cuh"

// As in krylov.py, which gives the reasons.
constexpr int CHUNK_ROWS = 1024;
constexpr int PASS_THREADS = 256;
// A thread loads this many rows of a term together, to hide the latency of memory.
constexpr int ROWS_IN_FLIGHT = 4;

// As in protocols/iterative.py.
enum Op {
  CONSTANT, TOTAL, ADD, SUBTRACT, MULTIPLY, DIVIDE, SQRT, ABS, LESS, AT_MOST, SELECT, NORMALIZER,
  AXPY, ROTATE, EXTREME
};
constexpr int LARGEST_NORMALIZER = 1000;

struct VectorPass {
  int out;
  int gate;
  const int* terms;  // rows of (register, vector)
  const int* dots;   // rows of (vector, vector, register)
  int term_count;
  int dot_count;
};

struct Scalars {
  double* registers;  // (count, systems)
  double* partials;   // (dots, systems, chunks)
  long long systems;
  int chunks;
};

struct Extremes {
  const double* values;  // (worlds, 2, parts)
  int columns;
  int parts;
};

// How the threads lie over vectors of (worlds, n, columns).
struct Spread {
  int worlds;
  int n;
  int columns;
  int column_bits;  // 2^this adjacent threads take adjacent columns
  int owners;       // the threads of one chunk: a warp, or the whole thread block
};

// The rows of one system's chunk that a thread takes: `count` of them, `stride` apart.
template <class T>
struct Share {
  T* first;          // in vector 0
  long long length;  // of a vector
  long long stride;
  int count;
};

template <class T>
__device__ __forceinline__ void combine(const VectorPass& pass, const Share<T>& share,
                                        const double* weights, long long systems) {
  for (int done = 0; done < share.count; done += ROWS_IN_FLIGHT) {
    T* rows = share.first + done * share.stride;
    double totals[ROWS_IN_FLIGHT] = {};
    for (int t = 0; t < pass.term_count; t++) {
      double weight = weights[pass.terms[2 * t] * systems];
      if (weight == 0) continue;
      const T* term = rows + pass.terms[2 * t + 1] * share.length;
      T entries[ROWS_IN_FLIGHT];
#pragma unroll
      for (int k = 0; k < ROWS_IN_FLIGHT; k++) {
        entries[k] = done + k < share.count ? term[k * share.stride] : T(0);
      }
#pragma unroll
      for (int k = 0; k < ROWS_IN_FLIGHT; k++)
        totals[k] = fma(weight, widen(entries[k]), totals[k]);
    }
    T* out = rows + pass.out * share.length;
#pragma unroll
    for (int k = 0; k < ROWS_IN_FLIGHT; k++) {
      if (done + k < share.count) out[k * share.stride] = narrow<T>(totals[k]);
    }
  }
}

// A share's row k counts max(least, factor * weights[k * step]) times in each vector of a dot.
struct Weighting {
  const double* weights;
  int step;
  double least;
  double factor;
};

template <class T>
__device__ __forceinline__ double dot(const Share<T>& share, int left, int right,
                                      const Weighting& by) {
  const T* u = share.first + left * share.length;
  const T* v = share.first + (right < 0 ? left : right) * share.length;
  double total = 0;
  auto add = [&](int k, double w) {
    double a = w * widen(u[k * share.stride]), b = w * widen(v[k * share.stride]);
    total = right < 0 ? total + fabs(a) : fma(a, b, total);
  };
  if (by.least == 1 && by.factor == 0) {
#pragma unroll 4
    for (int k = 0; k < share.count; k++) add(k, 1);
  } else {
#pragma unroll 2
    for (int k = 0; k < share.count; k++) {
      add(k, fmax(by.factor * by.weights[k * by.step], by.least));
    }
  }
  return total;
}

// The sum over a chunk's owners, for each of `width` columns. The first `width` owners get it.
__device__ __forceinline__ double sum_over_owners(double total, int width, int owners,
                                                  double* by_thread) {
  for (int flip = WARP / 2; flip >= width; flip /= 2) {
    total += __shfl_xor_sync(ALL_LANES, total, flip);
  }
  if (owners == WARP) return total;
  if (threadIdx.x % WARP < width) by_thread[threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.x < width) {
    for (int other = WARP; other < owners; other += WARP) total += by_thread[other + threadIdx.x];
  }
  return total;
}

// A warp or a thread block owns a chunk of up to 32 adjacent columns of one world, and its
// partials. Adjacent threads take adjacent entries, and a thread's dots read only what it wrote.
template <class T>
__global__ void __launch_bounds__(PASS_THREADS)
    run_pass(VectorPass pass, T* vectors, const double* weights, Scalars scalars, Spread spread) {
  __shared__ double by_thread[2][PASS_THREADS];  // used in turn, which saves a barrier a dot
  int width = 1 << spread.column_bits, owner = threadIdx.x & (spread.owners - 1);
  int groups = (spread.columns + width - 1) >> spread.column_bits;
  Place job = find_place(divide(grid_thread(), spread.owners), scalars.chunks, groups);
  int chunk = job.row, column = job.column * width + (owner & (width - 1));
  long long system = job.world * spread.columns + column;
  bool live = job.world < spread.worlds && column < spread.columns &&
              scalars.registers[pass.gate * scalars.systems + system] != 0;
  if (!__any_sync(ALL_LANES, live)) return;  // The warps of a chunk all see the same columns.

  int row = chunk * CHUNK_ROWS + (owner >> spread.column_bits);
  int step = spread.owners >> spread.column_bits;
  int left = min(CHUNK_ROWS, spread.n - chunk * CHUNK_ROWS) - (owner >> spread.column_bits);
  Share<T> share = {vectors + (job.world * spread.n + row) * spread.columns + column,
                    scalars.systems * spread.n, (long long)step * spread.columns,
                    live ? (left + step - 1) / step : 0};
  if (pass.out >= 0) combine(pass, share, scalars.registers + system, scalars.systems);
  for (int d = 0; d < pass.dot_count; d++) {
    Weighting by = {weights + job.world * spread.n + row, step, 1, 0};
    if (int pair = pass.dots[3 * d + 2]; live && pair >= 0) {
      by.least = scalars.registers[pair * scalars.systems + system];
      by.factor = scalars.registers[(pair + 1) * scalars.systems + system];
    }
    double total = dot(share, pass.dots[3 * d], pass.dots[3 * d + 1], by);
    total = sum_over_owners(total, width, spread.owners, by_thread[d % 2]);
    if (live && owner < width) {
      scalars.partials[(d * scalars.systems + system) * scalars.chunks + chunk] = total;
    }
  }
}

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

// A team owns a system. All its lanes reduce, and the first alone touches registers.
__global__ void compute(const int* __restrict__ code, int lines,
                        const double* __restrict__ constants, Scalars scalars, Extremes extremes,
                        int lane_bits) {
  Team team(lane_bits);
  long long system = grid_thread() >> lane_bits;
  if (system >= scalars.systems) return;
  Registers r = {scalars.registers + system, scalars.systems};
  const Instruction* program = reinterpret_cast<const Instruction*>(code);
  Instruction next = program[0];
  for (int at = 0; at < lines; at++) {
    Instruction line = next;
    next = program[min(at + 1, lines - 1)];  // It arrives while this one runs.
    if (line.op == TOTAL) {
      for (int i = 0; i < line.c; i++) {
        long long first = ((line.a + i) * scalars.systems + system) * scalars.chunks;
        double total = total_of(team, scalars.partials + first, scalars.chunks);
        if (team.lane == 0) r[line.target + i] = total;
      }
    } else if (line.op == EXTREME) {
      double largest = extreme_of(team, extremes, system, line.a);
      if (team.lane == 0) r[line.target] = largest;
    } else if (team.lane == 0) {
      execute(line, r, constants);
    }
  }
}
