// Runs a grid: one block at a time, each thread a fiber that yields only where CUDA synchronises.
#include <link.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "runtime.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;
// Kernels declare `extern __shared__ unsigned char dynamic_shared[]`. The slack is a guard gap.
alignas(128) thread_local unsigned char dynamic_shared[512 * 1024];

Thread* running;
unsigned block_number, epoch;

extern "C" void* __tls_get_addr(size_t module_and_offset[2]);

namespace {

// The odd spacing keeps the tops of the stacks out of each other's cache sets.
alignas(64) char stacks[MAX_THREADS][STACK_BYTES + 448];
Thread threads[MAX_THREADS];
int thread_count;
Fiber scheduler;
Launch* launch;

struct Module {
  char* entry;
  char* load_bias;  // What the loader added to the addresses in the file.
  Span image, static_shared;
} module;

Module find_module(void* entry) {
  Module found{static_cast<char*>(entry)};
  dl_iterate_phdr([](dl_phdr_info* library, size_t, void* result) {
    Module& found = *static_cast<Module*>(result);
    char* bias = reinterpret_cast<char*>(library->dlpi_addr);
    Span image{};
    size_t shared_bytes = 0;
    for (int i = 0; i < library->dlpi_phnum; i++) {
      const auto& segment = library->dlpi_phdr[i];
      if (segment.p_type == PT_TLS) shared_bytes = segment.p_memsz;
      if (segment.p_type != PT_LOAD) continue;
      if (!image.start) image.start = bias + segment.p_vaddr;
      image.size = bias + segment.p_vaddr + segment.p_memsz - image.start;
    }
    if (!image.holds(found.entry, 1)) return 0;
    found.load_bias = bias;
    found.image = image;
    size_t first_byte[2] = {library->dlpi_tls_modid, 0};
    if (shared_bytes) found.static_shared = {(char*)__tls_get_addr(first_byte), shared_bytes};
    return 1;
  }, &found);
  return found;
}

void report(const Thread& thread, void* caller, const char* problem) {
  snprintf(launch->fault, sizeof launch->fault, "%s, in thread %d of block %u", problem,
           thread.rank, block_number - 1);
  launch->fault_offset = static_cast<char*>(caller) - 1 - module.load_bias;
}

void suspend(State state, void* caller) {
  running->state = state;
  running->caller = caller;
  running->fiber.switch_to(scheduler);
}

void thread_body() {
  launch->entry(launch->arguments);
  suspend(State::finished, nullptr);
}

uint3 unflatten(size_t rank, uint3 extent) {
  return {unsigned(rank % extent.x), unsigned(rank / extent.x % extent.y),
          unsigned(rank / extent.x / extent.y)};
}

std::vector<unsigned> ordering(size_t count, std::mt19937& random) {
  std::vector<unsigned> ranks(count);
  std::iota(ranks.begin(), ranks.end(), 0);
  if (launch->order == 1) std::reverse(ranks.begin(), ranks.end());
  if (launch->order > 1) std::shuffle(ranks.begin(), ranks.end(), random);
  return ranks;
}

template <class Visit>
void for_each_lane(unsigned mask, Visit visit) {
  for (; mask; mask &= mask - 1) visit(__builtin_ctz(mask));
}

// After __syncwarp, each lane sees all that any of them saw or did.
void merge_clocks(Thread* warp, unsigned lanes) {
  unsigned merged[WARP] = {};
  for_each_lane(lanes, [&](int lane) {
    warp[lane].clocks[lane]++;
    for (int i = 0; i < WARP; i++) merged[i] = std::max(merged[i], warp[lane].clocks[i]);
  });
  for_each_lane(lanes, [&](int lane) { memcpy(warp[lane].clocks, merged, sizeof merged); });
}

// Completes the collective that `waiter` is in, if every live lane of its mask has arrived.
bool release_collective(const Thread& waiter) {
  int first = waiter.rank / WARP * WARP;
  Thread* warp = threads + first;
  unsigned lanes = 0, votes = 0;
  for (int lane = 0; lane < std::min(WARP, thread_count - first); lane++) {
    const Thread& other = warp[lane];
    if (!(waiter.mask >> lane & 1) || other.state == State::finished) continue;
    if (other.state != State::at_collective || other.mask != waiter.mask ||
        other.collective != waiter.collective) return false;
    lanes |= 1u << lane;
    votes |= unsigned(other.given != 0) << lane;
  }
  // Shuffles and ballots do not order memory.
  if (launch->checked && waiter.collective == HostCollective::sync) merge_clocks(warp, lanes);
  for_each_lane(lanes, [&](int lane) {
    Thread& thread = warp[lane];
    // A shuffle from an absent lane is undefined: it gives NaN or -1 here.
    HostBits shuffled = lanes >> thread.source & 1 ? warp[thread.source].given : ~HostBits(0);
    thread.received = thread.collective == HostCollective::ballot ? votes : shuffled;
    thread.state = State::ready;
  });
  return true;
}

// Called when no thread can run. Returns false if the block has finished, or is stuck.
bool release_barrier() {
  Thread* end = threads + thread_count;
  Thread* waiter = std::find_if(threads, end, [](auto& t) { return t.state != State::finished; });
  if (waiter == end) return false;
  int votes = 0;
  for (Thread* thread = threads; thread < end; thread++) {
    if (thread->state == State::at_collective) {
      report(*thread, thread->caller, "divergent warp: a lane of the mask never arrives");
      return false;
    }
    if (thread->state == State::finished || thread->site != waiter->site) {
      char problem[96];
      snprintf(problem, sizeof problem, "divergent barrier: thread %d %s", thread->rank,
               thread->state == State::finished ? "has returned" : "waits at another one");
      report(*waiter, waiter->caller, problem);
      return false;
    }
    votes += thread->given;
  }
  epoch++;
  for (Thread* thread = threads; thread < end; thread++) {
    thread->received = votes;
    thread->state = State::ready;
  }
  return true;
}

void start_threads() {
  for (int rank = 0; rank < thread_count; rank++) {
    Thread& thread = threads[rank];
    thread.rank = rank;
    thread.state = State::ready;
    memset(thread.clocks, 0, sizeof thread.clocks);
    thread.fiber.stack = stacks[rank];
    thread.fiber.start(thread_body);
  }
}

void run_block(const std::vector<unsigned>& turns) {
  start_threads();
  for (bool progress = true; progress;) {
    for (unsigned rank : turns) {
      if (threads[rank].state != State::ready) continue;
      running = &threads[rank];
      threadIdx = running->index;
      scheduler.switch_to(running->fiber);
      if (launch->fault[0]) return;
    }
    end_counting_round();
    progress = false;
    for (Thread* thread = threads; thread < threads + thread_count; thread++)
      if (thread->state == State::at_collective) progress |= release_collective(*thread);
    progress = progress || release_barrier();
  }
}

}  // namespace

