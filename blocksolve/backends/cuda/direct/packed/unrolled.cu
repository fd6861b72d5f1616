// LDLᵀ of one small tree pattern as straight-line code, with a block to a thread.
//
// unrolled.py writes a `Pattern` above this text. Its factor is stored as in tree.cu.
#include "levels.cuh"

#ifndef HAS_PATTERN
// What is written for two coupled rows. Without `volatile`, the compiler would keep all that the
// forward substitution reads for the backward one, and spill it.
struct Pattern {
  static constexpr int ROWS = 2, STORED = 3, ENTRIES = 3;
  template <class T, class Invert>
  static __device__ __forceinline__ void factor(T* L, Invert invert) {
    T a0 = L[0], a1 = L[1], r0 = invert(0, 0, a0, L[0]), m1 = a1 * r0, a2 = L[2];
    L[1] = a1, a2 -= m1 * a1, invert(1, 2, a2, L[2]);
  }
  template <class T>
  static __device__ __forceinline__ void forward(const volatile T* L, T* x) {
    T s0 = x[0] * L[0];
    x[1] -= L[1] * s0;
  }
  template <class T>
  static __device__ __forceinline__ void backward(const volatile T* L, T* x) {
    x[1] *= L[2], x[0] -= L[1] * x[1], x[0] *= L[0];
  }
};
#endif

constexpr int UNROLLED_THREADS = 128;  // as in unrolled.py
constexpr int MOVED = WARP * WARP / UNROLLED_THREADS;  // the blocks that each warp moves
constexpr int RUNS_IN_FLIGHT = 8;                      // of 32 numbers, for each of those blocks
// A block's row of shared memory has its factor, and then three vectors. Its length is odd, so that
// the lanes' entries lie in different banks.
constexpr int DIAGONAL = Pattern::STORED, PIVOTS = DIAGONAL + Pattern::ROWS;
constexpr int VECTOR = PIVOTS + Pattern::ROWS, PITCH = (VECTOR + Pattern::ROWS) | 1;

// Where the caller keeps a block.
template <class T>
struct Home {
  const T* values;
  const int* slots;
  const int* rows;
  long long vector;  // its world's start in b and x
};

// Entry e < COUNT of each of this warp's blocks k that is `live` gets load(k, e), at place(e) in
// its row of `moved`. Many loads come before the first store, so that they wait for memory together.
template <int COUNT, class T, class Place, class Load>
__device__ __forceinline__ void fetch_blocks(unsigned live, T* moved, Place place, Load load) {
#pragma unroll
  for (int first = 0; first < COUNT; first += RUNS_IN_FLIGHT * WARP) {
    T held[MOVED][RUNS_IN_FLIGHT] = {};
    auto for_each_run = [&](auto visit) {
#pragma unroll
      for (int run = 0; run < RUNS_IN_FLIGHT; run++) {
        int start = first + run * WARP, e = start + threadIdx.x % WARP;
        if (start + WARP <= COUNT || (start < COUNT && e < COUNT)) visit(run, e);
      }
    };
#pragma unroll
    for (int k = 0; k < MOVED; k++)
      if (live >> k & 1) for_each_run([&](int run, int e) { held[k][run] = load(k, e); });
    for_each_run([&](int run, int e) {
      T* target = moved + place(e);
#pragma unroll
      for (int k = 0; k < MOVED; k++) target[k * PITCH] = held[k][run];
    });
  }
}

// If ALTERS, the rule may replace a pivot. Few fail their test, so they are reported afterwards.
template <bool ALTERS, class T>
__device__ __forceinline__ void factor_block(T* L, const Column* columns, const Block& block,
                                             const Work<T>& work) {
  bool all_pass = true;
  Pattern::factor(L, [&](int j, int top, T pivot, T diagonal) {
    L[DIAGONAL + j] = diagonal, L[PIVOTS + j] = pivot;
    bool is_good = passes(pivot, diagonal, work.rule);
    all_pass &= is_good;
    if (!ALTERS || is_good) return L[top] = reciprocal(pivot);
    if (drops_column(pivot, work.rule)) return T(0);
    return reciprocal(work.rule.floors ? floored_pivot(pivot, diagonal, work.rule)
                                       : substituted_pivot(pivot, work.rule));
  });
#pragma unroll 1
  for (int j = 0; j < Pattern::ROWS && !all_pass; j++) {
    T pivot = L[PIVOTS + j];
    int top = columns[j].top, stop = drops_column(pivot, work.rule) ? top + columns[j].count : 0;
    L[top] = reciprocal(perturb_pivot(work, block.world, block.rows[j], pivot, L[DIAGONAL + j]));
#pragma unroll 1
    for (int e = top + 1; e < stop; e++) L[e] *= 0;
  }
}

