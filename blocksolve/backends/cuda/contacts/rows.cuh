// A world's rows of J, as the kernels read them. See protocols/contacts.py for the terms.
#pragma once
#include "../assembly/blocks.cuh"

// The caller's indices, in their own width. Both are null if there are none.
struct Indices {
  const int* int32;
  const long long* int64;
  long long stride;

  __device__ __forceinline__ long long at(long long i) const { return int32 ? int32[i] : int64[i]; }
};

// See protocols/assembly.py.
template <class T>
struct Contacts {
  Source<T> J;
  Indices columns;
  Source<T> d;
  Indices live;
  const unsigned char* fixed;  // null if no column is left out
  int rows;
  int width;
  int n;
  int cone;
  bool is_dense;
};

// An *entry* is a place in J's values: row · width + its place in the row.
template <class T>
struct World {
  const Contacts<T>& all;
  long long world;
  const T *J, *d;
  int count;  // the live rows, or -1 if that number is bad

  __device__ __forceinline__ World(const Contacts<T>& all, long long world)
      : all(all), world(world), J(all.J.of(world)), d(all.d.of(world)) {
    bool has_count = all.live.int32 || all.live.int64;
    long long live = has_count ? all.live.at(world * all.live.stride) : all.rows;
    count = 0 <= live && live <= all.rows && int(live) % all.cone == 0 ? int(live) : -1;
  }

  // As the caller wrote it, if J is not dense.
  __device__ __forceinline__ long long given_column(int entry) const {
    return all.columns.at(world * all.columns.stride + entry);
  }
  __device__ __forceinline__ bool is_bad(long long column) const {
    return column < -1 || column >= all.n;
  }
  __device__ __forceinline__ bool is_free(int column) const {
    return column >= 0 && !(all.fixed && all.fixed[column]);
  }

  // The whole thread block calls it, before any of the methods below.
  __device__ __forceinline__ bool has_good_indices() const {
    bool found = count < 0;
    long long entries = all.is_dense ? 0 : count * all.width;
    for (long long e = threadIdx.x; e < entries; e += blockDim.x) found |= is_bad(given_column(e));
    return !__syncthreads_or(found);
  }

  // The entry's column, or -1 if that is padding or fixed.
  __device__ __forceinline__ int free_column(int entry) const {
    int column = all.is_dense ? entry % all.width : int(given_column(entry));
    return is_free(column) ? column : -1;
  }

  // Likewise, and -1 for the zeros of a dense J.
  __device__ __forceinline__ int touched_column(int entry) const {
    return all.is_dense && J[entry] == 0 ? -1 : free_column(entry);
  }

  // The free column at a place of a row, or -1 if an earlier place of that row has it too.
  __device__ __forceinline__ int new_column(int row, int place) const {
    int start = row * all.width, column = free_column(start + place);
    for (int e = start; !all.is_dense && column >= 0 && e < start + place; e++) {
      if (given_column(e) == column) return -1;
    }
    return column;
  }

  // J[row, column], with its repeats summed in order.
  __device__ __forceinline__ T value(int row, int column) const {
    if (all.is_dense) return J[row * all.width + column];
    T total = 0;
    for (int e = row * all.width, stop = e + all.width; e < stop; e++) {
      if (given_column(e) == column) total += J[e];
    }
    return total;
  }
};
