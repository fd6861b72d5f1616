// Packed Cholesky factors without square roots, one for each *team* of SIDE × SIDE threads: a
// thread, half a warp or the thread block.
//
// The triangle is stored row after row. A column holds the reciprocal of its pivot, and below it
// its entries of L D. Triangular numbers permute the banks, so in shared memory both a row and a
// column are read without conflicts.
#pragma once
#include "packs.cuh"

constexpr int DENSE_THREADS = 64;  // as in dense.py
// Eight adjacent floats fill a sector of global memory.
constexpr int FEWEST_MOVERS = 8;

__device__ __forceinline__ constexpr int row_start(int i) { return i * (i + 1) / 2; }

// The sizes for blocks of up to SIDE · TILES rows.
template <class T, int SIDE, int TILES>
struct Shape {
  static constexpr int ROWS = SIDE * TILES, TEAM = SIDE * SIDE, TEAMS = DENSE_THREADS / TEAM;
  static constexpr int MOVERS = TEAM > FEWEST_MOVERS ? TEAM : FEWEST_MOVERS;
  static constexpr int LANES = TEAM < WARP ? TEAM : WARP;  // that solve for one column
  static constexpr int UNROLLED = 4;                       // steps of a substitution
  // From one team's triangle to the next: an odd multiple of LANES, so they start in other banks.
  static constexpr int PITCH = ((ROWS * (ROWS + 1) / 2 + LANES - 1) / LANES | 1) * LANES;

  // This thread's. A lone team's is a constant, which saves a register.
  static __device__ __forceinline__ int team() { return TEAMS > 1 ? threadIdx.x / TEAM : 0; }
};

// Every SIDE-th entry of a column. It is an odd number of 16-byte loads, again for the banks.
template <class T, int TILES>
struct __align__(16) Strip {
  T at[((TILES * sizeof(T) + 15) / 16 | 1) * 16 / sizeof(T)];
};

// Thread (r, c) of a team owns entry (r, c) of each SIDE × SIDE tile, and keeps it in a register.
// Dealing entries so keeps every thread busy as the trailing triangle shrinks.
template <class T, int SIDE, int TILES>
struct Tiles {
  T at[TILES][TILES];
  int r, c;

  // Call visit(entry, i, j) for those of this thread's entries that are in the lower tiles.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int a = 0; a < TILES; a++) {
#pragma unroll
      for (int b = 0; b <= a; b++) visit(at[a][b], a * SIDE + r, b * SIDE + c);
    }
  }
};

template <class T, int SIDE, int TILES>
__device__ __forceinline__ void load_tiles(Tiles<T, SIDE, TILES>& tiles, const T* L, int n) {
  tiles.for_each([&](T& entry, int i, int j) {
    entry = j <= i && i < n ? L[row_start(i) + j] : 0;
  });
}

template <class T, int SIDE, int TILES>
__device__ __forceinline__ void store_tiles(Tiles<T, SIDE, TILES>& tiles, T* L, int n, T* pivots) {
  tiles.for_each([&](T& entry, int i, int j) {
    if (j < i && i < n) L[row_start(i) + j] = entry;
  });
#pragma unroll
  for (int a = 0; a < TILES; a++)
    if (tiles.r == tiles.c) pivots[a * SIDE + tiles.r] = tiles.at[a][a];
}

template <int SIDE>
__device__ __forceinline__ void sync_team() {
  if constexpr (SIDE * SIDE > WARP) __syncthreads();
  else if constexpr (SIDE > 1) __syncwarp();
}

// What scales the updates of a column: the reciprocal of its pivot, as the rule leaves that.
template <class T>
__device__ __forceinline__ T multiplier(T pivot, const T& diagonal, const Rule<T>& rule) {
  if (!rule.floors) return 1 / pivot;
  return drops_column(pivot, rule) ? 0 : 1 / floored_pivot(pivot, diagonal, rule);
}

// Publish column j of the tiles `panel`, and subtract its outer product from all later columns.
template <class T, int SIDE, int TILES>
__device__ __forceinline__ void eliminate(Tiles<T, SIDE, TILES>& tiles, int panel, int j,
                                          Strip<T, TILES>* column, const T* L,
                                          const Rule<T>& rule) {
  if (tiles.c == j) {
#pragma unroll
    for (int a = panel; a < TILES; a++) column[tiles.r].at[a] = tiles.at[a][panel];
  }
  sync_team<SIDE>();
  T inverse = multiplier(column[j].at[panel], L[row_start(panel * SIDE + j + 1) - 1], rule);
#pragma unroll
  for (int b = panel; b < TILES; b++) {
    T multiple = -column[tiles.c].at[b] * inverse;
#pragma unroll
    for (int a = b; a < TILES; a++) {
      T updated = fma(multiple, column[tiles.r].at[a], tiles.at[a][b]);
      if (b > panel || tiles.c > j) tiles.at[a][b] = updated;
    }
  }
}

