// Equilibration and iterative refinement. See `Refining` for what each kernel computes.
//
// Scales are (worlds, n), and vectors (worlds, n, columns). A system is one block and column of a
// world. Its norms are maxima, which no order of threads can change.
#include "../runtime/matvec.cuh"
#include "../runtime/team.cuh"
#include "work.cuh"

// As in protocols/refining.py, which gives the reasons.
constexpr int CONVERGED_EPSILONS = 4;
constexpr int ROW_EPSILONS = 100;
constexpr int ACCURATE_EPSILONS = 14;
constexpr double STALLED = 0.9;
constexpr int WEAK_DIAGONAL = 10;
constexpr double SETTLED = 0.01;
constexpr int NORMS = 7;
constexpr int ENDED = 1 << 15;

template <class T>
struct Balanced {
  Rows rows;
  T* kept;
  T* left;
  T* right;
  bool is_scaled;
};

struct Combination {
  const int* start;
  const int* places;
  const double* weights;
};

template <class T>
struct Systems {
  T* x;
  T* r;
  double* norms;
  double* given;
  double* last;
  int* verdict;
  bool* running;
  bool* spoiled;
};

template <class T>
__device__ __forceinline__ bool is_wanted(const Work<T>& work, Place at) {
  return at.world < work.worlds && is_chosen(work, at.world, at.row);
}

template <class T>
__device__ __forceinline__ double diagonal_of(const Rows& rows, const T* values, int i) {
  return widen(values[rows.slots[rows.start[i + 1] - 1]]);
}

template <class T>
__device__ __forceinline__ bool is_weak(const Rows& rows, int i, const T* values, double diagonal) {
  for (int e = rows.start[i], stop = rows.start[i + 1] - 1; e < stop; e++) {
    double size = fabs(widen(values[rows.slots[e]])) / WEAK_DIAGONAL;
    if (!(size > diagonal)) continue;
    double mean = sqrt(fabs(diagonal_of(rows, values, rows.columns[e]))) * sqrt(diagonal);
    if (0 < mean && mean < size) return true;
  }
  return false;
}

template <class T>
__device__ __forceinline__ double next_scale(const Rows& rows, int i, const T* values,
                                             const T* old) {
  double weighed = 0, largest = 0;
  for (int e = rows.start[i], stop = rows.start[i + 1]; e < stop; e++) {
    double size = fabs(widen(values[rows.slots[e]]));
    largest = fmax(largest, size);
    weighed = fmax(weighed, size * widen(old[rows.columns[e]]));
  }
  if (weighed == 0) return largest > 0 ? 1 / sqrt(largest) : 1;
  if (fabs(weighed * widen(old[i]) - 1) < SETTLED) return widen(old[i]);
  return old[i] > 0 ? sqrt(widen(old[i])) / sqrt(weighed) : 1 / weighed;
}

template <class T>
__device__ __forceinline__ T as_normal(double scale) {
  return fmin(fmax(scale, double(Limits<T>::tiny)), double(Limits<T>::largest));
}

// A thread owns the scale of one row of one world.
template <class T>
__global__ void rescale(Rows rows, const T* old, T* scales, Work<T> work) {
  Place at = find_place(grid_thread(), work.n, 1);
  if (!is_wanted(work, at)) return;
  const T* values = work.values + at.world * work.slots;
  double diagonal = fabs(diagonal_of(rows, values, at.row));
  double scale =
      old ? next_scale(rows, at.row, values, old + at.world * work.n) : 1 / sqrt(diagonal);
  bool is_known = old || (diagonal > 0 && !is_weak(rows, at.row, values, diagonal));
  scales[grid_thread()] = is_known ? as_normal<T>(scale) : T(0);
}

