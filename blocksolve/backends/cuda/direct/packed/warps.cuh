// A packed factor whose size is known, by one warp, as straight-line code. It is stored as in
// triangles.cuh. There is no barrier and no padded panel, and half as many threads read a column.
#pragma once
#include "triangles.cuh"

// Lane (r, c) owns entry (r, c) of each tile of DOWN × ACROSS, and keeps it in a register.
constexpr int DOWN = 8, ACROSS = 4;

template <int N>
struct WarpShape {
  static constexpr int ROWS = N, TEAM = WARP, LANES = WARP, UNROLLED = WARP;
  static constexpr int HIGH = (N + DOWN - 1) / DOWN, WIDE = (N + ACROSS - 1) / ACROSS;

  // Call visit(a, b, i, j) for this lane's entries (i, j) of the lower triangle, in tile (a, b).
  template <class Visit>
  static __device__ __forceinline__ void for_each(unsigned lane, Visit visit) {
    int r = lane % DOWN, c = lane / DOWN % ACROSS;
#pragma unroll
    for (int a = 0; a < HIGH; a++) {
#pragma unroll
      for (int b = 0; b < WIDE; b++) {
        int i = a * DOWN + r, j = b * ACROSS + c;
        if ((b / 2 < a || (b / 2 == a && j <= i)) && (a < N / DOWN || i < N)) visit(a, b, i, j);
      }
    }
  }
};

// Publish column J, subtract its outer product from all later columns, and go on to the next.
template <int N, bool FLOORS, int J, class T, int HIGH, int WIDE>
__device__ __forceinline__ void eliminate_from(T (&tiles)[HIGH][WIDE], Strip<T, HIGH>* published,
                                               const T* L, const Rule<T>& rule) {
  constexpr int TOP = J / DOWN, LEFT = J / ACROSS;
  int r = threadIdx.x % DOWN, c = threadIdx.x / DOWN % ACROSS;
  Strip<T, HIGH>* column = published + J % 2 * DOWN;
  if (c == J % ACROSS) {
#pragma unroll
    for (int a = TOP; a < HIGH; a++) column[r].at[a] = tiles[a][LEFT];
  }
  __syncwarp();
  T pivot = column[J % DOWN].at[TOP];
  // A division has a branch. One in each tile keeps the compiler from putting updates off, and
  // holding their operands until it spills.
  T inverse = FLOORS     ? multiplier(pivot, L[row_start(J + 1) - 1], rule)
              : J % DOWN ? reciprocal(pivot)
                         : 1 / pivot;
  T scaled[HIGH];
#pragma unroll
  for (int a = TOP; a < HIGH; a++) scaled[a] = column[r].at[a] * inverse;
#pragma unroll
  for (int b = (J + 1) / ACROSS; b < WIDE; b++) {
    T across = column[b % 2 * ACROSS + c].at[b / 2];
#pragma unroll
    for (int a = b / 2; a < HIGH; a++)
      if (b > LEFT || c > J % ACROSS) tiles[a][b] -= scaled[a] * across;
  }
  if constexpr (J + 2 < N) eliminate_from<N, FLOORS, J + 1>(tiles, published, L, rule);
}

// The shuffle hides the lane, or the compiler would keep these addresses from the loads on.
template <int N, class T, int HIGH, int WIDE>
__device__ __forceinline__ void store_tiles(T (&tiles)[HIGH][WIDE], T* L, T* pivots) {
  unsigned lane = __shfl_sync(ALL_LANES, threadIdx.x, threadIdx.x);
  WarpShape<N>::for_each(lane, [&](int a, int b, int i, int j) {
    (b / 2 == a && i == j ? pivots[i] : L[row_start(i) + j]) = tiles[a][b];
  });
}

// The rows of `values` are `pitch` apart, or packed if that is 0. L gets the factor but for its
// diagonal, which is the matrix's, and the pivots go to their own array.
template <int N, bool FLOORS, class T>
__device__ __forceinline__ void factor_in_warp(const T* values, int pitch, T* L, T* pivots,
                                               const Rule<T>& rule) {
  using S = WarpShape<N>;
  __shared__ Strip<T, S::HIGH> published[2 * DOWN];
  T tiles[S::HIGH][S::WIDE] = {};
  const T* rows[S::HIGH];
#pragma unroll
  for (int a = 0; a < S::HIGH; a++) {
    int i = min(a * DOWN + int(threadIdx.x % DOWN), N - 1);
    rows[a] = values + (pitch ? i * pitch : row_start(i)) + threadIdx.x / DOWN % ACROSS;
  }
  S::for_each(threadIdx.x, [&](int a, int b, int, int) { tiles[a][b] = __ldg(rows[a] + b * ACROSS); });
  S::for_each(threadIdx.x, [&](int a, int b, int i, int j) {
    if (b / 2 == a && i == j) L[row_start(i) + i] = tiles[a][b];
  });
  eliminate_from<N, FLOORS, 0>(tiles, published, L, rule);
  store_tiles<N>(tiles, L, pivots);
  __syncwarp();
}
