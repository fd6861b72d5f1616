// M + Jᵀ D J: into the blocks of a sparse result, and into a dense matrix for each world.
#include "blocks.cuh"

// A tile is as wide as a warp, so that its rows are read and written whole. With four warps each
// thread keeps 8 sums, and a robot of up to 32 dofs takes one small thread block.
constexpr int TILE = 32;
constexpr int TILE_THREADS = 128;
constexpr int TILE_WARPS = TILE_THREADS / TILE, SUMS = TILE / TILE_WARPS;

// See analysis/assembly/union.py.
struct Terms {
  const int* start;
  const int* left;
  const int* right;
  const int* rows;
};

// A thread owns one value of one block of the product.
template <class T>
__global__ void add_products(Terms terms, const int* targets, int size, Source<T> J, Source<T> d,
                             int count, Target<T> out) {
  Task task = find_task(count, size * size);
  if (task.world >= out.worlds) return;
  const T *pieces = J.of(task.world), *weights = d.of(task.world);
  T* target = out.of(task.world) + targets[task.block] * size * size + task.cell;
  int r = task.cell / size, c = task.cell % size;
  double total = widen(*target);
  for (int e = terms.start[task.block], stop = terms.start[task.block + 1]; e < stop; e++) {
    int left = terms.left[e], right = terms.right[e];
    double product = widen(pieces[left * size + r]) * widen(pieces[right * size + c]);
    total = fma(widen(weights[terms.rows[left]]), product, total);
  }
  *target = narrow<T>(total);
}

// An entry of the symmetric part of a cone's block.
template <class T>
__device__ __forceinline__ T coupling(const T* d, int cone, int p, int q) {
  return p == q ? d[p * cone + p] : T(0.5) * d[p * cone + q] + T(0.5) * d[q * cone + p];
}

// The same as `add_products`, for pieces of `cone` rows. A term takes the later of its two columns
// first.
template <class T>
__global__ void add_cone_products(Terms terms, const int* targets, int size, int cone, Source<T> J,
                                  Source<T> d, int count, Target<T> out) {
  Task task = find_task(count, size * size);
  if (task.world >= out.worlds) return;
  T* target = out.of(task.world) + targets[task.block] * size * size + task.cell;
  int r = task.cell / size, c = task.cell % size;
  double total = widen(*target);
  for (int e = terms.start[task.block], stop = terms.start[task.block + 1]; e < stop; e++) {
    int left = terms.left[e], a = left * cone * size + r, b = terms.right[e] * cone * size + c;
    const T *u = J.of(task.world) + max(a, b), *v = J.of(task.world) + min(a, b);
    const T* weights = d.of(task.world) + (long long)terms.rows[left] * cone * cone;
    for (int p = 0; p < cone; p++) {
      for (int q = 0; q < cone; q++) {
        double product = widen(u[p * size]) * widen(v[q * size]);
        total = fma(widen(coupling(weights, cone, p, q)), product, total);
      }
    }
  }
  *target = narrow<T>(total);
}

// The caller's indices, in their own width. They are unchecked. Both are null if there are none.
struct Integers {
  const int* int32;
  const long long* int64;
  long long stride;

  __device__ __forceinline__ long long at(long long world, long long i) const {
    return int32 ? int32[world * stride + i] : int64[world * stride + i];
  }
};

// `Contacts` in protocols/assembly.py.
template <class T>
struct Rows {
  Source<T> J;
  Integers columns;
  Source<T> d;
  Integers live;
  const unsigned char* fixed;  // null if no column is left out
  int rows;
  int width;
  int n;
  int cone;

  // D[row, other], of two rows of the cone that starts at `top`.
  __device__ __forceinline__ T weight(long long world, int top, int row, int other) const {
    return coupling(d.of(world) + (long long)top * cone, cone, row - top, other - top);
  }

  __device__ __forceinline__ bool takes(long long column) const {
    return column < n && !(fixed && fixed[column]);
  }
};

// TILE rows of J, cut to the columns of a tile's rows (side 0) and of its columns (side 1).
// A column of padding keeps a walk down a column free of bank conflicts.
template <class T>
using Strip = T[TILE][TILE + 1];

// Where a tile of the lower triangle starts.
struct Corner {
  int row;
  int column;
};

__device__ __forceinline__ Corner find_corner(int tile) {
  int row = 0;
  while (tile > row) tile -= ++row;
  return {row * TILE, tile * TILE};
}

