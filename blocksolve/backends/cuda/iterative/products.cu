// Products with CSR and BSR matrices, and maps between values arrays.
// Each entry of a result has one owner, which sums it in an order that the pattern fixes.
#include "products.cuh"

template <class T>
__device__ __forceinline__ long long count_outputs(const Matrix<T>& A, const Matvec<T>& matvec) {
  return (long long)matvec.worlds * A.height * matvec.columns;
}

// 2^lane_bits adjacent threads share an entry of y, so that they read a row's values together.
// The first of them stores it.
template <class T>
__global__ void csr_product(Matrix<T> A, int lane_bits, Matvec<T> matvec) {
  if (all_gates_shut(matvec)) return;
  int lanes = 1 << lane_bits;
  long long outputs = count_outputs(A, matvec), threads = outputs << lane_bits;
  for (long long at = grid_thread(); at - threadIdx.x % WARP < threads; at += grid_threads()) {
    long long position = at >> lane_bits;
    Place place = find_place(position, A.height, matvec.columns);
    double gate = position < outputs ? gate_of(matvec, place.world, place.column) : 0.0;
    bool stores = gate != 0 && (threadIdx.x & (lanes - 1)) == 0;
    if (matvec.b) {
      double total = sum_csr_row<double>(A, matvec, place, lanes, gate != 0);
      if (stores) store_residual(matvec, position, gate, total);
    } else {
      T total = sum_csr_row<T>(A, matvec, place, lanes, gate != 0);
      if (stores) matvec.y[position] = total;
    }
  }
}

// A thread for each entry of y, so adjacent threads read the adjacent rows of one block.
// SIZE is the block size, or 0 for any.
template <class T, int SIZE>
__global__ void bsr_product(Matrix<T> A, Matvec<T> matvec) {
  if (all_gates_shut(matvec)) return;
  long long outputs = count_outputs(A, matvec);
  for (long long position = grid_thread(); position < outputs; position += grid_threads()) {
    Place place = find_place(position, A.height, matvec.columns);
    double gate = gate_of(matvec, place.world, place.column);
    if (gate == 0) continue;
    if (matvec.b)
      store_residual(matvec, position, gate, sum_bsr_row<double, SIZE>(A, matvec, place));
    else
      matvec.y[position] = sum_bsr_row<T, SIZE>(A, matvec, place);
  }
}

// A thread for each of the `count` outputs of each world. Duplicates add up in float64.
template <class T>
__global__ void gather(const int* __restrict__ start, const int* __restrict__ slots, int count,
                       const T* __restrict__ values, int stored, T* __restrict__ out, int worlds,
                       const bool* __restrict__ where) {
  long long position = grid_thread();
  if (position >= (long long)worlds * count || (where && !where[position / count])) return;
  long long first = position / count * stored;
  int i = position % count;
  double total = 0;
  for (int e = start[i], stop = start[i + 1]; e < stop; e++) {
    total += widen(values[first + slots[e]]);
  }
  out[position] = narrow<T>(total);
}

// A thread owns one value of `out`, which may be `values`.
template <class T>
__global__ void scale(double alpha, const T* values, T* out, long long count) {
  long long position = grid_thread();
  if (position < count) out[position] = T(alpha) * values[position];
}