// A thread owns one row of one world in `kept` and `scaled`: its slots up to the diagonal.
template <class T>
__global__ void balance(Balanced<T> matrix, T* scaled, Work<T> work) {
  Place at = find_place(grid_thread(), work.n, 1);
  if (!is_wanted(work, at)) return;
  const Rows& rows = matrix.rows;
  long long first = at.world * work.slots;
  const T *A = work.values + first, *S = matrix.left + at.world * work.n;
  int i = at.row, stop = rows.start[i + 1];
  bool hollow = diagonal_of(rows, A, i) == 0;
  double pull = 0;
  for (int e = rows.start[i]; e < stop; e++) {
    int j = rows.columns[e], slot = rows.slots[e];
    double entry = widen(S[i]) * widen(A[slot]) * widen(S[j]);
    if (j <= i) matrix.kept[first + slot] = A[slot], scaled[first + slot] = T(entry);
    if (!isfinite(A[slot])) report_findings(work, at.world, work.block_of_row[i], BAD_ENTRY);
    if (hollow) pull += entry * entry * (widen(S[j]) * diagonal_of(rows, A, j) * widen(S[j]));
  }
  if (hollow) scaled[first + rows.slots[stop - 1]] = T(copysign(0.0, -pull));
}

// A store that another thread may make too, with the same value.
__device__ __forceinline__ void store_bits(float* target, float value) {
  atomicExch(reinterpret_cast<int*>(target), __float_as_int(value));
}

__device__ __forceinline__ void store_bits(double* target, double value) {
  using Bits = unsigned long long;
  atomicExch(reinterpret_cast<Bits*>(target), Bits(__double_as_longlong(value)));
}

// A thread owns the scale of one row of one world, and copies that row's slots to `kept`. If only
// one triangle is stored, two rows share a slot.
template <class T>
__global__ void equilibrate(Rows rows, const T* old, T* scales, T* kept, Work<T> work) {
  Place at = find_place(grid_thread(), work.n, 1);
  if (!is_wanted(work, at)) return;
  double largest = 0;
  for (int e = rows.start[at.row], stop = rows.start[at.row + 1]; e < stop; e++) {
    long long slot = at.world * work.slots + rows.slots[e];
    T entry = work.values[slot];
    double known = old ? widen(old[at.world * work.n + rows.columns[e]]) : 1;
    largest = fmax(largest, fabs(widen(entry)) * known);
    if (!kept) continue;
    store_bits(kept + slot, entry);
    if (!isfinite(entry)) report_findings(work, at.world, work.block_of_row[at.row], BAD_ENTRY);
  }
  scales[grid_thread()] = largest ? as_normal<T>(1 / largest) : T(1);
}

// A thread owns one entry of `out`, (worlds, rows, columns). A world of `source` has `length` rows.
template <class T>
__global__ void combine(Combination combination, const T* source, int length, T* out, int worlds,
                        int rows, int columns, const bool* where) {
  Place at = find_place(grid_thread(), rows, columns);
  if (at.world >= worlds || (where && !where[at.world])) return;
  const T* given = source + at.world * length * columns + at.column;
  double total = 0;
  for (int k = combination.start[at.row], stop = combination.start[at.row + 1]; k < stop; k++)
    total += combination.weights[k] * widen(given[(long long)combination.places[k] * columns]);
  out[grid_thread()] = narrow<T>(total);
}

// A thread owns one block of one world in `out`.
template <class T>
__global__ void choose(const bool* doubts, bool* out, Work<T> work) {
  long long block = grid_thread(), world = block / work.blocks;
  if (world >= work.worlds) return;
  out[block] = doubts[block] && (!work.where || work.where[work.by_block ? block : world]);
}

template <class T>
__device__ __forceinline__ long long system_of(const Work<T>& work, Place at) {
  return block_index(work, at.world, at.row) * work.columns + at.column;
}

// Raise the norms of each lane's system, which is -1 if it has none. Adjacent rows lie `columns`
// lanes apart, and the first of a run in one system speaks for all.
__device__ __forceinline__ void raise_norms(double* norms, double (&own)[NORMS], long long system,
                                            int columns) {
  for (int gap = columns; gap < WARP; gap *= 2) {
    bool alike = __shfl_down_sync(ALL_LANES, system, gap) == system;
#pragma unroll
    for (int which = 0; which < NORMS; which++) {
      double later = __shfl_down_sync(ALL_LANES, own[which], gap);
      if (alike) own[which] = peak(own[which], later);
    }
  }
  bool follows = columns < WARP && __shfl_up_sync(ALL_LANES, system, columns) == system;
  if (system < 0 || (follows && int(threadIdx.x % WARP) >= columns)) return;
  using Bits = unsigned long long;  // magnitudes rise as their bits do, and NaN is above them all
  Bits* bits = reinterpret_cast<Bits*>(norms + NORMS * system);
#pragma unroll
  for (int which = 0; which < NORMS; which++)
    if (own[which] != 0) atomicMax(bits + which, Bits(__double_as_longlong(own[which])));
}

