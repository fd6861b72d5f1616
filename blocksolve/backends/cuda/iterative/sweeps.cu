// Incomplete factors with no fill, and the two triangular sweeps that apply them.
// A team owns a block row and reads only rows of earlier levels, so no bit depends on the stages.
#include "../runtime/block_rows.cuh"
#include "invert.cuh"

constexpr int LEVEL_THREADS = 256;  // as in sweeps.py
// Thread blocks on a multiprocessor. Left to itself, the compiler aims for more, and spills.
constexpr int FACTOR_BLOCKS = 2;
constexpr int SHORTEST_LEAP = 32;  // in blocks. A mesh's rows are shorter, and quicker to walk

extern __shared__ __align__(16) unsigned char dynamic_shared[];  // `size` doubles for each team

// The levels of one launch. Either there is one level, or each system has one thread block.
struct Stage {
  const int* start;  // by level, into `order`
  const int* order;  // of block rows
  int first;
  int stop;
  int spread;  // the thread blocks of a system
  int lane_bits;
};

// Call `visit` on each block row of the stage that is this team's.
template <class Visit>
__device__ __forceinline__ void walk_levels(const Stage& stage, Visit visit) {
  int teams = blockDim.x >> stage.lane_bits;
  int own = blockIdx.x % stage.spread * teams + (threadIdx.x >> stage.lane_bits);
  for (int level = stage.first; level < stage.stop; level++) {
    if (level > stage.first) __syncthreads();
    int first = stage.start[level], count = stage.start[level + 1] - first;
    for (long long turn = own; turn < count; turn += teams * stage.spread)
      visit(stage.order[first + turn]);
  }
}

__device__ __forceinline__ double* team_scratch(const Stage& stage, int size) {
  return reinterpret_cast<double*>(dynamic_shared) + (threadIdx.x >> stage.lane_bits) * size;
}

// Σ left[m] · right[m, c], in float64.
template <class Left, class T>
__device__ __forceinline__ double times_column(const Left* left, const T* right, int size, int c) {
  double total = 0;
  for (int m = 0; m < size; m++) total = fma(widen(left[m]), widen(right[m * size + c]), total);
  return total;
}

// A place from `at` on, before which all columns are under `wanted`. Its strides double, so that
// each short row does not walk all of a hub's.
__device__ __forceinline__ int leap(const int* columns, int at, int stop, int wanted) {
  for (int stride = SHORTEST_LEAP; stride < stop - at && columns[at + stride] < wanted; stride *= 2)
    at += stride;
  return at;
}

// Subtract A[i, k] D[k]⁻¹ times row k's upper blocks from those that row i has, where block e is
// A[i, k]. It goes by scalar rows, and a lane owns columns of each block.
template <class T>
__device__ __forceinline__ void eliminate(const Team& team, const Rows& rows, int i, int e, T* A,
                                          const T* inverse, double* multiple) {
  int size = rows.size, area = size * size, k = rows.columns[e];
  for (int r = 0; r < size; r++) {
    for (int c = team.lane; c < size; c += team.lanes) {
      multiple[c] = times_column(A + e * area + r * size, inverse + k * area, size, c);
    }
    team.sync();
    int own = e + 1, other = rows.diagonal[k] + 1;
    while (own < rows.start[i + 1] && other < rows.start[k + 1]) {
      own = leap(rows.columns, own, rows.start[i + 1], rows.columns[other]);
      other = leap(rows.columns, other, rows.start[k + 1], rows.columns[own]);
      int mine = rows.columns[own], theirs = rows.columns[other];
      for (int c = team.lane; c < size && mine == theirs; c += team.lanes) {
        T& entry = A[own * area + r * size + c];
        entry = narrow<T>(widen(entry) - times_column(multiple, A + other * area, size, c));
      }
      own += mine <= theirs;
      other += theirs <= mine;
    }
    team.sync();
  }
}

// The scalar row of the first value in block row i that is not finite, or -1.
template <class T>
__device__ __forceinline__ int find_non_finite(const Team& team, const Rows& rows, int i,
                                               const T* A) {
  int area = rows.size * rows.size, length = (rows.start[i + 1] - rows.start[i]) * area;
  const T* values = A + rows.start[i] * area;
  int at = team.lane;
  while (at < length && isfinite(values[at])) at += team.lanes;
  at = team.lowest(at);
  return at < length ? at % area / rows.size : -1;
}

