// The names of kernels and graphs, by handle. Each is found once, so that a launch only looks it up.
#ifndef GPURING_KERNELS_H
#define GPURING_KERNELS_H

#include "driver.h"

#pragma GCC visibility push(hidden)

// A slot holds a name, under the upper bits of its handle's hash. A handle's slots share a cache line.
enum { KERNEL_BUCKETS = 4096, KERNEL_SLOTS = 8 };
extern uint64_t kernel_slots[KERNEL_BUCKETS][KERNEL_SLOTS];

// Whether some graph records an event, so that a launch of one may be a new record.
extern bool kernels_graphs_record;

// What is known of a handle before its name is. An engine may get far more kernels than it launches.
enum { UNSEEN = -1, UNASKED_FUNCTION = 1, UNASKED_KERNEL = 2 };

static inline bool kernels_unasked(int name) { return name == UNASKED_FUNCTION || name == UNASKED_KERNEL; }

// Returns the name of a kernel or of a graph that is ready to launch, or one of the above.
static INLINE int kernels_find(word handle) {
  uint64_t hash = mix(UINT64_MAX, handle), *slots = kernel_slots[hash % KERNEL_BUCKETS];
  for (int i = 0; i < KERNEL_SLOTS; i++) {
    uint64_t slot = LOAD(slots[i]);
    if (!RARELY((slot ^ hash) / SHARED_NAMES)) return (int)(slot % SHARED_NAMES);
  }
  return UNSEEN;
}

// Notes a handle's name, and returns that.
SELDOM int kernels_note(word handle, int name);
// Returns the name of a valid CUfunction or CUkernel, and asks the driver if that is not known.
SELDOM int kernels_name(const struct driver *d, word handle);
// Notes that ready was made from graph.
SELDOM void kernels_note_graph(const struct driver *d, word ready, word graph);

#pragma GCC visibility pop

#endif