void fail(void* caller, const char* format, ...) {
  char problem[192];
  va_list values;
  va_start(values, format);
  vsnprintf(problem, sizeof problem, format, values);
  va_end(values);
  report(*running, caller, problem);
  suspend(State::finished, caller);
  __builtin_unreachable();
}

extern "C" {

int host_lane() { return running->rank % WARP; }

int host_barrier(int site, bool predicate) {
  running->site = site;
  running->given = predicate;
  suspend(State::at_barrier, __builtin_return_address(0));
  return running->received;
}

HostBits host_collective(HostCollective kind, unsigned mask, HostBits value, int source) {
  void* caller = __builtin_return_address(0);
  if (!(mask >> host_lane() & 1)) fail(caller, "the calling lane is not in the mask");
  running->collective = kind;
  running->mask = mask;
  running->given = value;
  running->source = source & (WARP - 1);
  suspend(State::at_collective, caller);
  return running->received;
}

size_t host_static_shared_bytes(void* entry) { return find_module(entry).static_shared.size; }

void host_launch(Launch* request) {
  launch = request;
  module = find_module(reinterpret_cast<void*>(launch->entry));
  gridDim = launch->grid;
  blockDim = launch->block;
  thread_count = blockDim.x * blockDim.y * blockDim.z;
  for (int rank = 0; rank < thread_count; rank++) threads[rank].index = unflatten(rank, blockDim);
  Span dynamic{reinterpret_cast<char*>(dynamic_shared), launch->dynamic_bytes};
  if (launch->checked) begin_checking(*launch, module.image, module.static_shared, dynamic);
  begin_counting(*launch);

  std::mt19937 random(launch->order);
  size_t blocks = size_t(gridDim.x) * gridDim.y * gridDim.z - launch->skipped;
  for (unsigned rank : ordering(blocks, random)) {
    rank += launch->skipped;
    blockIdx = unflatten(rank, gridDim);
    block_number = rank + 1;
    epoch = 0;
    // Stale shared memory reads as NaN or -1, which shows even when nothing is checked.
    for (Span shared : {module.static_shared, dynamic}) std::fill_n(shared.start, shared.size, -1);
    begin_checking_block();
    begin_counting_block();
    run_block(ordering(thread_count, random));
    if (launch->fault[0]) break;
  }
  end_checking();
  end_counting(*launch, module.load_bias);
}

}  // extern "C"
