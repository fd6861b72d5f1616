// Blocks of one pattern, dealt to thread blocks. See part.py.
//
// The members of a group, in every world, are dealt into *packs*, and a thread block takes one.
// Factors are stored block after block, so their layout does not depend on the width of a pack.
#pragma once
#include "../work.cuh"

// Loads that a thread has in flight while it moves a block, which hides the latency of memory.
constexpr int IN_FLIGHT = 8;
constexpr int SECTOR_BYTES = 32;  // the least that global memory moves

extern __shared__ __align__(16) unsigned char dynamic_shared[];

// As in analysis/symbolic/groups.py.
struct Groups {
  const int* column_start;
  const int* factor_start;
  const int* entry_start;
  const int* member_start;
  const int* member_row;
  const int* member_slot;
  const int* rows;
  const int* slots;
  const int* place;
};

// The groups of one launch.
struct Packs {
  const int* group;
  const int* width;  // blocks in each of its packs
  const int* first_pack;
  const long long* storage_start;
  int groups;
  bool keeps_diagonal;
};

struct Pack {
  int group;
  int width;
  int live;     // blocks: under `width` in a group's last pack
  int size;     // rows of a block
  int stored;   // entries of its factor
  int length;   // those, and then the diagonal, if that is kept
  int entries;  // entries of its matrix
  const int* place;
  int member_start;
  int members;
  long long first_block;  // within the group
  long long storage_start;
};

struct Block {
  int world;
  int member;
  const int* rows;
  const int* slots;
  long long storage_start;
};

// Numbers that lie `stride` apart.
template <class T>
struct Strided {
  T* first;
  int stride;
  __device__ __forceinline__ T& operator[](int i) const { return first[i * stride]; }
};

// A block's rows of one column of b or x, where the caller keeps them.
template <class T>
struct Scattered {
  T* first;
  const int* rows;
  int columns;
  __device__ __forceinline__ T& operator[](int i) const {
    return first[(long long)rows[i] * columns];
  }
};

// One of `count` adjacent threads that move a block together, so that their accesses coalesce.
struct Mover {
  int index;
  int count;
};

// The pack of this thread block.
__device__ __forceinline__ Pack find_pack(const Groups& groups, const Packs& packs, int worlds) {
  int index = blockIdx.x, low = 0, high = packs.groups;
  while (high - low > 1) {
    int middle = (low + high) / 2;
    if (packs.first_pack[middle] <= index) low = middle;
    else high = middle;
  }
  Pack pack;
  int g = pack.group = packs.group[low];
  pack.width = packs.width[low];
  pack.size = groups.column_start[g + 1] - groups.column_start[g];
  pack.stored = groups.factor_start[g + 1] - groups.factor_start[g];
  pack.length = pack.stored + (packs.keeps_diagonal ? pack.size : 0);
  pack.entries = groups.entry_start[g + 1] - groups.entry_start[g];
  pack.place = groups.place + groups.entry_start[g];
  pack.member_start = groups.member_start[g];
  pack.members = groups.member_start[g + 1] - pack.member_start;
  pack.first_block = (long long)(index - packs.first_pack[low]) * pack.width;
  pack.live = min((long long)pack.width, (long long)pack.members * worlds - pack.first_block);
  pack.storage_start = packs.storage_start[low] + pack.first_block * pack.length;
  return pack;
}

// Blocks are dealt world by world. The last pack is padded with repeats of its last block.
__device__ __forceinline__ Block find_block(const Groups& groups, const Pack& pack, int place) {
  place = min(place, pack.live - 1);
  long long index = pack.first_block + place;
  int world = index / pack.members, member = pack.member_start + index % pack.members;
  return {world, member, groups.rows + groups.member_row[member],
          groups.slots + groups.member_slot[member],
          pack.storage_start + (long long)place * pack.length};
}

// Whether there is work at this place of a pack, where `block` was found.
template <class T>
__device__ __forceinline__ bool is_live(const Pack& pack, int place, const Block& block,
                                        const Work<T>& work) {
  return place < pack.live && (!work.where || is_chosen(work, block.world, block.rows[0]));
}

template <class T, class Number>
__device__ __forceinline__ Scattered<Number> column_of(Number* vectors, const Work<T>& work,
                                                       const Block& block, int column) {
  return {vectors + vector_index(work, block.world, 0, column), block.rows, work.columns};
}

