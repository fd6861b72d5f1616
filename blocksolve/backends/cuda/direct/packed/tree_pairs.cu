// LU of trees and thin factors, with no exchange of rows.
//
// It is L D⁻¹ Mᵀ. Both halves are stored as trees.cuh stores its one, and take their multiples from
// each other. proofs.cuh has what follows them.
#include "proofs.cuh"
#include "trees.cuh"

// The same pack, with the entries of one half as what it stores.
__device__ __forceinline__ Pack one_half(Pack pack) {
  pack.stored = (pack.length - 1) / 2 - pack.size;
  return pack;
}

// The tree whose own half is L, or if `swaps`, M.
template <class T, class Vector>
__device__ __forceinline__ Tree<T, Vector> open_half(const Traversal& traversal, const Pack& pack,
                                                     Strided<T> stored, bool swaps, Vector x) {
  int apart = one_half(pack).stored;
  return {traversal, {&stored[swaps ? apart : 0], stored.stride},
          {&stored[swaps ? 0 : apart], stored.stride}, x};
}

// The peak of column j of the whole matrix, with entry i times scale(i). With the halves swapped,
// it is that of row j. The diagonal is in one half, and a zero in the other.
template <class T, class Vector, class Scale>
__device__ __forceinline__ T column_peak(const Tree<T, Vector>& tree, int j, Scale scale) {
  Column column = tree.traversal.columns[j];
  T largest = fabs(tree.twin[column.top] * scale(j));
#pragma unroll 1
  for (int e = column.top; e < column.top + column.count; e++)
    largest = peak(largest, tree.L[e] * scale(tree.traversal.entry_row[e]));
#pragma unroll 1
  for (int u = column.first_update; u < column.first_update + column.updates; u++) {
    Update update = tree.traversal.updates[u];
    largest = peak(largest, tree.twin[update.first] * scale(update.source));
  }
  return largest;
}

// A worker owns some rows' scales, then those columns' scales, and then their entries.
template <class T>
__device__ __forceinline__ void equilibrate(const Traversal& traversal, const Pack& pack,
                                            Strided<T> stored, const Worker& worker,
                                            const Block& block, const Work<T>& work) {
  auto lower = open_half(traversal, pack, stored, false, stored);
  auto upper = open_half(traversal, pack, stored, true, stored);
  Proof<T> proof = proof_of(pack, stored);
  int stop = worker.live ? pack.size : 0;
  for (int j = worker.index; j < stop; j += worker.count)
    proof.R[j] = row_scale(column_peak(upper, j, [](int) { return T(1); }), block, work);
  __syncthreads();
  for (int j = worker.index; j < stop; j += worker.count)
    proof.C[j] = unit_scale(column_peak(lower, j, [&](int i) { return proof.R[i]; }));
  __syncthreads();
  for (int j = worker.index; j < stop; j += worker.count) {
    Column column = traversal.columns[j];
#pragma unroll 1
    for (int e = column.top; e < column.top + column.count; e++) {
      int i = traversal.entry_row[e];
      lower.L[e] = lower.L[e] * proof.R[i] * proof.C[j];
      upper.L[e] = upper.L[e] * proof.R[j] * proof.C[i];
    }
  }
  __syncthreads();
}

// From the leaves up. An entry has a task in each half, and L's puts a pivot in both.
template <class T>
__device__ __forceinline__ void eliminate(const Traversal& traversal, const Pack& pack,
                                          Strided<T> stored, const Worker& worker,
                                          const Block& block, const Work<T>& work) {
  for (int height = 0; height < traversal.height; height++) {
    Level level = traversal.levels[height];
    auto half = [&](int t) { return open_half(traversal, pack, stored, t % 2, stored); };
    auto sum = [&](int t, Share share) {
      return sum_task(half(t), traversal.tasks[level.first_entry + t / 2], true, share);
    };
    auto finish = [&](int t, T total) {
      Task task = traversal.tasks[level.first_entry + t / 2];
      int e = traversal.columns[task.column].top + abs(task.offset);
      if (task.offset) {
        half(t).L[e] -= total;
      } else if (t % 2 == 0) {
        T pivot = stored[e] - total;
        pivot = perturb_pivot(work, block.world, block.rows[task.column], pivot, pivot);
        stored[e] = half(t).twin[e] = 1 / pivot;
      }
    };
    int tasks = 2 * (level.stop - level.first_entry);
    run_level<T>(worker, 0, tasks, sharing_bits(worker, tasks, level.most_updates), sum, finish);
  }
}

