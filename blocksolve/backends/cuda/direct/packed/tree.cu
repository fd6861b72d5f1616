// Sparse LDLᵀ for trees and thin factors, in one launch. See trees.cuh for the columns. After the
// last comes the matrix's diagonal, by which a solve is judged.
#include "trees.cuh"

// Thread blocks on a multiprocessor. Two leave 64 registers a thread, which float64 would exceed.
template <class T>
constexpr int STAGED_AT_ONCE = sizeof(T) == 4 ? 2 : 1;

// What follows the forward substitution, or for the upper half of a solve, takes its place.
template <class T, class Vector>
__device__ __forceinline__ void finish_solve(const Tree<T, Vector>& tree, const Worker& worker,
                                             int size, int operation) {
  if (operation >= LOWER_HALF) {
#pragma unroll 1
    for (int j = worker.index; worker.live && j < size; j += worker.count)
      tree.x[j] *= half_scale(tree.L[tree.traversal.columns[j].top], operation);
    __syncthreads();
  }
  if (operation != LOWER_HALF) descend(tree, worker);
}

// Between the gathering of a block's values and their factorization. It starts with a barrier.
template <class T, class Factor>
__device__ __forceinline__ void keep_diagonal(Mover mover, const Pack& pack,
                                              const Traversal& traversal, bool moves, Factor L) {
  __syncthreads();
#pragma unroll 1
  for (int j = mover.index; moves && j < pack.size; j += mover.count)
    L[pack.stored + j] = L[traversal.columns[j].top];
}

// For a pack that fits in shared memory, which holds its traversal and then, as [entry][lane], its
// factors and one column of x. A row is padded to an odd length, so that both the lanes of one
// entry and the entries of one lane lie in different banks. Blocks come and go by adjacent threads.
// The thread block owns its pack's factors in `storage`, and their rows of x.
template <class T>
__global__ void __launch_bounds__(TREE_THREADS, STAGED_AT_ONCE<T>)
run_staged_trees(Groups groups, Traversals traversals, Packs packs, T* storage, Work<T> work) {
  Pack pack = find_pack(groups, packs, work.worlds);
  int thread = threadIdx.x, lane_bits = __ffs(pack.width) - 1, pitch = pack.width | 1;
  int lane = thread & (pack.width - 1), workers = blockDim.x >> lane_bits;
  Mover mover{thread % workers, workers};
  int moved = thread / workers;
  Block own = find_block(groups, pack, lane), block = find_block(groups, pack, moved);
  Worker worker{lane_bits, thread >> lane_bits, workers, is_live(pack, lane, own, work)};
  bool moves = is_live(pack, moved, block, work), factors = work.values;
  if (work.where && !__syncthreads_or(moves)) return;

  int first_word = traversals.start[pack.group],
      length = traversals.start[pack.group + 1] - first_word;
  int* words = reinterpret_cast<int*>(dynamic_shared);
  T *L = reinterpret_cast<T*>(words + length), *x = L + pack.length * pitch;
  Strided<T> moved_L{L + moved, pitch}, moved_x{x + moved, pitch};
  Traversal traversal = read_traversal(words, pack, traversals.height[pack.group]);
  Tree<T, Strided<T>> tree{traversal, {L + lane, pitch}, {L + lane, pitch}, {x + lane, pitch}};

  copy<int>({thread, int(blockDim.x)}, length, words, traversals.words + first_word);
  if (factors && has_fill(pack)) clear(L, pack.stored * pitch);
  if (moves && factors) gather_values(mover, pack, block, work, moved_L);
  if (moves && !factors) copy<T>(mover, pack.length, moved_L, storage + block.storage_start);
  keep_diagonal<T>(mover, pack, traversal, moves && factors, moved_L);

  for (int column = blockIdx.y; factors || column < work.columns; column += gridDim.y) {
    bool solves = column < work.columns;
    if (moves && solves) copy<T>(mover, pack.size, moved_x, column_of(work.b, work, block, column));
    __syncthreads();
    if (work.operation != UPPER_HALF) ascend(tree, worker, own, work, factors, solves);
    if (moves && factors) store_factor(mover, pack, block, storage, moved_L);
    factors = false;
    if (!solves) break;
    finish_solve(tree, worker, pack.size, work.operation);
    Evidence sums;
    auto b = column_of(work.b, work, block, column);
    auto out = column_of(work.x, work, block, column);
#pragma unroll 1
    for (int j = mover.index; moves && j < pack.size; j += mover.count) {
      if (work.rcond) sums.add_row(moved_L[pack.stored + j], moved_x[j], b[j]);
      out[j] = moved_x[j];
    }
    if (!work.rcond) continue;
    sums = add_movers(mover, sums);
    if (moves && !mover.index) judge_block(work, block.world, block.rows[0], sums);
  }
}

