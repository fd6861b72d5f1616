// The part of CUDA C++ that g++ is taught. Anything else fails to compile, on purpose.
// No system header is included: NVRTC has none either, and each would slow every build.
#pragma once

#include "abi.h"

#define __global__ __attribute__((noinline))
#define __device__
#define __host__
#define __constant__ const
#define __grid_constant__
#define __restrict__  // Fibers write behind the back of g++, which must not assume otherwise.
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// All fibers run on one host thread, so a module's thread-local segment is its shared memory.
#define __shared__ thread_local
#define INTRINSIC __attribute__((always_inline)) inline

using size_t = decltype(sizeof 0);
extern const uint3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

// Vector types, with CUDA's alignment, so that a misaligned wide load is reported.
#define VECTOR2(name, T)                             \
  struct alignas(2 * sizeof(T)) name { T x, y; };    \
  INTRINSIC name make_##name(T x, T y) { return {x, y}; }
#define VECTOR4(name, T)                                \
  struct alignas(4 * sizeof(T)) name { T x, y, z, w; }; \
  INTRINSIC name make_##name(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTOR2(float2, float) VECTOR2(double2, double) VECTOR2(int2, int) VECTOR2(short2, short)
VECTOR4(float4, float) VECTOR4(int4, int) VECTOR4(short4, short) VECTOR4(char4, signed char)

// Barriers. Each call site has its own number, so that threads waiting at two sites are noticed.
#define __syncthreads() ((void)host_barrier(__COUNTER__, false))
#define __syncthreads_count(predicate) host_barrier(__COUNTER__, (predicate))
#define __syncthreads_or(predicate) int(host_barrier(__COUNTER__, (predicate)) != 0)
#define __syncthreads_and(predicate) int(host_barrier(__COUNTER__, !(predicate)) == 0)
INTRINSIC void __threadfence() { host_fence(); }

// Warp collectives.
INTRINSIC void __syncwarp(unsigned mask = ~0u) { host_collective(HostCollective::sync, mask, 0, 0); }
INTRINSIC unsigned __ballot_sync(unsigned mask, int predicate) {
  return host_collective(HostCollective::ballot, mask, predicate != 0, 0);
}
INTRINSIC int __any_sync(unsigned mask, int predicate) { return !!__ballot_sync(mask, predicate); }
INTRINSIC int __all_sync(unsigned mask, int predicate) { return !__ballot_sync(mask, !predicate); }

template <class T>
INTRINSIC T host_shuffle(unsigned mask, T value, int source) {
  static_assert(!__is_class(T), "shuffle a vector one member at a time");
  union { HostBits bits; T value; } word = {0};
  word.value = value;
  word.bits = host_collective(HostCollective::shuffle, mask, word.bits, source);
  return word.value;
}
template <class T>
INTRINSIC T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return host_shuffle(mask, value, (host_lane() & -width) + (source & (width - 1)));
}
template <class T>
INTRINSIC T __shfl_up_sync(unsigned mask, T value, int delta, int width = 32) {
  int lane = host_lane();
  return host_shuffle(mask, value, lane % width >= delta ? lane - delta : lane);
}
template <class T>
INTRINSIC T __shfl_down_sync(unsigned mask, T value, int delta, int width = 32) {
  int lane = host_lane();
  return host_shuffle(mask, value, lane % width + delta < width ? lane + delta : lane);
}
template <class T>
INTRINSIC T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
  int lane = host_lane(), partner = lane ^ flip;
  return host_shuffle(mask, value, partner / width <= lane / width ? partner : lane);
}

// Atomics, for integers only: a floating-point atomic makes the bits depend on the schedule.
#define ATOMIC(name, T, update)                                             \
  __attribute__((no_sanitize("thread", "undefined"), noinline))             \
  inline T name(T* address, T value) {                                      \
    host_atomic(address, sizeof(T), __builtin_return_address(0));           \
    T old = *address;                                                       \
    *address = update;                                                      \
    return old;                                                             \
  }
#define ATOMICS(T)                                                                    \
  ATOMIC(atomicMin, T, value < old ? value : old) ATOMIC(atomicOr, T, old | value)    \
  ATOMIC(atomicMax, T, value > old ? value : old) ATOMIC(atomicAnd, T, old & value)
