// Equilibration and iterative refinement. See `Refining` for what each kernel computes.
//
// A thread owns a row of one world, or an entry of its vectors. The norms are maxima, which no
// order can change.
#include "flow.cuh"
#include "rows.cuh"
#include "work.cuh"

// As in refining_protocol.py, which gives the reasons.
constexpr int CONVERGED_EPSILONS = 1;
constexpr int ACCURATE_EPSILONS = 14;
constexpr double STALLED = 0.9;
enum Verdict { RUNNING, ACCURATE, INACCURATE, VOID };
constexpr int NORMS = 4;

template <class T>
struct Balanced {
  Rows rows;
  T* kept;
  T* scaled;
  T* scales;
};

template <class T>
struct Systems {
  T* x;
  T* r;
  double* norms;
  double* last;
  int* verdict;
  bool* running;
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
__device__ __forceinline__ double next_scale(const Rows& rows, int i, const T* values,
                                             const T* old) {
  double weighed = 0, largest = 0;
  for (int e = rows.start[i], stop = rows.start[i + 1]; e < stop; e++) {
    double size = fabs(widen(values[rows.slots[e]]));
    largest = fmax(largest, size);
    weighed = fmax(weighed, size * widen(old[rows.columns[e]]));
  }
  if (weighed == 0) return largest > 0 ? 1 / sqrt(largest) : 1;
  return old[i] > 0 ? sqrt(widen(old[i])) / sqrt(weighed) : 1 / weighed;
}

template <class T>
__global__ void rescale(Rows rows, const T* old, T* scales, Work<T> work) {
  Place at = find_place(grid_thread(), work.n, 1);
  if (!is_wanted(work, at)) return;
  const T* values = work.values + at.world * work.slots;
  double diagonal = fabs(diagonal_of(rows, values, at.row));
  double scale =
      old ? next_scale(rows, at.row, values, old + at.world * work.n) : 1 / sqrt(diagonal);
  scale = fmin(fmax(scale, double(Limits<T>::tiny)), double(Limits<T>::largest));
  scales[grid_thread()] = old || diagonal > 0 ? T(scale) : T(0);
}

template <class T>
__global__ void balance(Balanced<T> matrix, Work<T> work) {
  Place at = find_place(grid_thread(), work.n, 1);
  if (!is_wanted(work, at)) return;
  const Rows& rows = matrix.rows;
  long long first = at.world * work.slots;
  const T *A = work.values + first, *S = matrix.scales + at.world * work.n;
  int i = at.row, stop = rows.start[i + 1];
  bool hollow = diagonal_of(rows, A, i) == 0;
  double pull = 0;
  for (int e = rows.start[i]; e < stop; e++) {
    int j = rows.columns[e], slot = rows.slots[e];
    double entry = widen(S[i]) * widen(A[slot]) * widen(S[j]);
    if (j <= i) matrix.kept[first + slot] = A[slot], matrix.scaled[first + slot] = T(entry);
    if (hollow) pull += entry * entry * (widen(S[j]) * diagonal_of(rows, A, j) * widen(S[j]));
  }
  if (hollow) matrix.scaled[first + rows.slots[stop - 1]] = T(copysign(0.0, -pull));
}

// Raise one norm of each lane's system. The lanes of a system lie `columns` apart, and the first of
// them speaks for all. Norms are compared as integers, which rise as they do.
template <class T>
__device__ __forceinline__ void raise_norm(double* norms, double value, Place at,
                                           const Work<T>& work) {
  for (int rows = 1; rows * work.columns < WARP; rows *= 2) {
    double later = __shfl_down_sync(ALL_LANES, value, rows * work.columns);
    if (at.row < work.n - rows) value = fmax(value, later);
  }
  if (value > 0 && (at.row == 0 || int(threadIdx.x % WARP) < work.columns)) {
    double* norm = norms + NORMS * (at.world * work.columns + at.column);
    atomicMax(reinterpret_cast<long long*>(norm), __double_as_longlong(value));
  }
}

// The rounded sum. What the rounding lost is added to `lost` (Knuth).
__device__ __forceinline__ double two_sum(double a, double b, double& lost) {
  double total = a + b, part = total - a;
  lost += (a - (total - part)) + (b - part);
  return total;
}

template <class T>
__global__ void residual(Balanced<T> A, Systems<T> systems, bool first, Work<T> work) {
  long long position = grid_thread();
  Place at = find_place(position, work.n, work.columns);
  bool wanted = is_wanted(work, at);
  double left = 0, lost = 0, size = 0, scale = 0;
  if (wanted && systems.verdict[at.world * work.columns + at.column] == RUNNING) {
    const T* values = A.kept + at.world * work.slots;
    const T* x = systems.x + vector_index(work, at.world, 0, at.column);
    left = widen(work.b[position]), size = fabs(left);
    scale = widen(A.scales[at.world * work.n + at.row]);
    for (int e = A.rows.start[at.row], stop = first ? 0 : A.rows.start[at.row + 1]; e < stop; e++) {
      double known = widen(x[(long long)A.rows.columns[e] * work.columns]);
      double term = widen(values[A.rows.slots[e]]) * known;
      left = two_sum(left, -term, lost), size += fabs(term);
    }
    left += lost;
  }
  if (wanted) systems.r[position] = narrow<T>(scale * left);
  if (!__any_sync(ALL_LANES, size != 0)) return;
  double norms[NORMS] = {fabs(left), size, scale * fabs(left), scale * size};
#pragma unroll
  for (int which = 0; which < NORMS; which++) {
    double norm = isfinite(size) ? norms[which] : __longlong_as_double(0x7FFLL << 52);
    raise_norm(systems.norms + which, norm, at, work);
  }
}

__device__ __forceinline__ bool within(const double* norms, double error) {
  return isfinite(norms[1]) && norms[0] <= error * norms[1] && isfinite(norms[3]) &&
         norms[2] <= error * norms[3];
}

// A thread owns a world.
template <class T>
__global__ void judge(Systems<T> systems, const int* status, bool first, bool final, Work<T> work) {
  long long world = grid_thread();
  if (world >= work.worlds) return;
  constexpr double epsilon = Limits<T>::epsilon;
  bool running = false;
  for (long long system = world * work.columns; system < (world + 1) * work.columns; system++) {
    double* norms = systems.norms + NORMS * system;
    if (first && (status[world] || isinf(norms[1]))) {
      systems.verdict[system] = VOID;
    } else if (systems.verdict[system] == RUNNING) {
      bool stalled = !(first || norms[2] < STALLED * systems.last[system]);
      if (final || stalled || within(norms, CONVERGED_EPSILONS * epsilon)) {
        bool accurate = within(norms, ACCURATE_EPSILONS * epsilon);
        systems.verdict[system] = accurate ? ACCURATE : INACCURATE;
      } else {
        running = true;
      }
    }
    systems.last[system] = norms[2];
    for (int which = 0; which < NORMS; which++) norms[which] = 0;
  }
  systems.running[world] = running;
}

template <class T>
__global__ void correct(const T* scales, Systems<T> systems, Work<T> work) {
  long long position = grid_thread();
  Place at = find_place(position, work.n, work.columns);
  if (!is_wanted(work, at)) return;
  if (systems.verdict[at.world * work.columns + at.column] != RUNNING) return;
  double change = widen(scales[at.world * work.n + at.row]) * widen(systems.r[position]);
  systems.x[position] = narrow<T>(widen(systems.x[position]) + change);
}

template <class T>
__global__ void deliver(Systems<T> systems, Work<T> work) {
  long long position = grid_thread();
  Place at = find_place(position, work.n, work.columns);
  if (!is_wanted(work, at)) return;
  const int* verdict = systems.verdict + at.world * work.columns;
  bool spoiled = verdict[at.column] == VOID;
  for (int k = 0; k < work.columns; k++) spoiled |= verdict[k] == INACCURATE;
  work.x[position] = spoiled ? Limits<T>::nan() : systems.x[position];
}
