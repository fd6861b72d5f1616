// A matrix in the caller's own storage, and one row of its product. See products.py.
#pragma once
#include "../runtime/matvec.cuh"

// Compressed rows of square blocks. x is (worlds, width, columns), and y has `height` rows.
template <class T>
struct Matrix {
  const int* start;
  const int* indices;
  const int* slots;  // where each value is, or null if they are in the order of `indices`
  const T* values;   // (worlds, stored)
  int stored;
  int height;
  int width;
  int blocksize;
};

template <class T>
__device__ __forceinline__ const T* find_x(const Matrix<T>& A, const Matvec<T>& matvec, Place at) {
  return matvec.x + at.world * A.width * matvec.columns + at.column;
}

// Every lane of the warp calls this, with work or without.
template <class Sum, class T>
__device__ __forceinline__ Sum sum_csr_row(const Matrix<T>& A, const Matvec<T>& matvec, Place at,
                                           int lanes, bool live) {
  Sum total = 0;
  if (live) {
    const T *values = A.values + at.world * A.stored, *x = find_x(A, matvec, at);
    int lane = threadIdx.x & (lanes - 1);
    for (int e = A.start[at.row] + lane, stop = A.start[at.row + 1]; e < stop; e += lanes) {
      Sum entry = as_sum<Sum>(values[A.slots ? A.slots[e] : e]);
      total = fma(entry, as_sum<Sum>(x[(long long)A.indices[e] * matvec.columns]), total);
    }
  }
  for (int flip = lanes / 2; flip; flip /= 2) total += __shfl_xor_sync(ALL_LANES, total, flip);
  return total;
}

template <class Sum, int SIZE, class T>
__device__ __forceinline__ Sum sum_bsr_row(const Matrix<T>& A, const Matvec<T>& matvec, Place at) {
  const T *values = A.values + at.world * A.stored, *x = find_x(A, matvec, at);
  const int size = SIZE ? SIZE : A.blocksize;
  int i = at.row / size, r = at.row % size;
  Sum total = 0;
  for (int e = A.start[i], stop = A.start[i + 1]; e < stop; e++) {
    const T* row = values + (e * size + r) * size;
    const T* node = x + (long long)A.indices[e] * size * matvec.columns;
#pragma unroll
    for (int k = 0; k < size; k++) {
      total = fma(as_sum<Sum>(row[k]), as_sum<Sum>(node[(long long)k * matvec.columns]), total);
    }
  }
  return total;
}