// total - a b, rounded. What the two roundings lost is added to `lost` (Knuth; Dekker). A plain
// product would be fused with the sums.
__device__ __forceinline__ double less_product(double total, double a, double b, double& lost) {
  double product = fma(a, b, 0.0), left = total - product, part = left - total;
  lost += (total - (left - part)) - (product + part) + fma(-a, b, product);
  return left;
}

template <class T>
__device__ __forceinline__ bool is_adrift(const Rows& rows, const T* A, const T* R, const T* C,
                                          int i, double faint) {
  auto has_weak_diagonal = [&](int j) {
    return widen(R[j]) * fabs(diagonal_of(rows, A, j)) * widen(C[j]) * WEAK_DIAGONAL < 1;
  };
  if (!has_weak_diagonal(i)) return false;
  for (int e = rows.start[i], stop = rows.start[i + 1] - 1; e < stop; e++) {
    int j = rows.columns[e];
    double entry = fabs(widen(A[rows.slots[e]]));
    if (entry > 0 && widen(R[i]) * entry * widen(C[j]) < faint && has_weak_diagonal(j)) return true;
  }
  return false;
}

// A thread owns one entry of r, and raises its system's norms by atomics.
template <class T>
__global__ void residual(Balanced<T> A, Systems<T> systems, bool first, Work<T> work) {
  long long position = grid_thread();
  Place at = find_place(position, work.n, work.columns);
  bool wanted = is_wanted(work, at);
  long long system = wanted && !systems.verdict[system_of(work, at)] ? system_of(work, at) : -1;
  double left = 0, lost = 0, size = 0, weight = 1, scale = 1, solved = 0, step = 0;
  if (system >= 0) {
    const T* values = A.kept + at.world * work.slots;
    const T* x = systems.x + vector_index(work, at.world, 0, at.column);
    constexpr double least = double(Limits<T>::tiny) / Limits<T>::epsilon;
    weight = widen(A.left[at.world * work.n + at.row]), scale = A.is_scaled ? weight : 1;
    double unit = 1 / widen(A.right[at.world * work.n + at.row]);
    if (!first) {
      solved = fabs(widen(systems.x[position])) * unit;
      step = fabs(widen(systems.r[position])) * (A.is_scaled ? 1 : unit);
    }
    left = widen(work.b[position]), size = fabs(left) + least / scale;
    for (int e = A.rows.start[at.row], stop = first ? 0 : A.rows.start[at.row + 1]; e < stop; e++) {
      double known = widen(x[(long long)A.rows.columns[e] * work.columns]);
      double entry = widen(values[A.rows.slots[e]]);
      left = less_product(left, entry, known, lost), size += fabs(entry) * (fabs(known) + least);
    }
    left += lost;
    double root = sqrt(double(Limits<T>::epsilon));
    const T *R = A.left + at.world * work.n, *C = A.right + at.world * work.n;
    bool counts = !first && fabs(left) > root * size && (A.is_scaled || work.b[position] != 0);
    if (counts && is_adrift(A.rows, values, R, C, at.row, root))
      solved = __longlong_as_double(0x7FFLL << 52);  // infinity
  }
  if (wanted) systems.r[position] = narrow<T>(scale * left);
  if (!__any_sync(ALL_LANES, size != 0)) return;
  left = fabs(left);
  double error = left ? left / size : 0;
  double norms[NORMS] = {left, size, weight * left, weight * size, solved, error, step};
  raise_norms(systems.norms, norms, system, work.columns);
}

