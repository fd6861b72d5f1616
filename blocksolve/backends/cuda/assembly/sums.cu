// Sums of blocks. A thread owns one value of the result, and takes its terms in the tables' order.
// Adjacent threads write adjacent values. See `Assembly` for what each kernel computes.
#include "blocks.cuh"

// See analysis/assembly/tiles.py.
struct BlockGather {
  const int* start;
  const int* corners;  // ~slot if the block is paired with the next
  int height;
  int width;
  int stride;
};

template <class T>
__device__ __forceinline__ T sum_blocks(const T* values, const int* corners, int e, int stop,
                                        T total) {
  for (; e < stop; e++) {
    int corner = corners[e];
    total += corner >= 0 ? values[corner] : values[~corner] + values[corners[++e]];
  }
  return total;
}

// A thread owns one value of one sum. With `targets`, it is added to the block that they name.
template <class T>
__global__ void gather_blocks(BlockGather table, Source<T> source, const int* targets, int count,
                              Target<T> out) {
  int area = table.height * table.width;
  Task task = find_task(count, area);
  if (task.world >= out.worlds) return;
  int first = table.start[task.block], stop = table.start[task.block + 1];
  int offset = task.cell / table.width * table.stride + task.cell % table.width;
  T* target = out.of(task.world) + (targets ? targets[task.block] * area + task.cell : task.index);
  *target = sum_blocks(source.of(task.world) + offset, table.corners, first, stop,
                       targets ? *target : T(0));
}

// A thread owns one value of `out`.
template <class T>
__global__ void spread_blocks(const int* origins, int area, Source<T> source, int count,
                              Target<T> out) {
  Task task = find_task(count, area);
  if (task.world >= out.worlds) return;
  int origin = origins[task.block];
  T value = origin < 0 ? T(0) : source.of(task.world)[origin * area + task.cell];
  out.of(task.world)[task.index] = value;
}

// A thread takes one value of the source, and owns the value of `out` that it is added to.
template <class T>
__global__ void add_blocks(const int* targets, int area, Source<T> source, int count,
                           Target<T> out) {
  Task task = find_task(count, area);
  if (task.world >= out.worlds) return;
  out.of(task.world)[targets[task.block] * area + task.cell] += source.of(task.world)[task.index];
}

// A thread owns one of the `slots` of one world.
template <class T>
__global__ void fill_slots(const int* slots, T value, int count, Target<T> out) {
  Task task = find_task(count, 1);
  if (task.world < out.worlds) out.of(task.world)[slots[task.index]] = value;
}

// A thread owns one value of `out`, which may be `values`.
template <class T>
__global__ void divide_values(double divisor, const T* values, T* out, long long count) {
  long long position = grid_thread();
  if (position < count) out[position] = values[position] / T(divisor);
}
