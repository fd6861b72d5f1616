// Sparse LDLᵀ for trees and thin factors: every level in one launch, with a barrier after each.
//
// A column holds the reciprocal of its pivot, and then its entries of L D. Each entry, and each row
// of x, is one task, which gathers the updates of lower levels in the order of the tables. After
// the last column comes the matrix's diagonal, by which a solve is judged.
#include "levels.cuh"

constexpr int TREE_THREADS = 512;  // at most, as in tree.py
// Thread blocks on a multiprocessor. Two leave 64 registers a thread, which float64 would exceed.
template <class T>
constexpr int STAGED_AT_ONCE = sizeof(T) == 4 ? 2 : 1;

extern __shared__ __align__(16) unsigned char dynamic_shared[];

// What one lane works on.
template <class T, class Vector>
struct Tree {
  Traversal traversal;
  Strided<T> L;
  Vector x;
};

// A share of Σₖ L[j, k] · operand(k), over the columns k that update column j.
template <int BATCH, class T, class Vector, class Operand>
__device__ __forceinline__ T sum_updates(const Tree<T, Vector>& tree, const Column& column,
                                         Share share, Operand operand) {
  return sum_terms<T, BATCH>(share, column.updates, [&](int u, T total) {
    Update update = tree.traversal.updates[column.first_update + u];
    return fma(tree.L[update.first] * tree.L[update.pivot], operand(update), total);
  });
}

template <class T, class Vector>
__device__ __forceinline__ T sum_task(const Tree<T, Vector>& tree, Task task, bool is_entry,
                                      Share share) {
  Column column = tree.traversal.columns[task.column];
  if (!is_entry) {
    auto known = [&](const Update& update) { return tree.x[update.source]; };
    return sum_updates<TERMS_IN_FLIGHT>(tree, column, share, known);
  }
  if (task.offset >= 0) {  // the same rows, as is always so in a kinematic tree
    auto alike = [&](const Update& update) { return tree.L[update.first + task.offset]; };
    return sum_updates<TERMS_IN_FLIGHT>(tree, column, share, alike);
  }
  return sum_updates<1>(tree, column, share, [&](const Update& update) {
    int entry = find_entry(tree.traversal, update, column, -task.offset);
    return entry < 0 ? T(0) : tree.L[entry];
  });
}

// Multiply by 0 the rest of each of a level's columns that is marked by a negative reciprocal.
template <class T, class Vector>
__device__ __forceinline__ void drop_columns(const Tree<T, Vector>& tree, const Worker& worker,
                                             const Level& level) {
  int stop = worker.live ? level.first_entry : 0;
  for (int t = level.start + worker.index; t < stop; t += worker.count) {
    Column column = tree.traversal.columns[tree.traversal.tasks[t].column];
    if (!(tree.L[column.top] < 0)) continue;
    tree.L[column.top] *= -1;
#pragma unroll 1
    for (int e = column.top + 1; e < column.top + column.count; e++) tree.L[e] *= 0;
  }
  __syncthreads();
}

// From the leaves up: factor, substitute forward, or both at once. The sums are the same each way.
template <class T, class Vector>
__device__ __forceinline__ void ascend(const Tree<T, Vector>& tree, const Worker& worker,
                                       const Block& block, const Work<T>& work, bool factors,
                                       bool solves) {
  const Traversal& traversal = tree.traversal;
  for (int height = 0; height < traversal.height; height++) {
    Level level = traversal.levels[height];
    auto sum = [&](int t, Share share) {
      return sum_task(tree, traversal.tasks[t], t >= level.first_entry, share);
    };
    auto finish = [&](int t, T total) {
      Task task = traversal.tasks[t];
      if (t < level.first_entry) {
        tree.x[task.column] -= total;
        return;
      }
      T& entry = tree.L[traversal.columns[task.column].top + abs(task.offset)];
      T value = entry - total;
      if (task.offset == 0) {
        T pivot = perturb_pivot(work, block.world, block.rows[task.column], value, entry);
        value = 1 / (drops_column(value, work.rule) ? -pivot : pivot);
      }
      entry = value;
    };
    int bits = sharing_bits(worker, level.stop - level.start, level.most_updates);
    run_level<T>(worker, solves ? level.start : level.first_entry,
                 factors ? level.stop : level.first_entry, bits, sum, finish);
    if (factors && work.rule.floors) drop_columns(tree, worker, level);
  }
}

