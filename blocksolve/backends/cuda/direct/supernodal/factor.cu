// Supernodal Cholesky, L S Lᵀ and LU by stages. See tables.py for the stages and their order.
#include "finish.cuh"
#include "update.cuh"

// With two thread blocks on a multiprocessor, one computes while the other is at a barrier. One
// that finishes both halves of an LU needs the registers of two.
constexpr int RESIDENT_BLOCKS = 2;

// The matrix's entries in tile t are `start[t] : start[t + 1]`.
struct TileEntries {
  const int* start;
  const int* slot;
  const unsigned short* place;  // the row within the tile, plus TILE_ROWS times the column
};

// A thread block owns one tile of one world. It clears the tile and fills in the matrix's entries.
// A diagonal entry that is not stored counts as zero.
template <class T>
__global__ void __launch_bounds__(PANEL_THREADS)
gather_entries(Layout layout, TileEntries entries, int tiles, T* storage, Work<T> work) {
  int world = blockIdx.x / tiles, tile = blockIdx.x % tiles, top = layout.tile_top[tile];
  if (!has_panel(work, layout, world, layout.tile_panel[tile])) return;
  Factor<T> factor = open_factor(layout, storage, world);
  Panel<T> panel = open_panel(layout, factor, layout.tile_panel[tile]);
  int row = top + threadIdx.x % TILE_ROWS, rank = threadIdx.x;
  if (row < panel.height)
    for (int column = rank / TILE_ROWS; column < panel.width; column += PANEL_THREADS / TILE_ROWS)
      panel.at(row, column) = 0;
  __syncthreads();
  const T* values = work.values + (long long)world * work.slots;
  for (long long e = (long long)entries.start[tile] + rank; e < entries.start[tile + 1];
       e += PANEL_THREADS) {
    int place = entries.place[e];
    panel.at(top + place % TILE_ROWS, place / TILE_ROWS) = values[entries.slot[e]];
  }
  __syncthreads();
  if (rank < TILE_ROWS && row < panel.width)
    factor.diagonal(panel.first + row) = panel.at(row, row);
}

// A thread block owns one small subtree of one world. It has a job for each of its tiles, in
// postorder, and finishes a panel after that panel's last tile.
template <class T, bool PERTURBS, int HALVES>
__global__ void __launch_bounds__(PANEL_THREADS, RESIDENT_BLOCKS / HALVES)
factor_subtrees(Layout layout, Jobs jobs, Stage stage, T* storage, Work<T> work) {
  __shared__ UpdateSpace<T> update_space;
  __shared__ FinishSpace<T> finish_spaces[HALVES];
  int world = blockIdx.x / stage.tasks, task = stage.first + blockIdx.x % stage.tasks;
  if (!has_panel(work, layout, world, layout.tile_panel[jobs.owner[jobs.task_start[task]]])) return;
  Factor<T> factor = open_factor<HALVES>(layout, storage, world);
  for (int job = jobs.task_start[task]; job < jobs.task_start[task + 1]; job++) {
#pragma unroll 1
    for (int half = 0; half < HALVES; half++) {
      Factor<T> own = open_factor<HALVES>(layout, storage, world, half);
      update_tile<SUBTREE_COLUMNS, PERTURBS>(layout, own, jobs, job, work.rule, update_space);
    }
    int tile = jobs.owner[job];
    Panel<T> panel = open_panel(layout, factor, layout.tile_panel[tile]);
    if (layout.tile_top[tile] + TILE_ROWS < panel.height) continue;
    for (int top = 0; top == 0 || panel.width + top < panel.height; top += TILE_ROWS) {
      __syncthreads();
      finish_tile<SUBTREE_COLUMNS, PERTURBS>(factor, panel, top, work.rule, finish_spaces);
    }
  }
}

// A thread block owns one tile of one world, and subtracts from it all that the last stage
// contributes. The grid's second axis is the half.
template <class T, bool PERTURBS, int HALVES>
__global__ void __launch_bounds__(PANEL_THREADS, RESIDENT_BLOCKS)
update_tiles(Layout layout, Jobs jobs, Stage stage, T* storage, Work<T> work) {
  __shared__ UpdateSpace<T> space;
  int world = blockIdx.x / stage.tasks;
  int job = jobs.task_start[stage.first + blockIdx.x % stage.tasks];
  if (!has_panel(work, layout, world, layout.tile_panel[jobs.owner[job]])) return;
  Factor<T> factor = open_factor<HALVES>(layout, storage, world, blockIdx.y);
  update_tile<PANEL_COLUMNS, PERTURBS>(layout, factor, jobs, job, work.rule, space);
}

// A thread block owns TILE_ROWS of the rows under the square, in one of this stage's panels in one
// world.
template <class T, bool PERTURBS, int HALVES>
__global__ void __launch_bounds__(PANEL_THREADS, RESIDENT_BLOCKS / HALVES)
finish_tiles(Layout layout, const int* tiles, Stage stage, T* storage, Work<T> work) {
  __shared__ FinishSpace<T> spaces[HALVES];
  int world = blockIdx.x / stage.tasks, tile = tiles[stage.first + blockIdx.x % stage.tasks];
  if (!has_panel(work, layout, world, layout.tile_panel[tile])) return;
  Factor<T> factor = open_factor<HALVES>(layout, storage, world);
  Panel<T> panel = open_panel(layout, factor, layout.tile_panel[tile]);
  finish_tile<PANEL_COLUMNS, PERTURBS>(factor, panel, layout.tile_top[tile], work.rule, spaces);
}

// A thread owns one pivot of one world. It tests it, and replaces it by its root's reciprocal.
// Both halves of an LU report the same failures, which changes nothing, and they alter no pivot.
template <class T>
__global__ void invert_pivots(Layout layout, T* storage, Work<T> work) {
  long long world = grid_thread() / layout.unknowns;
  int column = grid_thread() % layout.unknowns;
  const int& row = layout.caller_row[column];
  if (world >= work.worlds || !is_chosen(work, world, row)) return;
  Factor<T> factor = open_factor(layout, storage, world);
  T pivot = perturb_pivot(work, world, row, factor.reciprocal(column), factor.diagonal(column));
  factor.reciprocal(column) = copysign(reciprocal_root(fabs(pivot)), pivot);
}
