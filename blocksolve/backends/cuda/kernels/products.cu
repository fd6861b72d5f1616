// Products with CSR and BSR matrices, and maps between values arrays.
// Each entry of a result has one owner, which sums it in an order that the pattern fixes.
#include "common.cuh"

// y = A x, with x as (worlds, width, columns) and y as (worlds, height, columns).
template <class T>
struct Operands {
  const T* values;  // (worlds, slots)
  const T* x;
  T* y;
  int worlds;
  int slots;
  int height;
  int width;
  int columns;
};

// One entry of y, and its world's values and column of x.
template <class T>
struct Output {
  const T* values;
  const T* x;
  int row;
};

template <class T>
__device__ __forceinline__ long long count_outputs(const Operands<T>& on) {
  return (long long)on.worlds * on.height * on.columns;
}

template <class T>
__device__ __forceinline__ Output<T> find_output(const Operands<T>& on, long long position) {
  long long line = position / on.columns, world = line / on.height;
  const T* x = on.x + world * on.width * on.columns + position % on.columns;
  return {on.values + world * on.slots, x, int(line % on.height)};
}

// 2^lane_bits adjacent threads share an entry of y, so that they read a row's values together.
// The first of them stores it. `slots` is null if the values are in the order of `indices`.
template <class T>
__global__ void csr_product(const int* __restrict__ start, const int* __restrict__ indices,
                            const int* __restrict__ slots, int lane_bits, Operands<T> on) {
  long long position = grid_thread() >> lane_bits;
  int lanes = 1 << lane_bits, lane = threadIdx.x & (lanes - 1);
  bool live = position < count_outputs(on);
  T total = 0;
  if (live) {
    Output<T> out = find_output(on, position);
    for (int e = start[out.row] + lane, stop = start[out.row + 1]; e < stop; e += lanes) {
      T entry = out.values[slots ? slots[e] : e];
      total = fma(entry, out.x[(long long)indices[e] * on.columns], total);
    }
  }
  for (int flip = lanes / 2; flip; flip /= 2) total += __shfl_xor_sync(ALL_LANES, total, flip);
  if (live && lane == 0) on.y[position] = total;
}

// A thread for each entry of y, so adjacent threads read the adjacent rows of one block.
// SIZE is the block size, or 0 for any.
template <class T, int SIZE>
__global__ void bsr_product(const int* __restrict__ start, const int* __restrict__ indices,
                            int blocksize, Operands<T> on) {
  long long position = grid_thread();
  if (position >= count_outputs(on)) return;
  Output<T> out = find_output(on, position);
  const int size = SIZE ? SIZE : blocksize;
  int i = out.row / size, r = out.row % size;
  T total = 0;
  for (int e = start[i], stop = start[i + 1]; e < stop; e++) {
    const T* row = out.values + (e * size + r) * size;
    const T* x = out.x + (long long)indices[e] * size * on.columns;
#pragma unroll
    for (int k = 0; k < size; k++) total = fma(row[k], x[(long long)k * on.columns], total);
  }
  on.y[position] = total;
}

// A thread for each of the `count` outputs of each world. Duplicates add up in float64.
template <class T>
__global__ void gather(const int* __restrict__ start, const int* __restrict__ slots, int count,
                       const T* __restrict__ values, int stored, T* __restrict__ out, int worlds) {
  long long position = grid_thread();
  if (position >= (long long)worlds * count) return;
  long long first = position / count * stored;
  int i = position % count;
  double total = 0;
  for (int e = start[i], stop = start[i + 1]; e < stop; e++) total += values[first + slots[e]];
  out[position] = total;
}

template <class T>
__global__ void scale(double alpha, const T* values, T* out, long long count) {
  long long position = grid_thread();
  if (position < count) out[position] = T(alpha) * values[position];
}
