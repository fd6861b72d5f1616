// Shared by the sample kernels, which exist only to test the seam and the host executor.
#pragma once

using Index = int;

constexpr unsigned ALL_LANES = 0xffffffffu;

extern __shared__ __align__(16) unsigned char dynamic_shared[];

__device__ inline int global_thread() { return blockIdx.x * blockDim.x + threadIdx.x; }

template <typename T>
struct Gather {
  int count;
  const Index* __restrict__ slots;  // A comment; with {punctuation}, to be skipped.
  bool negate;
  const T* weights;  // May be null.
  T scale;

  __device__ T weight(int i) const {
    if (weights) { return weights[i] * scale; }
    return scale;
  }
};
