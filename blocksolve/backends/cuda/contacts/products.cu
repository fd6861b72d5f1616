// J x and Jᵀ f, with sums in the vectors' type. See `Contacting`.
#include "../runtime/team.cuh"
#include "rows.cuh"

// The most threads for one world's J x. With two such blocks resident, no register spills.
constexpr int ROW_THREADS = 512;
// Each warp of Jᵀ f reads all of its world's columns, so a wide span saves reading. Four of these
// in double take 8 KB of shared memory, which leaves a multiprocessor full.
constexpr int SPAN_COLUMNS = 256;
constexpr int SPAN_WARPS = 4;

template <class Sum>
struct Vectors {
  const Sum* given;   // (worlds, rows or n, columns)
  Sum* out;           // (worlds, n or rows, columns)
  const bool* where;  // by world, or null
  int worlds;
  int columns;
};

// Row · x, in every lane of the team. The entries of x are `stride` apart.
template <class T, class Sum>
__device__ __forceinline__ Sum dot_row(const World<T>& own, int row, const Sum* x, long long stride,
                                       const Team& team) {
  Sum total = 0;
  for (int place = team.lane; place < own.all.width; place += team.lanes) {
    int entry = row * own.all.width + place, column = own.free_column(entry);
    if (column >= 0) total = fma(as_sum<Sum>(own.J[entry]), x[column * stride], total);
  }
  return team.sum(total);
}

// A thread block takes a world, and a team owns one entry of `out` at a time. A cone's rows are
// summed anew for each of them, so that no team waits for another.
template <class T, class Sum>
__global__ void __launch_bounds__(ROW_THREADS, 2)
    jacobian_product(Contacts<T> contacts, Vectors<Sum> vectors, bool weighs, int lane_bits) {
  long long world = blockIdx.x, columns = vectors.columns, outputs = contacts.rows * columns;
  if (vectors.where && !vectors.where[world]) return;
  World<T> own(contacts, world);
  bool is_good = own.has_good_indices();
  Team team(lane_bits);
  int cone = weighs ? contacts.cone : 1;
  for (long long i = threadIdx.x >> lane_bits; i < outputs; i += blockDim.x >> lane_bits) {
    int row = int(divide(i, vectors.columns)), top = row - row % cone;
    const Sum* x = vectors.given + world * contacts.n * columns + (i - row * columns);
    Sum total = is_good ? Sum(0) : Limits<Sum>::nan();
    for (int k = 0; is_good && row < own.count && k < cone; k++) {
      Sum weight = weighs ? as_sum<Sum>(own.d[(long long)row * cone + k]) : Sum(1);
      total = fma(weight, dot_row(own, top + k, x, columns, team), total);
    }
    if (team.lane == 0) vectors.out[world * outputs + i] = total;
  }
}

// Add the terms of the `length` columns from `first` on to `sums`, in the order of the entries.
// The warp reads 32 at a time, and hands each to its column's lane. Return whether all are good.
template <class T, class Sum>
__device__ __forceinline__ bool add_entries(const World<T>& own, const Sum* f, long long stride,
                                            int first, int length, Sum* sums) {
  int lane = threadIdx.x % WARP, width = own.all.width;
  for (long long top = 0, entries = own.count * width; top < entries; top += WARP) {
    long long column = top + lane < entries ? own.given_column(top + lane) : -1;
    if (__any_sync(ALL_LANES, own.is_bad(column))) return false;
    int place = int(column) - first;
    bool is_mine = 0 <= place && place < length && own.is_free(column);
    Sum term = is_mine ? as_sum<Sum>(own.J[top + lane]) * f[int(top + lane) / width * stride] : 0;
    for (unsigned lanes = __ballot_sync(ALL_LANES, is_mine); lanes; lanes &= lanes - 1) {
      int target = __shfl_sync(ALL_LANES, place, __ffs(lanes) - 1);
      Sum added = __shfl_sync(ALL_LANES, term, __ffs(lanes) - 1);
      if (target % WARP == lane) sums[target] += added;
    }
  }
  return true;
}

// The same for a dense J, in which each lane walks down its own columns.
template <class T, class Sum>
__device__ __forceinline__ void add_columns(const World<T>& own, const Sum* f, long long stride,
                                            int first, int length, Sum* sums) {
  for (int place = threadIdx.x % WARP; place < length; place += WARP) {
    if (!own.is_free(first + place)) continue;
    Sum total = 0;
    for (int row = 0; row < own.count; row++)
      total = fma(as_sum<Sum>(own.value(row, first + place)), f[row * stride], total);
    sums[place] = total;
  }
}

// A warp takes one of the `spans` of J's columns, for one vector of one world. A lane owns every
// 32nd column of it, in `sums` and in `out`.
template <class T, class Sum>
__global__ void __launch_bounds__(SPAN_WARPS * WARP)
    transposed_product(Contacts<T> contacts, Vectors<Sum> vectors, bool adds, int spans) {
  __shared__ Sum all_sums[SPAN_WARPS][SPAN_COLUMNS];
  auto [world, span, column] = find_place(grid_thread() / WARP, spans, vectors.columns);
  if (world >= vectors.worlds || (vectors.where && !vectors.where[world])) return;
  World<T> own(contacts, world);
  int first = span * SPAN_COLUMNS, length = min(contacts.n - first, int(SPAN_COLUMNS));
  long long stride = vectors.columns;
  const Sum* f = vectors.given + world * contacts.rows * stride + column;
  Sum* out = vectors.out + (world * contacts.n + first) * stride + column;
  Sum* sums = all_sums[threadIdx.x / WARP];

  for (int place = threadIdx.x % WARP; place < length; place += WARP) sums[place] = 0;
  bool is_good = own.count >= 0;
  if (is_good && contacts.is_dense) add_columns(own, f, stride, first, length, sums);
  else if (is_good) is_good = add_entries(own, f, stride, first, length, sums);
  for (int place = threadIdx.x % WARP; place < length; place += WARP) {
    Sum total = adds ? out[place * stride] + sums[place] : sums[place];
    out[place * stride] = is_good ? total : Limits<Sum>::nan();
  }
}
