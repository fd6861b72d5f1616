// Each world's islands: found, summed, factored and solved. See `Islander`.
// An island goes by its first block, the *root*.
#include "dense.cuh"
#include "terms.cuh"

extern __shared__ __align__(16) unsigned char dynamic_shared[];  // a packed `Triangle`

// The most threads for a world's union-find, and for an island.
constexpr int WORLD_THREADS = 256;
constexpr int ISLAND_THREADS = 128;
constexpr int RESIDENT_ISLANDS = 6;  // left to itself, ptxas aims for more of them, and spills
constexpr int ENTRY_LANES = 8;  // for one row of M, which has about that many entries

// What `choose_islands` leaves for `factor_islands`, and that kernel's workspace.
template <class T>
struct Graph {
  // (worlds, blocks), and from `leaves` on, only for roots.
  int* root;
  int* leaves;  // whether any contact leaves M's pattern
  int* is_chosen;
  int* size;    // 0 if there is nothing to do
  int* offset;  // of its slices, which lie in any order
  // (worlds, n), by dof.
  int* local;  // its place in its island
  int* stamp;
  // (worlds, n), in a slice for each island.
  int* dofs;
  int* columns;
  T* staged;    // likewise, with 2 · `group_rows` numbers for each dof
  int* island;  // (worlds, contacts): its root, or -1 if it touches nothing
  int group_rows;
};

// A thread block owns a world's row of `out`.
template <class T>
__global__ void __launch_bounds__(WORLD_THREADS)
    find_islands(Contacts<T> contacts, Bodies bodies, int blocks, int* roots, int* out) {
  long long world = blockIdx.x;
  World<T> own(contacts, world);
  int* root = roots + world * blocks;
  bool is_good = own.has_good_indices();
  if (is_good) join_blocks(own, bodies, blocks, root, nullptr);
  for (int i = threadIdx.x; i < contacts.n; i += blockDim.x)
    out[world * contacts.n + i] = is_good ? bodies.first_row[root[bodies.block_of_row[i]]] : -1;
}

// For a mask by block. A dof with a new first dof has changed both its island and the one it left.
template <class T>
__device__ __forceinline__ void choose_by_block(const Bodies& bodies, const int* root,
                                                const int* first, int* is_chosen,
                                                const Work<T>& work, int world) {
  for (int i = threadIdx.x; i < work.n; i += blockDim.x) {
    int own = root[bodies.block_of_row[i]], old = first[i];
    bool has_moved = old != bodies.first_row[own];
    if (has_moved || work.where[block_index(work, world, i)]) atomicOr(is_chosen + own, 1);
    if (has_moved && old >= 0) atomicOr(is_chosen + root[bodies.block_of_row[old]], 1);
  }
}

// A thread block owns a world of `graph` and of both masks.
template <class T>
__global__ void __launch_bounds__(WORLD_THREADS)
    choose_islands(Contacts<T> contacts, Bodies bodies, Graph<T> graph, IslandFactor<T> factor,
                   Work<T> work) {
  __shared__ int sliced;
  long long world = blockIdx.x, at = world * work.blocks;
  int *root = graph.root + at, *leaves = graph.leaves + at, *is_chosen = graph.is_chosen + at;
  int *size = graph.size + at, *first = factor.first + world * work.n;
  int* island = graph.island + world * (contacts.rows / contacts.cone);
  bool is_skipped = skips_world(work, world);
  for (int block = threadIdx.x; block < work.blocks; block += blockDim.x) {
    size[block] = leaves[block] = 0, is_chosen[block] = !work.by_block;
    factor.chosen[at + block] = !is_skipped, factor.fitting[at + block] = false;
  }
  if (is_skipped) return;
  World<T> own(contacts, world);
  if (!own.has_good_indices()) {
    if (threadIdx.x == 0) report_failure(work, world, 0, BAD_INDEX);
    for (int i = threadIdx.x; i < work.n; i += blockDim.x) first[i] = -1;
    return;
  }

  join_blocks(own, bodies, work.blocks, root, island);
  for (int contact = threadIdx.x; contact < own.count / contacts.cone; contact += blockDim.x) {
    if (island[contact] < 0) continue;
    island[contact] = root[island[contact]];
    if (!fits(own, bodies, contact)) atomicOr(leaves + island[contact], 1);
  }
  for (int i = threadIdx.x; i < work.n; i += blockDim.x)
    atomicAdd(size + root[bodies.block_of_row[i]], 1);
  if (work.by_block) choose_by_block(bodies, root, first, is_chosen, work, world);
  if (threadIdx.x == 0) sliced = 0;
  __syncthreads();

  for (int block = threadIdx.x; block < work.blocks; block += blockDim.x) {
    bool chosen = is_chosen[root[block]];
    factor.chosen[at + block] = chosen, factor.fitting[at + block] = chosen && !leaves[root[block]];
    if (!chosen) size[block] = 0;
    if (size[block]) graph.offset[at + block] = atomicAdd(&sliced, size[block]);
  }
}

// dofs ← the island's `size` dofs, rising. For a whole warp.
__device__ __forceinline__ void list_dofs(const Bodies& bodies, const int* roots, int root,
                                          int size, int n, int* dofs) {
  for (int dof = bodies.first_row[root] + threadIdx.x, found = 0; found < size; dof += WARP) {
    bool is_mine = dof < n && roots[bodies.block_of_row[dof]] == root;
    unsigned lanes = __ballot_sync(ALL_LANES, is_mine);
    if (is_mine) dofs[found + __popc(lanes & ((1u << threadIdx.x) - 1))] = dof;
    found += __popc(lanes);
  }
}

