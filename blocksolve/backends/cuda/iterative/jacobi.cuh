// Diagonal blocks of any sizes, and one row of a product with them. See jacobi.py.
#pragma once
#include "../runtime/matvec.cuh"

// Block k has the rows first[k] : first[k + 1], and the values start[k] : start[k + 1].
struct Diagonal {
  const int* first;
  const int* start;
  const int* source;  // where it is among the values that are inverted
  int blocks;
  int n;
  int stored;  // the values of one world
};

// Blocks of one size, which are the rule, need no search.
__device__ __forceinline__ int block_of_row(const Diagonal& tables, int row) {
  int guess = min(row / tables.first[1], tables.blocks - 1);
  if (tables.first[guess] <= row && row < tables.first[guess + 1]) return guess;
  int low = 0, high = tables.blocks;
  while (high - low > 1) {
    int middle = low + (high - low) / 2;
    (tables.first[middle] <= row ? low : high) = middle;
  }
  return low;
}

template <class T>
__device__ __forceinline__ T sum_block_row(const Diagonal& tables, const T* blocks,
                                           const Matvec<T>& matvec, Place at, bool transpose) {
  int k = block_of_row(tables, at.row), first = tables.first[k], size = tables.first[k + 1] - first;
  int down = transpose ? 1 : size, across = transpose ? size : 1;
  const T* row = blocks + at.world * tables.stored + tables.start[k] + (at.row - first) * down;
  const T* x = matvec.x + (at.world * tables.n + first) * matvec.columns + at.column;
  T total = 0;
  for (int j = 0; j < size; j++, x += matvec.columns) total = fma(row[j * across], *x, total);
  return total;
}
