// One dense island: Lᵀ D L from its last row to its first. That order takes a tree's leaves first,
// so most of its zeros stay, and each saves an update.
//
// The k-th dof's row of `rows` holds the k entries of L before its diagonal. That leaves the first
// dof's row free, so it lists the island: its size, and then its other dofs, rising, as integers.
#pragma once
#include "../direct/work.cuh"

// See protocols/contacts.py.
template <class T>
struct IslandFactor {
  int* first;
  int* following;
  bool* is_dense;
  T* diagonal;
  T* pivots;
  T* rows;
  int capacity;
  T* sums;
  bool* chosen;
  bool* fitting;
};

template <class T>
struct Island {
  int world, first, length;
  T *diagonal, *pivots, *rows;  // its world's, by dof

  __device__ __forceinline__ Island(const IslandFactor<T>& factor, int length, int n, int world,
                                    int first)
      : world(world),
        first(first),
        length(length),
        diagonal(factor.diagonal + (long long)world * n),
        pivots(factor.pivots + (long long)world * n),
        rows(factor.rows + (long long)world * n * length) {}

  __device__ __forceinline__ T* row_of(int dof) const { return rows + (long long)dof * length; }
  __device__ __forceinline__ int& listed(int k) const {
    return *reinterpret_cast<int*>(row_of(first) + k);
  }
  __device__ __forceinline__ int size() const { return listed(0); }
  __device__ __forceinline__ int dof(int k) const { return k ? listed(k) : first; }
};

// The lower triangle of H, while it is summed and factored: packed in shared memory if there is
// room, and otherwise in L's place, with its first entry in that of the first pivot.
template <class T>
struct Triangle {
  const Island<T>& island;
  const int* dofs;
  int size;
  T* packed;  // or null

  __device__ __forceinline__ T* row(int k) const {
    return packed ? packed + k * (k + 1) / 2 : k ? island.row_of(dofs[k]) : island.pivots + dofs[0];
  }
};

// For a whole thread block. In each step a warp owns a row, and a lane every 32nd entry of it.
template <class T>
__device__ __forceinline__ void factor_triangle(const Triangle<T>& H, const Work<T>& work) {
  const Island<T>& island = H.island;
  for (int k = threadIdx.x; k < H.size; k += blockDim.x) {
    island.diagonal[H.dofs[k]] = H.row(k)[k];
    island.listed(k) = k ? H.dofs[k] : H.size;
  }
  __syncthreads();
  // The first row has nothing to update, and only its pivot's owner may read it.
  for (int k = H.size - 1; k >= (threadIdx.x ? 1 : 0); k--) {
    int dof = H.dofs[k];
    const T* source = H.row(k);
    T pivot = source[k], diagonal = island.diagonal[dof], used = pivot;
    if (threadIdx.x == 0)
      island.pivots[dof] = perturb_pivot(work, island.world, dof, pivot, diagonal);
    if (k == 0) break;
    if (!passes(pivot, diagonal, work.rule))
      used = work.rule.floors ? floored_pivot(pivot, diagonal, work.rule) : Limits<T>::nan();
    bool drops = isnan(used) || drops_column(pivot, work.rule);  // a failure must not spread
    T inverse = 1 / used;
    for (int i = threadIdx.x / WARP; i < k && !drops; i += blockDim.x / WARP) {
      if (source[i] == 0) continue;
      T *target = H.row(i), multiple = -source[i] * inverse;
      for (int j = threadIdx.x % WARP; j <= i; j += WARP)
        target[j] = fma(multiple, source[j], target[j]);
    }
    __syncthreads();
    for (int j = threadIdx.x; j < k; j += blockDim.x)
      island.row_of(dof)[j] = drops ? T(0) : source[j] * inverse;
  }
}

// The substitutions are for a whole warp, and in place in `x`, which is by dof. They take 32 rows
// at a time, one in a register of each lane: first the rows that are done, and then one another.

// x ← L⁻ᵀ x
template <class T>
__device__ __forceinline__ void substitute_upward(const Island<T>& island, int size, T* x) {
  for (int top = (size - 1) / WARP * WARP; top >= 0; top -= WARP) {
    int i = top + threadIdx.x % WARP, stop = min(top + WARP, size);
    T own = i < size ? x[island.dof(i)] : T(0);
    for (int k = size - 1; k > top; k--) {
      int dof = island.dof(k);
      T known = k < stop ? __shfl_sync(ALL_LANES, own, k - top) : x[dof];
      if (i < k) own = fma(-island.row_of(dof)[i], known, own);
    }
    if (i < size) x[island.dof(i)] = own;
    __syncwarp();
  }
}

// x ← L⁻¹ x
template <class T>
__device__ __forceinline__ void substitute_downward(const Island<T>& island, int size, T* x) {
  for (int top = 0; top < size; top += WARP) {
    int i = top + threadIdx.x % WARP, dof = i < size ? island.dof(i) : -1;
    T own = i < size ? x[dof] : T(0);
    for (int k = 0; k < min(top + WARP, size) - 1; k++) {
      T known = k < top ? x[island.dof(k)] : __shfl_sync(ALL_LANES, own, k - top);
      if (k < i && i < size) own = fma(-island.row_of(dof)[k], known, own);
    }
    if (i < size) x[dof] = own;
    __syncwarp();
  }
}

// One column of `work.b` to `work.x`, for a whole warp. A lane owns every 32nd row.
template <class T>
__device__ __forceinline__ void solve_column(const Island<T>& island, int column, T* x,
                                             const Work<T>& work) {
  int lane = threadIdx.x % WARP, size = island.size();
  for (int k = lane; k < size; k += WARP)
    x[island.dof(k)] = work.b[vector_index(work, island.world, island.dof(k), column)];
  if (work.operation != UPPER_HALF) substitute_upward(island, size, x);
  for (int k = lane; k < size; k += WARP) {
    T pivot = island.pivots[island.dof(k)];
    x[island.dof(k)] /= work.operation >= LOWER_HALF ? sqrt(pivot) : pivot;
  }
  if (work.operation != LOWER_HALF) substitute_downward(island, size, x);
  Evidence evidence;
  for (int k = lane; k < size; k += WARP) {
    int dof = island.dof(k);
    long long at = vector_index(work, island.world, dof, column);
    evidence.add_row(island.diagonal[dof], x[dof], work.b[at]);
    work.x[at] = x[dof];
  }
  if (!work.rcond) return;
  evidence.add_lanes(WARP);
  if (lane == 0) judge_block(work, island.world, island.first, evidence);
}
