// What the kernels of assembly share: inputs that worlds may share, and a thread's place.
#pragma once
#include "../runtime/matvec.cuh"

// A stride of 0 gives all worlds the same values. See protocols/assembly.py.
template <class T>
struct Source {
  const T* values;
  long long stride;

  __device__ __forceinline__ const T* of(long long world) const { return values + world * stride; }
};

template <class T>
struct Target {
  T* values;  // (worlds, slots)
  int worlds;
  int slots;

  __device__ __forceinline__ T* of(long long world) const { return values + world * slots; }
};

// A value that one thread writes: the cell `cell` of the block `block`, which is a world's `index`.
struct Task {
  long long world;
  int index;
  int block;
  int cell;
};

// Each world has `count` tasks, in blocks of `area`. A padding thread's world is past the last.
__device__ __forceinline__ Task find_task(int count, int area) {
  long long position = grid_thread(), world = divide(position, count);
  int index = int(position - world * count), block = index / area;
  return {world, index, block, index - block * area};
}
