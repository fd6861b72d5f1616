// Dense factors that pivot in each world, one for each team of threads. See squares.py.
//
// A square is stored by columns, which lie an odd distance apart, so that in shared memory both a
// row and a column are read without conflicts. Further columns record how its rows were moved.
#pragma once
#include "../../runtime/team.cuh"
#include "packs.cuh"

constexpr int SQUARE_THREADS = 512;  // at most, as in squares.py

// A team that may also be the whole thread block. As a `Team`, it is then this thread's warp. Each
// warp makes every search for itself, so all agree with no barrier.
struct WideTeam : Team, Mover {
  __device__ __forceinline__ explicit WideTeam(int threads)
      : Team(min(__ffs(threads) - 1, WARP_BITS)),
        Mover{int(threadIdx.x) & (threads - 1), threads} {}

  __device__ __forceinline__ int warp() const { return index / WARP; }
  __device__ __forceinline__ int warps() const { return (count + WARP - 1) / WARP; }

  __device__ __forceinline__ void barrier() const {
    if (count > WARP) __syncthreads();
    else sync();
  }
  __device__ __forceinline__ bool any(bool holds) const {
    return count > WARP ? __syncthreads_or(holds) : __any_sync(mask, holds);
  }
};

template <class T>
struct Square {
  T* first;
  int n;
  int down, across;

  __device__ __forceinline__ T& operator()(int i, int j) const {
    return first[i * down + j * across];
  }
};

template <class T>
__device__ __forceinline__ Square<T> open_square(T* first, int n) {
  return {first, n, 1, n | 1};
}

template <class T>
__device__ __forceinline__ void exchange(T& a, T& b) {
  T held = a;
  a = b, b = held;
}

template <class T>
struct Largest {
  T size;
  int row;
};

// The first of the largest |entry(i)| for i in `first : stop`, or 0 and `first`. NaN is ignored.
template <class T, class Entry>
__device__ __forceinline__ Largest<T> find_largest(const Team& team, int first, int stop,
                                                   Entry entry) {
  Largest<T> own{0, first};
  for (int i = first + team.lane; i < stop; i += team.lanes)
    if (T size = fabs(entry(i)); size > own.size) own = {size, i};
  T size = team.highest(own.size);
  return {size, team.lowest(own.size == size ? own.row : stop)};
}

// Take this team's block through the call, in shared memory if it is STAGED, and otherwise in
// place in `storage` and x. `factor` ends with a barrier, and `solve` gets room for one column.
template <bool STAGED, class T, class Factor, class Solve>
__device__ __forceinline__ void run_square(const Groups& groups, const Pack& pack, T* storage,
                                           const Work<T>& work, Factor factor, Solve solve) {
  WideTeam team(blockDim.x / pack.width);
  int place = threadIdx.x / team.count;
  Block block = find_block(groups, pack, place);
  if (!is_live(pack, place, block, work)) return;
  T* L = STAGED ? reinterpret_cast<T*>(dynamic_shared) + place * (pack.length + pack.size)
                : storage + block.storage_start;
  Square<T> A = open_square(L, pack.size);
  if (work.values) {
    for (int e = team.index; e < pack.length; e += team.count) L[e] = 0;
    team.barrier();
    gather_values(team, pack, block, work, L);
    team.barrier();
    factor(team, block, A);
    if (STAGED) store_factor(team, pack, block, storage, L);
  } else if (STAGED) {
    copy<T>(team, pack.length, L, storage + block.storage_start);
    team.barrier();
  }
  for (int column = blockIdx.y; column < work.columns; column += gridDim.y) {
    if constexpr (STAGED) solve(team, block, A, L + pack.length, column);
    else solve(team, block, A, column_of(work.x, work, block, column), column);
  }
}
