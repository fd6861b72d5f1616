// A substitution for one panel and one right-hand side, in one thread block.
//
// The threads first leave SIDE partial sums for each of the panel's columns in shared memory. One
// warp then subtracts them in a fixed order, and substitutes through the square by shuffles.
#pragma once

#include "panels.cuh"

constexpr int SLICE_FIELDS = 4;
constexpr int RANGE_FIELDS = 2;
constexpr int LANE_ROWS = PANEL_COLUMNS / WARP;

// In float64 this is just under the 48 KB that every GPU grants without being asked.
template <class T>
struct SolveSpace {
  T sums[SIDE][PANEL_COLUMNS + 1];                    // odd rows keep a column out of one bank
  T square[PANEL_COLUMNS * (PANEL_COLUMNS - 1) / 2];  // below the diagonal, by rows
};

__device__ __forceinline__ int packed(int row, int column) { return row * (row - 1) / 2 + column; }

template <class T>
__device__ __forceinline__ void share_square(const Panel<const T>& panel, SolveSpace<T>& space) {
#pragma unroll
  for (int i = 0; i < COLUMN_GROUPS; i++) {
#pragma unroll
    for (int j = 0; j <= i; j++) {
      int row = i * SIDE + crew(), column = j * SIDE + member();
      if (row < panel.width && column < row)
        space.square[packed(row, column)] = __ldg(&panel.in_square(row, column));
    }
  }
}

// A crew adds a slice to its own sums: the source's rows `first : stop`, which are columns of the
// target, in the SLICE_COLUMNS columns that start at `from`, times the solution there.
template <class T>
__device__ __forceinline__ void add_slice(const Panel<const T>& source, int first, int stop,
                                          int from, const T* x, int target_first, T* sums) {
  T products[COLUMN_GROUPS] = {};
  int rows[COLUMN_GROUPS] = {};
  int own = first + member();
#pragma unroll
  for (int i = 0; i < COLUMN_GROUPS; i++)
    if (own + i * SIDE < stop) rows[i] = source.rows[own + i * SIDE];
#pragma unroll
  for (int k = 0; k < SLICE_COLUMNS; k++) {
    // Past the last column, that column is read again and dropped: no branch parts the loads.
    int column = min(from + k, source.width - 1);
    T known = column == from + k ? x[source.first + column] : T(0);
#pragma unroll
    for (int i = 0; i < COLUMN_GROUPS; i++)
      if (own + i * SIDE < stop)
        products[i] = fma(source.at(own + i * SIDE, column), known, products[i]);
  }
#pragma unroll
  for (int i = 0; i < COLUMN_GROUPS; i++)
    if (own + i * SIDE < stop) sums[rows[i] - target_first] += products[i];
}

// Whether a slice meets any of the solution that is not zero.
template <class T>
__device__ __forceinline__ bool is_slice_reached(const Layout& layout, const Jobs& jobs, int item,
                                                 const T* x) {
  const int* fields = jobs.items + (long long)item * SLICE_FIELDS;
  int first = layout.first[fields[0]] + fields[3], last = layout.first[fields[0] + 1] - 1;
  bool reached = false;
#pragma unroll
  for (int k = 0; k < SLICE_COLUMNS; k++) reached |= x[min(first + k, last)] != 0;
  return reached;
}

// Whether a forward job has anything to do. With a sparse right-hand side, few have.
template <class T>
__device__ __forceinline__ bool is_reached(const Layout& layout, const Jobs& jobs, int job,
                                           const Panel<const T>& panel, const T* x) {
  bool reached = threadIdx.x < panel.width && x[panel.first + threadIdx.x] != 0;
  int stop = jobs.item_start[job + 1];
  for (int item = jobs.item_start[job] + threadIdx.x; item < stop; item += PANEL_THREADS)
    reached |= is_slice_reached(layout, jobs, item, x);
  return __syncthreads_or(reached);
}