// Make scalar rows of block row i's diagonal block dominant: all, or those with a zero diagonal.
// See protocols/iterative.py. A lane owns scalar rows.
template <class T>
__device__ __forceinline__ void boost(const Team& team, const Rows& rows, int i, T* A, bool all) {
  int size = rows.size;
  for (int r = team.lane; r < size; r += team.lanes) {
    double inside = 0, outside = 0;
    for (int e = rows.start[i]; e < rows.start[i + 1]; e++) {
      for (int c = 0; c < size; c++) {
        double magnitude = fabs(double(A[(e * size + r) * size + c]));
        if (e == rows.diagonal[i]) inside += magnitude;
        else outside = fmax(outside, magnitude);
      }
    }
    T& pivot = A[(rows.diagonal[i] * size + r) * size + r];
    if (outside > 0 && (all || pivot == 0)) pivot = T((pivot < 0 ? -1 : 1) * (inside + outside));
  }
  team.sync();
}

// A team owns a block row of `values`, and the inverse of its diagonal block.
template <class T>
__global__ void __launch_bounds__(LEVEL_THREADS, FACTOR_BLOCKS)
    factor_levels(Stage stage, Rows rows, T* values, T* inverses, int* lowest, bool eliminates) {
  Team team(stage.lane_bits);
  long long world = blockIdx.x / stage.spread;
  int size = rows.size, area = size * size;
  T *A = world_values(rows, values, world), *inverse = inverses + world * rows.height * area;
  double* scratch = team_scratch(stage, size);
  walk_levels(stage, [&](int i) {
    T *D = A + rows.diagonal[i] * area, *inverted = inverse + i * area;
    if (eliminates) {
      // Until it is found, the inverse holds what the diagonal block was.
      for (int k = team.lane; k < area; k += team.lanes) inverted[k] = D[k];
      team.sync();
      for (int e = rows.start[i]; e < rows.diagonal[i]; e++) {
        eliminate(team, rows, i, e, A, inverse, scratch);
      }
      for (int k = team.lane; k < area; k += team.lanes) {
        if (fabs(D[k]) < SINGULAR_EPSILONS * Limits<T>::epsilon * fabs(inverted[k])) D[k] = 0;
      }
      team.sync();
    }
    int failed = -1;
    for (int attempt = 0;; attempt++) {
      int row = invert(team, D, inverted, size, reinterpret_cast<int*>(scratch));
      if (row < 0 || attempt == 0) failed = row;
      if (row < 0 || !eliminates || attempt == 2) break;
      team.sync();
      boost(team, rows, i, A, attempt == 1);
    }
    if (failed < 0) failed = find_non_finite(team, rows, i, A);
    if (failed >= 0 && team.lane == 0) atomicMin(lowest + world, i * size + failed);
    team.sync();
  });
}

// Scalar row r of the blocks `begin` to `end`, all on one side of a diagonal, and a system's y.
template <class T>
struct Reach {
  int begin, end, r;
  const T* y;
  long long stride;
};

template <class T>
__device__ __forceinline__ double sum_values(const Rows& rows, const T* A, const Reach<T>& reach) {
  int size = rows.size;
  double total = 0;
  for (int e = reach.begin; e < reach.end; e++) {
    const T* row = A + (e * size + reach.r) * size;
    const T* node = reach.y + rows.columns[e] * size * reach.stride;
    T part = 0;
    for (int c = 0; c < size; c++) part = fma(row[c], node[c * reach.stride], part);
    total += part;
  }
  return total;
}

// `skipped` counts the diagonal blocks before the reach, which have no record.
template <class T, class Integer>
__device__ __forceinline__ double sum_records(const Rows& rows, const Packed<T, Integer>& Q,
                                              long long world, int skipped, const Reach<T>& reach) {
  int size = rows.size;
  long long first = world * (rows.blocks - rows.height) - skipped;
  const double* scaling = Q.scaling + world * (size + 1);
  T total = 0;
  for (int e = reach.begin; e < reach.end; e++) {
    const Integer* record = Q.records + (first + e) * size * (size + 1);
    const T* node = reach.y + rows.columns[e] * size * reach.stride;
    total = add_record(total, record, size, reach.r, scaling, node, reach.stride);
  }
  return total * scaling[size];
}

