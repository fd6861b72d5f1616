// Inverses of diagonal blocks of any sizes, and products with them.
#include "invert.cuh"
#include "jacobi.cuh"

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

// A thread for each entry of y, so a warp reads one stretch of the blocks.
template <class T>
__global__ void multiply_blocks(Diagonal tables, const T* blocks, Matvec<T> matvec,
                                bool transpose) {
  if (all_gates_shut(matvec)) return;
  long long outputs = (long long)matvec.worlds * tables.n * matvec.columns;
  for (long long position = grid_thread(); position < outputs; position += grid_threads()) {
    Place at = find_place(position, tables.n, matvec.columns);
    if (gate_of(matvec, at.world, at.column) == 0) continue;
    matvec.y[position] = sum_block_row(tables, blocks, matvec, at, transpose);
  }
}