// Forward: the crews take a job's slices in rotation. Crew c owns `sums[c]`.
template <class T>
__device__ __forceinline__ void sum_slices(const Layout& layout, Factor<const T> factor,
                                           const Jobs& jobs, int job, const Panel<const T>& target,
                                           const T* x, bool sparse, SolveSpace<T>& space) {
  T* sums = space.sums[crew()];
  for (int column = member(); column < target.width; column += SIDE) sums[column] = 0;
  for (int item = jobs.item_start[job] + crew(); item < jobs.item_start[job + 1]; item += SIDE) {
    if (sparse && !is_slice_reached(layout, jobs, item, x)) continue;
    const int* fields = jobs.items + (long long)item * SLICE_FIELDS;
    Panel<const T> source = open_panel(layout, factor, fields[0]);
    int first = fields[1], stop = fields[2], from = fields[3];
    __syncwarp(crew_lanes());
    add_slice(source, first, stop, from, x, target.first, sums);
  }
}

// Backward: the job's range of the panel's rows, if it has one, transposed, times the solution.
// Member m of each crew owns that crew's columns of `sums[m]`.
template <class T>
__device__ __forceinline__ void sum_rows(const Jobs& jobs, int job, const Panel<const T>& panel,
                                         const T* x, SolveSpace<T>& space) {
  T products[COLUMN_GROUPS] = {};
  if (jobs.item_start[job] < jobs.item_start[job + 1] && crew() < panel.width) {
    const int* range = jobs.items + (long long)jobs.item_start[job] * RANGE_FIELDS;
#pragma unroll 3
    for (int row = range[0] + member(); row < range[1]; row += SIDE) {
      T known = x[panel.rows[row]];
#pragma unroll
      for (int j = 0; j < COLUMN_GROUPS; j++)
        if (j * SIDE + crew() < panel.width)
          products[j] = fma(panel.at(row, j * SIDE + crew()), known, products[j]);
    }
  }
#pragma unroll
  for (int j = 0; j < COLUMN_GROUPS; j++)
    if (j * SIDE + crew() < panel.width) space.sums[member()][j * SIDE + crew()] = products[j];
}

// Lane l has the rows l, l + WARP and so on. Each turn finishes one and passes it to the others.
template <bool FORWARD, class T>
__device__ __forceinline__ void substitute(T (&own)[LANE_ROWS], const T* reciprocals, int width,
                                           const SolveSpace<T>& space) {
  int lane = threadIdx.x;
  T scale[LANE_ROWS];
#pragma unroll
  for (int i = 0; i < LANE_ROWS; i++)
    scale[i] = i * WARP + lane < width ? reciprocals[i * WARP + lane] : T(0);
#pragma unroll
  for (int turn = 0; turn < LANE_ROWS; turn++) {
    int group = FORWARD ? turn : LANE_ROWS - 1 - turn, count = min(WARP, width - group * WARP);
#pragma unroll 4
    for (int step = 0; step < count; step++) {
      int k = FORWARD ? step : count - 1 - step, done = group * WARP + k;
      T known = __shfl_sync(ALL_LANES, own[group] * scale[group], k);
#pragma unroll
      for (int i = 0; i < LANE_ROWS; i++) {
        int row = i * WARP + lane;
        int at = FORWARD ? packed(row, done) : packed(done, row);
        if (FORWARD ? i >= group && done < row && row < width : i <= group && row < done)
          own[i] = fma(-space.square[at], known, own[i]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < LANE_ROWS; i++) own[i] *= scale[i];
}

// The first warp owns the panel's entries of x. It subtracts the sums, and may then substitute.
template <bool FORWARD, class T>
__device__ __forceinline__ void apply_sums(Factor<const T> factor, const Panel<const T>& panel,
                                           bool substitutes, T* x, const SolveSpace<T>& space) {
  T own[LANE_ROWS] = {};
#pragma unroll
  for (int i = 0; i < LANE_ROWS; i++) {
    int row = i * WARP + threadIdx.x;
    if (row >= panel.width) continue;
    T total = 0;
#pragma unroll
    for (int part = 0; part < SIDE; part++) total += space.sums[part][row];
    own[i] = x[panel.first + row] - total;
  }
  if (substitutes) substitute<FORWARD>(own, &factor.reciprocal(panel.first), panel.width, space);
#pragma unroll
  for (int i = 0; i < LANE_ROWS; i++) {
    int row = i * WARP + threadIdx.x;
    if (row < panel.width) x[panel.first + row] = own[i];
  }
}
