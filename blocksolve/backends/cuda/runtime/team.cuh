// A team is 1 to 32 adjacent lanes of a warp, a power of two, that share one job.
// The teams of a warp need not run in lockstep.
#pragma once
#include "common.cuh"

constexpr int WARP_BITS = 5;  // the `lane_bits` of a whole warp

struct Team {
  int lanes;
  int lane;
  unsigned mask;

  __device__ __forceinline__ explicit Team(int lane_bits)
      : lanes(1 << lane_bits),
        lane(threadIdx.x & (lanes - 1)),
        mask(ALL_LANES >> (WARP - lanes) << (threadIdx.x % WARP - lane)) {}

  // Each lane then sees what the others wrote.
  __device__ __forceinline__ void sync() const {
    if (lanes > 1) __syncwarp(mask);
  }

  // Every lane gets the same result from each of these.
  template <class T>
  __device__ __forceinline__ T sum(T value) const {
    for (int flip = lanes / 2; flip; flip /= 2) value += __shfl_xor_sync(mask, value, flip);
    return value;
  }

  template <class T>
  __device__ __forceinline__ T highest(T value) const {
    for (int flip = lanes / 2; flip; flip /= 2) {
      value = max(value, __shfl_xor_sync(mask, value, flip));
    }
    return value;
  }

  template <class T>
  __device__ __forceinline__ T lowest(T value) const {
    return -highest(-value);
  }
};
