// Checks every load and store. g++ -fsanitize=thread inserts the calls; its library is not used.
//
// Two accesses to a cell race if one writes, they are not both atomic, and nothing orders them:
// not program order, a barrier, __syncwarp, or a __threadfence published through an atomic.
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <unordered_map>
#include <vector>

#include "runtime.h"

extern uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace {

enum class Kind { read, write, atomic };

struct Access {
  unsigned block, epoch, clock;
  short thread;
  bool atomic;
};

// Only two readers are remembered, which is why tests run several thread orders.
struct Cell {
  Access write, reads[2];
};

// The history of a stretch of memory. Arguments that overlap share one.
struct Shadow {
  Span span;
  int cell_shift;
  bool is_shared;
  Cell* cells;
};

// What a block's fences cover: all before `epoch`, and in it each fencing thread's earlier work.
struct Fences {
  unsigned epoch;
  std::unordered_map<int, unsigned> clocks;
};

bool checking;
Span kernel_image;
std::vector<Buffer> buffers;
std::vector<Shadow> shadows;
Fences unpublished;
std::unordered_map<unsigned, Fences> published;
bool block_used_atomic;

bool is_published(const Access& access) {
  auto found = published.find(access.block);
  if (!block_used_atomic || found == published.end()) return false;
  const Fences& fences = found->second;
  if (access.epoch != fences.epoch) return access.epoch < fences.epoch;
  auto fence = fences.clocks.find(access.thread);
  return fence != fences.clocks.end() && access.clock < fence->second;
}

// Is `access` certain to be over before the running thread's next step?
inline bool is_ordered(const Access& access) {
  if (access.block != block_number) return access.block == 0 || is_published(access);
  if (access.epoch != epoch || access.thread == running->rank) return true;
  return access.thread / WARP == running->rank / WARP &&
         access.clock < running->clocks[access.thread % WARP];
}

inline void require_order(const Access& earlier, const char* hazard, void* caller) {
  if (!is_ordered(earlier))
    fail(caller, "race: %s by thread %d of block %u", hazard, earlier.thread, earlier.block - 1);
}

inline void visit(Cell& cell, bool is_shared, Kind kind, void* caller) {
  if (is_shared && cell.write.block != block_number) {
    if (kind != Kind::write) fail(caller, "read of uninitialised shared memory");
    cell = {};
  }
  Access now{block_number, epoch, running->clocks[running->rank % WARP], short(running->rank),
             kind == Kind::atomic};
  if (kind == Kind::read) {
    require_order(cell.write, "read after a write", caller);
    cell.reads[is_ordered(cell.reads[0]) ? 0 : 1] = now;
    return;
  }
  if (!(now.atomic && cell.write.atomic)) require_order(cell.write, "write after a write", caller);
  for (const Access& read : cell.reads) require_order(read, "write after a read", caller);
  cell.write = now;
}

// Constants in the kernel's module, and threadIdx and its kin.
bool is_constant(const char* address, size_t size) {
  for (uint3* variable : {&threadIdx, &blockIdx, &blockDim, &gridDim})
    if (Span{reinterpret_cast<char*>(variable), sizeof(uint3)}.holds(address, size)) return true;
  return kernel_image.holds(address, size);
}

// Returns whether the access is to global or shared memory, and fails if it is to nothing legal.
inline bool check_bounds(const char* address, size_t size, Kind kind, void* caller) {
  bool inside = false;
  for (const Buffer& buffer : buffers) {
    if (!buffer.span.holds(address, size)) continue;
    if (kind == Kind::read || buffer.writable) return true;
    inside = true;
  }
  if (inside) fail(caller, "write through a const pointer");
  if (kind == Kind::read && is_constant(address, size)) return false;
  fail(caller, "out-of-bounds %s of %zu bytes at %p", kind == Kind::read ? "read" : "write", size,
       address);
}

void check(void* pointer, size_t size, Kind kind, void* caller) {
  const char* address = static_cast<char*>(pointer);
  if (Span{running->fiber.stack, STACK_BYTES}.holds(address, size)) return;
  if (!check_bounds(address, size, kind, caller)) return;
  count_access(address, size, kind != Kind::read, caller);
  for (Shadow& shadow : shadows) {
    if (!shadow.span.holds(address, size)) continue;
    if (!shadow.cells)
      shadow.cells = (Cell*)calloc((shadow.span.size >> shadow.cell_shift) + 1, sizeof(Cell));
    size_t offset = address - shadow.span.start;
    size_t last = (offset + size - 1) >> shadow.cell_shift;
    for (size_t i = offset >> shadow.cell_shift; i <= last; i++)
      visit(shadow.cells[i], shadow.is_shared, kind, caller);
    return;
  }
}

void shadow_arguments() {
  std::sort(buffers.begin(), buffers.end(),
            [](auto& a, auto& b) { return a.span.start < b.span.start; });
  for (const Buffer& buffer : buffers) {
    int shift = __builtin_ctz(buffer.item_size);
    if (shadows.empty() || !shadows.back().span.holds(buffer.span.start, 1)) {
      shadows.push_back({buffer.span, shift, false, nullptr});
      continue;
    }
    Shadow& shadow = shadows.back();
    size_t end = buffer.span.start + buffer.span.size - shadow.span.start;
    shadow.span.size = std::max(shadow.span.size, end);
    shadow.cell_shift = std::min(shadow.cell_shift, shift);
  }
}

}  // namespace