// A thread block for each block of each world. That of a chosen root owns its island's dofs and
// slots in `factor`, and the others leave. Shared memory has room for `packed_rows` rows.
template <class T>
__global__ void __launch_bounds__(ISLAND_THREADS, RESIDENT_ISLANDS)
    factor_islands(Contacts<T> contacts, Bodies bodies, Graph<T> graph, IslandFactor<T> factor,
                   int length, int packed_rows, Work<T> work) {
  __shared__ int count;
  int size = graph.size[blockIdx.x];
  if (!size) return;
  int world = blockIdx.x / work.blocks, root = blockIdx.x % work.blocks;
  long long at = (long long)world * work.n, slice = at + graph.offset[blockIdx.x];
  int *dofs = graph.dofs + slice, *local = graph.local + at, first = bodies.first_row[root];
  bool is_dense = graph.leaves[blockIdx.x], is_too_large = is_dense && size > factor.capacity;
  const int* roots = graph.root + (long long)world * work.blocks;
  if (threadIdx.x < WARP) list_dofs(bodies, roots, root, size, work.n, dofs);
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  for (int k = threadIdx.x; k < size; k += blockDim.x) {
    long long dof = at + dofs[k];
    factor.first[dof] = is_too_large ? -1 : first, factor.is_dense[dof] = is_dense;
    factor.following[dof] = k + 1 < size ? dofs[k + 1] : -1;
    graph.local[dof] = k, graph.stamp[dof] = -1;
  }
  if (is_too_large) {
    if (threadIdx.x == 0) report_failure(work, world, first, TOO_LARGE);
    return;
  }

  Island<T> island(factor, length, work.n, world, first);
  T* shared = reinterpret_cast<T*>(dynamic_shared);
  Triangle<T> H{island, dofs, size, size <= packed_rows ? shared : nullptr};
  for (int k = threadIdx.x / WARP; k < size && is_dense; k += blockDim.x / WARP) {
    for (int j = threadIdx.x % WARP; j <= k; j += WARP) H.row(k)[j] = 0;
  }
  __syncthreads();
  const Rows& lower = bodies.lower;
  const T* M = work.values + (long long)world * work.slots;
  T* sums = factor.sums + (long long)world * work.slots;
  for (int k = threadIdx.x / ENTRY_LANES; k < size; k += blockDim.x / ENTRY_LANES) {
    int e = lower.start[dofs[k]] + threadIdx.x % ENTRY_LANES;
    for (int stop = lower.start[dofs[k] + 1]; e < stop; e += ENTRY_LANES)
      (is_dense ? H.row(k)[local[lower.columns[e]]] : sums[lower.slots[e]]) = M[lower.slots[e]];
  }
  __syncthreads();

  T* J = graph.staged + slice * 2 * graph.group_rows;
  Group<T> group{&count, graph.columns + slice, graph.stamp + at, J,
                 J + (long long)size * graph.group_rows};
  auto add = [&](int row, int column, T term) {
    if (is_dense) H.row(local[row])[local[column]] += term;
    // Outside the pattern, a term is 0 times what is not finite, which the diagonal shows too.
    else if (int e = find_entry(bodies, row, column); e >= 0) sums[lower.slots[e]] += term;
  };
  const int* islands = graph.island + (long long)world * (contacts.rows / contacts.cone);
  if (add_terms(World<T>(contacts, world), islands, root, group, add))
    report_failure(work, world, first, ASYMMETRY);

  if (is_dense) return factor_triangle(H, work);
  for (int k = threadIdx.x; k < size; k += blockDim.x)
    island.diagonal[dofs[k]] = sums[lower.slots[lower.start[dofs[k] + 1] - 1]];
}

// A warp for each block of each world. That of a dense island's root owns its blocks in both
// masks, and its dofs in x and in `workspace`, which is (worlds, n). Any other block is its own.
template <class T>
__global__ void __launch_bounds__(ISLAND_THREADS)
    solve_islands(Bodies bodies, IslandFactor<T> factor, int length, T* workspace, Work<T> work) {
  long long position = grid_thread() / WARP;
  if (position >= (long long)work.worlds * work.blocks) return;
  int world = int(divide(position, work.blocks)), lane = threadIdx.x % WARP;
  long long at = (long long)world * work.n;
  int dof = bodies.first_row[position - (long long)world * work.blocks];
  int first = factor.first[at + dof];
  bool chosen = is_chosen(work, world, dof);
  if (first < 0 || !factor.is_dense[at + dof] || skips_world(work, world)) {
    if (lane == 0)
      factor.chosen[position] = chosen, factor.fitting[position] = chosen && first >= 0;
    return;
  }
  if (first != dof) return;

  Island<T> island(factor, length, work.n, world, first);
  for (int k = lane; k < island.size() && work.by_block; k += WARP)
    chosen |= is_chosen(work, world, island.dof(k));
  chosen = __any_sync(ALL_LANES, chosen);
  for (int k = lane; k < island.size(); k += WARP) {
    if (bodies.first_row[bodies.block_of_row[island.dof(k)]] != island.dof(k)) continue;
    long long block = block_index(work, world, island.dof(k));
    factor.chosen[block] = chosen, factor.fitting[block] = false;
  }
  for (int column = 0; column < work.columns && chosen; column++)
    solve_column(island, column, workspace + at, work);
}
