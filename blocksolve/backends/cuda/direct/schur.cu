// The two ends of a Schur complement: Jᵀ as right-hand sides, and the product of the solutions.
#include "work.cuh"

constexpr int GRAM_COLUMNS = 8;  // as in protocols/direct.py
constexpr double MIXING = 0.6180339887498949;
constexpr int GRAM_WARPS = 16;  // at most, as in schur.py

// A warp owns a row of J, which is a column of `out`, and adds its entries to the zeros there.
// Where their columns do not rise there may be duplicates, and the lanes take turns.
template <class T>
__global__ void spread(Rows rows, int m, const T* values, int slots, T* out, int worlds, int n,
                       int width) {
  long long warp = grid_thread() / WARP, world = warp / m;
  if (world >= worlds) return;
  int row = warp % m, lane = threadIdx.x % WARP, stop = rows.start[row + 1];
  for (int first = rows.start[row]; first < stop; first += min(WARP, stop - first)) {
    bool live = lane < stop - first;
    int column = live ? rows.columns[first + lane] : 0;
    T value = live ? values[world * slots + rows.slots[first + lane]] : 0;
    int before = __shfl_up_sync(ALL_LANES, column, 1);
    bool rises = __all_sync(ALL_LANES, !live || lane == 0 || before < column);
    for (int turn = 0; turn < (rises ? 1 : min(WARP, stop - first)); turn++) {
      if (live && (rises || lane == turn)) out[(world * n + column) * width + row] += value;
      __syncwarp();
    }
  }
}

// A thread owns one of the `count` rows of Jᵀ in all worlds, and sums it with irregular weights.
template <class T>
__global__ void mix(const T* Jt, int m, int width, T* mixed, long long count) {
  long long row = grid_thread();
  if (row >= count) return;
  T total = 0;
  for (int k = 0; k < m; k++) total += T(1 + (k * MIXING - int(k * MIXING))) * Jt[row * width + k];
  mixed[row] = total;
}

// A share of a tile's row: Σₖ left[k] right[k, :], over every `step`-th k from `first`.
template <class T>
__device__ __forceinline__ void multiply(const T* left, const T* right, int n, int width, int first,
                                         int step, bool sparse, T (&sums)[GRAM_COLUMNS]) {
  for (long long k = first; k < n; k += step) {
    T own = left[k * width];
    if (sparse && own == 0) continue;
#pragma unroll
    for (int c = 0; c < GRAM_COLUMNS; c++) sums[c] = fma(own, right[k * width + c], sums[c]);
  }
}

// A thread block owns a square tile of one world's result; if that is symmetric, a tile of the
// lower triangle and its mirror. Each GRAM_COLUMNS adjacent threads take a share of the operands'
// rows, and the shares add up in order.
template <class T>
__global__ void __launch_bounds__(GRAM_WARPS* WARP)
gram(const T* left, const T* right, bool symmetric, int n, int width, T* out, int m) {
  __shared__ T by_warp[GRAM_WARPS][GRAM_COLUMNS][GRAM_COLUMNS];
  int bands = width / GRAM_COLUMNS, r = threadIdx.x % GRAM_COLUMNS;
  long long world = blockIdx.x / bands / bands, start = world * n * width;
  int top = blockIdx.x / bands % bands * GRAM_COLUMNS, first = blockIdx.x % bands * GRAM_COLUMNS;
  if (symmetric && first > top) return;

  T sums[GRAM_COLUMNS] = {};
  multiply(left + start + top + r, right + start + first, n, width, threadIdx.x / GRAM_COLUMNS,
           blockDim.x / GRAM_COLUMNS, left == right, sums);
#pragma unroll
  for (int c = 0; c < GRAM_COLUMNS; c++) {
    for (int flip = GRAM_COLUMNS; flip < WARP; flip *= 2)
      sums[c] += __shfl_xor_sync(ALL_LANES, sums[c], flip);
    if (threadIdx.x % WARP < GRAM_COLUMNS) by_warp[threadIdx.x / WARP][c][r] = sums[c];
  }
  __syncthreads();
  for (int c = threadIdx.x / GRAM_COLUMNS; c < GRAM_COLUMNS; c += blockDim.x / GRAM_COLUMNS) {
    int i = top + r, j = first + c;
    T total = 0;
    for (unsigned warp = 0; warp < blockDim.x / WARP; warp++) total += by_warp[warp][c][r];
    if (i >= m || j >= (symmetric ? i + 1 : m)) continue;
    out[(world * m + i) * m + j] = total;
    if (symmetric) out[(world * m + j) * m + i] = total;
  }
}
