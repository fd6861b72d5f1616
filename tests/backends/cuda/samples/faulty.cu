// Planted faults, chosen by `fault`. Each is on the line whose comment names it.
#include "common.cuh"

__global__ void faulty(int fault, const int* input, int* output, Gather<float> table) {
  __shared__ int tile[64];
  int* dynamic = reinterpret_cast<int*>(dynamic_shared);
  int t = threadIdx.x;
  if (fault == 0) {
    tile[t] = 0;
    __syncthreads();
    tile[t] = input[t]; output[t] = tile[63 - t];  // dropped barrier
  } else if (fault == 1) {
    output[t + 1] = t;  // overrun
  } else if (fault == 2) {
    output[t] = input[t - 1];  // underrun
  } else if (fault == 3) {
    output[t] = input[t + 128];  // overrun as far as the next array
  } else if (fault == 4) {
    output[t] = dynamic[t];  // uninitialised
  } else if (fault == 5) {
    const_cast<int*>(input)[t] = t;  // const argument
  } else if (fault == 6) {
    if (t < 32) __syncthreads();  // skipped barrier
  } else if (fault == 7) {
    if (t < 32) { __syncthreads(); } else { __syncthreads(); }  // two barriers
  } else if (fault == 8) {
    if (t == 0) output[0] = blockIdx.x;  // two blocks
  } else if (fault == 9) {
    tile[t + 1] = t;  // static overrun
  } else if (fault == 10) {
    dynamic[t + 1] = t;  // dynamic overrun
  } else if (fault == 11) {
    output[t] = reinterpret_cast<const int4*>(input + 1)->x;  // misaligned
  } else if (fault == 12) {
    output[t] = table.slots[t + 1];  // struct overrun
  } else if (fault == 13) {
    const_cast<int*>(table.slots)[t] = t;  // const field
  } else if (fault == 14) {
    output[t] = table.weights[t];  // null
  } else if (fault == 15) {
    output[t] = __shfl_sync(0xffffu, t, 0);  // outside the mask
  } else if (fault == 16) {
    if (t % 2) __syncwarp();  // absent lane
    __syncthreads();
  } else if (fault == 17) {
    tile[t] = 0;
    __syncthreads();
    tile[t] = __shfl_sync(ALL_LANES, t, 0); output[t] = tile[t ^ 1];  // shuffle as a barrier
  } else if (fault == 18) {
    output[t] = (t + 1) * (input[t] + 0x40000000);  // index overflow
  } else if (fault == 19 && t == 0) {
    output[1 + blockIdx.x] = 1;
    if (atomicAdd(output, 1) == 1) output[3] = output[1] + output[2];  // dropped fence
  }
}