__device__ __forceinline__ bool within(const double* norms, double error) {
  return norms[0] <= error * norms[1] && norms[2] <= error * norms[3];
}

// The verdict on a running system in a world that has not failed.
template <class T>
__device__ __forceinline__ int verdict_of(const double* norms, double given, bool stalled,
                                          bool final, T rcond) {
  constexpr double epsilon = Limits<T>::epsilon;
  if (!isfinite(norms[1] + norms[3])) return ENDED | (isnan(given) ? GIVEN_NAN : OVERFLOW);
  bool has_rows = norms[5] <= ROW_EPSILONS * epsilon;
  bool moves = !final && sqrt(epsilon) * norms[4] > given && rcond * norms[6] > epsilon * norms[4];
  bool has_converged = has_rows && !moves && within(norms, CONVERGED_EPSILONS * epsilon);
  if (!(stalled || final || has_converged)) return 0;
  if (!within(norms, ACCURATE_EPSILONS * epsilon)) return ENDED | INACCURACY;
  return ENDED | (moves || rcond * norms[4] > given ? GROWTH : 0);
}

// A team owns a world's `running`, and each lane the verdicts and norms of some of its systems.
template <class T>
__global__ void judge(Systems<T> systems, const int* status, bool first, bool final, int lane_bits,
                      Work<T> work) {
  Team team(lane_bits);
  long long world = grid_thread() >> lane_bits, count = (long long)work.blocks * work.columns;
  if (world >= work.worlds) return;
  int running = 0;
  for (long long system = world * count + team.lane; system < (world + 1) * count;
       system += team.lanes) {
    int& verdict = systems.verdict[system];
    if (verdict) continue;
    double* norms = systems.norms + NORMS * system;
    double left = cbrt(norms[0]) * cbrt(norms[2]) * cbrt(norms[5]);
    bool stalled = !(first || left < STALLED * systems.last[system]);
    if (first) systems.given[system] = norms[3];
    verdict = status[world]
                  ? ENDED
                  : verdict_of(norms, systems.given[system], stalled, final, work.rcond);
    running |= !verdict;
    systems.last[system] = left;
    for (int which = 0; which < NORMS; which++) norms[which] = 0;
  }
  running = team.highest(running);
  if (team.lane == 0) systems.running[world] = running;
}

// A thread owns one entry of `systems.x`.
template <class T>
__global__ void correct(Balanced<T> A, Systems<T> systems, Work<T> work) {
  long long position = grid_thread();
  Place at = find_place(position, work.n, work.columns);
  if (!is_wanted(work, at) || systems.verdict[system_of(work, at)]) return;
  double scale = A.is_scaled ? widen(A.right[at.world * work.n + at.row]) : 1;
  systems.x[position] = narrow<T>(widen(systems.x[position]) + scale * widen(systems.r[position]));
}

// A team owns `spoiled` for one column of one world, and reports its blocks' findings by atomics.
template <class T>
__global__ void report(Systems<T> systems, const int* status, int lane_bits, Work<T> work) {
  Team team(lane_bits);
  Place at = find_place(grid_thread() >> lane_bits, 1, work.columns);
  if (at.world >= work.worlds) return;
  int spoiled = status[at.world] != 0;
  for (int block = team.lane; block < work.blocks; block += team.lanes) {
    long long system = (at.world * work.blocks + block) * work.columns + at.column;
    int findings = systems.verdict[system] & ~ENDED;
    if (findings) report_findings(work, at.world, block, findings);
    spoiled |= findings & ~GROWTH;
  }
  spoiled = team.highest(spoiled);
  if (team.lane == 0) systems.spoiled[at.world * work.columns + at.column] = spoiled;
}

// A thread owns one entry of the caller's x.
template <class T>
__global__ void deliver(Systems<T> systems, Work<T> work) {
  long long position = grid_thread();
  Place at = find_place(position, work.n, work.columns);
  if (!is_wanted(work, at)) return;
  bool spoiled = systems.spoiled[at.world * work.columns + at.column];
  work.x[position] = spoiled ? Limits<T>::nan() : systems.x[position];
}
