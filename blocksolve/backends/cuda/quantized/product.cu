// The product with a quantized matrix.
//
// A tile is as many block rows as give a warp a scalar row for each lane, and may pass into another
// world. The warp copies each row's records into a *slot* of shared memory, a window at a time, and
// each lane picks its bytes from there. Rows in lockstep then read from banks that the slots' pitch
// keeps apart, whatever their lengths. No warp waits for another.
#include "../runtime/block_rows.cuh"

constexpr int PRODUCT_WARPS = 14;  // at most, as in product.py
// Thread blocks on a multiprocessor: few enough that no register spills.
constexpr int UNROLLED_BLOCKS = 2, GENERAL_BLOCKS = 1;

// A slot for each block row of each warp. Loads of 16 bytes would leave a row's first byte so
// uncertain that four rows of 3×3 blocks could meet in a bank.
extern __shared__ __align__(16) unsigned char dynamic_shared[];
using Load = long long;

struct Slots {
  int load_bits;  // 2^this loads fill one
  int pitch;      // in loads
  int capacity;   // the records of a window
};

// A thread's scalar row, r of block row i. It has nothing to do if the gate is 0.
struct Output {
  long long world;
  int i;
  int r;
  int column;
  double gate;
};

// The whole warp copies, for each block row, the `count` integers from `first` that its lanes ask
// for. Each lane gets where its own are. Padding lets the last load of `records` be whole.
template <class Integer>
__device__ __forceinline__ const Integer* stage(const Integer* records, long long first, int count,
                                                int size, Slots slots) {
  constexpr int PER_LOAD = sizeof(Load) / sizeof(Integer);
  const int lane = threadIdx.x % WARP, per_tile = WARP / size;
  int lead = first & (PER_LOAD - 1), loads = count ? (lead + count + PER_LOAD - 1) / PER_LOAD : 0;
  Load* tile =
      reinterpret_cast<Load*>(dynamic_shared) + threadIdx.x / WARP * per_tile * slots.pitch;
  __syncwarp();
#pragma unroll 4
  for (int done = 0; done < per_tile << slots.load_bits; done += WARP) {
    int row = (done + lane) >> slots.load_bits, k = done + lane - (row << slots.load_bits);
    const Integer* source = records + __shfl_sync(ALL_LANES, first - lead, row * size);
    if (k < __shfl_sync(ALL_LANES, loads, row * size))
      tile[row * slots.pitch + k] = __ldg(reinterpret_cast<const Load*>(source) + k);
  }
  __syncwarp();
  return reinterpret_cast<const Integer*>(tile + lane / size * slots.pitch) + lead;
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

// `total` plus a block row's `count` records from block e on, for each of its SIZE lanes. They
// share their loads: each fetches one column index in SIZE, and its own variable of each node.
template <class Sum, int SIZE, class T, class Integer>
__device__ __forceinline__ Sum add_records(Sum total, const Integer* record, const int* columns,
                                           int e, int count, int diagonal, int r, Sum unit,
                                           const T* x, long long stride) {
  int leader = threadIdx.x % WARP - r;
  unsigned lanes = ((1u << SIZE) - 1) << leader;
  for (; count > 0; count -= SIZE, e += SIZE) {
    int place = e + min(r, count - 1), node = columns[place + (place >= diagonal)];
    Sum own[SIZE];
#pragma unroll
    for (int k = 0; k < SIZE; k++)
      own[k] = as_sum<Sum>(x[(__shfl_sync(lanes, node, leader + k) * SIZE + r) * stride]) * unit;
#pragma unroll
    for (int k = 0; k < SIZE; k++, record += SIZE * (SIZE + 1)) {
      if (k >= count) break;
      Sum part = 0;
#pragma unroll
      for (int c = 0; c < SIZE; c++)
        part = fma(Sum(record[(c + 1) * SIZE + r]), __shfl_sync(lanes, own[k], leader + c), part);
      total = fma(part, power_of_two<Sum>(record[r]), total);
    }
  }
  return total;
}

// Every lane of the warp calls this. A row is summed in its own order, wherever windows cut it.
template <class Sum, int SIZE, class T, class Integer>
__device__ __forceinline__ double sum_row(const Rows& rows, const Packed<T, Integer>& Q,
                                          const Matvec<T>& matvec, const Output& out, Slots slots) {
  const int size = SIZE ? SIZE : rows.size, length = size * (size + 1);
  long long stride = matvec.columns, line = out.world * rows.height + out.i;
  const T* x = matvec.x + out.world * rows.height * size * stride + out.column;
  const double* scaling = Q.scaling + out.world * (size + 1);
  Sum unit = scaling[out.r];
  // Block e of the row, counted as if there were no diagonal one, is record e + shift.
  int e = rows.start[out.i], stop = out.gate != 0 ? rows.start[out.i + 1] - 1 : e;
  int diagonal = rows.diagonal[out.i];
  long long shift = first_record(rows, out.world, out.i) - e;
  Sum beside = 0, own = 0;
  if (out.gate != 0) {
    const T* row = Q.diagonal + (line * size + out.r) * size;
    own = sum_diagonal<Sum, SIZE>(row, size, x + out.i * size * stride, stride);
  }
  while (__any_sync(ALL_LANES, e < stop)) {
    int count = min(stop - e, slots.capacity), until = e + count;
    const Integer* record = stage(Q.records, (e + shift) * length, count * length, size, slots);
    if constexpr (SIZE > 0) {
      beside = add_records<Sum, SIZE>(beside, record, rows.columns, e, count, diagonal, out.r, unit,
                                      x, stride);
      e = until;
    }
#pragma unroll 2
    for (; e < until; e++, record += length) {
      const T* node = x + rows.columns[e + (e >= diagonal)] * size * stride;
      beside = add_record(beside, record, size, out.r, scaling, node, stride);
    }
  }
  return fma(widen(beside), scaling[size], widen(own));
}

// A warp's job is one column of the tile that starts at block row `first`, counted through all
// worlds.
template <int SIZE, class T, class Integer>
__device__ __forceinline__ void multiply_tile(const Rows& rows, const Packed<T, Integer>& Q,
                                              const Matvec<T>& matvec, Slots slots, long long first,
                                              int column) {
  const int size = SIZE ? SIZE : rows.size, lane = threadIdx.x % WARP, r = lane % size;
  long long stop = min(first + WARP / size, (long long)matvec.worlds * rows.height);
  long long line = first + lane / size;
  Place at = find_place(min(line, stop - 1), rows.height, 1);
  Output out = {at.world, at.row, r, column, line < stop ? gate_of(matvec, at.world, column) : 0.0};
  if (!__any_sync(ALL_LANES, out.gate != 0)) return;
  double total = sizeof(T) < sizeof(double) && !matvec.b
                     ? sum_row<T, SIZE>(rows, Q, matvec, out, slots)
                     : sum_row<double, SIZE>(rows, Q, matvec, out, slots);
  if (out.gate == 0) return;
  long long position = (first * size + lane) * matvec.columns + column;
  if (matvec.b) store_residual(matvec, position, out.gate, total);
  else matvec.y[position] = narrow<T>(total);
}

// A thread block takes runs of adjacent jobs, `turns` for each warp, so that it finds much of the x
// that they share in its cache. A lane owns an entry of y. SIZE is the block size, or 0 for any.
template <class T, class Integer, int SIZE>
__global__ void __launch_bounds__(PRODUCT_WARPS* WARP, SIZE ? UNROLLED_BLOCKS : GENERAL_BLOCKS)
    quantized_product(Rows rows, Packed<T, Integer> Q, Matvec<T> matvec, Slots slots, int turns) {
  if (all_gates_shut(matvec)) return;
  const int per_tile = WARP / (SIZE ? SIZE : rows.size), warps = blockDim.x / WARP;
  for (long long run = blockIdx.x;; run += gridDim.x) {
    for (int turn = 0; turn < turns; turn++) {
      long long job = (run * turns + turn) * warps + threadIdx.x / WARP;
      long long tile = divide(job, matvec.columns), first = tile * per_tile;
      if (first >= (long long)matvec.worlds * rows.height) return;
      multiply_tile<SIZE>(rows, Q, matvec, slots, first, job - tile * matvec.columns);
    }
  }
}
