// The check of symmetry, and the end of a step: each world's status, and NaN where it failed.
#include "common.cuh"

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

// A thread for each entry of each world. Most pairs are equal, and never need their row.
template <class T>
__global__ void check_mirrors(Lower lower, const int* rows, int entries, Work<T> work) {
  long long position = grid_thread();
  if (position >= (long long)work.worlds * entries) return;
  int world = position / entries, entry = position % entries;
  const T* values = work.values + (long long)world * work.slots;
  int slot = lower.slots[entry], mirror = lower.mirrors[entry];
  if (slot == mirror || values[slot] == values[mirror]) return;

  int i = row_of_entry(lower, work.n, entry), j = lower.columns[entry];
  double tolerance = MIRROR_EPSILONS * double(Limits<T>::epsilon);
  double allowed = tolerance * row_scale(lower, values, i) * row_scale(lower, values, j);
  if (fabs(double(values[slot]) - double(values[mirror])) <= allowed) return;
  report_failure(work, world, work.rank[rows[i]] > work.rank[rows[j]] ? rows[i] : rows[j]);
}

// A thread owns a world's status. Its warp then fills the solutions of the failed ones together.
template <class T>
__global__ void settle(const int* perm, int* status, Work<T> work) {
  long long world = grid_thread();
  int code = 0;
  if (world < work.worlds) {
    if (work.values) {
      int lowest = work.lowest[world];
      status[world] = code = lowest == NO_FAILURE ? 0 : perm[lowest] + 1;
      work.lowest[world] = NO_FAILURE;
    } else {
      code = status[world];
    }
  }
  int lane = threadIdx.x % WARP;
  long long length = (long long)work.n * work.columns;
  for (unsigned failed = __ballot_sync(ALL_LANES, code); failed; failed &= failed - 1) {
    long long first = (world - lane + __ffs(failed) - 1) * length;
    for (long long i = lane; i < length; i += WARP) work.x[first + i] = Limits<T>::nan();
  }
}
