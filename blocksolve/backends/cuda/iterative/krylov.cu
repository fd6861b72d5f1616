// The kernels that Krylov methods are made of: a stage, and a scalar program on its own.
// The order of every sum is fixed by the number of rows and of columns.
#include "jacobi.cuh"
#include "products.cuh"
#include "programs.cuh"

// As in krylov.py, which gives the reasons.
constexpr int PASS_THREADS = 256;
// A thread loads this many rows of a term together, to hide the latency of memory.
constexpr int ROWS_IN_FLIGHT = 4;
// The thread blocks that fit on a multiprocessor. With more, a stage's registers would spill.
constexpr int RESIDENT_STAGES = 3;

struct VectorPass {
  int out;
  int gate;          // or -1 if there is no pass
  const int* terms;  // rows of (register, vector)
  const int* dots;   // rows of (vector, vector, register)
  int term_count;
  int dot_count;
};

// The product with `matrix` or else with `inverse`. There is none if the matvec has no y.
template <class T>
struct Operator {
  Matvec<T> matvec;
  Matrix<T> matrix;
  int lane_bits;  // 2^this adjacent threads share a row of the matrix
  Diagonal diagonal;
  const T* inverse;
  const int* failed;  // by world: whether it has no inverse; or null
};

// How the threads lie over vectors of (worlds, n, columns).
struct Spread {
  int worlds;
  int n;
  int columns;
  int column_bits;  // 2^this adjacent threads take adjacent columns
  int owners;       // the threads of one chunk: a warp, or the whole thread block
  int chunk_rows;
};