// A block's growth, for the first of its movers. It is too large if a pivot is faint, and NaN if one
// failed. For the whole thread block.
template <class T, class Vector>
__device__ __forceinline__ double find_growth(const Tree<T, Vector>& tree, Mover mover, int rows) {
  Evidence sums;
  for (int j = mover.index; j < rows; j += mover.count) {
    Column column = tree.traversal.columns[j];
    T down = 0, across = 0;
#pragma unroll 1
    for (int e = column.top + 1; e < column.top + column.count; e++)
      down = fmax(down, fabs(tree.L[e])), across = fmax(across, fabs(tree.twin[e]));
    double product = fmax(double(down) * across, double(PROVEN_GROWTH * faint_pivot<T>()));
    sums.solved = peak(sums.solved, product * tree.L[column.top]);
  }
  return add_movers(mover, sums).solved;
}

// The block that a thread helps to move, and where that block's numbers are worked on.
template <class T>
struct Moved {
  Mover mover;
  Block block;
  bool live;
  Strided<T> stored;
};

// Solve for one column, which the movers put in `x` and the workers find in the tree.
template <class T, class Vector>
__device__ __forceinline__ void solve(const Tree<T, Vector>& tree, const Worker& worker,
                                      const Pack& pack, const Moved<T>& moved, Vector x, int column,
                                      const Work<T>& work) {
  Proof<T> proof = proof_of(pack, moved.stored);
  auto b = column_of(work.b, work, moved.block, column);
  auto out = column_of(work.x, work, moved.block, column);
  Mover mover = moved.mover;
  bool solves = moved.live && !(work.rcond && *proof.doubt);
  T given = 0;
#pragma unroll 1
  for (int j = mover.index; moved.live && j < pack.size; j += mover.count) {
    if (solves) given = peak(given, x[j] = b[j] * proof.before(work.operation)[j]);
    else out[j] = b[j];
  }
  __syncthreads();
  ascend(tree, worker, moved.block, work, false, true);
  descend(tree, worker);
  Evidence sums{0, 0, 0, given};  // its norm is NaN if x is not finite, and otherwise 0
#pragma unroll 1
  for (int j = mover.index; solves && j < pack.size; j += mover.count) {
    T scaled = x[j], solved = out[j] = scaled * proof.after(work.operation)[j];
    sums.add({solved - solved, 0, scaled, 0});
  }
  if (!work.rcond) return;
  sums = add_movers(mover, sums);
  if (solves && !mover.index)
    judge_solve(T(sums.given), T(sums.solved), sums.norm == 0, moved.block, work);
}