// Test pivot j of the triangle L, whose diagonal is still the matrix's, and store its reciprocal.
// A[j, j] takes the pivot's place.
template <class T>
__device__ __forceinline__ void finish_column(T* L, int n, int j, T* pivots, const Block& block,
                                              const Work<T>& work) {
  T &diagonal = L[row_start(j) + j], pivot = pivots[j];
  pivots[j] = diagonal;
  diagonal = 1 / perturb_pivot(work, block.world, block.rows[j], pivot, diagonal);
  if (!drops_column(pivot, work.rule)) return;
#pragma unroll 1
  for (int i = j + 1; i < n; i++) L[row_start(i) + j] *= 0;
}

// A[i, i], from the factor.
template <class T>
__device__ __forceinline__ T multiply_out_diagonal(const T* L, int i) {
  T total = 1 / L[row_start(i) + i];
  for (int j = 0; j < i; j++)
    total = fma(L[row_start(i) + j] * L[row_start(j) + j], L[row_start(i) + j], total);
  return total;
}

// Factor the triangle L in place. Columns are published in two buffers by turns, so that each
// costs one barrier. The diagonal stays as it is, and the pivots go to their own array.
template <class T, int SIDE, int TILES>
__device__ __forceinline__ void factor(T* L, int n, T* pivots, const Rule<T>& rule) {
  using S = Shape<T, SIDE, TILES>;
  __shared__ Strip<T, TILES> published[SIDE > 1 ? S::TEAMS * 2 * SIDE : 1];
  Strip<T, TILES> own;  // a lone thread publishes to its registers
  int team = S::team(), member = threadIdx.x % S::TEAM;

  Tiles<T, SIDE, TILES> tiles;
  tiles.r = member % SIDE, tiles.c = member / SIDE;
  load_tiles(tiles, L, n);
#pragma unroll
  for (int panel = 0; panel < TILES; panel++) {
#pragma unroll 1
    for (int j = 0; j < SIDE && panel * SIDE + j < n; j++) {
      Strip<T, TILES>* column = SIDE > 1 ? published + (j % 2 * S::TEAMS + team) * SIDE : &own;
      eliminate(tiles, panel, j, column, L, rule);
    }
  }
  store_tiles(tiles, L, n, pivots);
  sync_team<SIDE>();
}

template <int LANES, class T>
__device__ __forceinline__ T from_lane(T value, int lane) {
  if constexpr (LANES == 1) return value;
  else return __shfl_sync(ALL_LANES, value, lane, LANES);
}

// The substitutions, by LANES threads of one warp. Row i stays in x[i / LANES] of lane i % LANES.
// L is volatile so that its loads stay where they are, and are not hoisted into spilled registers.
template <int LANES, int UNROLLED, int HELD, class T>
__device__ __forceinline__ void solve(const volatile T* L, int n, int lane, int operation,
                                      T (&x)[HELD]) {
#pragma unroll
  for (int s = 0; s < HELD; s++) {
    if (operation == UPPER_HALF) break;
#pragma unroll UNROLLED
    for (int owner = 0; owner < min(LANES, n - s * LANES); owner++) {
      int j = s * LANES + owner;
      T scaled = from_lane<LANES>(x[s], owner) * L[row_start(j) + j];
#pragma unroll
      for (int t = s; t < HELD; t++) {
        int i = t * LANES + lane;
        if ((t > s || j < i) && i < n) x[t] -= L[row_start(i) + j] * scaled;
      }
    }
  }
  if (operation >= LOWER_HALF) {
#pragma unroll
    for (int s = 0; s < HELD; s++)
      if (s * LANES + lane < n)
        x[s] *= half_scale<T>(L[row_start(s * LANES + lane + 1) - 1], operation);
    if (operation == LOWER_HALF) return;
  }
#pragma unroll
  for (int s = HELD - 1; s >= 0; s--) {
#pragma unroll UNROLLED
    for (int owner = min(LANES, n - s * LANES) - 1; owner >= 0; owner--) {
      int i = s * LANES + owner;
      T known = from_lane<LANES>(x[s], owner) * L[row_start(i) + i];
      if (lane == owner) x[s] = known;
#pragma unroll
      for (int t = 0; t <= s; t++) {
        int j = t * LANES + lane;
        if (t < s || j < i) x[t] -= L[row_start(i) + j] * known;
      }
    }
  }
}
