// The check of symmetry, and the end of a step: each world's codes, and NaN where it failed.
#include "../runtime/team.cuh"
#include "work.cuh"

// Compressed rows, each ending with its diagonal.
struct Lower {
  const int* start;
  const int* columns;
  const int* slots;
  const int* mirrors;
};

__device__ __forceinline__ int row_of_entry(const Lower& lower, int n, int entry) {
  int low = 0, high = n;
  while (high - low > 1) {
    int middle = low + (high - low) / 2;
    (lower.start[middle] <= entry ? low : high) = middle;
  }
  return low;
}

template <class T>
__device__ __forceinline__ double row_scale(const Lower& lower, const T* values, int row) {
  return sqrt(fabs(double(values[lower.slots[lower.start[row + 1] - 1]])));
}

// A thread for each entry of each world. It writes nothing but reports, by atomics. Most pairs are
// equal, and never need their row.
template <class T>
__global__ void check_mirrors(Lower lower, const int* rows, int entries, Work<T> work) {
  long long position = grid_thread();
  if (position >= (long long)work.worlds * entries) return;
  int world = position / entries, entry = position % entries;
  if (work.where && !is_chosen(work, world, rows[lower.columns[entry]])) return;
  const T* values = work.values + (long long)world * work.slots;
  int slot = lower.slots[entry], mirror = lower.mirrors[entry];
  if (slot == mirror || values[slot] == values[mirror]) return;

  int i = row_of_entry(lower, work.n, entry), j = lower.columns[entry];
  double tolerance = MIRROR_EPSILONS * double(Limits<T>::epsilon);
  double allowed = allowed_gap<T>(row_scale(lower, values, i), row_scale(lower, values, j));
  double a = values[slot], b = values[mirror], gap = fabs(a - b);
  if (gap <= allowed || gap <= tolerance * fmin(fabs(a), fabs(b))) return;
  int later = work.rank[rows[i]] > work.rank[rows[j]] ? rows[i] : rows[j];
  report_failure(work, world, later, isfinite(gap + allowed) ? ASYMMETRY : BAD_ENTRY);
}

// What a world's blocks amount to.
struct Tally {
  int lowest;
  int floored;
  int failure;
};

// Record the chosen blocks' news, and sum up the records. For a whole warp.
template <class T>
__device__ __forceinline__ Tally tally(int* records, const Work<T>& work, int world) {
  Team warp(WARP_BITS);
  long long first = (long long)world * work.blocks;
  int worst = 0, floored = 0, failure = 0, kept = work.values ? 0 : ~SOLVE_FINDINGS;
  for (long long block = first + warp.lane; block < first + work.blocks; block += WARP) {
    int *record = records + 2 * block, *news = work.news + 2 * block;
    int findings = work.findings[block] & ((1 << NEWS_SHIFT) - 1);
    if (!work.where || work.where[work.by_block ? block : world]) {
      findings = (findings & kept) | work.findings[block] >> NEWS_SHIFT;
      if (work.values) record[0] = news[0], record[1] = news[1];
    }
    work.findings[block] = findings, news[0] = news[1] = 0;
    failure = max(failure, int(CODES >> 4 * (32 - __clz(findings)) & 15));
    worst = max(worst, record[0]), floored += record[1];
  }
  worst = warp.highest(worst);
  return {worst ? work.n - worst : NO_FAILURE, warp.sum(floored), warp.highest(failure)};
}

// Call visit(world) in the whole warp, for the world of each lane that `asks`.
template <class Visit>
__device__ __forceinline__ void for_each_asking(bool asks, Visit visit) {
  for (unsigned lanes = __ballot_sync(ALL_LANES, asks); lanes; lanes &= lanes - 1)
    visit(int(grid_thread() - threadIdx.x % WARP) + __ffs(lanes) - 1);
}

// A thread owns a world's codes. Its warp helps with the few that have blocks to tally, or a
// solution to fill.
template <class T>
__global__ void settle(const int* perm, int* status, int* records, int* floored, int* failure,
                       Work<T> work) {
  long long world = grid_thread();
  bool live = world < work.worlds;
  int code = live && (records || !work.values) ? status[world] : 0;
  if (work.values || work.rcond) {
    int lowest = live ? work.lowest[world] : NO_FAILURE;
    bool eventful = live && records && (floored[world] || failure[world] || lowest != NO_FAILURE);
    for_each_asking(eventful, [&](int asking) {
      Tally found = tally(records, work, asking);
      if (asking != world) return;
      lowest = found.lowest, floored[world] = found.floored, failure[world] = found.failure;
    });
    code = lowest == NO_FAILURE ? 0 : (perm ? perm[lowest] : lowest) + 1;
    if (live) status[world] = code, work.lowest[world] = NO_FAILURE;
  }
  long long length = (long long)work.n * work.columns;
  for_each_asking(code, [&](int failed) {
    if (skips_world(work, failed)) return;
    for (long long i = threadIdx.x % WARP; i < length; i += WARP) {
      if (!work.by_block || is_chosen(work, failed, i / work.columns))
        work.x[failed * length + i] = Limits<T>::nan();
    }
  });
}
