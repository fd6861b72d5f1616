// Each world's islands, found by union-find over M's blocks. A thread block takes a world, and its
// threads share out the *contacts*: the cones, or if there are none, the rows.
#pragma once
#include "../direct/work.cuh"
#include "rows.cuh"

// See analysis/symbolic/islands.py.
struct Bodies {
  Rows lower;
  const unsigned char* is_nested;
  const int* block_of_row;
  const int* first_row;
};

// Where M's pattern has this entry of its lower triangle, or -1.
__device__ __forceinline__ int find_entry(const Bodies& bodies, int row, int column) {
  int low = bodies.lower.start[row], high = bodies.lower.start[row + 1] - 1;
  while (low < high) {
    int middle = low + (high - low) / 2;
    if (bodies.lower.columns[middle] < column) low = middle + 1;
    else high = middle;
  }
  return bodies.lower.columns[low] == column ? low : -1;
}

// A block's parent only ever falls, so the root of a finished island is its first block, whichever
// thread gets there first. Other threads write meanwhile, so even a read is atomic.
__device__ __forceinline__ int find_root(int* parent, int block) {
  for (int above = atomicOr(parent + block, 0); above != block;) {
    int next = atomicOr(parent + above, 0);
    if (next != above) atomicMin(parent + block, next);
    block = above, above = next;
  }
  return block;
}

// If another thread has given the later root a parent meanwhile, that is joined in its turn.
__device__ __forceinline__ void unite(int* parent, int a, int b) {
  while (a != b) {
    a = find_root(parent, a), b = find_root(parent, b);
    int later = max(a, b);
    b = min(a, b), a = atomicMin(parent + later, b);
    if (a == later) return;
  }
}

// Fill `root`, by block. If there is a `touched`, it gets a block of each live contact, or -1.
template <class T>
__device__ __forceinline__ void join_blocks(const World<T>& own, const Bodies& bodies, int blocks,
                                            int* root, int* touched) {
  for (int block = threadIdx.x; block < blocks; block += blockDim.x) root[block] = block;
  __syncthreads();
  for (int contact = threadIdx.x; contact < own.count / own.all.cone; contact += blockDim.x) {
    int previous = -1, entries = own.all.cone * own.all.width;
    for (int e = contact * entries, stop = e + entries; e < stop; e++) {
      int column = own.touched_column(e);
      if (column < 0) continue;
      int block = bodies.block_of_row[column];
      if (previous >= 0) unite(root, previous, block);
      previous = block;
    }
    if (touched) touched[contact] = previous;
  }
  __syncthreads();
  for (int block = threadIdx.x; block < blocks; block += blockDim.x)
    atomicMin(root + block, find_root(root, block));
  __syncthreads();
}

// Whether M's pattern has every pair of the columns that a contact touches. They are tried against
// one another from the last down, as far as a nested row, which vouches for all before it.
template <class T>
__device__ __forceinline__ bool fits(const World<T>& own, const Bodies& bodies, int contact) {
  int entries = own.all.cone * own.all.width, first = contact * entries;
  for (int row = own.all.n;;) {
    int next = -1;
    for (int e = first; e < first + entries; e++) {
      int column = own.touched_column(e);
      if (column < 0 || column >= row) continue;
      if (row < own.all.n && find_entry(bodies, row, column) < 0) return false;
      next = max(next, column);
    }
    if (next < 0 || (row < own.all.n && bodies.is_nested[row])) return true;
    row = next;
  }
}
