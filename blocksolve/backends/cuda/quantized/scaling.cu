// What quantizing must know of a world first: its variables' units.
#include "../runtime/block_rows.cuh"
#include "../runtime/team.cuh"

// As in iterative_protocol.py, which gives the reasons.
constexpr int SAMPLED_ROWS = 2048;
constexpr int BALANCING_ROUNDS = 64;
constexpr int UNIT_RANGE = 40;
constexpr int DIAGONAL_DISCOUNT = 480;
constexpr int LARGEST_QUANTIZED_BLOCK = 16;
constexpr int SCALING_THREADS = 1024;  // as in quantize.py
// The largest exponent of a world's unit.
template <class T>
constexpr int WORLD_RANGE = sizeof(T) == sizeof(float) ? 120 : 1000;

struct Sample {
  double coupling;  // the sum of magnitudes in off-diagonal blocks
  double largest;
};

// Entry k of the blocks in one group's share of the sampled rows.
template <class T>
__device__ __forceinline__ Sample sample(const Rows& rows, const T* A, int k, int group,
                                         int groups) {
  int area = rows.size * rows.size, gap = (rows.height - 1) / SAMPLED_ROWS + 1;
  Sample found = {0, 0};
  for (long long i = group * gap; i < rows.height; i += groups * gap) {
    int diagonal = rows.diagonal[i];
#pragma unroll 4
    for (int e = rows.start[i], stop = rows.start[i + 1]; e < stop; e++) {
      double magnitude = fabs(widen(A[e * area + k]));
      if (!isfinite(magnitude)) magnitude = 0;
      double share = e == diagonal ? power_of_two(-DIAGONAL_DISCOUNT) : 1.0;
      found.largest = fmax(found.largest, magnitude * share);
      found.coupling += e != diagonal ? magnitude : 0.0;
    }
  }
  return found;
}

// The scale at which a row or a column, `stride` apart, sums to 1 under the other side's scales.
__device__ __forceinline__ double balancing_scale(const double* line, int stride,
                                                  const double* others, int size) {
  double total = 0;
  for (int k = 0; k < size; k++) total += line[k * stride] * others[k];
  return total > 0 ? 1 / total : 1.0;
}

// Scale rows and columns to sums of 1 (Sinkhorn), which undoes any change of units.
// The first `size` threads call this, and thread k owns both scales of variable k.
__device__ __forceinline__ void balance(const double* coupling, int size, double* left,
                                        double* right) {
  unsigned mask = (1u << size) - 1;
  int k = threadIdx.x;
  right[k] = 1;
  __syncwarp(mask);
  for (int round = 0; round < BALANCING_ROUNDS; round++) {
    left[k] = balancing_scale(coupling + k * size, 1, right, size);
    __syncwarp(mask);
    right[k] = balancing_scale(coupling + k, size, left, size);
    __syncwarp(mask);
  }
}

// A thread block owns a world's units. Groups of size² threads share the sampled rows, and their
// sums are added in order.
template <class T>
__global__ void __launch_bounds__(SCALING_THREADS)
    find_scaling(Rows rows, const T* values, const int* asymmetric, double* scaling) {
  __shared__ double coupling[SCALING_THREADS], peaks[SCALING_THREADS / WARP];
  __shared__ double left[LARGEST_QUANTIZED_BLOCK], right[LARGEST_QUANTIZED_BLOCK];
  long long world = blockIdx.x;
  int size = rows.size, area = size * size, groups = blockDim.x / area, k = threadIdx.x;
  Sample found = {0, 0};
  if (k < groups * area) {
    found = sample(rows, world_values(rows, values, world), k % area, k / area, groups);
  }
  coupling[k] = found.coupling;
  double largest = Team(WARP_BITS).highest(found.largest);
  if (k % WARP == 0) peaks[k / WARP] = largest;
  __syncthreads();

  for (int warp = 0; warp < blockDim.x / WARP; warp++) largest = fmax(largest, peaks[warp]);
  int exponent = largest > 0 ? exponent_of(largest) : 0;
  double unit = power_of_two(max(-WORLD_RANGE<T>, min(exponent, WORLD_RANGE<T>)));
  if (k < area) {
    for (int group = 1; group < groups; group++) found.coupling += coupling[group * area + k];
    coupling[k] = found.coupling / unit;
  }
  __syncthreads();

  if (k >= size) return;
  balance(coupling, size, left, right);
  double ratio = right[0] / right[k];
  if (!asymmetric[world]) ratio = sqrt(ratio * left[0] / left[k]);
  int nearest = exponent_of(ratio * sqrt(2.0));
  scaling[world * (size + 1) + k] = power_of_two(max(-UNIT_RANGE, min(nearest, UNIT_RANGE)));
  if (k == 0) scaling[world * (size + 1) + size] = unit;
}
