// Substitutions with a supernodal factor, by stages, and its profile.
//
// They work in place on `solutions`: (worlds, columns, unknowns), in the factor's numbering.
#include "substitute.cuh"

// Shared memory would admit four blocks to a multiprocessor of an H100, but they would spill.
constexpr int SOLVE_BLOCKS = 3;

// The solutions hold `width` of the caller's columns, from `first` on.
struct Columns {
  int first;
  int width;
};

// Where this thread's entry of the solutions is in b and x, or -1 if it has none that is chosen.
template <class T>
__device__ __forceinline__ long long caller_index(const Layout& layout, Columns columns,
                                                  const Work<T>& work) {
  long long system = grid_thread() / layout.unknowns, world = system / columns.width;
  int row = layout.caller_row[grid_thread() % layout.unknowns];
  if (world >= work.worlds || !is_chosen(work, world, row)) return -1;
  return vector_index(work, world, row, columns.first + system % columns.width);
}

// This thread's row, and the place of its block's ‖b / s‖∞ in norms (worlds, width, blocks).
template <class T>
struct Entry {
  int world;
  int row;
  T scale;
  long long norm;
};

template <class T>
__device__ __forceinline__ Entry<T> find_entry(const Layout& layout, const T* storage,
                                               Columns columns, const Work<T>& work) {
  long long system = grid_thread() / layout.unknowns;
  int world = system / columns.width, column = grid_thread() % layout.unknowns;
  int row = layout.caller_row[column];
  T scale = sqrt(open_factor(layout, storage, world).diagonal(column));
  return {world, row, scale, system * work.blocks + work.block_of_row[row]};
}

// A thread owns one entry of the solutions. A warp within one block raises its norm only once.
template <class T>
__global__ void gather_vectors(Layout layout, const T* storage, T* solutions, T* norms,
                               Columns columns, Work<T> work) {
  long long index = caller_index(layout, columns, work), norm = -1;
  T given = 0;
  if (index >= 0) given = solutions[grid_thread()] = work.b[index];
  if (!work.rcond) return;
  if (index >= 0) {
    Entry<T> entry = find_entry(layout, storage, columns, work);
    given = fabs(given / entry.scale), norm = entry.norm;
  }
  bool alike = __all_sync(ALL_LANES, norm == __shfl_sync(ALL_LANES, norm, 0));
  if (alike) given = peak_of_lanes(given, WARP);
  if (norm >= 0 && !(alike && threadIdx.x % WARP)) raise_peak(norms + norm, given);
}

// A thread owns one entry of x.
template <class T>
__global__ void scatter_vectors(Layout layout, const T* storage, const T* solutions, const T* norms,
                                Columns columns, Work<T> work) {
  long long index = caller_index(layout, columns, work);
  if (index < 0) return;
  T solved = work.x[index] = solutions[grid_thread()];
  if (!work.rcond) return;
  Entry<T> entry = find_entry(layout, storage, columns, work);
  judge_entry(work, entry.world, entry.row, solved, entry.scale, norms[entry.norm]);
}

// Between the substitutions of an indefinite factor. A thread owns one entry of the solutions.
template <class T>
__global__ void apply_signs(Layout layout, const T* storage, T* solutions, Work<T> work) {
  if (caller_index(layout, {0, work.columns}, work) < 0) return;
  int world = grid_thread() / layout.unknowns / work.columns;
  Factor<const T> factor = open_factor(layout, storage, world);
  if (factor.reciprocal(grid_thread() % layout.unknowns) < 0) solutions[grid_thread()] *= -1;
}

// A block does one task for one right-hand side of one world, and owns the solution in the
// columns of its jobs' panels. Blocks that read the same panels are adjacent, to share the cache.
// A panel of this stage is substituted as soon as it has this last part of its updates.
template <class T, bool FORWARD>
__device__ __forceinline__ void solve_task(const Layout& layout, const Jobs& jobs, Stage stage,
                                           const T* storage, T* solutions, const Work<T>& work) {
  __shared__ SolveSpace<T> space;
  int columns = work.columns;
  int column = blockIdx.x % columns, world = blockIdx.x / columns / stage.tasks;
  int task = stage.first + blockIdx.x / columns % stage.tasks;
  Factor<const T> factor = open_factor(layout, storage, world);
  T* x = solutions + ((long long)world * columns + column) * layout.unknowns;
  int first = jobs.task_start[task], count = jobs.task_start[task + 1] - first;
  if (!has_panel(work, layout, world, jobs.owner[first])) return;
  for (int turn = 0; turn < count; turn++) {
    int job = first + (FORWARD ? turn : count - 1 - turn), p = jobs.owner[job];
    Panel<const T> panel = open_panel(layout, factor, p);
    bool substitutes = layout.stage[p] == stage.number;
    if (turn > 0) __syncthreads();
    if (FORWARD && work.operation == LOWER_HALF && !is_reached(layout, jobs, job, panel, x)) continue;
    if (substitutes) share_square(panel, space);
    if (FORWARD) {
      sum_slices(layout, factor, jobs, job, panel, x, work.operation == LOWER_HALF, space);
    } else {
      sum_rows(jobs, job, panel, x, space);
    }
    __syncthreads();
    if (threadIdx.x < WARP) apply_sums<FORWARD>(factor, panel, substitutes, x, space);
  }
}

template <class T>
__global__ void __launch_bounds__(PANEL_THREADS, SOLVE_BLOCKS)
solve_forward(Layout layout, Jobs jobs, Stage stage, const T* storage, T* solutions, Work<T> work) {
  solve_task<T, true>(layout, jobs, stage, storage, solutions, work);
}

template <class T>
__global__ void __launch_bounds__(PANEL_THREADS, SOLVE_BLOCKS)
solve_backward(Layout layout, Jobs jobs, Stage stage, const T* storage, T* solutions,
               Work<T> work) {
  solve_task<T, false>(layout, jobs, stage, storage, solutions, work);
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
    out.pivots[at] = root * fabs(root);
    out.weights[at] = weight + root * root / diagonal;
  }
}
