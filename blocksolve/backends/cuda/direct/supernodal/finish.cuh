// Finishing a panel that has all its updates: factor the square, and divide the rows below by it.
//
// A thread block holds the square and TILE_ROWS of the rows below in registers, and eliminates
// them together with one barrier a column. So each block of a panel factors the square for itself,
// to the same bits, and none waits for another. A block owns its rows; the first owns the square.
// It takes both halves of an LU, whose pivots have the same bits.
#pragma once

#include "panels.cuh"

// The column in hand. Successive ones alternate, so that one barrier separates writes from reads.
template <class T>
struct FinishSpace {
  T columns[2][PANEL_COLUMNS + TILE_ROWS];
};

// A thread's entry [i][j] is in row `i * SIDE + member()` and column `j * SIDE + crew()`.
// `square` is used for i ≥ j only, and what it holds above the diagonal reaches no other entry.
template <class T, int GROUPS>
struct Entries {
  T square[GROUPS][GROUPS];
  T below[ROW_GROUPS][GROUPS];
};

template <int GROUPS, class T>
__device__ __forceinline__ Entries<T, GROUPS> load_entries(const Panel<T>& panel, int top) {
  Entries<T, GROUPS> own = {};
#pragma unroll
  for (int j = 0; j < GROUPS; j++) {
    int column = j * SIDE + crew();
    if (column >= panel.width) continue;
    const T* values = &panel.at(0, column);
#pragma unroll
    for (int i = j; i < GROUPS; i++) {
      int row = i * SIDE + member();
      if (column <= row && row < panel.width) own.square[i][j] = values[row];
    }
#pragma unroll
    for (int i = 0; i < ROW_GROUPS; i++) {
      int row = panel.width + top + i * SIDE + member();
      if (row < panel.height) own.below[i][j] = values[row];
    }
  }
  return own;
}

// A pivot that has no root clears its column. A NaN would pass through the panel's stored zeros
// into rows that do not depend on it, and one of those might be reported in its place.
template <class T>
__device__ __forceinline__ T reciprocal_root(T pivot) {
  return pivot >= Limits<T>::tiny ? rsqrt(pivot) : T(0);
}

// The rule, and the matrix's diagonal in the panel. PERTURBS is false for the default rule, whose
// kernels then have none of the others' code.
template <class T, bool PERTURBS>
struct Scaler {
  const Rule<T>& rule;
  const T* diagonal;

  __device__ __forceinline__ T scale(T pivot, int column) const {
    if (!PERTURBS) return reciprocal_root(pivot);
    if (drops_column(pivot, rule)) return 0;
    T used = rule.floors                             ? floored_pivot(pivot, diagonal[column], rule)
             : passes(pivot, diagonal[column], rule) ? pivot
                                                     : substituted_pivot(pivot, rule);
    return reciprocal_root(fabs(used));
  }
  __device__ __forceinline__ bool is_negative(const T& pivot) const {
    return PERTURBS && rule.has_signs && copysign(T(1), pivot) < 0;
  }
};

// The crew that has a column of group j divides it by its pivot's root, and shares it. The pivot
// itself stays, to be tested once the serial work is over.
template <int GROUPS, class T, bool PERTURBS>
__device__ __forceinline__ void scale_column(Entries<T, GROUPS>& own, int j,
                                             Scaler<T, PERTURBS> scaler, T* shared) {
  T pivot = __shfl_sync(crew_lanes(), own.square[j][j], crew(), SIDE);
  T scale = scaler.scale(pivot, j * SIDE + crew());
#pragma unroll
  for (int i = 0; i < GROUPS; i++) {
    if (i < j) continue;
    if (i > j || member() > crew()) own.square[i][j] *= scale;
    shared[i * SIDE + member()] = own.square[i][j];
  }
#pragma unroll
  for (int i = 0; i < ROW_GROUPS; i++) {
    own.below[i][j] *= scale;
    shared[PANEL_COLUMNS + i * SIDE + member()] = own.below[i][j];
  }
}

