// The kernels that take packed triangles through their packs: gather, factor, store and solve.
#include "warps.cuh"

// The row i of an entry. The root may be approximate: it has a margin of 1 / (3 i + 3).
__device__ __forceinline__ int row_of(int entry) {
  float square = 2 * entry + 1;
  return square * rsqrtf(square) - 0.5f;
}

// How the values of a whole triangle lie, where that is simple enough to need no table.
struct Spacing {
  const int* first;  // by member: its first slot, or -1 if it needs the tables
  const int* pitch;  // by member: from each row to the next, or 0 if they are packed
};

// The columns of b are shared out over a team's warps, and over the grid's second axis.
template <class S, class T>
__device__ __forceinline__ void solve_columns(const T* L, const T* diagonal, int n,
                                              const Block& block, bool live, const Work<T>& work) {
  constexpr int HELD = (S::ROWS + S::LANES - 1) / S::LANES, SOLVERS = S::TEAM / S::LANES;
  int lane = threadIdx.x % S::LANES;
  int first = blockIdx.y * SOLVERS + threadIdx.x % S::TEAM / S::LANES;
  for (int column = first; column < work.columns; column += gridDim.y * SOLVERS) {
    auto b = column_of(work.b, work, block, column);
    auto out = column_of(work.x, work, block, column);
    T x[HELD];
#pragma unroll
    for (int s = 0; s < HELD; s++)
      x[s] = live && s * S::LANES + lane < n ? b[s * S::LANES + lane] : 0;
    solve<S::LANES, S::UNROLLED>(L, n, lane, work.operation, x);
    Evidence sums;
#pragma unroll
    for (int s = 0; s < HELD; s++) {
      int i = s * S::LANES + lane;
      if (!live || i >= n) continue;
      if (work.rcond) sums.add_row(diagonal[i], x[s], b[i]);
      out[i] = x[s];
    }
    if (!work.rcond) continue;
    sums.add_lanes(S::LANES);
    if (live && lane == 0) judge_block(work, block.world, block.rows[0], sums);
  }
}

// The tables are twice the size of float32 values, and a large block shares them with no other.
template <class T>
__device__ __forceinline__ void gather_triangle(Mover mover, const Pack& pack, const Block& block,
                                                const Spacing& spacing, const Work<T>& work, T* L) {
  int first = spacing.first[block.member], pitch = spacing.pitch[block.member];
  if (first < 0) return gather_values(mover, pack, block, work, L);
  const T* values = work.values + (long long)block.world * work.slots + first;
  move<T>(mover, pack.stored, L, [](int e) { return e; }, [&](int e) {
    int i = pitch ? row_of(e) : 0;
    return values[e - row_start(i) + i * pitch];
  });
}

// Call visit(mover, block, its place) for the live blocks that this thread helps to move.
template <class S, class T, class Visit>
__device__ __forceinline__ void for_each_moved(const Groups& groups, const Pack& pack,
                                               const Work<T>& work, Visit visit) {
  Mover mover{int(threadIdx.x % S::MOVERS), S::MOVERS};
  for (int place = threadIdx.x / S::MOVERS; place < S::TEAMS; place += DENSE_THREADS / S::MOVERS) {
    Block block = find_block(groups, pack, place);
    if (is_live(pack, place, block, work)) visit(mover, block, place);
  }
}

// Thread blocks on a multiprocessor: as many pairs as leave a thread registers for its tiles, two
// strips and 24 more. Left to itself, the compiler spills a few to fit in more.
template <class T, int TILES>
constexpr int REGISTERS = (TILES * (TILES + 1) / 2 + 2 * TILES) * sizeof(T) / 4 + 24;
template <class T, int TILES>
constexpr int DENSE_AT_ONCE = REGISTERS<T, TILES> < 64 ? 16 : 512 / REGISTERS<T, TILES> * 2;