// For a larger block, which has a thread block to itself and works in place in `storage` and x.
template <class T>
__global__ void __launch_bounds__(TREE_THREADS, 1)
run_large_trees(Groups groups, Traversals traversals, Packs packs, T* storage, Work<T> work) {
  Pack pack = find_pack(groups, packs, work.worlds);
  Block block = find_block(groups, pack, 0);
  if (!is_live(pack, 0, block, work)) return;
  Mover mover{int(threadIdx.x), int(blockDim.x)};
  Worker worker{0, mover.index, mover.count, true};
  const int* words = traversals.words + traversals.start[pack.group];
  Traversal traversal = read_traversal(words, pack, traversals.height[pack.group]);
  T* L = storage + block.storage_start;

  bool factors = work.values;
  if (factors) {
    if (has_fill(pack)) clear(L, pack.stored);
    gather_values(mover, pack, block, work, L);
    keep_diagonal<T>(mover, pack, traversal, true, L);
  }
  for (int column = blockIdx.y; factors || column < work.columns; column += gridDim.y) {
    bool solves = column < work.columns;
    Tree<T, Scattered<T>> tree{traversal, {L, 1}, {L, 1}, column_of(work.x, work, block, column)};
    Evidence sums;  // x replaces b, so the energy is taken half way, as yᵀ D⁻¹ y
    auto b = column_of(work.b, work, block, column);
    for (int j = mover.index; solves && j < pack.size; j += mover.count)
      sums.add_row(0, 0, tree.x[j] = b[j]);
    __syncthreads();
    if (work.operation != UPPER_HALF) ascend(tree, worker, block, work, factors, solves);
    factors = false;
    if (!solves) break;
    for (int j = mover.index; j < pack.size; j += mover.count)
      sums.energy += double(tree.x[j]) * tree.x[j] * L[traversal.columns[j].top];
    __syncthreads();
    finish_solve(tree, worker, pack.size, work.operation);
    if (!work.rcond) continue;
    for (int j = mover.index; j < pack.size; j += mover.count)
      sums.add_row(L[pack.stored + j], tree.x[j], 0);
    sums = add_movers(mover, sums);
    if (!mover.index) judge_block(work, block.world, block.rows[0], sums);
  }
}

// A thread owns a row: first its diagonal and pivot, and then the weight of its column.
template <class T>
__global__ void __launch_bounds__(TREE_THREADS, 1)
profile_trees(Groups groups, Traversals traversals, Packs packs, const T* storage, int worlds,
              int n, Profile<T> out) {
  Pack pack = find_pack(groups, packs, worlds);
  const int* words = traversals.words + traversals.start[pack.group];
  Traversal traversal = read_traversal(words, pack, traversals.height[pack.group]);
  for_each_row(groups, pack, [&](const Block& block, int j) {
    const T* L = storage + block.storage_start;
    BlockProfile<T> own = profile_of(out, block, n);
    Column column = traversal.columns[j];
    T total = own.pivots[j] = 1 / L[column.top];
    for (int u = 0; u < column.updates; u++) {
      Update update = traversal.updates[column.first_update + u];
      total = fma(L[update.first] * L[update.pivot], L[update.first], total);
    }
    own.diagonal[j] = total;
  });
  __syncthreads();
  for_each_row(groups, pack, [&](const Block& block, int j) {
    const T* L = storage + block.storage_start;
    BlockProfile<T> own = profile_of(out, block, n);
    Column column = traversal.columns[j];
    T total = own.pivots[j] / own.diagonal[j];
    for (int e = column.top + 1; e < column.top + column.count; e++)
      total = fma(L[e] * L[column.top], L[e] / own.diagonal[traversal.entry_row[e]], total);
    own.weights[j] = total;
  });
}
