// Substitutions with a supernodal factor, by stages, and its profile.
//
// They work in place on `solutions`: (worlds, columns, unknowns), in the factor's numbering.
#include "supernodal_substitute.cuh"

// Shared memory would admit four blocks to a multiprocessor of an H100, but they would spill.
constexpr int SOLVE_BLOCKS = 3;

// Where entry `index` of the solutions is in b and x.
template <class T>
__device__ __forceinline__ long long caller_index(const Layout& layout, const Work<T>& work,
                                                  long long index) {
  long long system = index / layout.unknowns;
  int row = layout.caller_row[index % layout.unknowns];
  return vector_index(work, system / work.columns, row, system % work.columns);
}

// A thread owns one of the `count` entries of the solutions.
template <class T>
__global__ void gather_vectors(Layout layout, T* solutions, long long count, Work<T> work) {
  long long index = grid_thread();
  if (index < count) solutions[index] = work.b[caller_index(layout, work, index)];
}

// A thread owns one entry of x.
template <class T>
__global__ void scatter_vectors(Layout layout, const T* solutions, long long count, Work<T> work) {
  long long index = grid_thread();
  if (index < count) work.x[caller_index(layout, work, index)] = solutions[index];
}

// A block does one task for one right-hand side of one world, and owns the solution in the
// columns of its jobs' panels. Blocks that read the same panels are adjacent, to share the cache.
// A panel of this stage is substituted as soon as it has this last part of its updates.
template <class T, bool FORWARD>
__device__ __forceinline__ void solve_task(const Layout& layout, const Jobs& jobs, Stage stage,
                                           const T* storage, T* solutions, int columns) {
  __shared__ SolveSpace<T> space;
  int column = blockIdx.x % columns, world = blockIdx.x / columns / stage.tasks;
  int task = stage.first + blockIdx.x / columns % stage.tasks;
  Factor<const T> factor = open_factor(layout, storage, world);
  T* x = solutions + ((long long)world * columns + column) * layout.unknowns;
  int first = jobs.task_start[task], count = jobs.task_start[task + 1] - first;
  for (int turn = 0; turn < count; turn++) {
    int job = first + (FORWARD ? turn : count - 1 - turn), p = jobs.owner[job];
    Panel<const T> panel = open_panel(layout, factor, p);
    bool substitutes = layout.stage[p] == stage.number;
    if (turn > 0) __syncthreads();
    if (substitutes) share_square(panel, space);
    if (FORWARD) {
      sum_slices(layout, factor, jobs, job, panel, x, space);
    } else {
      sum_rows(jobs, job, panel, x, space);
    }
    __syncthreads();
    if (threadIdx.x < WARP) apply_sums<FORWARD>(factor, panel, substitutes, x, space);
  }
}

template <class T>
__global__ void __launch_bounds__(PANEL_THREADS, SOLVE_BLOCKS)
solve_forward(Layout layout, Jobs jobs, Stage stage, const T* storage, T* solutions, int columns) {
  solve_task<T, true>(layout, jobs, stage, storage, solutions, columns);
}

template <class T>
__global__ void __launch_bounds__(PANEL_THREADS, SOLVE_BLOCKS)
solve_backward(Layout layout, Jobs jobs, Stage stage, const T* storage, T* solutions, int columns) {
  solve_task<T, false>(layout, jobs, stage, storage, solutions, columns);
}

// The sum of a column's squared entries under the diagonal, each over the matrix's diagonal in its
// row. A crew computes it, and all its members get it.
template <class T>
__device__ __forceinline__ T weigh_column(Factor<const T> factor, const Panel<const T>& panel,
                                          int column) {
  T weight = 0;
  for (int row = column + 1 + member(); row < panel.height; row += SIDE) {
    T entry = row < panel.width ? panel.in_square(row, column) : panel.at(row, column);
    weight += entry / factor.diagonal(panel.rows[row]) * entry;
  }
  for (int flip = SIDE / 2; flip > 0; flip /= 2)
    weight += __shfl_xor_sync(crew_lanes(), weight, flip);
  return weight;
}

// A block has one panel of one world, and a crew owns the figures of every SIDE-th column.
template <class T>
__global__ void __launch_bounds__(PANEL_THREADS)
profile_panels(Layout layout, int panels, const T* storage, int n, Profile<T> out) {
  int world = blockIdx.x / panels;
  Factor<const T> factor = open_factor(layout, storage, world);
  Panel<const T> panel = open_panel(layout, factor, blockIdx.x % panels);
  for (int column = crew(); column < panel.width; column += SIDE) {
    T weight = weigh_column(factor, panel, column);
    if (member() > 0) continue;
    T root = 1 / factor.reciprocal(panel.first + column);
    T diagonal = factor.diagonal(panel.first + column);
    long long at = (long long)world * n + layout.caller_row[panel.first + column];
    out.diagonal[at] = diagonal;
    out.pivots[at] = root * root;
    out.weights[at] = weight + root * root / diagonal;
  }
}
