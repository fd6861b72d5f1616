// The tables of a multigrid level. protocols/multigrid.py has the layouts and the constants' reasons.
#pragma once
#include "../runtime/matvec.cuh"
#include "../runtime/team.cuh"

constexpr int LARGEST_BLOCK = 16;
constexpr double LEAST_PIVOT = 0x1p-50;
constexpr double HELD_ROW = 0.1;
constexpr double DEPENDENT_SHARE = 1e-10;
constexpr int LANCZOS_STEPS = 8;
constexpr double EIGENVALUE_MARGIN = 1.1;
constexpr int BISECTIONS = 24;
constexpr double DAMPING = 4.0 / 3 * EIGENVALUE_MARGIN;

template <class Stored>
struct Blocks {
  const int* start;
  const int* columns;
  Stored* values;  // each block column after column
  int height;
  int width;
};

struct Exact {
  const int* start;
  const int* columns;
  const int* mirror;
  double* values;  // each block row after row
  int size;
  int nodes;
  int worlds;
};

// Where a world's block e begins, in an array like A's values.
__device__ __forceinline__ long long block_at(const Exact& A, long long world, int e) {
  return (world * A.start[A.nodes] + e) * A.size * A.size;
}

// The first of the sorted numbers[low : high] that is at least `wanted`, or else high.
__device__ __forceinline__ int lower_bound(const int* numbers, int low, int high, int wanted) {
  while (low < high) {
    int middle = low + (high - low) / 2;
    if (numbers[middle] < wanted) low = middle + 1;
    else high = middle;
  }
  return low;
}

// The row that holds entry e.
__device__ __forceinline__ int row_of(const int* start, int rows, int e) {
  return lower_bound(start, 0, rows, e + 1) - 1;
}