template <class T>
__device__ __forceinline__ void solve_block(T* L, const Column* columns, const Block& block,
                                            const Work<T>& work) {
  T *given = L + VECTOR, x[Pattern::ROWS];
  auto scale_if = [&](int operation) {
#pragma unroll 1
    for (int j = 0; j < Pattern::ROWS && work.operation == operation; j++)
      given[j] *= half_scale(L[columns[j].top], operation);
  };
  scale_if(UPPER_HALF);
#pragma unroll
  for (int j = 0; j < Pattern::ROWS; j++) x[j] = given[j];
  if (work.operation != UPPER_HALF) Pattern::forward(L, x);
  if (work.operation != LOWER_HALF) Pattern::backward(L, x);
  Evidence sums;
#pragma unroll
  for (int j = 0; j < Pattern::ROWS; j++) {
    if (work.rcond) sums.add_row(L[DIAGONAL + j], x[j], given[j]);
    given[j] = x[j];
  }
  if (work.rcond) judge_block(work, block.world, block.rows[0], sums);
  scale_if(LOWER_HALF);
}

// The thread block owns a pack of 32 blocks: their factors in `storage`, and their rows of x. All
// its warps move them through shared memory, and the first computes.
template <class T, bool ALTERS>
__global__ void __launch_bounds__(UNROLLED_THREADS, 2)
run_unrolled_trees(Groups groups, Traversals traversals, Packs packs, T* storage, Work<T> work) {
  Pack pack = find_pack(groups, packs, work.worlds);
  int lane = threadIdx.x % WARP, first = threadIdx.x / WARP * MOVED;
  Block own = find_block(groups, pack, lane);
  unsigned all_live = __ballot_sync(ALL_LANES, is_live(pack, lane, own, work));
  if (!all_live) return;

  __shared__ Home<T> all_homes[WARP];
  const Home<T>* homes = all_homes + first;
  if (unsigned(lane - first) < MOVED)
    all_homes[lane] = {work.values ? work.values + (long long)own.world * work.slots : nullptr,
                       own.slots, own.rows, vector_index(work, own.world, 0, 0)};
  __syncwarp();
  T *shared = reinterpret_cast<T*>(dynamic_shared), *moved = shared + first * PITCH;
  long long stored = pack.storage_start + first * PIVOTS;
  unsigned live = all_live >> first;
  if (work.values) {
    fetch_blocks<Pattern::ENTRIES>(
        live, moved, [&](int e) { return pack.place[e]; },
        [&](int k, int e) { return __ldg(homes[k].values + __ldg(homes[k].slots + e)); });
  } else {
#pragma unroll 1
    for (int e = lane; e < PIVOTS; e += WARP) {
#pragma unroll
      for (int k = 0; k < MOVED; k++)
        moved[k * PITCH + e] = live >> k & 1 ? __ldg(storage + stored + e + k * PIVOTS) : 0;
    }
  }
#ifndef ONLY_MOVES  // which shows what the other warps run, when instructions are counted
  bool computes = threadIdx.x < WARP && all_live >> lane & 1;
#else
  bool computes = false;
#endif
  auto entry_of = [&](int k, int j, int column) {
    return homes[k].vector + (long long)__ldg(homes[k].rows + j) * work.columns + column;
  };
  auto columns = read_traversal(traversals.words + traversals.start[pack.group], pack, 0).columns;
  bool factors = work.values;
#pragma unroll 1
  for (int column = blockIdx.y; factors || column < work.columns; column += gridDim.y) {
    unsigned solved = column < work.columns ? live : 0;
    fetch_blocks<Pattern::ROWS>(
        solved, moved, [](int j) { return VECTOR + j; },
        [&](int k, int j) { return work.b[entry_of(k, j, column)]; });
    __syncthreads();
    if (computes && factors) factor_block<ALTERS>(shared + lane * PITCH, columns, own, work);
    if (computes && solved) solve_block(shared + lane * PITCH, columns, own, work);
    __syncthreads();
#pragma unroll
    for (int k = 0; k < MOVED; k++) {
#pragma unroll
      for (int j = 0; j < Pattern::ROWS; j += WARP)
        if (solved >> k & 1 && j + lane < Pattern::ROWS)
          work.x[entry_of(k, j + lane, column)] = moved[k * PITCH + VECTOR + j + lane];
    }
    factors = false;
  }
#pragma unroll
  for (int k = 0; k < MOVED; k++) {
    if (work.values && storage && live >> k & 1)
      store_run<PIVOTS>(storage, stored + k * PIVOTS, moved + k * PITCH);
#ifndef __CUDA_ARCH__
    __syncwarp();  // the host executor would count the next block's stores with this one's
#endif
  }
}
