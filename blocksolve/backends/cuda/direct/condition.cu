// The vector kernels of the condition estimate. A thread block takes a world, and sums in float64
// over a tree whose shape depends only on the number of rows. See `Backend` for what each computes.
#include "../runtime/common.cuh"

struct Sum {
  static __device__ __forceinline__ double of(double a, double b) { return a + b; }
};

struct Largest {
  static __device__ __forceinline__ double of(double a, double b) { return fmax(a, b); }
};

// Combine one number from each thread. Every thread gets the result.
template <class Combine>
__device__ __forceinline__ double reduce(double value, double* by_warp) {
  for (int flip = WARP / 2; flip; flip /= 2)
    value = Combine::of(value, __shfl_xor_sync(ALL_LANES, value, flip));
  if (threadIdx.x % WARP == 0) by_warp[threadIdx.x / WARP] = value;
  __syncthreads();
  value = by_warp[0];
  for (unsigned w = 1; w < blockDim.x / WARP; w++) value = Combine::of(value, by_warp[w]);
  return value;
}

// A number in (-0.75, 1.25), the same as the CPU's.
__device__ __forceinline__ double irregular(unsigned i) {
  unsigned bits = (i + 1) * 0x9E3779B1u;
  bits = (bits ^ bits >> 15) * 0x2C1B3C6Du;
  return (bits ^ bits >> 12) * 0x1p-31 - 0.75;
}

// By world. See protocols/direct.py.
struct Summary {
  double* logdet;
  double* norm;
  double* negatives;
};

// A thread block reads a world's rows, and its first thread owns that world's `summary`.
template <class T>
__global__ void summarize(const T* pivots, const T* weights, int n, Summary summary) {
  __shared__ double totals[WARP], maxima[WARP], counts[WARP];
  long long first = (long long)blockIdx.x * n;
  double total = 0, largest = 1, negatives = 0;
  for (int i = threadIdx.x; i < n; i += blockDim.x) {
    total += log(fabs(double(pivots[first + i])));
    negatives += pivots[first + i] < 0;
    largest = fmax(largest, double(weights[first + i]));
  }
  total = reduce<Sum>(total, totals);
  largest = reduce<Largest>(largest, maxima);
  negatives = reduce<Sum>(negatives, counts);
  if (threadIdx.x > 0) return;
  summary.logdet[blockIdx.x] = total;
  summary.norm[blockIdx.x] = largest;
  summary.negatives[blockIdx.x] = negatives;
}

// A thread block owns a world's x, (worlds, n), and its threads take turns over the rows.
template <class T>
__global__ void start_probe(const T* diagonal, int n, T* x) {
  long long first = (long long)blockIdx.x * n;
  for (int i = threadIdx.x; i < n; i += blockDim.x)
    x[first + i] = irregular(i) * sqrt(double(diagonal[first + i]) / n);
}

// Likewise, and its first thread owns the world's `growth`.
template <class T>
__global__ void advance_probe(const T* diagonal, int n, T* x, double* growth) {
  __shared__ double totals[WARP];
  long long first = (long long)blockIdx.x * n;
  double total = 0;
  for (int i = threadIdx.x; i < n; i += blockDim.x)
    total += double(diagonal[first + i]) * x[first + i] * x[first + i];
  double length = sqrt(reduce<Sum>(total, totals));
  if (threadIdx.x == 0) growth[blockIdx.x] = length;
  for (int i = threadIdx.x; i < n; i += blockDim.x)
    x[first + i] = x[first + i] / length * diagonal[first + i];
}