// Subtract column k of `group` times its twin's transpose from all later columns, or add it.
template <int GROUPS, class T>
__device__ __forceinline__ void eliminate_column(Entries<T, GROUPS>& own, int group, int k,
                                                 bool adds, const T* shared, const T* twin) {
  T right[GROUPS];
#pragma unroll
  for (int j = 0; j < GROUPS; j++)
    if (j >= group) right[j] = adds ? twin[j * SIDE + crew()] : -twin[j * SIDE + crew()];
#pragma unroll
  for (int i = 0; i < GROUPS + ROW_GROUPS; i++) {
    if (i < group) continue;
    T left = shared[(i < GROUPS ? i : COLUMN_GROUPS + i - GROUPS) * SIDE + member()];
#pragma unroll
    for (int j = 0; j < GROUPS; j++) {
      if (j < group || j > i || (j == group && crew() <= k)) continue;
      T& entry = i < GROUPS ? own.square[i][j] : own.below[i - GROUPS][j];
      entry = fma(left, right[j], entry);
    }
  }
}

template <int GROUPS, class T>
__device__ __forceinline__ void store_below(const Entries<T, GROUPS>& own, const Panel<T>& panel,
                                            int top) {
#pragma unroll
  for (int j = 0; j < GROUPS; j++) {
#pragma unroll
    for (int i = 0; i < ROW_GROUPS; i++) {
      int row = panel.width + top + i * SIDE + member(), column = j * SIDE + crew();
      if (row < panel.height && column < panel.width) panel.at(row, column) = own.below[i][j];
    }
  }
}

// Store the square, and put its pivots in `pivots`.
template <int GROUPS, class T>
__device__ __forceinline__ void store_square(const Entries<T, GROUPS>& own, const Panel<T>& panel,
                                             T* pivots) {
#pragma unroll
  for (int j = 0; j < GROUPS; j++) {
#pragma unroll
    for (int i = j; i < GROUPS; i++) {
      int row = i * SIDE + member(), column = j * SIDE + crew();
      if (row >= panel.width) continue;
      if (column < row) panel.in_square(row, column) = own.square[i][j];
      if (i == j && column == row) pivots[row] = own.square[i][j];
    }
  }
}

// Finish the rows that start `top` rows under the square. If `top` is 0, store the square too.
template <int GROUPS, class T, bool PERTURBS, int HALVES>
__device__ __forceinline__ void finish_rows(const Panel<T>& panel, long long twin, int top,
                                            T* pivots, Scaler<T, PERTURBS> scaler,
                                            FinishSpace<T> (&spaces)[HALVES]) {
  Entries<T, GROUPS> own = load_entries<GROUPS>(panel, top), other;
  if constexpr (HALVES > 1) other = load_entries<GROUPS>(panel.shifted(twin), top);
#pragma unroll
  for (int group = 0; group < GROUPS; group++) {
    int count = min(SIDE, panel.width - group * SIDE);
#pragma unroll 1
    for (int k = 0; k < count; k++) {
      T *shared = spaces[0].columns[k % 2], *of_other = spaces[HALVES - 1].columns[k % 2];
      if (crew() == k) scale_column(own, group, scaler, shared);
      if (HALVES > 1 && crew() == k) scale_column(other, group, scaler, of_other);
      __syncthreads();
      if (crew() >= panel.width) continue;
      bool adds = scaler.is_negative(shared[group * SIDE + k]);
      eliminate_column(own, group, k, adds, shared, of_other);
      if (HALVES > 1) eliminate_column(other, group, k, adds, of_other, shared);
    }
  }
  store_below(own, panel, top);
  if (top == 0) store_square(own, panel, pivots);
  if (HALVES > 1) store_below(other, panel.shifted(twin), top);
  if (HALVES > 1 && top == 0) store_square(other, panel.shifted(twin), pivots + twin);
}

// As `finish_rows`, for a panel of at most WIDEST columns. Pivots go where their reciprocals will.
template <int WIDEST, bool PERTURBS, class T, int HALVES>
__device__ __forceinline__ void finish_tile(Factor<T> factor, const Panel<T>& panel, int top,
                                            const Rule<T>& rule, FinishSpace<T> (&spaces)[HALVES]) {
  T* pivots = &factor.reciprocal(panel.first);
  Scaler<T, PERTURBS> scaler{rule, &factor.diagonal(panel.first)};
  if (panel.width <= SIDE) {
    finish_rows<1>(panel, factor.twin, top, pivots, scaler, spaces);
  } else if (WIDEST <= SUBTREE_COLUMNS || panel.width <= SUBTREE_COLUMNS) {
    finish_rows<SUBTREE_COLUMNS / SIDE>(panel, factor.twin, top, pivots, scaler, spaces);
  } else {
    finish_rows<WIDEST / SIDE>(panel, factor.twin, top, pivots, scaler, spaces);
  }
}
