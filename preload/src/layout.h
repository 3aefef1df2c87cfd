// The memory that the library in a program shares with the launcher of `gpuring run`.
// Go's view is made from this file: run go generate ./internal/launch/shared after a change.
//
// It is a memfd of mode 0600, sealed against shrinking, which the launcher keeps open and does
// not pass on. A process opens it by the path in GPURING_RUN_MEMORY, maps it and closes it, and
// uses it only if it holds GPURING_RUN_TOKEN. It is a struct shared, then trace_records records.
//
// Neither side trusts it: neither takes an index or a length from it unchecked, or waits for it
// to change. Numbers are read and written whole, as atomics. Times are CLOCK_MONOTONIC, in ns.
#ifndef GPURING_LAYOUT_H
#define GPURING_LAYOUT_H

#include <stdint.h>

#define SHARED_MAGIC 0x326e75725f757067 // changes with the layout

enum {
  SHARED_PROCESSES = 1024,
  SHARED_THREADS = 4096,
  SHARED_NAMES = 16384, // those from SHARED_KERNELS_FROM are of kernels and graphs, which so crowd out no others
  SHARED_KERNELS_FROM = 1024,
  SHARED_TEXT = 4 << 20,
  SHARED_RECENT = 1024, // launches; about as many as the driver queues on a stream
  SHARED_GPUS = 32,     // of one process
};

// What any process has met.
enum {
  SEEN_LOADED = 1,     // the library was loaded
  SEEN_DRIVER = 2,     // so was a library with the name of CUDA's driver
  SEEN_HOOK = 4,       // a call reached a hook
  SEEN_HIP = 8,        // HIP was loaded
  SEEN_FULL = 16,      // a process or a thread found no free record
  SEEN_BLOCKING = 32,  // a wait slept in the driver, as a blocking one does
  SEEN_YIELD = 64,     // the driver yielded
  SEEN_UNHOOKED = 128, // the driver's functions could not be replaced
};

enum {
  NAME_CALL = 1, // a function of the driver's, with no suffix
  NAME_GPU,      // a UUID's 16 bytes
  NAME_KERNEL,   // as the driver gives it
  NAME_GRAPH,    // the names of its kernels, each a uint32_t
  NAME_VISIBLE,  // a value of CUDA_VISIBLE_DEVICES; its count is how often cuInit succeeded with it
};

// Other records refer to a name by its index, and 0 is none. A writer takes one by changing hash
// from 0, puts the bytes into text, and writes kind last. All processes share the names.
struct shared_name {
  uint64_t hash;
  uint64_t count, nanoseconds; // of a call or a GPU: how often it was waited for, and how long
  uint64_t finished;           // of a GPU: when the last synchronisation that succeeded on it began
  uint32_t at;
  uint32_t length, kind;
  uint32_t unused;
};

// They only grow. A wait is added when it ends, and its sleeps as each ends.
struct shared_totals {
  uint64_t waits;       // calls that synchronise, also those with nothing to wait for
  uint64_t waited_ns;   // the time in them, and in any other call in which the driver waited
  uint64_t cpu_ns;      // the CPU that the waiting used
  uint64_t slept_ns;    // the part of the time that the library slept
  uint64_t sleeps;
  uint64_t launches;    // kernels and graphs
  uint64_t holds;       // launches that waited
  uint64_t copying_ns;  // CPU that copies used for other things than waiting: pageable memory's staging
  uint64_t unserved_ns; // CPU of long waits in which the driver never yielded
  uint64_t polled_ns;   // time in tight loops of queries
};

// The first status that meant a broken device. Its time is written last, and tells one from the next.
struct shared_fault {
  uint64_t launches; // before it
  uint32_t status, call, tid, gpu, kernel;
  uint32_t broken; // 0 again once the device works
  uint64_t when;
};

// A process takes a record at its first hook, by changing pid from 0, and keeps it across exec.
// Once it is dead the launcher frees the threads with that pid, zeroes the rest, and zeroes pid last.
struct shared_process {
  uint32_t pid;
  uint32_t rank;       // plus 1, or 0
  uint64_t since_ns;   // when the record was taken
  uint64_t before_ns;  // the CPU that the process had used by then
  uint64_t settled;    // how many launches came before the last that it has seen finished
  uint64_t finished;   // when its last synchronisation that succeeded began
  struct shared_totals totals;
  struct shared_fault fault;
  uint32_t gpus[SHARED_GPUS];     // by ordinal, those that it has used
  uint32_t recent[SHARED_RECENT]; // launch n is at n % SHARED_RECENT
};

enum { CALL_NAME = 0xffff, CALL_MAY_COMPILE = 0x10000, CALL_ANY = 0x20000, CALL_SERIAL = 0x40000 };

// A thread takes a record by changing pid from 0, and frees it when it ends.
struct shared_thread {
  uint32_t pid, tid;
  uint32_t gpu;    // its context's ordinal plus 1, or 0
  uint32_t kernel; // that it is launching, or 0

  // The call that it is in, or 0: CALL_ANY, a name, perhaps CALL_MAY_COMPILE, and a multiple of CALL_SERIAL that
  // tells it from the thread's other calls. It is written last, and is good if the same before and after.
  uint64_t call;
  uint64_t on;       // the stream, event or context, as the program gave it
  uint64_t since_ns; // when it began or first yielded, or 0 if that is not known
  uint64_t yielded;  // the last call in which the driver did

  // Unfinished work that it asks about again and again. Nobody is told when it stops asking.
  uint64_t poll_since_ns; // or 0; written last
  uint64_t poll_seen_ns;
  uint64_t poll_on;
  uint64_t poll_call;
  uint64_t unused[6]; // threads share no cache line
};

enum {
  TRACE_WAIT = 1, // a whole call; count is the launches since the thread's last wait
  TRACE_HOLD,     // the same, of a launch
  TRACE_SLEEP,    // count is the ns asked for
  TRACE_LOOKS,    // looks with no sleep between them; count is how many
};

// A writer takes number n by adding 1 to trace_next, and uses record n modulo trace_records: it
// zeroes stamp, fills the rest, and sets stamp to n + 1. So the ring holds the newest.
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
  uint8_t token[32];      // text, padded with zeroes
  uint64_t trace_records; // a power of two, or 0 for no trace

  uint32_t seen;
  uint32_t processes_used, threads_used; // no record at or past these was ever taken
  uint32_t by_proc; // written by the launcher: its /proc numbers processes as it does, and so may they
  uint32_t text_used[2]; // by the names before SHARED_KERNELS_FROM, which have the first sixteenth, and by the rest
  uint64_t trace_next;
  uint64_t device_ns;                    // when cuInit last succeeded
  uint32_t unmet_late_us, unmet_cpu_ppm; // what was reached when an objective was last out of reach, or 0
  uint64_t unused[4];

  struct shared_thread threads[SHARED_THREADS];
  struct shared_process others; // shared by the processes that found no record; its pid is 0
  struct shared_process processes[SHARED_PROCESSES];
  struct shared_name names[SHARED_NAMES];
  uint8_t text[SHARED_TEXT];
};

#endif
