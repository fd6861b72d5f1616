// What a compiled kernel may ask of the runtime.
#pragma once

struct uint3 { unsigned x, y, z; };
using HostBits = unsigned long long;
enum class HostCollective { sync, shuffle, ballot };

#pragma GCC visibility push(default)
extern "C" {
// Waits for the whole block, and returns the number of threads whose predicate was true.
int host_barrier(int site, bool predicate);
// Waits for the lanes of `mask`. A shuffle returns the value of the lane `source`.
HostBits host_collective(HostCollective kind, unsigned mask, HostBits value, int source);
int host_lane();
void host_fence();
void host_atomic(void* address, int size, void* caller);
}
#pragma GCC visibility pop
