// Whether an array of indices still equals a copy of it.
#include "../runtime/common.cuh"

// A thread for each entry. A warp that finds a difference marks `found`.
__global__ void find_difference(const int* array, const int* copy, int count, int* found) {
  long long i = grid_thread();
  bool differs = __any_sync(ALL_LANES, i < count && array[i] != copy[i]);
  if (differs && threadIdx.x % WARP == 0) atomicOr(found, 1);
}
