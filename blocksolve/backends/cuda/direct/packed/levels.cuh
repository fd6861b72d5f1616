// A tree's traversal, and how a thread block shares out one of its levels.
// See analysis/symbolic/levels.py.
#pragma once
#include "packs.cuh"

// Terms of a sum whose loads are issued together.
constexpr int TERMS_IN_FLIGHT = 4;

struct Traversals {
  const int* words;
  const int* start;   // by group
  const int* height;  // by group
};

struct __align__(16) Update {
  int source;  // the earlier column
  int pivot;   // its first entry
  int first;   // its entry in the updated column's own row
  int absent;  // rows of the updated column that it lacks
};

struct __align__(16) Column {
  int top, count, first_update, updates;
};

// Its tasks are one for each column's row of x, from `start`, and then one for each entry.
struct __align__(16) Level {
  int start, first_entry, stop, most_updates;
};

struct __align__(8) Task {
  int column;
  int offset;  // of the entry in its column; negated if some update lacks rows
};

struct Traversal {
  const Update* updates;
  const Column* columns;
  const Level* levels;
  const Task* tasks;
  const int* entry_row;
  int height;
};

__device__ __forceinline__ Traversal read_traversal(const int* words, const Pack& pack,
                                                    int height) {
  auto updates = reinterpret_cast<const Update*>(words);
  auto columns = reinterpret_cast<const Column*>(updates + (pack.stored - pack.size));
  auto levels = reinterpret_cast<const Level*>(columns + pack.size);
  auto tasks = reinterpret_cast<const Task*>(levels + height);
  auto entry_row = reinterpret_cast<const int*>(tasks + (pack.stored + pack.size));
  return {updates, columns, levels, tasks, entry_row, height};
}

// The entry of an update's source in the row of the updated column's entry `offset`, or -1.
// The source's rows are among the column's, so only `absent` + 1 places can hold it.
__device__ __forceinline__ int find_entry(const Traversal& traversal, const Update& update,
                                          const Column& column, int offset) {
  int row = traversal.entry_row[column.top + offset], last = column.count - update.absent - 1;
  int low = update.first + max(offset - update.absent, 0), high = update.first + min(offset, last);
  while (low < high) {
    int middle = low + (high - low) / 2;
    if (traversal.entry_row[middle] < row) low = middle + 1;
    else high = middle;
  }
  return traversal.entry_row[low] == row ? low : -1;
}

// Adjacent threads are the *lanes* of a worker: they do one task, each for its own block.
struct Worker {
  int lane_bits;  // the logarithm of the pack's width
  int index;
  int count;
  bool live;  // whether this lane has a block
};

// A worker's share of the terms of one sum: every `step`-th, from `first`.
struct Share {
  int first, step;
};

// Fold add(term, total) over a share of `count` terms. A term past the end repeats the batch's
// first and is dropped, so that no branch comes between the loads.
template <class T, int BATCH, class Add>
__device__ __forceinline__ T sum_terms(Share share, int count, Add add) {
  T total = 0;
  for (int first = share.first; first < count; first += BATCH * share.step) {
#pragma unroll
    for (int k = 0; k < BATCH; k++) {
      int term = first + k * share.step;
      T next = add(term < count ? term : first, total);
      if (term < count) total = next;
    }
  }
  return total;
}

// The logarithm of the workers that share a sum. They are in one warp, and would else be idle.
__device__ __forceinline__ int sharing_bits(const Worker& worker, int tasks, int terms) {
  int bits = 0;
  while ((1 << (bits + worker.lane_bits)) < WARP && tasks <= worker.count >> (bits + 1) &&
         (2 << bits) < terms)
    bits++;
  return bits;
}

// For each task from `start` to `stop`, 2^bits workers add up sum(task, share) in a fixed order,
// and the first of them calls finish(task, total). A barrier ends the level.
template <class T, class Sum, class Finish>
__device__ __forceinline__ void run_level(const Worker& worker, int start, int stop, int bits,
                                          Sum sum, Finish finish) {
  Share share{worker.index & ((1 << bits) - 1), 1 << bits};
  for (int round = start; round < stop; round += worker.count >> bits) {
    int task = round + (worker.index >> bits);
    bool busy = worker.live && task < stop;
    T total = busy ? sum(task, share) : 0;
    for (int bit = 0; bit < bits; bit++)
      total += __shfl_xor_sync(ALL_LANES, total, 1 << (bit + worker.lane_bits));
    if (busy && share.first == 0) finish(task, total);
  }
  __syncthreads();
}
