// What the scheduler, the memory checker and the counter share. One launch runs at a time.
#pragma once

#include <cstddef>

#include "abi.h"
#include "fiber.h"

constexpr int WARP = 32;
constexpr int MAX_THREADS = 1024;

struct Span {
  char* start;
  size_t size;

  bool holds(const char* address, size_t bytes) const {
    return address >= start && address + bytes <= start + size;
  }
};

// `Buffer`, `Site` and `Launch` are mirrored in executor.py.
struct Buffer {
  Span span;
  size_t item_size;
  size_t writable;
};

constexpr long SHARED = -1;  // stands for an argument

// See traffic.py.
struct Site {
  size_t offset;
  long argument;
  size_t writes, requests, sectors, moved, passes, worst;
};

struct Launch {
  void (*entry)(void**);
  void** arguments;
  const Buffer* buffers;
  size_t buffer_count;
  size_t dynamic_bytes;
  size_t order;  // 0 is forward, 1 is reverse, and anything else seeds a shuffle.
  size_t checked;
  size_t counted;  // only if checked
  size_t skipped;  // blocks at the start of the grid; if any, only shared memory is watched for races
  uint3 grid, block;
  // What went wrong, and the offset in the kernel's module of the instruction that did it.
  size_t fault_offset;
  char fault[256];
  // What was counted. It is valid until the next launch.
  const Site* sites;
  size_t site_count;
};

enum class State { ready, at_barrier, at_collective, finished };

struct Thread {
  Fiber fiber;
  State state;
  int rank;
  uint3 index;
  // Where it waits, and what it gives to and gets from the others there.
  void* caller;
  int site, source;
  HostCollective collective;
  unsigned mask;
  HostBits given, received;
  // A vector clock: what lane l did before its own clock reached clocks[l] is visible here.
  unsigned clocks[WARP];
};

extern Thread* running;
extern unsigned block_number;  // Counts from 1, so that 0 can mean "no access yet".
extern unsigned epoch;         // The number of barriers passed so far.

// Ends the launch with a message. The running thread is never resumed.
[[noreturn]] void fail(void* caller, const char* format, ...);

void begin_checking(const Launch& launch, Span image, Span static_shared, Span dynamic_shared);
void begin_checking_block();
void end_checking();

void begin_counting(const Launch& launch);
void begin_counting_block();
void count_access(const char* address, size_t size, bool writes, void* caller);
void end_counting_round();
void end_counting(Launch& launch, const char* load_bias);
