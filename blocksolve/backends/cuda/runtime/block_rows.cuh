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

// `total` plus row r of a record times x, short of the world's scaling.
template <class Sum, class T, class Integer>
__device__ __forceinline__ Sum add_record(Sum total, const Integer* record, int size, int r,
                                          const double* scaling, const T* x, long long stride) {
  Sum part = 0;
  for (int c = 0; c < size; c++)
    part = fma(Sum(record[(c + 1) * size + r]), as_sum<Sum>(x[c * stride]) * Sum(scaling[c]), part);
  return fma(part, power_of_two<Sum>(record[r]), total);
}