// The sum for a row of the transposed matrix, whose block e is block `source[e]` of `stored`.
template <class T, class Integer>
__device__ __forceinline__ double sum_transposed(const Rows& rows, const int* source,
                                                 const Rows& stored, const T* values,
                                                 const Packed<T, Integer>& Q, long long world,
                                                 const Reach<T>& reach) {
  int size = rows.size, r = reach.r;
  double total = 0;
  for (int e = reach.begin; e < reach.end; e++) {
    int j = rows.columns[e], at = source[e];
    const T* node = reach.y + j * size * reach.stride;
    if (values) {
      const T* column = world_values(rows, values, world) + at * size * size + r;
      for (int c = 0; c < size; c++) {
        total = fma(widen(column[c * size]), widen(node[c * reach.stride]), total);
      }
    } else {
      long long number = world * (rows.blocks - rows.height) + at - j - (at > stored.diagonal[j]);
      const Integer* record = Q.records + number * size * (size + 1);
      for (int c = 0; c < size; c++) {
        double entry = record[(r + 1) * size + c] * power_of_two(record[c]);
        total = fma(entry, widen(node[c * reach.stride]), total);
      }
    }
  }
  if (values) return total;
  return total * Q.scaling[world * (size + 1) + r] * Q.scaling[world * (size + 1) + size];
}

// Forward, yᵢ = D⁻¹ (xᵢ − Σ L y); backward, yᵢ −= D⁻¹ Σ U y. The blocks are `values`, or else Q's,
// on the rows `stored`. With `source`, `rows` are those of the transposed matrix.
// A thread block works on one system, and a lane owns scalar rows of yᵢ.
template <class T, class Integer>
__global__ void __launch_bounds__(LEVEL_THREADS)
    sweep_levels(Stage stage, Rows rows, const int* source, Rows stored, const T* values,
                 Packed<T, Integer> Q, const T* inverses, Matvec<T> matvec, bool forward) {
  Team team(stage.lane_bits);
  int system = blockIdx.x / stage.spread, column = system % matvec.columns, size = rows.size;
  long long world = system / matvec.columns, stride = matvec.columns;
  if (gate_of(matvec, world, column) == 0) return;
  long long origin = world * rows.height * size * stride + column;
  const T* x = matvec.x + origin;
  T* y = matvec.y + origin;
  double* sums = team_scratch(stage, size);
  walk_levels(stage, [&](int i) {
    int begin = forward ? rows.start[i] : rows.diagonal[i] + 1;
    int end = forward ? rows.diagonal[i] : rows.start[i + 1];
    for (int r = team.lane; r < size; r += team.lanes) {
      Reach<T> reach = {begin, end, r, y, stride};
      double total = source   ? sum_transposed(rows, source, stored, values, Q, world, reach)
                     : values ? sum_values(rows, world_values(rows, values, world), reach)
                              : sum_records(rows, Q, world, i + !forward, reach);
      sums[r] = forward ? total - widen(x[(i * size + r) * stride]) : total;
    }
    team.sync();
    const T* inverse = inverses + (world * rows.height + i) * size * size;
    for (int r = team.lane; r < size; r += team.lanes) {
      double total = forward ? 0.0 : widen(y[(i * size + r) * stride]);
      for (int c = 0; c < size; c++) {
        total = fma(-widen(inverse[source ? c * size + r : r * size + c]), sums[c], total);
      }
      y[(i * size + r) * stride] = narrow<T>(total);
    }
    team.sync();
  });
}

// y = x in the open systems, with a thread for each entry.
template <class T>
__global__ void copy_systems(int n, Matvec<T> matvec) {
  if (all_gates_shut(matvec)) return;
  long long outputs = (long long)matvec.worlds * n * matvec.columns;
  for (long long position = grid_thread(); position < outputs; position += grid_threads()) {
    Place at = find_place(position, n, matvec.columns);
    if (gate_of(matvec, at.world, at.column) != 0) matvec.y[position] = matvec.x[position];
  }
}
