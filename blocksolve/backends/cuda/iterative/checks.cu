// Whether a matrix is symmetric, and whether its indices have changed.
#include "../runtime/block_rows.cuh"

// Whether entry (r, c) of any block in row i differs from its mirror by more than rounding.
// Numbers that are not finite are passed over.
template <class T>
__device__ __forceinline__ bool differs(const Rows& rows, const int* mirror, const T* A, int i,
                                        int r, int c) {
  int size = rows.size, area = size * size;
  double tolerance = MIRROR_EPSILONS * double(Limits<T>::epsilon);
  for (int e = rows.start[i]; e < rows.start[i + 1]; e++) {
    int other = mirror[e];
    if (other > e) continue;
    double opposite = other >= 0 ? widen(A[other * area + c * size + r]) : 0.0;
    double entry = widen(A[e * area + r * size + c]), gap = fabs(entry - opposite);
    if (gap <= tolerance * fmin(fabs(entry), fabs(opposite)) || !isfinite(gap)) continue;
    double own = widen(A[rows.diagonal[i] * area + r * (size + 1)]);
    double far = widen(A[rows.diagonal[rows.columns[e]] * area + c * (size + 1)]);
    if (gap > allowed_gap<T>(sqrt(fabs(own)), sqrt(fabs(far)))) return true;
  }
  return false;
}

// `spread` thread blocks take turns over a world, with a thread for each entry (r, c) of a block
// row. A warp stops at its first find. `found` starts as zeros.
template <class T>
__global__ void find_asymmetry(Rows rows, const int* mirror, const T* values, int* found,
                               int spread) {
  long long world = blockIdx.x / spread, cells = (long long)rows.height * rows.size * rows.size;
  const T* A = world_values(rows, values, world);
  int lane = threadIdx.x % WARP;
  long long cell = blockIdx.x % spread * blockDim.x + threadIdx.x;
  for (; cell - lane < cells; cell += spread * blockDim.x) {
    auto [i, r, c] = find_place(cell, rows.size, rows.size);
    if (__any_sync(ALL_LANES, cell < cells && differs(rows, mirror, A, int(i), r, c))) {
      if (lane == 0) atomicOr(found + world, 1);
      return;
    }
  }
}

// A thread for each entry. A warp that finds a difference marks `found`.
__global__ void find_difference(const int* array, const int* copy, int count, int* found) {
  long long i = grid_thread();
  bool differs = __any_sync(ALL_LANES, i < count && array[i] != copy[i]);
  if (differs && threadIdx.x % WARP == 0) atomicOr(found, 1);
}
