// What the library in a program and the launcher of `gpuring run` share: the
// environment, and the layout of one block of memory.
//
// The environment. Only LD_PRELOAD is needed; with no GPURING_RUN_MEMORY the
// library waits in the same way and reports to nobody. It is read once, when the
// library is loaded, and a value that is out of range counts as absent.
//
//   LD_PRELOAD            the path of libgpuring-preload.so
//   GPURING_RUN_LATE_US   auto's late_us, as a decimal number
//   GPURING_RUN_CPU       auto's cpu, as a decimal number such as 0.05
//   GPURING_RUN_OBSERVE   1 to time the waits and change none
//   GPURING_RUN_MEMORY    a path that opens the memory: /proc/LAUNCHER/fd/N
//   GPURING_RUN_TOKEN     the header's token, so that a reused pid is not taken for the launcher
//
// The memory is a memfd of mode 0600, sealed against shrinking, which the
// launcher keeps open and does not pass on. Each process opens it by that path,
// maps it and closes it. It is a struct shared, then trace_records records.
//
// Neither side trusts it. The library takes no index, length or pointer from it
// unchecked, and never waits for it to change. Numbers are in the host's byte
// order and are read and written whole, as atomics. Times are CLOCK_MONOTONIC, in ns.
#ifndef GPURING_PRELOAD_SHARED_H
#define GPURING_PRELOAD_SHARED_H

#include <stdint.h>

#define SHARED_MAGIC UINT64_C(0x316e75725f757067) // "gpu_run1"; changes with the layout

enum { SHARED_PROCESSES = 1024, SHARED_THREADS = 4096, SHARED_TOKEN_BYTES = 32 };

// What any process has seen, in the header. Each is set once and stays.
enum {
  SEEN_LOADED = 1,  // the library was loaded
  SEEN_DRIVER = 2,  // CUDA's driver was loaded: known from a look-up, or at exit
  SEEN_HOOK = 4,    // a launch, a copy or a wait reached a hook
  SEEN_HIP = 8,     // HIP was loaded: known at the start, or at exit
  SEEN_FULL = 16,   // a process or a thread found no free record
  SEEN_BLOCKING = 32 // the program had made a wait a blocking one itself
};

// The calls that a thread can be in. Each name stands for its variants too.
enum {
  CALL_NONE,
  CALL_STREAM,  // cuStreamSynchronize
  CALL_EVENT,   // cuEventSynchronize
  CALL_CONTEXT, // cuCtxSynchronize
  CALL_COPY,    // cuMemcpy
  CALL_LAUNCH,  // cuLaunchKernel
  CALL_GRAPH,   // cuGraphLaunch
  CALL_ENQUEUE, // any other call that queues work, such as cuMemsetD8Async or cuEventRecord
  CALL_FREE,    // cuMemFree
  CALLS
};

// They only grow. A wait is added when it ends, and its sleeps as each ends, so
// slept_ns can be ahead of waited_ns. The times include those of holds.
struct shared_totals {
  uint64_t waits;     // calls that synchronise, also those with nothing to wait for
  uint64_t waited_ns; // the time in them
  uint64_t slept_ns;  // the part that the library slept: CPU saved, less that of waking
  uint64_t cpu_ns;    // the CPU that they used
  uint64_t sleeps;
  uint64_t holds;     // launches held before a full queue; when observing, those that the driver held
  uint64_t held_ns;
  uint64_t launches;  // kernels and graphs; each thread adds its own a few dozen at a time
};

// A process takes a record at its first hook, by changing pid from 0, and keeps
// it across exec. It never frees it. Once the process is dead the launcher may:
// it frees the threads with that pid, zeroes the rest, and zeroes pid last.
struct shared_process {
  uint32_t pid;
  uint32_t fault;      // the first status that meant a broken device, such as 710; 0 again after a reset
  uint64_t since_ns;   // when the record was taken
  struct shared_totals totals;
  uint64_t faults;     // how often fault has been set
  uint32_t fault_call; // the call that returned it
  uint32_t unused;
  uint64_t by_call[4]; // waits, from CALL_STREAM to CALL_COPY
};

// A thread takes a record by changing pid from 0, and frees it when it ends.
// On entering a call it writes call and on, then since_ns; on leaving, since_ns
// is 0. So a reader has one call if since_ns is the same before and after.
struct shared_thread {
  uint32_t pid;
  uint32_t tid;
  uint64_t since_ns;
  uint64_t on; // the handle of the stream, event or context, as the program gave it
  uint32_t call;
  uint32_t unused[9];
};

enum {
  TRACE_WAIT = 1, // a whole call; count is the launches since the thread's last wait
  TRACE_SLEEP,    // inside a wait or a hold; count is the ns asked for
  TRACE_LOOKS,    // inside a wait: queries with no sleep between them; count is how many
  TRACE_HOLD      // a held launch; count is 1 if the hold expired
};

// A writer takes number n by adding 1 to trace_next, and uses record n modulo
// trace_records: it zeroes stamp, fills the rest, and sets stamp to n + 1. It
// never waits for the reader, which has record n if stamp is n + 1 before and
// after. A writer may die half-way, so a reader must not wait for a stamp for ever.
struct shared_trace {
  uint64_t stamp;
  uint64_t start_ns, end_ns;
  uint64_t on;
  uint64_t work; // of a wait: the same number for the same launches, or 0
  uint64_t count;
  uint32_t pid, tid;
  uint32_t kind, call;
};

struct shared {
  // Written by the launcher before the program starts.
  uint64_t magic;
  char token[SHARED_TOKEN_BYTES]; // text, padded with zeroes
  uint64_t trace_records;         // a power of two, or 0 for no trace

  uint32_t seen;
  uint32_t processes_used, threads_used; // no record at or past these was ever taken
  uint32_t unused;

  uint64_t trace_next;
  uint32_t unmet_late_us, unmet_cpu_ppm; // what was reached when an objective was last out of reach, or 0
  uint64_t unused_too[6];

  struct shared_process others; // shared by the processes that found no record; its pid is 0
  struct shared_process processes[SHARED_PROCESSES];
  struct shared_thread threads[SHARED_THREADS];
};

_Static_assert(sizeof(struct shared_process) == 128 && sizeof(struct shared_thread) == 64 &&
                   sizeof(struct shared_trace) == 64 &&
                   sizeof(struct shared) == 256 + 128 * SHARED_PROCESSES + 64 * SHARED_THREADS,
               "the launcher has the same layout");

#endif