// One thread's view of the chunk that it owns with others.
struct Chunk {
  Place start;  // its first row, in this thread's column
  int rows;
  int index;
  int owner;  // this thread's number among them
  long long system;
  bool live;  // whether that system exists, and takes part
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
#pragma unroll 2
    for (int k = 0; k < share.count; k++) add(k, 1);
  } else {
#pragma unroll 1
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

__device__ __forceinline__ void sync_owners(const Spread& spread) {
  if (spread.owners == WARP) __syncwarp();
  else __syncthreads();
}

// Adjacent threads take adjacent entries, and a thread reads only what it wrote itself.
template <class T>
__device__ __forceinline__ void run_pass(const VectorPass& pass, T* vectors, const double* weights,
                                         const Scalars& scalars, const Spread& spread,
                                         const Chunk& chunk) {
  __shared__ double by_thread[2][PASS_THREADS];  // used in turn, which saves a barrier a dot
  if (pass.gate < 0) return;
  Registers r = {scalars.registers + chunk.system, scalars.systems};
  bool open = chunk.live && r[pass.gate] != 0;
  if (!__any_sync(ALL_LANES, open)) return;  // The warps of a chunk all see the same columns.

  int width = 1 << spread.column_bits, step = spread.owners >> spread.column_bits;
  int ahead = chunk.owner >> spread.column_bits;
  long long row = chunk.start.world * spread.n + chunk.start.row + ahead;
  Share<T> share = {vectors + row * spread.columns + chunk.start.column, scalars.systems * spread.n,
                    (long long)step * spread.columns,
                    open ? (chunk.rows - ahead + step - 1) / step : 0};
  if (pass.out >= 0) combine(pass, share, r.first, scalars.systems);
  for (int d = 0; d < pass.dot_count; d++) {
    Weighting by = {weights + row, step, 1, 0};
    if (int pair = pass.dots[3 * d + 2]; open && pair >= 0) {
      by.least = r[pair], by.factor = r[pair + 1];
    }
    double total = dot(share, pass.dots[3 * d], pass.dots[3 * d + 1], by);
    total = sum_over_owners(total, width, spread.owners, by_thread[d % 2]);
    if (open && chunk.owner < width) {
      scalars.partials[(d * scalars.systems + chunk.system) * scalars.chunks + chunk.index] = total;
    }
  }
}

// Every lane of the warp calls this, with work or without.
template <class Sum, int SIZE, class T>
__device__ __forceinline__ Sum sum_row(const Operator<T>& op, Place at, bool open) {
  if (!SIZE && op.inverse) {
    if (!open) return 0;
    bool failed = op.failed && op.failed[at.world];
    return failed ? Limits<T>::nan() : sum_block_row(op.diagonal, op.inverse, op.matvec, at, false);
  }
  if (!SIZE && op.matrix.blocksize == 1) {
    return sum_csr_row<Sum>(op.matrix, op.matvec, at, 1 << op.lane_bits, open);
  }
  return open ? sum_bsr_row<Sum, SIZE>(op.matrix, op.matvec, at) : 0;
}

// The chunk's rows of y. They may be shared out otherwise than in a pass.
template <int SIZE, class T>
__device__ __forceinline__ void apply(const Operator<T>& op, const Spread& spread,
                                      const Chunk& chunk) {
  double gate = chunk.live ? op.matvec.gate[chunk.system] : 0.0;
  if (!__any_sync(ALL_LANES, gate != 0)) return;
  int shift = spread.column_bits + op.lane_bits, ahead = chunk.owner >> shift;
  bool leads = (chunk.owner & ((1 << op.lane_bits) - 1)) == 0;
  sync_owners(spread);
  for (int done = 0; done < chunk.rows; done += spread.owners >> shift) {
    Place at = {chunk.start.world, chunk.start.row + done + ahead, chunk.start.column};
    long long position = (at.world * spread.n + at.row) * spread.columns + at.column;
    bool open = gate != 0 && done + ahead < chunk.rows;
    if (op.matvec.b) {
      double total = sum_row<double, SIZE>(op, at, open);
      if (open && leads) store_residual(op.matvec, position, gate, total);
    } else {
      T total = sum_row<T, SIZE>(op, at, open);
      if (open && leads) op.matvec.y[position] = total;
    }
  }
  sync_owners(spread);
}

// Whether this thread block is the last of `count` to get here. It then sees all that they wrote.
__device__ __forceinline__ bool arrives_last(int* arrived, int count) {
  __shared__ bool is_last;
  if (threadIdx.x == 0) {
    __threadfence();
    is_last = atomicAdd(arrived, 1) == count - 1;
    if (is_last) {
      atomicExch(arrived, 0);
      __threadfence();
    }
  }
  __syncthreads();
  return is_last;
}

// See `Stage` in protocols/fusing.py. SIZE is the matrix's block size, or 0 for any operator.
//
// A warp or a thread block owns a chunk of up to 32 adjacent columns of one world, and its
// partials. The last of those columns' chunks to finish runs their programs, so no register changes
// while another may read it. `arrived` counts them, and is left at 0.
template <class T, int SIZE>
__global__ void __launch_bounds__(PASS_THREADS, RESIDENT_STAGES)
    run_stage(VectorPass first, Operator<T> op, VectorPass second, Program program, T* vectors,
              const double* weights, Scalars scalars, Spread spread, int* arrived) {
  int width = 1 << spread.column_bits, owner = threadIdx.x & (spread.owners - 1);
  int groups = (spread.columns + width - 1) >> spread.column_bits;
  Place job = find_place(divide(grid_thread(), spread.owners), scalars.chunks, groups);
  int first_column = job.column * width;
  Place start = {job.world, job.row * spread.chunk_rows, first_column + (owner & (width - 1))};
  long long system = job.world * spread.columns + start.column;
  bool live = job.world < spread.worlds && start.column < spread.columns &&
              takes_part(scalars, system);
  if (!__any_sync(ALL_LANES, live)) return;

  Chunk chunk = {start, min(spread.chunk_rows, spread.n - start.row), job.row, owner, system, live};
  run_pass(first, vectors, weights, scalars, spread, chunk);
  if (op.matvec.y) apply<SIZE>(op, spread, chunk);
  run_pass(second, vectors, weights, scalars, spread, chunk);
  if (!program.lines) return;

  sync_owners(spread);
  long long group = job.world * groups + job.column;
  if (scalars.chunks > 1 && !arrives_last(arrived + group, scalars.chunks)) return;
  int stop = min(first_column + width, spread.columns);
  for (int column = first_column + (owner >> program.lane_bits); column < stop;
       column += spread.owners >> program.lane_bits) {
    run_program(program, scalars, job.world * spread.columns + column);
  }
}

__global__ void compute(Program program, Scalars scalars) {
  long long system = grid_thread() >> program.lane_bits;
  if (system < scalars.systems) run_program(program, scalars, system);
}
