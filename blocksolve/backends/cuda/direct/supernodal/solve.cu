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

// A thread owns one entry of the solutions.
template <class T>
__global__ void gather_vectors(Layout layout, T* solutions, Columns columns, Work<T> work) {
  long long index = caller_index(layout, columns, work);
  if (index >= 0) solutions[grid_thread()] = work.b[index];
}

// A thread owns one entry of x.
template <class T>
__global__ void scatter_vectors(Layout layout, const T* solutions, Columns columns, Work<T> work) {
  long long index = caller_index(layout, columns, work);
  if (index >= 0) work.x[index] = solutions[grid_thread()];
}

// Runs of unknowns, none of which spans two blocks. See `Chunks`.
struct Chunks {
  const int* start;
  const int* block_start;
  int total;
  int blocks;
};

// Before x replaces b. A warp owns the `evidence` of one chunk: (worlds, width, chunks, 4).
template <class T>
__global__ void weigh_chunks(Layout layout, Chunks chunks, const T* storage, const T* solutions,
                             double* evidence, Columns columns, Work<T> work) {
  long long warp = grid_thread() / WARP, system = warp / chunks.total;
  int chunk = warp % chunks.total, first = chunks.start[chunk];
  long long world = system / columns.width;
  if (world >= work.worlds || !is_chosen(work, world, layout.caller_row[first])) return;
  Factor<const T> factor = open_factor(layout, storage, world);
  Evidence sums;
  for (int j = first + threadIdx.x % WARP; j < chunks.start[chunk + 1]; j += WARP) {
    int column = columns.first + system % columns.width;
    T given = work.b[vector_index(work, world, layout.caller_row[j], column)];
    sums.add_row(factor.diagonal(j), solutions[system * layout.unknowns + j], given);
  }
  sums.add_lanes(WARP);
  if (threadIdx.x % WARP == 0) reinterpret_cast<Evidence*>(evidence)[warp] = sums;
}

// A warp judges one block, for one right-hand side of one world, and reports by atomics.
template <class T>
__global__ void judge_blocks(Layout layout, Chunks chunks, const double* evidence, Columns columns,
                             Work<T> work) {
  long long warp = grid_thread() / WARP, system = warp / chunks.blocks;
  int block = warp % chunks.blocks, first = chunks.block_start[block];
  long long world = system / columns.width;
  const int& row = layout.caller_row[chunks.start[first]];
  if (world >= work.worlds || !is_chosen(work, world, row)) return;
  Evidence sums;
  for (int chunk = first + threadIdx.x % WARP; chunk < chunks.block_start[block + 1]; chunk += WARP)
    sums.add(reinterpret_cast<const Evidence*>(evidence)[system * chunks.total + chunk]);
  sums.add_lanes(WARP);
  if (threadIdx.x % WARP == 0) judge_block(work, world, row, sums);
}

// Between the substitutions of an indefinite factor. A thread owns one entry of the solutions.
template <class T>
__global__ void apply_signs(Layout layout, const T* storage, T* solutions, Work<T> work) {
  if (caller_index(layout, {0, work.columns}, work) < 0) return;
  int world = grid_thread() / layout.unknowns / work.columns;
  Factor<const T> factor = open_factor(layout, storage, world);
  if (factor.reciprocal(grid_thread() % layout.unknowns) < 0) solutions[grid_thread()] *= -1;
}

// What lets one launch do many stages. A thread block takes its system's next task by ticket, and
// waits until all those of earlier stages are done. They are running, so it cannot wait for ever.
struct Relay {
  const int* tasks;  // by ticket: the task, its stage, and how many come before that stage; or null
  int* counters;     // by system: the tickets taken, and the tasks done. They start at 0
};

// For the whole thread block, which then sees all that those tasks wrote.
__device__ __forceinline__ void wait_for(int* done, int count) {
  if (threadIdx.x == 0) {
    while (atomicAdd(done, 0) < count) {}
    __threadfence();
  }
  __syncthreads();
}

// A thread block does one task for one right-hand side of one world, and owns the solution in the
// columns of its jobs' panels. Those that read the same panels are adjacent, to share the cache.
// A panel of this stage is substituted as soon as it has this last part of its updates.
template <class T, bool FORWARD>
__device__ __forceinline__ void solve_task(const Layout& layout, const Jobs& jobs, Stage stage,
                                           const Relay& relay, const T* storage, T* solutions,
                                           const Work<T>& work) {
  __shared__ SolveSpace<T> space;
  __shared__ int ticket;
  int columns = work.columns, line = blockIdx.x / columns, before = 0;
  int world = relay.tasks ? line % work.worlds : line / stage.tasks;
  long long system = (long long)world * columns + blockIdx.x % columns;
  int task = stage.first + line % stage.tasks;
  if (skips_world(work, world)) return;
  if (relay.tasks) {
    if (threadIdx.x == 0) ticket = atomicAdd(relay.counters + 2 * system, 1);
    __syncthreads();
    const int* fields = relay.tasks + 3 * ticket;
    task = fields[0], stage.number = fields[1], before = fields[2];
  }
  auto wait = [&] {
    if (relay.tasks) wait_for(relay.counters + 2 * system + 1, before);
  };
  Factor<const T> factor = open_factor(layout, storage, world);
  T* x = solutions + system * layout.unknowns;
  int first = jobs.task_start[task], count = jobs.task_start[task + 1] - first;
  bool sparse = FORWARD && work.operation == LOWER_HALF;
  if (!has_panel(work, layout, world, jobs.owner[first])) count = 0;
  if (sparse || !count) wait();
  for (int turn = 0; turn < count; turn++) {
    int job = first + (FORWARD ? turn : count - 1 - turn), p = jobs.owner[job];
    Panel<const T> panel = open_panel(layout, factor, p);
    bool substitutes = layout.stage[p] == stage.number;
    if (turn > 0) __syncthreads();
    if (sparse && !is_reached(layout, jobs, job, panel, x)) continue;
    if (substitutes) share_square(panel, space);
    if (!sparse) wait();
    if (FORWARD) {
      sum_slices(layout, factor, jobs, job, panel, x, sparse, space);
    } else {
      sum_rows(jobs, job, panel, x, space);
    }
    __syncthreads();
    if (threadIdx.x < WARP) apply_sums<FORWARD>(factor, panel, substitutes, x, space);
  }
  if (!relay.tasks) return;
  __syncthreads();
  if (threadIdx.x == 0) __threadfence(), atomicAdd(relay.counters + 2 * system + 1, 1);
}

// Stages of L y = b, from the leaves up. `solve_task` gives the owners.
template <class T>
__global__ void __launch_bounds__(PANEL_THREADS, SOLVE_BLOCKS)
solve_forward(Layout layout, Jobs jobs, Stage stage, Relay relay, const T* storage, T* solutions,
              Work<T> work) {
  solve_task<T, true>(layout, jobs, stage, relay, storage, solutions, work);
}

// Stages of Lᵀ x = y, from the root down, with the same owners. An LU gives it the twin.
template <class T>
__global__ void __launch_bounds__(PANEL_THREADS, SOLVE_BLOCKS)
solve_backward(Layout layout, Jobs jobs, Stage stage, Relay relay, const T* storage, T* solutions,
               Work<T> work) {
  solve_task<T, false>(layout, jobs, stage, relay, storage, solutions, work);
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

// A thread block has one panel of one world, and a crew owns the figures of every SIDE-th column.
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