ATOMICS(int) ATOMICS(unsigned) ATOMICS(long long) ATOMICS(unsigned long long)
#define ADD_AND_EXCHANGE(T) ATOMIC(atomicAdd, T, old + value) ATOMIC(atomicExch, T, value)
ADD_AND_EXCHANGE(int) ADD_AND_EXCHANGE(unsigned) ADD_AND_EXCHANGE(unsigned long long)

template <class T>
INTRINSIC T __ldg(const T* address) { return *address; }

// Bits.
#define BIT_CAST(name, From, To) \
  INTRINSIC To name(From value) { return __builtin_bit_cast(To, value); }
BIT_CAST(__float_as_int, float, int) BIT_CAST(__int_as_float, int, float)
BIT_CAST(__float_as_uint, float, unsigned) BIT_CAST(__uint_as_float, unsigned, float)
BIT_CAST(__double_as_longlong, double, long long) BIT_CAST(__longlong_as_double, long long, double)
INTRINSIC int __popc(unsigned bits) { return __builtin_popcount(bits); }
INTRINSIC int __ffs(int bits) { return __builtin_ffs(bits); }
INTRINSIC int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }

// Mathematics: each function for double, for float, and for float under its C name.
#define MATH(name, parameters, ...)                                                        \
  INTRINSIC double name parameters(double) { return __builtin_##name(__VA_ARGS__); }       \
  INTRINSIC float name parameters(float) { return __builtin_##name##f(__VA_ARGS__); }      \
  INTRINSIC float name##f parameters(float) { return __builtin_##name##f(__VA_ARGS__); }
#define UNARY(T) (T x)
#define BINARY(T) (T x, T y)
#define TERNARY(T) (T x, T y, T z)
#define SCALING(T) (T x, int y)
// The namespace keeps these apart from the C library's functions, which the builtins call.
inline namespace device_math {
MATH(cbrt, UNARY, x)
MATH(sqrt, UNARY, x) MATH(fabs, UNARY, x) MATH(log, UNARY, x) MATH(log2, UNARY, x)
MATH(exp, UNARY, x) MATH(exp2, UNARY, x) MATH(floor, UNARY, x) MATH(ceil, UNARY, x)
MATH(rint, UNARY, x) MATH(fmin, BINARY, x, y) MATH(fmax, BINARY, x, y) MATH(hypot, BINARY, x, y)
MATH(copysign, BINARY, x, y) MATH(fma, TERNARY, x, y, z) MATH(ldexp, SCALING, x, y)
INTRINSIC double rsqrt(double x) { return 1 / sqrt(x); }
INTRINSIC float rsqrt(float x) { return 1 / sqrt(x); }
INTRINSIC float rsqrtf(float x) { return rsqrt(x); }
template <class T> INTRINSIC bool isnan(T x) { return __builtin_isnan(x); }
template <class T> INTRINSIC bool isinf(T x) { return __builtin_isinf(x); }
template <class T> INTRINSIC bool isfinite(T x) { return __builtin_isfinite(x); }
INTRINSIC int abs(int x) { return x < 0 ? -x : x; }

#define MIN_MAX(T)                                     \
  INTRINSIC T min(T x, T y) { return y < x ? y : x; }  \
  INTRINSIC T max(T x, T y) { return y > x ? y : x; }
MIN_MAX(int) MIN_MAX(unsigned) MIN_MAX(long long) MIN_MAX(unsigned long long)
INTRINSIC float min(float x, float y) { return fmin(x, y); }
INTRINSIC float max(float x, float y) { return fmax(x, y); }
INTRINSIC double min(double x, double y) { return fmin(x, y); }
INTRINSIC double max(double x, double y) { return fmax(x, y); }
}  // namespace device_math

// Calls a kernel with an array of pointers to its arguments, as the driver does.
template <class... Parameters>
__attribute__((no_sanitize("thread"))) void host_call(void (*kernel)(Parameters...), void** next) {
  struct InOrder {  // Braces evaluate their arguments from left to right; a call need not.
    InOrder(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  };
  InOrder{kernel, *static_cast<Parameters*>(*next++)...};
}

// Kernels are free to use these names.
#undef INTRINSIC
#undef VECTOR2
#undef VECTOR4
#undef ATOMIC
#undef ATOMICS
#undef ADD_AND_EXCHANGE
#undef BIT_CAST
#undef MATH
#undef UNARY
#undef BINARY
#undef TERNARY
#undef SCALING
#undef MIN_MAX
