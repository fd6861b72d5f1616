// The elimination and the substitutions of a tree: every level, with a barrier after each.
//
// A column holds the reciprocal of its pivot, and then its entries of L D. Each entry, and each row
// of x, is one task, which gathers the updates of lower levels in the order of the tables.
#pragma once
#include "levels.cuh"

constexpr int TREE_THREADS = 512;  // at most, as in tree.py

// What one lane works on.
template <class T, class Vector>
struct Tree {
  Traversal traversal;
  Strided<T> L;
  Strided<T> twin;  // the other half of an LU, or else L
  Vector x;
};

// A share of Σₖ L[j, k] · operand(k), over the columns k that update column j.
template <int BATCH, class T, class Operand>
__device__ __forceinline__ T sum_updates(const Traversal& traversal, Strided<T> L,
                                         const Column& column, Share share, Operand operand) {
  return sum_terms<T, BATCH>(share, column.updates, [&](int u, T total) {
    Update update = traversal.updates[column.first_update + u];
    return fma(L[update.first] * L[update.pivot], operand(update), total);
  });
}

template <class T, class Vector>
__device__ __forceinline__ T sum_task(const Tree<T, Vector>& tree, Task task, bool is_entry,
                                      Share share) {
  Column column = tree.traversal.columns[task.column];
  if (!is_entry) {
    auto known = [&](const Update& update) { return tree.x[update.source]; };
    return sum_updates<TERMS_IN_FLIGHT>(tree.traversal, tree.L, column, share, known);
  }
  if (task.offset >= 0) {  // the same rows, as is always so in a kinematic tree
    auto alike = [&](const Update& update) { return tree.L[update.first + task.offset]; };
    return sum_updates<TERMS_IN_FLIGHT>(tree.traversal, tree.twin, column, share, alike);
  }
  return sum_updates<1>(tree.traversal, tree.twin, column, share, [&](const Update& update) {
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
      return fma(tree.twin[entry], tree.x[traversal.entry_row[entry]], total);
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

// Add up the evidence of each block's movers, for the first of them. For the whole thread block.
__device__ __forceinline__ Evidence add_movers(Mover mover, Evidence sums) {
  __shared__ double parts[TREE_THREADS / WARP][4];
  sums.add_lanes(min(mover.count, WARP));
  double(*own)[4] = parts + threadIdx.x / WARP;
  if (threadIdx.x % WARP == 0)
    own[0][0] = sums.norm, own[0][1] = sums.energy, own[0][2] = sums.solved, own[0][3] = sums.given;
  __syncthreads();
#pragma unroll 1
  for (int w = 1; !mover.index && w < mover.count / WARP; w++)
    sums.add({own[w][0], own[w][1], own[w][2], own[w][3]});
  return sums;
}
