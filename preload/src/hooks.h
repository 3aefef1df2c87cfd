// The hooks. Each stands in front of one of the driver's functions.
#ifndef GPURING_HOOKS_H
#define GPURING_HOOKS_H

#include "flags.h"

#pragma GCC visibility push(hidden)

// Neighbours are tested for as ranges.
enum kind {
  PLAIN,       // only watched for a stall or a fault, as all from LAUNCH on are
  NO_HOOK,     // called too often for that, or may rightly take any time
  STATUS,      // only watched for a fault; it and the next two have at most seven arguments
  GET_STATE,   // (device, &flags)
  GET_ADDRESS, // (symbol, &function)
  LAUNCH, LAUNCH_CONFIG, LAUNCH_GRAPH,
  QUEUE,      // queues other work
  RECORD,     // records the event at its argument
  FILL,       // queues work, but may wait for it unless its name has Async
  COPY,       // may wait for pageable memory
  COPY_BACK,  // from the device to the host, at argument 0
  COPY_ANY,   // to argument 0, which may be anywhere
  COPY_SHAPE, // between places that a structure gives
  SYNC_STREAM, SYNC, QUERY_EVENT, QUERY_STREAM,
  SET_CURRENT, SWITCH, // change the thread's context
  FLAGS, INIT, DESTROY, RESET, RELEASE, BEGIN_CAPTURE, END_CAPTURE,
  COMPILE,       // may run the compiler, for minutes, as may all below
  GET_FUNCTION,  // (&function)
  GET_KERNEL,    // (&kernel)
  KERNEL_TO_FUNCTION, // (&function, kernel)
  INSTANTIATE,   // (&ready, graph)
  UPDATE,        // (ready, graph)
};

enum { NONE = -1 };

static INLINE bool among(enum kind kind, enum kind first, enum kind last) { return kind >= first && kind <= last; }

struct hook {
  function *real;
  uint32_t call; // as in struct shared_thread, with no serial; 0 until the first call
  uint8_t driver, kind, in; // the last is an enum waiting_in
  int8_t argument;
};

// A process has one driver, but a library that forwards to it may pass for another.
enum { DRIVERS = 3 };
extern struct driver drivers[DRIVERS];
extern struct hook hooks[];
extern bool launches_block; // each launch waits for its kernel

// Empties the place of a driver, which is below DRIVERS.
void hooks_forget(int driver);
// Takes a function that a driver exports. It returns the hook to put in its place, or NULL for none.
void *hooks_add(int driver, const char *symbol, void *real);
// Returns the hook in front of a function, or NULL.
void *hooks_find(int driver, const void *real);
// Sets h->call.
SELDOM void hooks_name(struct hook *h);
// Returns what makes a call of the kind FLAGS.
flags_call *hooks_flags(const struct hook *h);

#pragma GCC visibility pop

#endif
