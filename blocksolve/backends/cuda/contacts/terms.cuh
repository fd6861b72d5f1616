// The terms of Jᵀ D J that fall in one island. Its thread block takes them in the order of the
// rows, a *group* at a time: a cone, or else a few adjacent rows, which mostly share their columns.
#pragma once
#include "graph.cuh"

constexpr int GROUP_ROWS = 4;  // the edges of a friction pyramid

// An island's memory for the group at hand.
template <class T>
struct Group {
  int* count;    // of the columns that it touches
  int* columns;  // those, in any order: no sum depends on it
  int* stamp;    // by dof: the first row of the last group that touched it, or -1
  T* J;          // its rows on those columns, `count` apart
  T* DJ;
};

template <class T>
__device__ __forceinline__ bool has_weight(const World<T>& own, int contact) {
  long long area = (long long)own.all.cone * own.all.cone;
  bool found = false;
  for (long long k = contact * area; k < (contact + 1) * area; k++) found |= own.d[k] != 0;
  return found;
}

// Whether a cone's d is. See `MIRROR_EPSILONS`.
template <class T>
__device__ __forceinline__ bool is_symmetric(const World<T>& own, int contact) {
  long long k = own.all.cone;
  const T* d = own.d + contact * k * k;
  for (int a = 1; a < k; a++) {
    for (int b = 0; b < a; b++) {
      T gap = fabs(d[a * k + b] - d[b * k + a]);
      if (!(gap > MIRROR_EPSILONS * Limits<T>::epsilon * fabs(d[a * k + b]))) continue;
      if (gap > allowed_gap<T>(sqrt(fabs(d[a * k + a])), sqrt(fabs(d[b * k + b])))) return false;
    }
  }
  return true;
}

// Fill the group from `rows` rows, and return its count. Where there are no cones, `taken` has a
// bit for each row, and the others count as zeros. The count must be 0, as it is again afterwards.
template <class T>
__device__ __forceinline__ int read_group(const World<T>& own, int top, int rows, unsigned taken,
                                          const Group<T>& group) {
  int width = own.all.width, cone = own.all.cone;
  auto takes = [&](int r) { return cone > 1 || (taken >> r & 1); };
  for (int e = threadIdx.x; e < rows * width; e += blockDim.x) {
    int column = takes(e / width) ? own.touched_column(top * width + e) : -1;
    if (column >= 0 && atomicExch(group.stamp + column, top) != top)
      group.columns[atomicAdd(group.count, 1)] = column;
  }
  __syncthreads();
  int count = *group.count;
  for (int i = threadIdx.x; i < rows * count; i += blockDim.x) {
    int r = i / count;
    group.J[i] = takes(r) ? own.value(top + r, group.columns[i - r * count]) : T(0);
  }
  __syncthreads();
  if (threadIdx.x == 0) *group.count = 0;
  for (int i = threadIdx.x; i < rows * count; i += blockDim.x) {
    int r = i / count;
    const T *d = own.d + (long long)(top + r) * cone, *J = group.J + i - r % cone * count;
    T total = 0;
    for (int k = 0; k < cone && takes(r); k++) total = fma(d[k], J[k * count], total);
    group.DJ[i] = total;
  }
  __syncthreads();
  return count;
}

// Call add(row, column, term) for the lower triangle of the group's Jᵀ D J, but for its zeros. A
// thread owns an entry. The triangle is folded into a rectangle, so that no lane is idle.
template <class T, class Add>
__device__ __forceinline__ void add_group(const Group<T>& group, int rows, int count, Add add) {
  long long pairs = (long long)count * (count + 1) / 2;
  for (long long pair = threadIdx.x; pair < pairs; pair += blockDim.x) {
    int apart = int(divide(pair, count)), a = int(pair - (long long)apart * count);
    int b = a + apart < count ? a + apart : a + apart - count;
    int later = group.columns[a] > group.columns[b] ? a : b, earlier = a + b - later;
    T term = 0;
    for (int r = 0; r < rows; r++)
      term = fma(group.J[r * count + later], group.DJ[r * count + earlier], term);
    if (term != 0) add(group.columns[later], group.columns[earlier], term);
  }
  __syncthreads();
}

// Add the terms of the contacts whose `island` is this one. Each warp finds them for itself.
// Return, in some thread, whether the d of one is not symmetric.
template <class T, class Add>
__device__ __forceinline__ bool add_terms(const World<T>& own, const int* island, int root,
                                          const Group<T>& group, Add add) {
  int cone = own.all.cone, contacts = own.count / cone;
  bool is_lopsided = false;
  for (int first = 0; first < contacts; first += WARP) {
    int contact = first + threadIdx.x % WARP;
    bool is_mine = contact < contacts && island[contact] == root && has_weight(own, contact);
    is_lopsided |= is_mine && !is_symmetric(own, contact);
    for (unsigned left = __ballot_sync(ALL_LANES, is_mine); left;) {
      int lane = __ffs(left) - 1;
      unsigned taken = left >> lane & (cone > 1 ? 1 : (1 << GROUP_ROWS) - 1);
      int rows = (WARP - __clz(taken)) * cone;
      add_group(group, rows, read_group(own, (first + lane) * cone, rows, taken, group), add);
      left &= ~(taken << lane);
    }
  }
  return is_lopsided;
}
