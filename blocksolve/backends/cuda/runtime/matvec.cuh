// What the kernels of iterative solvers share: an operator's vectors, and exact conversions.
#pragma once
#include "common.cuh"

// CuPy compiles with -ftz=true, under which a plain cast takes a subnormal float for zero. A tiny b
// would then look solved by x = 0. These two conversions keep subnormals, at the same cost.
__device__ __forceinline__ double widen(double value) { return value; }
__device__ __forceinline__ double widen(float value) {
#ifdef __CUDA_ARCH__
  double wide;
  asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
  return wide;
#else
  return value;
#endif
}

template <class T>
__device__ __forceinline__ T narrow(double value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == sizeof(float)) {
    float rounded;
    asm("cvt.rn.f32.f64 %0, %1;" : "=f"(rounded) : "d"(value));
    return rounded;
  }
#endif
  return T(value);
}

// A stored number in the type that a sum is kept in, which is its own or double.
template <class Sum, class T>
__device__ __forceinline__ Sum as_sum(T value) {
  if constexpr (sizeof(Sum) > sizeof(T)) return widen(value);
  else return value;
}

// ⌊log₂⌋ of a number's magnitude: -1023 for zero, and 1024 for infinity and NaN.
__device__ __forceinline__ int exponent_of(double value) {
  return int(__double_as_longlong(value) >> 52 & 2047) - 1023;
}

// The exponent must be that of a normal number.
template <class T = double>
__device__ __forceinline__ T power_of_two(int exponent) {
  if constexpr (sizeof(T) == sizeof(float)) return __int_as_float((exponent + 127) << 23);
  else return __longlong_as_double((long long)(exponent + 1023) << 52);
}

// y = A x, or with b, y = gate (b − A x), where the gate is not 0. See protocols/iterative.py.
template <class T>
struct Matvec {
  const T* x;  // (worlds, rows, columns), as are y and b
  T* y;
  int worlds;
  int columns;
  const double* gate;  // by system, or null for 1
  const T* b;          // or null
};

template <class T>
__device__ __forceinline__ double gate_of(const Matvec<T>& matvec, long long world, int column) {
  return matvec.gate ? matvec.gate[world * matvec.columns + column] : 1.0;
}

// Lets the grid of a few large systems leave at once. Many systems are asked one by one instead.
template <class T>
__device__ __forceinline__ bool all_gates_shut(const Matvec<T>& matvec) {
  long long systems = (long long)matvec.worlds * matvec.columns;
  if (!matvec.gate || systems > WARP) return false;
  for (int system = 0; system < systems; system++) {
    if (matvec.gate[system] != 0) return false;
  }
  return true;
}

// An entry of y, and the system that it belongs to.
struct Place {
  long long world;
  int row;
  int column;
};

// 64-bit division takes several times as long, and few vectors need it.
__device__ __forceinline__ long long divide(long long number, int divisor) {
  return number >> 32 ? number / divisor : (long long)(unsigned(number) / unsigned(divisor));
}

__device__ __forceinline__ Place find_place(long long position, int rows, int columns) {
  long long line = columns == 1 ? position : divide(position, columns), world = divide(line, rows);
  return {world, int(line - world * rows), int(position - line * columns)};
}

template <class T>
__device__ __forceinline__ void store_residual(const Matvec<T>& matvec, long long position,
                                               double gate, double product) {
  matvec.y[position] = narrow<T>(gate * (widen(matvec.b[position]) - product));
}

// The stride of a loop in which a grid of limited size takes turns over the outputs.
__device__ __forceinline__ long long grid_threads() { return (long long)gridDim.x * blockDim.x; }