// target[place(i)] = value(i) for this mover's share of i < count. A load past the end repeats
// the batch's first, so that no branch comes between the loads.
template <class T, class Target, class Place, class Value>
__device__ __forceinline__ void move(Mover mover, int count, Target target, Place place,
                                     Value value) {
  for (int first = mover.index; first < count; first += IN_FLIGHT * mover.count) {
    int places[IN_FLIGHT];
    T values[IN_FLIGHT];
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; k++) {
      int i = first + k * mover.count < count ? first + k * mover.count : first;
      places[k] = place(i), values[k] = value(i);
    }
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; k++)
      if (first + k * mover.count < count) target[places[k]] = values[k];
  }
}

template <class T, class Target, class Source>
__device__ __forceinline__ void copy(Mover mover, int count, Target target, Source source) {
  move<T>(mover, count, target, [](int i) { return i; }, [&](int i) { return source[i]; });
}

// Store a block's factor, if there is any `storage`. What comes before its first whole sector goes
// apart, so that no later sector is written in two parts.
template <class T, class Factor>
__device__ __forceinline__ void store_factor(Mover mover, const Pack& pack, const Block& block,
                                             T* storage, Factor L) {
  if (!storage) return;
  T* stored = storage + block.storage_start;
  int head = min(int(-block.storage_start & (SECTOR_BYTES / int(sizeof(T)) - 1)), pack.length);
  for (int i = mover.index; i < head; i += mover.count) stored[i] = L[i];
  copy<T>({head + mover.index, mover.count}, pack.length, stored, L);
}

// The same for a warp, and COUNT numbers from `start` on.
template <int COUNT, class T>
__device__ __forceinline__ void store_run(T* storage, long long start, const T* numbers) {
  constexpr int SECTOR = SECTOR_BYTES / sizeof(T);
  int lane = threadIdx.x % WARP, head = -start & (SECTOR - 1);
  T* stored = storage + start + lane;
  if (lane < min(head, COUNT)) *stored = numbers[lane];
  stored += head, numbers += head + lane;
#pragma unroll
  for (int e = 0; e < COUNT; e += WARP)
    if (e + WARP + SECTOR <= COUNT || e + head + lane < COUNT) stored[e] = numbers[e];
}

// Put a block's values in their places in its factor, which holds zeros if there is fill.
template <class T, class Factor>
__device__ __forceinline__ void gather_values(Mover mover, const Pack& pack, const Block& block,
                                              const Work<T>& work, Factor L) {
  const T* values = work.values + (long long)block.world * work.slots;
  move<T>(mover, pack.entries, L, [&](int e) { return pack.place[e]; },
          [&](int e) { return values[block.slots[e]]; });
}

// For the whole thread block.
template <class T>
__device__ __forceinline__ void clear(T* factors, int count) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) factors[i] = 0;
  __syncthreads();
}

// Whether the factor has entries that the matrix lacks.
__device__ __forceinline__ bool has_fill(const Pack& pack) { return pack.entries < pack.stored; }

// To within an ε, for a pivot that passes. A division takes four times the instructions.
__device__ __forceinline__ double reciprocal(double pivot) { return 1 / pivot; }
__device__ __forceinline__ float reciprocal(float pivot) {
#ifdef __CUDA_ARCH__
  float rough;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(rough) : "f"(pivot));
  return rough + rough * (1 - pivot * rough);
#else
  return 1 / pivot;
#endif
}

// What half a solve multiplies a row by, given its pivot's reciprocal: √D⁻¹ after the forward
// substitution, or √D before the backward one, which divides by D.
template <class T>
__device__ __forceinline__ T half_scale(T inverse, int operation) {
  return operation == LOWER_HALF ? sqrt(inverse) : rsqrt(inverse);
}

// Call visit(block, row) for each row of each block, shared out over the thread block.
template <class Visit>
__device__ __forceinline__ void for_each_row(const Groups& groups, const Pack& pack, Visit visit) {
  for (int i = threadIdx.x; i < pack.live * pack.size; i += blockDim.x)
    visit(find_block(groups, pack, i / pack.size), i % pack.size);
}

// A block's rows of the three arrays of a profile.
template <class T>
struct BlockProfile {
  Scattered<T> diagonal, pivots, weights;
};

template <class T>
__device__ __forceinline__ BlockProfile<T> profile_of(const Profile<T>& out, const Block& block,
                                                      int n) {
  long long first = (long long)block.world * n;
  return {{out.diagonal + first, block.rows, 1},
          {out.pivots + first, block.rows, 1},
          {out.weights + first, block.rows, 1}};
}
