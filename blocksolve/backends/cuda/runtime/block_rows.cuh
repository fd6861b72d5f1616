// A matrix as rows of square blocks, and its quantized form. See block_rows.py.
#pragma once
#include "matvec.cuh"

struct Rows {
  const int* start;
  const int* columns;
  const int* diagonal;  // by block row: where its diagonal block is
  int size;             // the rows of a block
  int height;           // in block rows
  int blocks;           // of one world
};

// An off-diagonal block is a record: `size` exponents, then integers, column after column.
// See protocols/iterative.py.
template <class T, class Integer>
struct Packed {
  Integer* records;
  T* diagonal;      // (worlds, height, size, size)
  double* scaling;  // (worlds, size + 1): of each variable, and then of the world
};

template <class T>
__device__ __forceinline__ T* world_values(const Rows& rows, T* values, long long world) {
  return values + world * rows.blocks * rows.size * rows.size;
}

// The number of block row i's first record. Records run on from one world into the next.
__device__ __forceinline__ long long first_record(const Rows& rows, long long world, int i) {
  return world * (rows.blocks - rows.height) + (rows.start[i] - i);
}

// The variables' scaling: in registers if the block size is known, and with SIZE 0, left in memory.
template <class Sum, int SIZE>
struct Scaling {
  const double* stored;
  Sum held[SIZE ? SIZE : 1];

  __device__ __forceinline__ explicit Scaling(const double* scaling) : stored(scaling) {
#pragma unroll
    for (int c = 0; c < SIZE; c++) held[c] = Sum(scaling[c]);
  }
  __device__ __forceinline__ Sum operator[](int c) const { return SIZE ? held[c] : Sum(stored[c]); }
};

// `total` plus row r of a record times x, short of the world's scaling.
template <class Sum, int SIZE, class T, class Integer>
__device__ __forceinline__ Sum add_record(Sum total, const Integer* record, int size, int r,
                                          const Scaling<Sum, SIZE>& scaling, const T* x,
                                          long long stride) {
  Sum part = 0;
#pragma unroll
  for (int c = 0; c < (SIZE ? SIZE : size); c++) {
    part = fma(Sum(record[(c + 1) * size + r]), as_sum<Sum>(x[c * stride]) * scaling[c], part);
  }
  return fma(part, power_of_two<Sum>(record[r]), total);
}