// A warp copies a row at a time. Side 1 is weighted by d.
template <class T>
__device__ __forceinline__ void stage_dense(const Rows<T>& rows, long long world, Corner corner,
                                            int first, int count, Strip<T>* strips) {
  int lane = threadIdx.x % TILE, i = corner.row + lane, j = corner.column + lane;
  bool takes_i = rows.takes(i), takes_j = rows.takes(j);
  for (int r = threadIdx.x / TILE; r < count; r += TILE_WARPS) {
    const T* J = rows.J.of(world);
    int row = first + r, top = row - row % rows.cone;
    T weighted = 0;
    for (int other = top; takes_j && other < top + rows.cone; other++) {
      weighted += J[(long long)other * rows.n + j] * rows.weight(world, top, row, other);
    }
    strips[0][r][lane] = takes_i ? J[(long long)row * rows.n + i] : T(0);
    strips[1][r][lane] = weighted;
  }
}

// A thread owns one row of one side, so a repeated column adds up in order. A column out of range
// fills the row with NaN, which then reaches every sum of every tile of that world.
template <class T>
__device__ __forceinline__ void stage_padded(const Rows<T>& rows, long long world, Corner corner,
                                             int first, int count, Strip<T>* strips) {
  int r = threadIdx.x % TILE, side = threadIdx.x / TILE;
  if (r >= count || side > 1) return;
  T* row = strips[side][r];
  int own = first + r, top = side ? own - own % rows.cone : own;
  int origin = side ? corner.column : corner.row;
  for (int c = 0; c < TILE; c++) row[c] = 0;
  for (int other = top; other < top + (side ? rows.cone : 1); other++) {
    T weight = side ? rows.weight(world, top, own, other) : T(1);
    for (long long e = (long long)other * rows.width, stop = e + rows.width; e < stop; e++) {
      long long column = rows.columns.at(world, e);
      if (column < -1 || column >= rows.n) {
        for (int c = 0; c < TILE; c++) row[c] = Limits<T>::nan();
      } else if (origin <= column && column < origin + TILE && rows.takes(column)) {
        row[column - origin] += weight * rows.J.of(world)[e];
      }
    }
  }
}

// Leaves the tile of Jᵀ D J in strips[0]. A bad count makes all of it NaN.
template <class T>
__device__ __forceinline__ void multiply_tile(const Rows<T>& rows, bool padded, long long world,
                                              Corner corner, Strip<T>* strips) {
  long long live = rows.live.int32 || rows.live.int64 ? rows.live.at(world, 0) : rows.rows;
  bool valid = 0 <= live && live <= rows.rows && int(live) % rows.cone == 0;
  int lane = threadIdx.x % TILE, top = threadIdx.x / TILE * SUMS;
  T sums[SUMS];
#pragma unroll
  for (int k = 0; k < SUMS; k++) sums[k] = valid ? T(0) : Limits<T>::nan();
  for (int first = 0; valid && first < live; first += TILE) {
    int count = live - first < TILE ? int(live - first) : TILE;
    if (padded) stage_padded(rows, world, corner, first, count, strips);
    else stage_dense(rows, world, corner, first, count, strips);
    __syncthreads();
    for (int r = 0; r < count; r++) {
      T weighted = strips[1][r][lane];
#pragma unroll
      for (int k = 0; k < SUMS; k++) sums[k] = fma(weighted, strips[0][r][top + k], sums[k]);
    }
    __syncthreads();
  }
#pragma unroll
  for (int k = 0; k < SUMS; k++) strips[0][top + k][lane] = sums[k];
  __syncthreads();
}

// M's entry at `cell` of the dense matrix. `start` is null if M is dense.
template <class T>
__device__ __forceinline__ double entry(const int* start, const int* slots, const T* M, int cell) {
  if (!start) return widen(M[cell]);
  double total = 0;
  for (int e = start[cell], stop = start[cell + 1]; e < stop; e++) total += widen(M[slots[e]]);
  return total;
}

// A thread block owns one of the `tiles` tiles of a world's lower triangle, and its mirror.
template <class T>
__global__ void __launch_bounds__(TILE_THREADS)
    dense_hessian(const int* start, const int* slots, Source<T> M, Rows<T> rows, bool padded,
                  int tiles, T* out) {
  __shared__ Strip<T> strips[2];
  long long world = blockIdx.x / tiles;
  Corner corner = find_corner(blockIdx.x % tiles);
  multiply_tile(rows, padded, world, corner, strips);

  int n = rows.n, c = threadIdx.x % TILE;
  bool on_diagonal = corner.row == corner.column;
  auto store = [&](int i, int j, T product) {
    if (i >= n || j >= n) return;
    double total = entry(start, slots, M.of(world), i * n + j) + widen(product);
    out[world * n * n + i * n + j] = narrow<T>(total);
  };
  for (int r = threadIdx.x / TILE; r < TILE; r += TILE_WARPS) {
    T product = strips[0][r][c], mirror = strips[0][c][r];
    store(corner.row + r, corner.column + c, on_diagonal && c > r ? mirror : product);
    if (!on_diagonal) store(corner.column + r, corner.row + c, mirror);
  }
}
