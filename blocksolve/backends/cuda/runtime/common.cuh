// What all kernels share: the warp, and the limits of each type.
#pragma once

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xFFFFFFFFu;

// As in protocols/direct.py, which gives the reasons.
constexpr int MIRROR_EPSILONS = 64;
constexpr int NO_FAILURE = 2147483647;

template <class T>
struct Limits;

template <>
struct Limits<float> {
  static constexpr float epsilon = 0x1p-23f;
  static constexpr float tiny = 0x1p-126f;  // the smallest normal number
  static constexpr float largest = 0x1.FFFFFEp127f;
  static __device__ __forceinline__ float nan() { return __int_as_float(0x7FC00000); }
};

template <>
struct Limits<double> {
  static constexpr double epsilon = 0x1p-52;
  static constexpr double tiny = 0x1p-1022;
  static constexpr double largest = 0x1.FFFFFFFFFFFFFp1023;
  static __device__ __forceinline__ double nan() { return __longlong_as_double(0x7FF8LL << 48); }
};

// How far two mirrors may differ, by the square roots of the sizes of their rows' diagonals.
template <class T>
__device__ __forceinline__ double allowed_gap(double own, double far) {
  double epsilon = Limits<T>::epsilon, least = fmin(own, far);
  double rounding = MIRROR_EPSILONS * epsilon * own * far, most = sqrt(epsilon) * least * least;
  return most < rounding ? most : rounding;
}

// This thread's number in a one-dimensional grid.
__device__ __forceinline__ long long grid_thread() {
  return (long long)blockIdx.x * blockDim.x + threadIdx.x;
}
