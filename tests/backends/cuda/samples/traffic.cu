// Accesses whose sectors and bank conflicts can be counted by hand.
#include "common.cuh"

// Each of the first `lanes` threads of a block reads `rounds` times, and writes once.
__global__ void read_strided(const float* input, float* output, int first, int stride, int lanes,
                             int rounds) {
  if (threadIdx.x >= lanes) return;
  float total = 0;
  for (int round = 0; round < rounds; round++) total += input[first + threadIdx.x * stride + round];
  output[global_thread()] = total;
}

// The two halves of a warp store on either side of a barrier.
__global__ void write_in_halves(float* output) {
  for (int half = 0; half < 2; half++) {
    if (threadIdx.x % 2 == half) output[threadIdx.x] = 1;
    __syncthreads();
  }
}

template <class T>
__global__ void read_shared(float* output, int stride) {
  __shared__ T staged[1024];
  for (int i = threadIdx.x; i < 1024; i += blockDim.x) staged[i] = {};
  __syncthreads();
  T copy = staged[threadIdx.x * stride];
  output[threadIdx.x] = *reinterpret_cast<volatile unsigned char*>(&copy);
}
