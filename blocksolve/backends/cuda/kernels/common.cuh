// What the kernels of a factor share: the limits of each type, one call's work, and failures.
#pragma once

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xFFFFFFFFu;

// As in protocol.py, which gives the reasons.
constexpr int PIVOT_EPSILONS = 4;
constexpr int MIRROR_EPSILONS = 64;
constexpr int NO_FAILURE = 2147483647;

template <class T>
struct Limits;

template <>
struct Limits<float> {
  static constexpr float epsilon = 0x1p-23f;
  static constexpr float tiny = 0x1p-126f;  // the smallest normal number
  static __device__ __forceinline__ float nan() { return __int_as_float(0x7FC00000); }
};

template <>
struct Limits<double> {
  static constexpr double epsilon = 0x1p-52;
  static constexpr double tiny = 0x1p-1022;
  static __device__ __forceinline__ double nan() { return __longlong_as_double(0x7FF8LL << 48); }
};

// One call: factor if there are values, then solve for `columns` right-hand sides. See work.py.
template <class T>
struct Work {
  const T* values;  // (worlds, slots), or null
  const T* b;       // (worlds, n, columns)
  T* x;             // may be b
  int* lowest;      // by world: the lowest rank of a failed row
  const int* rank;  // by row
  int worlds;
  int n;
  int slots;
  int columns;
};

// What a factor tells of its matrix, each (worlds, n). See protocol.py.
template <class T>
struct Profile {
  T* diagonal;
  T* pivots;
  T* weights;
};

// This thread's number in a one-dimensional grid.
__device__ __forceinline__ long long grid_thread() {
  return (long long)blockIdx.x * blockDim.x + threadIdx.x;
}

// Where a world's row is in b and x.
template <class T>
__device__ __forceinline__ long long vector_index(const Work<T>& work, int world, int row,
                                                  int column) {
  return ((long long)world * work.n + row) * work.columns + column;
}

// Whether a pivot is too small for the matrix's own `diagonal` entry. NaN and infinity fail too.
template <class T>
__device__ __forceinline__ bool pivot_fails(T pivot, T diagonal) {
  T threshold = fma(fabs(diagonal), PIVOT_EPSILONS * Limits<T>::epsilon, T(Limits<T>::tiny));
  return !(pivot > threshold);
}

// The same for a pivot whose reciprocal is kept, which in float32 would be flushed to 0 if subnormal.
template <class T>
__device__ __forceinline__ bool divisor_fails(T pivot, T diagonal) {
  return pivot_fails(pivot, diagonal) || (sizeof(T) == sizeof(float) && pivot > 1 / Limits<T>::tiny);
}

// The minimum is the same whichever thread gets there first.
__device__ __forceinline__ void report_failure(int* lowest, const int* rank, int world, int row) {
  atomicMin(lowest + world, rank[row]);
}

template <class T>
__device__ __forceinline__ void report_failure(const Work<T>& work, int world, int row) {
  report_failure(work.lowest, work.rank, world, row);
}