// Take a pack through the call, in shared memory if it is STAGED, as tree.cu does.
template <bool STAGED, class T>
__device__ __forceinline__ void run_pairs(const Groups& groups, const Traversals& traversals,
                                          Proofs proofs, const Packs& packs, T* storage,
                                          const Work<T>& work) {
  Pack pack = find_pack(groups, packs, work.worlds);
  int thread = threadIdx.x, width = STAGED ? pack.width : 1, lane_bits = __ffs(width) - 1;
  int lane = thread & (width - 1), workers = blockDim.x >> lane_bits, pitch = width | 1;
  int place = STAGED ? thread / workers : 0;
  Mover mover{thread - place * workers, workers};
  Block own = find_block(groups, pack, lane), block = find_block(groups, pack, place);
  Worker worker{lane_bits, thread >> lane_bits, workers, is_live(pack, lane, own, work)};
  bool moves = is_live(pack, place, block, work);
  if (work.where && !__syncthreads_or(moves)) return;

  const int* words = traversals.words + traversals.start[pack.group];
  T* L = storage + block.storage_start;
  if constexpr (STAGED) {
    int length = traversals.start[pack.group + 1] - traversals.start[pack.group];
    int* copied = reinterpret_cast<int*>(dynamic_shared);
    copy<int>({thread, int(blockDim.x)}, length, copied, words);
    words = copied, L = reinterpret_cast<T*>(copied + length);
  }
  Traversal traversal = read_traversal(words, one_half(pack), traversals.height[pack.group]);
  Strided<T> stored{L + lane, pitch};
  Moved<T> moved{mover, block, moves, {L + place, pitch}};

  if (work.values) {
    clear(L, pack.length * pitch);
    if (moves) gather_values(mover, pack, block, work, moved.stored);
    __syncthreads();
    equilibrate(traversal, pack, stored, worker, own, work);
    eliminate(traversal, pack, stored, worker, own, work);
    auto tree = open_half(traversal, pack, moved.stored, false, moved.stored);
    bool doubted = find_growth(tree, mover, moves ? pack.size : 0) > PROVEN_GROWTH;
    if (moves && !mover.index)
      record_doubt(doubted, proof_of(pack, moved.stored), proofs, block, work);
  } else if (STAGED && moves) {
    copy<T>(mover, pack.length, moved.stored, storage + block.storage_start);
  }
  __syncthreads();
  if (STAGED && moves && work.values) store_factor(mover, pack, block, storage, moved.stored);

  worker.live = worker.live && !(work.rcond && *proof_of(pack, stored).doubt);
  bool swaps = work.operation == TRANSPOSED;
  for (int column = blockIdx.y; column < work.columns; column += gridDim.y) {
    if constexpr (STAGED) {
      Strided<T> x{&stored[pack.length], pitch}, moved_x{&moved.stored[pack.length], pitch};
      auto tree = open_half(traversal, pack, stored, swaps, x);
      solve(tree, worker, pack, moved, moved_x, column, work);
    } else {
      auto x = column_of(work.x, work, block, column);
      solve(open_half(traversal, pack, stored, swaps, x), worker, pack, moved, x, column, work);
    }
  }
}

// Shared memory is laid out as for `run_staged_trees`. The thread block owns its pack's factors in
// `storage`, their doubts, and their rows of x.
template <class T>
__global__ void __launch_bounds__(TREE_THREADS, 1)
run_staged_pairs(Groups groups, Traversals traversals, Proofs proofs, Packs packs, T* storage,
                 Work<T> work) {
  run_pairs<true>(groups, traversals, proofs, packs, storage, work);
}

// For a larger block, which has a thread block to itself and works in place in `storage` and x.
template <class T>
__global__ void __launch_bounds__(TREE_THREADS, 1)
run_large_pairs(Groups groups, Traversals traversals, Proofs proofs, Packs packs, T* storage,
                Work<T> work) {
  run_pairs<false>(groups, traversals, proofs, packs, storage, work);
}

// A thread owns a row in each array of the profile.
template <class T>
__global__ void __launch_bounds__(TREE_THREADS, 1)
profile_pairs(Groups groups, Traversals traversals, Proofs proofs, Packs packs, const T* storage,
              int worlds, int n, Profile<T> out) {
  Pack pack = find_pack(groups, packs, worlds);
  const int* words = traversals.words + traversals.start[pack.group];
  Traversal traversal = read_traversal(words, one_half(pack), traversals.height[pack.group]);
  profile_scaled(groups, pack, storage, n, out, [&](int j) { return traversal.columns[j].top; });
}