// From the root down: substitute backward.
template <class T, class Vector>
__device__ __forceinline__ void descend(const Tree<T, Vector>& tree, const Worker& worker) {
  const Traversal& traversal = tree.traversal;
  auto sum = [&](int t, Share share) {
    Column column = traversal.columns[traversal.tasks[t].column];
    return sum_terms<T, TERMS_IN_FLIGHT>(share, column.count - 1, [&](int below, T total) {
      int entry = column.top + 1 + below;
      return fma(tree.L[entry], tree.x[traversal.entry_row[entry]], total);
    });
  };
  auto finish = [&](int t, T total) {
    int j = traversal.tasks[t].column;
    tree.x[j] = (tree.x[j] - total) * tree.L[traversal.columns[j].top];
  };
  for (int height = traversal.height - 1; height >= 0; height--) {
    Level level = traversal.levels[height];
    int columns = level.first_entry - level.start;
    int bits = sharing_bits(worker, columns, level.stop - level.first_entry - columns);
    run_level<T>(worker, level.start, level.first_entry, bits, sum, finish);
  }
}

// End a half solve: x ← √D⁻¹ x.
template <class T, class Vector>
__device__ __forceinline__ void scale_by_roots(const Tree<T, Vector>& tree, const Worker& worker,
                                               int size) {
  for (int j = worker.index; worker.live && j < size; j += worker.count)
    tree.x[j] *= sqrt(tree.L[tree.traversal.columns[j].top]);
  __syncthreads();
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

// Add up the evidence of each block's movers, and judge the blocks. For the whole thread block.
template <class T>
__device__ __forceinline__ void judge_column(Mover mover, const Block& block, bool moves,
                                             Evidence sums, const Work<T>& work) {
  __shared__ double parts[TREE_THREADS / WARP][4];
  sums.add_lanes(min(mover.count, WARP));
  double(*own)[4] = parts + threadIdx.x / WARP;
  if (threadIdx.x % WARP == 0)
    own[0][0] = sums.norm, own[0][1] = sums.energy, own[0][2] = sums.solved, own[0][3] = sums.given;
  __syncthreads();
  if (!moves || mover.index) return;
#pragma unroll 1
  for (int w = 1; w < mover.count / WARP; w++)
    sums.add({own[w][0], own[w][1], own[w][2], own[w][3]});
  judge_block(work, block.world, block.rows[0], sums);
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
  Tree<T, Strided<T>> tree{traversal, {L + lane, pitch}, {x + lane, pitch}};

  copy<int>({thread, int(blockDim.x)}, length, words, traversals.words + first_word);
  if (factors && has_fill(pack)) clear(L, pack.stored * pitch);
  if (moves && factors) gather_values(mover, pack, block, work, moved_L);
  if (moves && !factors) copy<T>(mover, pack.length, moved_L, storage + block.storage_start);
  keep_diagonal<T>(mover, pack, traversal, moves && factors, moved_L);

  for (int column = blockIdx.y; factors || column < work.columns; column += gridDim.y) {
    bool solves = column < work.columns;
    if (moves && solves) copy<T>(mover, pack.size, moved_x, column_of(work.b, work, block, column));
    __syncthreads();
    ascend(tree, worker, own, work, factors, solves);
    if (moves && factors) store_factor(mover, pack, block, storage, moved_L);
    factors = false;
    if (!solves) break;
    if (work.operation == LOWER_HALF) scale_by_roots(tree, worker, pack.size);
    else descend(tree, worker);
    Evidence sums;
    auto b = column_of(work.b, work, block, column);
    auto out = column_of(work.x, work, block, column);
#pragma unroll 1
    for (int j = mover.index; moves && j < pack.size; j += mover.count) {
      if (work.rcond) sums.add_row(moved_L[pack.stored + j], moved_x[j], b[j]);
      out[j] = moved_x[j];
    }
    if (work.rcond) judge_column(mover, block, moves, sums, work);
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
    Tree<T, Scattered<T>> tree{traversal, {L, 1}, column_of(work.x, work, block, column)};
    Evidence sums;  // x replaces b, so the energy is taken half way, as yᵀ D⁻¹ y
    auto b = column_of(work.b, work, block, column);
    for (int j = mover.index; solves && j < pack.size; j += mover.count)
      sums.add_row(0, 0, tree.x[j] = b[j]);
    __syncthreads();
    ascend(tree, worker, block, work, factors, solves);
    factors = false;
    if (!solves) break;
    for (int j = mover.index; j < pack.size; j += mover.count)
      sums.energy += double(tree.x[j]) * tree.x[j] * L[traversal.columns[j].top];
    __syncthreads();
    if (work.operation == LOWER_HALF) scale_by_roots(tree, worker, pack.size);
    else descend(tree, worker);
    if (!work.rcond) continue;
    for (int j = mover.index; j < pack.size; j += mover.count)
      sums.add_row(L[pack.stored + j], tree.x[j], 0);
    judge_column(mover, block, true, sums, work);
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