// A pack has a block for each team, which owns its factor in `storage` and its rows of x. The
// triangles stay in shared memory from gather to solve. A team with no work keeps pace with the
// others, on zeros that go nowhere.
template <class T, int SIDE, int TILES>
__global__ void __launch_bounds__(DENSE_THREADS, DENSE_AT_ONCE<T, TILES>)
run_dense(Groups groups, Spacing spacing, Packs packs, T* storage, Work<T> work) {
  using S = Shape<T, SIDE, TILES>;
  __shared__ T triangles[S::TEAMS * S::PITCH], pivots[S::TEAMS][S::ROWS | 1];
  Pack pack = find_pack(groups, packs, work.worlds);
  int team = S::team(), busy = pack.live;
  if (work.where)
    busy = __syncthreads_count(is_live(pack, team, find_block(groups, pack, team), work)) / S::TEAM;
  if (!busy) return;

  if (busy < S::TEAMS || (work.values && has_fill(pack))) clear(triangles, S::TEAMS * S::PITCH);
  for_each_moved<S>(groups, pack, work, [&](Mover mover, const Block& block, int place) {
    T* moved = triangles + place * S::PITCH;
    if (work.values) gather_triangle(mover, pack, block, spacing, work, moved);
    else copy<T>(mover, pack.stored, moved, storage + block.storage_start);
  });
  __syncthreads();
  T* L = triangles + team * S::PITCH;
  if (work.values) {
    factor<T, SIDE, TILES>(L, pack.size, pivots[team], work.rule);
    pack = find_pack(groups, packs, work.worlds);  // again, which leaves its registers to the tiles
  }

  Block own = find_block(groups, pack, team);
  bool live = is_live(pack, team, own, work);
  if (work.values) {
#pragma unroll 1
    for (int j = threadIdx.x % S::TEAM; live && j < pack.size; j += S::TEAM)
      finish_column(L, pack.size, j, pivots[team], own, work);
    __syncthreads();
    for_each_moved<S>(groups, pack, work, [&](Mover mover, const Block& block, int place) {
      store_factor(mover, pack, block, storage, triangles + place * S::PITCH);
    });
  } else if (work.rcond) {  // to store the diagonal would cost more than to compute it
#pragma unroll 1
    for (int j = threadIdx.x % S::TEAM; live && j < pack.size; j += S::TEAM)
      pivots[team][j] = multiply_out_diagonal(L, j);
    __syncthreads();
  }
  solve_columns<S>(L, pivots[team], pack.size, own, live, work);
}

// For many blocks of N rows, none of which needs the tables. A warp owns one block's factor in
// `storage`, and its rows of x. If FLOORS, the rule may replace a pivot.
template <class T, int N, bool FLOORS>
__global__ void __launch_bounds__(WARP, 8)
run_dense_warps(Groups groups, Spacing spacing, Packs packs, T* storage, Work<T> work) {
  constexpr int STORED = row_start(N);
  __shared__ T L[STORED], pivots[N];
  Pack pack = find_pack(groups, packs, work.worlds);
  Block own = find_block(groups, pack, 0);
  if (!is_live(pack, 0, own, work)) return;
  if (work.values) {
    const T* values = work.values + (long long)own.world * work.slots + spacing.first[own.member];
    factor_in_warp<N, FLOORS>(values, spacing.pitch[own.member], L, pivots, work.rule);
#pragma unroll
    for (int first = 0; first < N; first += WARP)
      if (first + threadIdx.x < N) finish_column(L, N, first + threadIdx.x, pivots, own, work);
    __syncwarp();
    if (storage) store_run<STORED>(storage, own.storage_start, L);
  } else {
    copy<T>({int(threadIdx.x), WARP}, STORED, L, storage + own.storage_start);
    __syncwarp();
#pragma unroll 1
    for (int j = threadIdx.x; work.rcond && j < N; j += WARP)
      pivots[j] = multiply_out_diagonal(L, j);
  }
  solve_columns<WarpShape<N>>(L, pivots, N, own, true, work);
}

// A thread owns a row: first its diagonal and pivot, and then the weight of its column.
template <class T>
__global__ void profile_dense(Groups groups, Spacing spacing, Packs packs, const T* storage,
                              int worlds, int n, Profile<T> out) {
  Pack pack = find_pack(groups, packs, worlds);
  for_each_row(groups, pack, [&](const Block& block, int i) {
    const T* L = storage + block.storage_start;
    BlockProfile<T> own = profile_of(out, block, n);
    own.pivots[i] = 1 / L[row_start(i) + i];
    own.diagonal[i] = multiply_out_diagonal(L, i);
  });
  __syncthreads();
  for_each_row(groups, pack, [&](const Block& block, int j) {
    const T* L = storage + block.storage_start;
    BlockProfile<T> own = profile_of(out, block, n);
    T total = own.pivots[j] / own.diagonal[j], inverse = L[row_start(j) + j];
    for (int i = j + 1; i < pack.size; i++)
      total = fma(L[row_start(i) + j] * inverse, L[row_start(i) + j] / own.diagonal[i], total);
    own.weights[j] = total;
  });
}
