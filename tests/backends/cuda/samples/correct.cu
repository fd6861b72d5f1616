// Correct kernels that together use each feature of the shim.
#include "common.cuh"

template <typename T>
__global__ void axpy(T alpha, const T* x, T* y, int count) {
  int i = global_thread();
  if (i < count) y[i] = fma(alpha, x[i], y[i]);
}

template <typename T>
__global__ void gather(Gather<T> table, const T* __restrict__ values, T* __restrict__ out) {
  int i = global_thread();
  if (i >= table.count) return;
  T value = table.weight(i) * __ldg(values + table.slots[i]);
  out[i] = table.negate ? -value : value;
}

// Each block sums its part, and the last to finish adds up the parts.
template <typename T, int THREADS>
__global__ void __launch_bounds__(THREADS, 1)
    total(const T* values, T* parts, unsigned* finished, T* result) {
  __shared__ T warp_sums[THREADS / 32];
  T sum = values[global_thread()];
  for (int step = 16; step > 0; step /= 2) sum += __shfl_down_sync(ALL_LANES, sum, step);
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int warp = 1; warp < THREADS / 32; warp++) sum += warp_sums[warp];
  parts[blockIdx.x] = sum;
  __threadfence();
  if (atomicAdd(finished, 1u) != gridDim.x - 1) return;
  sum = 0;
  for (int block = 0; block < gridDim.x; block++) sum += parts[block];
  *result = sum;
}

__global__ void reverse(float* values, int count) {
  float4* staged = reinterpret_cast<float4*>(dynamic_shared);
  float4* wide = reinterpret_cast<float4*>(values);
  for (int i = threadIdx.x; i < count / 4; i += blockDim.x) staged[i] = wide[i];
  __syncthreads();
  for (int i = threadIdx.x; i < count / 4; i += blockDim.x) {
    float4 v = staged[count / 4 - 1 - i];
    wide[i] = make_float4(v.w, v.z, v.y, v.x);
  }
}

// One warp writes a row of 10 results for each lane.
__global__ void collectives(int* out, int* extremes) {
  __shared__ int exchange[32];
  int lane = threadIdx.x;
  int* row = out + 10 * lane;
  exchange[lane] = lane;
  __syncwarp();
  row[0] = exchange[31 - lane];
  row[1] = __shfl_sync(ALL_LANES, lane, 3, 8);
  row[2] = __shfl_up_sync(ALL_LANES, lane, 2);
  row[3] = __shfl_xor_sync(ALL_LANES, lane, 5);
  row[4] = __ballot_sync(ALL_LANES, lane % 8 == 0);
  row[5] = __any_sync(lane < 16 ? 0xffffu : 0xffff0000u, lane == 20);
  row[6] = __all_sync(ALL_LANES, lane < 31);
  row[7] = __syncthreads_or(lane == 7);
  row[8] = __syncthreads_count(lane < 5);
  row[9] = __float_as_int(float(min(lane, 4)));
  atomicMin(extremes, lane - 3);
  atomicMax(extremes + 1, lane);
}

template <typename T>
__global__ void mathematics(T x, T* out) {
  out[0] = sqrt(x);
  out[1] = rsqrt(x);
  out[2] = log(x);
  out[3] = max(fabs(-x), T(1));
  out[4] = isfinite(x / T(0));
}

// Its result depends on the schedule, as only an atomic's may.
__global__ void arrival_order(int* next, int* order) {
  order[atomicAdd(next, 1)] = global_thread();
}

__global__ void coordinates(int* out) {
  int thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  int block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
  int rank = block * blockDim.x * blockDim.y * blockDim.z + thread;
  out[rank] = rank;
}
