// The names of kernels and graphs, by handle. Each is found once, so that a launch only looks it up.
#ifndef GPURING_KERNELS_H
#define GPURING_KERNELS_H

#include "driver.h"

#pragma GCC visibility push(hidden)

// A slot holds a name, under the upper bits of its handle's hash. A handle's slots share a cache line.
enum { KERNEL_BUCKETS = 4096, KERNEL_SLOTS = 8 };
extern uint64_t kernel_slots[KERNEL_BUCKETS][KERNEL_SLOTS];

// Returns the name of a kernel or of a graph that is ready to launch, or -1 if it is not known.
static inline int kernels_find(word handle) {
  uint64_t hash = mix(0, handle), *slots = kernel_slots[hash % KERNEL_BUCKETS];
  for (int i = 0; i < KERNEL_SLOTS; i++) {
    uint64_t slot = LOAD(slots[i]);
    if (!((slot ^ hash) / SHARED_NAMES)) return (int)(slot % SHARED_NAMES);
  }
  return -1;
}

// Notes a handle's name, and returns that.
SELDOM uint32_t kernels_note(word handle, uint32_t name);
// The same, for a valid handle whose origin was not seen: the driver is asked.
SELDOM uint32_t kernels_ask(const struct driver *d, word function);
// Notes that ready was made from graph.
SELDOM void kernels_note_graph(const struct driver *d, word ready, word graph);

#pragma GCC visibility pop

#endif
