// The storage of a supernodal factor, and the tables that hand its work to thread blocks.
//
// A world holds the reciprocals of L's diagonal, then the matrix's diagonal, then its panels, each
// by columns. The top of a panel is a square. Its lower triangle gathers the matrix and the
// updates, and L's entries go to the strict upper triangle, transposed, so that many thread blocks
// can read the one while a single block writes the other.
//
// An indefinite matrix is L S Lᵀ, where S has the signs of the pivots, and so has L's diagonal.
// An LU is L S Mᵀ. Its two *halves*, L and M, are each stored as a symmetric factor is, and each is
// the other's *twin*. A symmetric factor has one half, which is its own twin.
#pragma once

#include "../work.cuh"

// The analysis cuts no panel wider than this.
constexpr int PANEL_COLUMNS = 96;
// As in tables.py, which gives the reasons.
constexpr int TILE_ROWS = 64;
constexpr int SIDE = 16;
constexpr int SLICE_COLUMNS = 6;
constexpr int SUBTREE_COLUMNS = 48;

// A thread block is a square of SIDE crews, each half a warp. The members of a crew take adjacent
// rows, and so adjacent addresses. A thread has one row, or one column, in each *group* of SIDE.
constexpr int PANEL_THREADS = SIDE * SIDE;
constexpr int ROW_GROUPS = TILE_ROWS / SIDE;
constexpr int COLUMN_GROUPS = PANEL_COLUMNS / SIDE;

__device__ __forceinline__ int member() { return threadIdx.x % SIDE; }
__device__ __forceinline__ int crew() { return threadIdx.x / SIDE; }
__device__ __forceinline__ unsigned crew_lanes() { return 0xFFFFu << (threadIdx.x & SIDE); }

struct Layout {
  const long long* panel_start;
  const int* first;
  const int* row_start;
  const int* height;
  const int* stage;
  const int* rows;
  const int* caller_row;
  const int* tile_panel;
  const int* tile_top;
  long long world_length;
  int unknowns;
};

// A task is what one thread block does: some jobs in turn. A job applies items to its owner.
struct Jobs {
  const int* task_start;
  const int* owner;
  const int* item_start;
  const int* items;
};

// One launch: `tasks` tasks from `first` on, for each world.
struct Stage {
  int number;
  int first;
  int tasks;
};

// A panel has fewer than 2³¹ entries: one of height h means that the factor has h² / 2.
template <class T>
struct Panel {
  T* values;
  const int* rows;
  int first;
  int width;
  int height;

  __device__ __forceinline__ T& at(int row, int column) const {
    return values[column * height + row];
  }
  // L's entry in the square, below the diagonal.
  __device__ __forceinline__ T& in_square(int row, int column) const { return at(column, row); }
  __device__ __forceinline__ Panel shifted(long long offset) const {
    return {values + offset, rows, first, width, height};
  }
};

// One half of a world's factor. T is const where it is only read.
template <class T>
struct Factor {
  T* values;
  int unknowns;
  long long twin;  // from an entry to the twin's

  __device__ __forceinline__ T& reciprocal(int column) const { return values[column]; }
  __device__ __forceinline__ T& diagonal(int column) const { return (values + unknowns)[column]; }
};

// Kernels that need no twin take the second half as a `storage` that starts there.
template <int HALVES = 1, class T>
__device__ __forceinline__ Factor<T> open_factor(const Layout& layout, T* storage, int world,
                                                 int half = 0) {
  long long apart = HALVES > 1 ? layout.world_length / 2 : 0;
  return {storage + world * layout.world_length + half * apart, layout.unknowns,
          half ? -apart : apart};
}

template <class T>
__device__ __forceinline__ Panel<T> open_panel(const Layout& layout, Factor<T> factor, int p) {
  int first = layout.first[p];
  return {factor.values + layout.panel_start[p], layout.rows + layout.row_start[p], first,
          layout.first[p + 1] - first, layout.height[p]};
}

// Whether the mask chooses the block that panel p is in. A subtree lies within one block.
template <class T>
__device__ __forceinline__ bool has_panel(const Work<T>& work, const Layout& layout, int world,
                                          int p) {
  return !work.where || is_chosen(work, world, layout.caller_row[layout.first[p]]);
}

// The first place in `rising[low : high]` that holds at least `value`, or else `high`.
__device__ __forceinline__ int first_at_least(const int* rising, int low, int high, int value) {
  while (low < high) {
    int middle = low + (high - low) / 2;
    if (rising[middle] < value) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}