void begin_checking(const Launch& launch, Span image, Span static_shared, Span dynamic_shared) {
  checking = true;
  kernel_image = image;
  buffers.assign(launch.buffers, launch.buffers + launch.buffer_count);
  if (!launch.skipped) shadow_arguments();
  // Shared memory holds any mix of types, so it has a cell for each byte. It is searched first.
  for (Span shared : {static_shared, dynamic_shared}) {
    if (shared.size == 0) continue;
    buffers.insert(buffers.begin(), {shared, 1, true});
    shadows.insert(shadows.begin(), {shared, 0, true, nullptr});
  }
}

void begin_checking_block() {
  unpublished = {};
  block_used_atomic = false;
}

void end_checking() {
  checking = false;
  for (Shadow& shadow : shadows) free(shadow.cells);
  shadows.clear();
  published.clear();
}

#define CALLER __builtin_return_address(0)

extern "C" {

void host_fence() {
  if (!checking) return;
  if (unpublished.epoch != epoch) unpublished = {epoch};
  unpublished.clocks[running->rank] = ++running->clocks[running->rank % WARP];
}

void host_atomic(void* address, int size, void* caller) {
  if (!checking) return;
  check(address, size, Kind::atomic, caller);
  block_used_atomic = true;
  if (!unpublished.clocks.empty()) published[block_number] = unpublished;
}

#define ACCESS_HOOKS(size)                                                            \
  void __tsan_read##size(void* address) { check(address, size, Kind::read, CALLER); } \
  void __tsan_write##size(void* address) { check(address, size, Kind::write, CALLER); }
ACCESS_HOOKS(1) ACCESS_HOOKS(2) ACCESS_HOOKS(4) ACCESS_HOOKS(8) ACCESS_HOOKS(16)
void __tsan_read_range(void* address, size_t size) { check(address, size, Kind::read, CALLER); }
void __tsan_write_range(void* address, size_t size) { check(address, size, Kind::write, CALLER); }
void __tsan_init() {}

// Without `noipa`, g++ makes identical hooks call each other, which loses the caller.
#define UNDEFINED_HOOK(name, problem) \
  __attribute__((noipa)) void __ubsan_handle_##name() { fail(CALLER, problem); }
UNDEFINED_HOOK(out_of_bounds, "out-of-bounds index into a fixed-size array")
UNDEFINED_HOOK(type_mismatch_v1, "misaligned access")
UNDEFINED_HOOK(add_overflow, "signed overflow")
UNDEFINED_HOOK(sub_overflow, "signed overflow")
UNDEFINED_HOOK(mul_overflow, "signed overflow")
UNDEFINED_HOOK(negate_overflow, "signed overflow")
UNDEFINED_HOOK(divrem_overflow, "integer division by zero, or overflow")

}  // extern "C"
