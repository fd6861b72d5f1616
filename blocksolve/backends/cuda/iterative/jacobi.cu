// Inverses of diagonal blocks of any sizes, and products with them.
#include "invert.cuh"

// Block k has the rows first[k] : first[k + 1], and the values start[k] : start[k + 1].
struct Diagonal {
  const int* first;
  const int* start;
  const int* source;  // where it is among the values that are inverted
  int blocks;
  int n;
  int stored;  // the values of one world
};

// A team owns a block's inverse and its rows of `pivots`, and works on them where they are.
template <class T>
__global__ void invert_blocks(Diagonal tables, const T* blocks, T* inverse, int* pivots,
                              int* lowest, int slots, int worlds, int lane_bits) {
  Team team(lane_bits);
  Place job = find_place(grid_thread() >> lane_bits, tables.blocks, 1);
  if (job.world >= worlds) return;
  int first = tables.first[job.row], size = tables.first[job.row + 1] - first;
  const T* block = blocks + job.world * slots + tables.source[job.row];
  T* inverted = inverse + job.world * tables.stored + tables.start[job.row];
  int failed = invert(team, block, inverted, size, pivots + job.world * tables.n + first);
  if (failed >= 0 && team.lane == 0) atomicMin(lowest + job.world, first + failed);
}

// Blocks of one size, which are the rule, need no search.
__device__ __forceinline__ int block_of_row(const Diagonal& tables, int row) {
  int guess = min(row / tables.first[1], tables.blocks - 1);
  if (tables.first[guess] <= row && row < tables.first[guess + 1]) return guess;
  int low = 0, high = tables.blocks;
  while (high - low > 1) {
    int middle = low + (high - low) / 2;
    (tables.first[middle] <= row ? low : high) = middle;
  }
  return low;
}

// A thread for each entry of y, so a warp reads one stretch of the blocks.
template <class T>
__global__ void multiply_blocks(Diagonal tables, const T* blocks, Matvec<T> matvec,
                                bool transpose) {
  if (all_gates_shut(matvec)) return;
  long long outputs = (long long)matvec.worlds * tables.n * matvec.columns, stride = matvec.columns;
  for (long long position = grid_thread(); position < outputs; position += grid_threads()) {
    Place at = find_place(position, tables.n, matvec.columns);
    if (gate_of(matvec, at.world, at.column) == 0) continue;
    int k = block_of_row(tables, at.row), r = at.row - tables.first[k];
    int size = tables.first[k + 1] - tables.first[k];
    int down = transpose ? 1 : size, across = transpose ? size : 1;
    const T* row = blocks + at.world * tables.stored + tables.start[k] + r * down;
    const T* x = matvec.x + position - r * stride;
    T total = 0;
    for (int j = 0; j < size; j++) total = fma(row[j * across], x[j * stride], total);
    matvec.y[position] = total;
  }
}
