// What the scheduler and the memory checker share. One launch runs at a time.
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

// `Buffer` and `Launch` are mirrored in executor.py.
struct Buffer {
  Span span;
  size_t item_size;
  size_t writable;
};

struct Launch {
  void (*entry)(void**);
  void** arguments;
  const Buffer* buffers;
  size_t buffer_count;
  size_t dynamic_bytes;
  size_t order;  // 0 is forward, 1 is reverse, and anything else seeds a shuffle.
  size_t checked;
  uint3 grid, block;
  // What went wrong, and the offset in the kernel's module of the instruction that did it.
  size_t fault_offset;
  char fault[256];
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
