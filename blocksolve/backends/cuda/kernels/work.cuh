// One call's work as the kernels of a factor take it: what it chooses, and what they report.
#pragma once
#include "common.cuh"

constexpr int ALTERED = NO_FAILURE - 1;  // as in protocol.py

// A pivot passes as it is if it exceeds `relative` · |A[r, r]| + `absolute`. See `Pivoting`.
template <class T>
struct Rule {
  T relative;
  T absolute;
  T largest;  // a greater one fails, since its reciprocal cannot be kept
  bool floors;
  bool indefinite;  // then its magnitude is compared
};

// Factor if there are values, then solve for `columns` right-hand sides. See work.py.
template <class T>
struct Work {
  const T* values;    // (worlds, slots), or null
  const T* b;         // (worlds, n, columns)
  T* x;               // may be b
  const bool* where;  // null if everything is chosen
  int* lowest;        // by world: the lowest rank of a failed row
  const int* rank;    // by row
  const int* block_of_row;
  int* news;  // (worlds, blocks, 2); see `Ledger`
  bool by_block;  // whether `where` has an entry for each block of a world
  bool half;
  int columns;
  int worlds;
  int n;
  int slots;
  int blocks;
  Rule<T> rule;
};

// What a factor tells of its matrix, each (worlds, n). See protocol.py.
template <class T>
struct Profile {
  T* diagonal;
  T* pivots;
  T* weights;
};

// Where a world's row is in b and x.
template <class T>
__device__ __forceinline__ long long vector_index(const Work<T>& work, int world, int row,
                                                  int column) {
  return ((long long)world * work.n + row) * work.columns + column;
}

template <class T>
__device__ __forceinline__ long long block_index(const Work<T>& work, int world, int row) {
  return (long long)world * work.blocks + work.block_of_row[row];
}

// Whether a mask by world leaves this one out.
template <class T>
__device__ __forceinline__ bool skips_world(const Work<T>& work, int world) {
  return work.where && !work.by_block && !work.where[world];
}

template <class T>
__device__ __forceinline__ bool is_chosen(const Work<T>& work, int world, int row) {
  return !work.where || work.where[work.by_block ? block_index(work, world, row) : world];
}

// A minimum, a maximum and a count are the same whichever thread gets there first.
template <class T>
__device__ __forceinline__ void report_failure(const Work<T>& work, int world, int row) {
  atomicMin(work.lowest + world, work.rank[row]);
  atomicMax(work.news + 2 * block_index(work, world, row), work.n - work.rank[row]);
}

template <class T>
__device__ __forceinline__ bool passes(T pivot, T diagonal, const Rule<T>& rule) {
  T size = rule.indefinite ? fabs(pivot) : pivot;
  return size > fma(fabs(diagonal), rule.relative, rule.absolute) && size <= rule.largest;
}

template <class T>
__device__ __forceinline__ bool mends(const Rule<T>& rule) {
  return rule.floors || rule.indefinite;
}

// What a rule that mends makes of any pivot; NaN if its row fails.
template <class T>
__device__ __forceinline__ T mended(T pivot, T diagonal, const Rule<T>& rule) {
  T least = rule.indefinite ? rule.absolute : rule.relative * diagonal;
  T size = fmax(rule.indefinite ? fabs(pivot) : pivot, least);
  if (!(isfinite(pivot) && size >= rule.absolute && size <= rule.largest)) return Limits<T>::nan();
  return rule.indefinite ? copysign(size, pivot) : size;
}

// Whether the rest of this pivot's column is multiplied by 0.
template <class T>
__device__ __forceinline__ bool drops_column(T pivot, const Rule<T>& rule) {
  return rule.floors && pivot <= 0;
}

// The pivot to use, or NaN if its row fails. Only its owner calls this, since it reports.
template <class T>
__device__ __forceinline__ T mend_pivot(const Work<T>& work, int world, const int& row, T pivot,
                                        T diagonal) {
  if (passes(pivot, diagonal, work.rule)) return pivot;
  T used = mends(work.rule) ? mended(pivot, diagonal, work.rule) : Limits<T>::nan();
  if (isnan(used)) {
    report_failure(work, world, row);
  } else if (used != pivot) {
    atomicMin(work.lowest + world, ALTERED);
    atomicAdd(work.news + 2 * block_index(work, world, row) + 1, 1);
  }
  return used;
}
