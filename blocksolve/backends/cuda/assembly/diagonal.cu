// The diagonal blocks of each world's own Jᵀ D J.
#include "../contacts/rows.cuh"

// Block k has the rows first[k] : first[k + 1], and a world's values start[k] : start[k + 1].
struct DiagonalBlocks {
  const int* first;
  const int* start;
  const int* block_of_row;
  int stored;  // the values of one world
};

// A row of a block: the columns low : high, of which the first is at `cells`.
template <class T>
struct Line {
  T* cells;
  int low;
  int high;

  __device__ __forceinline__ Line(const DiagonalBlocks& tables, T* blocks, int i) {
    int k = tables.block_of_row[i];
    low = tables.first[k];
    high = tables.first[k + 1];
    cells = blocks + tables.start[k] + (i - low) * (high - low);
  }
};

template <class T>
__device__ __forceinline__ bool reaches(const World<T>& own, int row, int low, int high) {
  if (own.all.is_dense) return true;
  for (int e = row * own.all.width, stop = e + own.all.width; e < stop; e++) {
    long long column = own.given_column(e);
    if (low <= column && column < high) return true;
  }
  return false;
}

// Adds `value` times a row of D J.
template <class T>
__device__ __forceinline__ void add_to_line(const World<T>& own, int row, T value, Line<T> line) {
  int cone = own.all.cone, top = row - row % cone, width = own.all.width;
  int first = own.all.is_dense ? line.low : 0, stop = own.all.is_dense ? line.high : width;
  for (int other = top; other < top + cone; other++) {
    T weight = own.d[(long long)row * cone + other - top];
    for (int e = other * width + first; e < other * width + stop; e++) {
      int j = own.free_column(e);
      if (line.low <= j && j < line.high) line.cells[j - line.low] += value * (weight * own.J[e]);
    }
  }
}

// A thread block is one warp, which owns the lines of `span` dofs of one world. It looks through
// the rows of J a warp's worth at a time, and takes those that reach its dofs in order. There a
// lane has one of the row's places.
template <class T>
__global__ void add_diagonal_blocks(DiagonalBlocks tables, Contacts<T> contacts, int span,
                                    int spans, T* out) {
  World<T> own(contacts, blockIdx.x / spans);
  T* blocks = out + own.world * tables.stored;
  int lane = threadIdx.x, low = blockIdx.x % spans * span, high = min(low + span, contacts.n);
  if (!own.has_good_indices()) {
    for (int i = low + lane; i < high; i += WARP) {
      Line<T> line(tables, blocks, i);
      for (int j = 0; j < line.high - line.low; j++) line.cells[j] = Limits<T>::nan();
    }
    return;
  }
  int first = contacts.is_dense ? low : 0, stop = contacts.is_dense ? high : contacts.width;
  for (int base = 0; base < own.count; base += WARP) {
    bool found = base + lane < own.count && reaches(own, base + lane, low, high);
    for (unsigned left = __ballot_sync(ALL_LANES, found); left; left &= left - 1) {
      int row = base + __ffs(left) - 1;
      for (int place = first + lane; place < stop; place += WARP) {
        int i = own.new_column(row, place);
        if (i < low || i >= high) continue;
        add_to_line(own, row, own.value(row, i), Line<T>(tables, blocks, i));
      }
      __syncwarp();
    }
  }
}
