// The product with a quantized matrix.
//
// A tile is as many block rows as give a thread block a scalar row for each thread. Its records are
// one stretch of memory, even where it passes into another world. They come into shared memory by
// 16-byte loads, a window at a time, and each thread picks its row's bytes from there.
#include "block_rows.cuh"

constexpr int THREADS = 128;  // as in work.py
// Thread blocks on a multiprocessor: few enough that no register spills.
constexpr int UNROLLED_BLOCKS = 7, GENERAL_BLOCKS = 5;

// A window of records, and up to a load's worth on either side.
extern __shared__ __align__(16) unsigned char dynamic_shared[];

// The records of a tile, or of a block row.
struct Stretch {
  long long begin;
  long long end;
};

// A thread's scalar row, r of block row i. It has nothing to do if the gate is 0.
struct Output {
  long long world;
  int i;
  int r;
  int column;
  double gate;
};

// `line` counts block rows through all worlds, and may be one past the last.
__device__ __forceinline__ long long record_of_line(const Rows& rows, long long line) {
  long long world = divide(line, rows.height);
  return first_record(rows, world, int(line - world * rows.height));
}

// Copy records to shared memory, and return where the first one is. The spare integers at the end
// of `records` allow the last load to be whole.
template <class Integer>
__device__ __forceinline__ const Integer* stage(const Integer* records, Stretch window, int length) {
  constexpr int PER_LOAD = sizeof(int4) / sizeof(Integer);
  long long first = window.begin * length;
  int lead = first & (PER_LOAD - 1);
  int loads = (lead + int(window.end - window.begin) * length + PER_LOAD - 1) / PER_LOAD;
  const int4* source = reinterpret_cast<const int4*>(records + (first - lead));
  int4* target = reinterpret_cast<int4*>(dynamic_shared);
#pragma unroll 4
  for (int k = threadIdx.x; k < loads; k += THREADS) target[k] = __ldg(source + k);
  return reinterpret_cast<const Integer*>(dynamic_shared) + lead;
}

template <class Sum, int SIZE, class T>
__device__ __forceinline__ Sum sum_diagonal(const T* row, int size, const T* x, long long stride) {
  Sum total = 0;
#pragma unroll
  for (int c = 0; c < (SIZE ? SIZE : size); c++) {
    total = fma(as_sum<Sum>(row[c]), as_sum<Sum>(x[c * stride]), total);
  }
  return total;
}

// Every thread of the block calls this. A row is summed in its own order, wherever windows cut it.
template <class Sum, int SIZE, class T, class Integer>
__device__ __forceinline__ double sum_row(const Rows& rows, const Packed<T, Integer>& Q,
                                          const Flow<T>& flow, const Output& out, Stretch tile,
                                          int capacity) {
  const int size = SIZE ? SIZE : rows.size, length = size * (size + 1);
  long long stride = flow.columns, line = out.world * rows.height + out.i;
  const T* x = flow.x + out.world * rows.height * size * stride + out.column;
  Units<Sum, SIZE> units(Q.units + out.world * (size + 1));
  // Block e of the row, counted as if there were no diagonal one, is record e + shift of the tile.
  int e = rows.start[out.i], stop = out.gate != 0 ? rows.start[out.i + 1] - 1 : e;
  int diagonal = rows.diagonal[out.i];
  long long shift = first_record(rows, out.world, out.i) - e;
  Sum beside = 0, own = 0;
  if (out.gate != 0) {
    const T* row = Q.diagonal + (line * size + out.r) * size;
    own = sum_diagonal<Sum, SIZE>(row, size, x + out.i * size * stride, stride);
  }
  for (long long begin = tile.begin; begin < tile.end; begin += capacity) {
    if (begin > tile.begin) __syncthreads();
    Stretch window = {begin, min(begin + capacity, tile.end)};
    const Integer* staged = stage(Q.records, window, length);
    __syncthreads();
    int until = max((long long)e, min((long long)stop, window.end - shift));
    const Integer* record = staged + (e + shift - begin) * length;
#pragma unroll 2
    for (; e < until; e++, record += length) {
      const T* node = x + rows.columns[e + (e >= diagonal)] * size * stride;
      beside = add_record(beside, record, size, out.r, units, node, stride);
    }
  }
  return fma(widen(beside), units.stored[size], widen(own));
}

// A thread block takes one column of a tile at a time, and a thread owns an entry of y.
// SIZE is the block size, or 0 for any. A window holds `capacity` records.
template <class T, class Integer, int SIZE>
__global__ void __launch_bounds__(THREADS, SIZE ? UNROLLED_BLOCKS : GENERAL_BLOCKS)
    quantized_product(Rows rows, Packed<T, Integer> Q, Flow<T> flow, int capacity) {
  if (nothing_flows(flow)) return;
  const int size = SIZE ? SIZE : rows.size, per_tile = THREADS / size, r = threadIdx.x % size;
  long long lines = (long long)flow.worlds * rows.height;
  for (long long job = blockIdx.x;; job += gridDim.x) {
    long long number = divide(job, flow.columns), first = number * per_tile;
    if (first >= lines) return;
    long long stop = min(first + per_tile, lines), line = first + threadIdx.x / size;
    Place at = find_place(min(line, stop - 1), rows.height, 1);
    int column = job - number * flow.columns;
    Output out = {at.world, at.row, r, column, line < stop ? gate_of(flow, at.world, column) : 0.0};
    Stretch tile = {record_of_line(rows, first), record_of_line(rows, stop)};
    if (!__syncthreads_or(out.gate != 0)) continue;  // It also frees the last tile's window.

    long long position = (line * size + r) * flow.columns + column;
    if (sizeof(T) < sizeof(double) && !flow.b) {
      double total = sum_row<T, SIZE>(rows, Q, flow, out, tile, capacity);
      if (out.gate != 0) flow.y[position] = narrow<T>(total);
    } else {
      double total = sum_row<double, SIZE>(rows, Q, flow, out, tile, capacity);
      if (out.gate != 0 && flow.b) store_residual(flow, position, out.gate, total);
      else if (out.gate != 0) flow.y[position] = narrow<T>(total);
    }
  }
}
