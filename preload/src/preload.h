// The library that `gpuring run` puts into a program. A hook waits first, by the
// rule, and then makes the real call, so results and errors are the driver's.
// In any doubt it makes the real call at once. It has no thread and no signal handler.
//
//   lookup.c     gets between the program and the driver; forms.h lists the calls
//   variables.c  gives a library back its variables that have the hooks' names
//   hooks.c      what is done around each kind of call
//   inline.h     the steps that every call takes
//   wait.c       waits for streams, events and contexts, and inside copies
//   hold.c       sleeps in a launch before the stream's queue is full
//   sleep.c      sleeping and looking, and calling a sleeper back
//   streams.c    what has been queued on each stream
//   events.c     our own events, and which of the program's are blocking ones
//   driver.c     the driver's functions that we call ourselves
//   process.c    settings, threads, fork, and the memory shared with the launcher
#ifndef GPURING_PRELOAD_H
#define GPURING_PRELOAD_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

#if defined __x86_64__
#define OLDEST_GLIBC "GLIBC_2.2.5"
#define DLADDR1_GLIBC "GLIBC_2.3.3"
#elif defined __aarch64__
#define OLDEST_GLIBC "GLIBC_2.17"
#define DLADDR1_GLIBC OLDEST_GLIBC
#else
#error "the preload library is for x86-64 and arm64"
#endif

// glibc 2.34 gave these new versions. With the old ones, a library built there loads on 2.28.
#define OLD_VERSION(name) __asm__(".symver " #name "," #name "@" OLDEST_GLIBC)
OLD_VERSION(dladdr);
__asm__(".symver dladdr1,dladdr1@" DLADDR1_GLIBC);
OLD_VERSION(dlclose);
OLD_VERSION(dlerror);
OLD_VERSION(dlopen);
OLD_VERSION(dlvsym);
OLD_VERSION(pthread_key_create);
OLD_VERSION(pthread_setspecific);

// So system headers must come before this one.
#pragma GCC visibility push(hidden)

#include "rule.h"
#include "shared.h"

#define US INT64_C(1000)
#define MS INT64_C(1000000)
#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define THREAD_LOCAL __attribute__((tls_model("initial-exec"))) __thread

// For the path of a launch: see inline.h. SELDOM moves the code that calls a function off that path.
#define INLINE inline __attribute__((always_inline))
#define HOT __attribute__((hot))
#define SELDOM __attribute__((cold))

static inline int64_t clock_ns(clockid_t clock) {
  struct timespec t = {0};
  clock_gettime(clock, &t);
  return t.tv_sec * 1000 * MS + t.tv_nsec;
}

static inline int64_t now(void) { return clock_ns(CLOCK_MONOTONIC); }

// A plain store, for the path of every launch. A count that several threads keep this way may miss a step.
#define SET(place, value) atomic_store_explicit(&(place), value, memory_order_release)

// For the memory shared with the launcher.
#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELEASE)

static inline int64_t clamp(int64_t x, int64_t least, int64_t most) { return x < least ? least : x > most ? most : x; }

static inline uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * UINT64_C(0x9e3779b97f4a7c15);
  return hash ^ hash >> 32;
}

// The driver.

typedef uintptr_t handle;

enum { OK = 0, NOT_INITIALIZED = 3, NOT_READY = 600 };
enum { STREAM_LEGACY = 1, STREAM_PER_THREAD = 2 };
enum { CAPTURE_GLOBAL, CAPTURE_THREAD_LOCAL, CAPTURE_RELAXED };
enum { MEMORY_HOST = 1, MEMORY_DEVICE, MEMORY_ARRAY, MEMORY_UNIFIED };

// Our name, whether we can do without it, the symbol, and its parameters.
#define DRIVER_CALLS(X)                                                        \
  X(current, false, cuCtxGetCurrent, handle *)                                 \
  X(set_current, false, cuCtxSetCurrent, handle)                               \
  X(capture_mode, false, cuThreadExchangeStreamCaptureMode, int *)             \
  X(stream_context, false, cuStreamGetCtx, handle, handle *)                   \
  X(stream_capturing, false, cuStreamIsCapturing, handle, int *)               \
  X(stream_query, false, cuStreamQuery, handle)                                \
  X(event_create, false, cuEventCreate, handle *, unsigned)                    \
  X(event_record, false, cuEventRecord, handle, handle)                        \
  X(event_query, false, cuEventQuery, handle)                                  \
  X(event_synchronize, false, cuEventSynchronize, handle)                      \
  X(stream_flags, true, cuStreamGetFlags, handle, unsigned *)                  \
  X(context_flags, true, cuCtxGetFlags, unsigned *)                            \
  X(context_device, true, cuCtxGetDevice, int *)                               \
  X(context_id, true, cuCtxGetId, handle, unsigned long long *)                \
  X(context_record, true, cuCtxRecordEvent, handle, handle)                    \
  X(primary_state, true, cuDevicePrimaryCtxGetState, int, unsigned *, int *)   \
  X(pointer_attribute, true, cuPointerGetAttribute, void *, int, uintptr_t)

extern struct driver {
#define X(name, optional, symbol, ...) int (*name)(__VA_ARGS__);
  DRIVER_CALLS(X)
#undef X
} cu;

// Reports whether real belongs to the driver in cu, which the first call fills.
SELDOM bool driver_serves(void *real);
// Finds a symbol in the driver, or in a library preloaded after us.
SELDOM void *driver_symbol(const char *symbol);
bool driver_broken(int status);
void driver_after_fork(void);

// For as long as it lasts, our calls harm no graph capture.
struct scope {
  int mode;        // the thread's own capture mode
  handle previous; // its own context, if another was made current
  bool switched;
};

bool scope_open(struct scope *scope);
bool scope_enter(struct scope *scope, handle context);
void scope_leave(struct scope *scope);
void scope_close(struct scope *scope);

// Calls.

// Every hooked function takes only integers and pointers, at most eleven, and on
// both architectures the caller clears the stack. So one type fits them all. Those
// past a function's last are junk, as are the upper halves of 32-bit ones.
#define PARAMETERS                                                                                                \
  uintptr_t a0, uintptr_t a1, uintptr_t a2, uintptr_t a3, uintptr_t a4, uintptr_t a5, uintptr_t a6, uintptr_t a7, \
      uintptr_t a8, uintptr_t a9, uintptr_t a10
#define ARGUMENTS a0, a1, a2, a3, a4, a5, a6, a7, a8, a9, a10
typedef int function(PARAMETERS);

struct call;
typedef int hook(struct call *call);

// One version of one of the driver's functions.
struct form {
  const char *name; // for cuGetProcAddress
  int since, until; // the versions for which that gives this form; until is 0 for the latest
  const char *symbol, *per_thread_symbol;
  hook *hook;
  int call;   // as the launcher knows it
  int stream; // which argument is the stream, or -1 for the default stream
  int detail; // which is its size or its capture mode, or -1
};

struct call {
  const struct form *form;
  function *real;
  const uintptr_t *arg;
  struct thread *thread;
  handle on;        // the stream, event or context, for the launcher
  int64_t began;    // 0 for a call that the launcher is not told of
  int64_t cpu_from; // the thread's CPU clock when a wait found its work pending, or 0
  int program_errno;
  bool per_thread; // stream 0 is the per-thread stream
  bool small_copy;
};

hook hook_get_proc_address, hook_launch, hook_launch_config, hook_launch_graph, hook_enqueue, hook_record;
hook hook_copy_to_host, hook_copy, hook_copy_2d, hook_copy_3d, hook_free, hook_query;
hook hook_stream_sync, hook_event_sync, hook_context_sync, hook_context_sync_v2;
hook hook_event_create, hook_event_destroy, hook_stream_destroy, hook_context_destroy, hook_green_destroy;
hook hook_primary_release, hook_primary_reset, hook_capture_begin, hook_capture_end;

// The dlsym that would be called without us.
extern void *(*_Atomic next_dlsym)(void *, const char *);
void find_next_dlsym(void);
// Returns the hook that we export under a name, or NULL.
void *exported_hook(const char *symbol);

// Variables with the names of hooks.

extern atomic_bool variables_found;
bool is_variable(const void *address);
void variables_rebind(void);
void variables_after_fork(void);

// Events of our own.

struct event {
  handle handle; // 0 for none
  struct context *context;
  uint64_t life; // the context's, when the event was made
};

// Takes an event of the current context, or returns none.
struct event event_take(handle context);
void event_give(struct event *event);
bool event_alive(const struct event *event);
// Forget the events of one context (0 for all), or of all on a device.
void events_forget_context(handle context);
void events_forget_device(int device);
void event_set_blocking(handle event, bool blocking);
bool event_is_blocking(handle event);
void events_after_fork(void);

// Streams.

enum { HOLD_MARKS = 6, MARK_EVERY = 128 }; // so at most 896 of the program's operations are queued

// The events that show how far a stream is behind. They belong to whoever set taken.
struct marks {
  atomic_bool taken;
  _Atomic uint64_t due;            // the stream's count of operations at which to make the next
  struct event events[HOLD_MARKS]; // a ring, oldest first
  unsigned first, count;
  unsigned limit, limit_lasts; // a lower count at which launches are held, and for how many marks
  unsigned deepest, level;     // the most that were pending with no hold, and the marks since
  unsigned kept_up;            // how many in a row were done by the time of the next
  int64_t moved, pace;         // when a mark was last seen done, and how long one takes
  bool expired;                // a hold ran out, and the stream has not moved since
};

// Never freed, but used again for another stream.
struct stream {
  struct stream *next;
  handle handle;
  handle context;
  struct thread *owner;        // of a per-thread stream
  _Atomic uint64_t entered;    // calls to queue an operation that have begun
  _Atomic uint64_t queued;     // operations so far
  _Atomic uint64_t synced;     // how many of them a wait has seen done
  _Atomic uint64_t long_order; // queue_order when long work was last queued
  atomic_bool busy;            // work that may take long was queued since
  atomic_int exposed;          // waits that later work would get in front of
  struct thread *_Atomic capturer; // who began a capture here
  atomic_int capture_mode;
  struct marks marks;
};

extern _Atomic uint64_t queue_order; // rises before and after each operation on any stream
extern _Atomic uint64_t legacy_order; // queue_order when long work was last queued on a legacy stream
extern _Atomic uint64_t captures_begun;
extern _Atomic uint64_t streams_version; // changes when a stream is forgotten
extern atomic_int busy_streams, captures, global_captures;

// For stream_find, where the thread has not got the stream at hand.
SELDOM struct stream *stream_look_up(struct thread *t, handle h, handle context, bool add);
void stream_set_busy(struct stream *s, bool busy);
// Notes that the first queued operations of s are done.
void stream_synced(struct stream *s, uint64_t queued);
// Notes that a context is idle, unless something was queued since order.
void streams_synced(handle context, uint64_t order);
// A capture is counted from before it begins until after it has ended.
void stream_capture_begins(struct stream *s, struct thread *t, int mode);
void stream_capture_ended(struct stream *s);
// Forgets one stream, or for 0 all of them.
void streams_forget(handle h);
// Records event on the busy stream of a context that was fed last.
bool streams_record_latest(struct thread *t, handle context, handle event);
void streams_after_fork(void);

// Records a mark, and first sleeps if the stream is far behind.
SELDOM void hold_and_mark(struct call *call, struct stream *s, handle h);
void marks_reset(struct marks *marks);
// When observing, counts a launch that the driver seems to have held.
SELDOM void hold_observe(struct call *call, const struct stream *s);

// Threads.

enum { THREAD_POINTS = 32, THREAD_STREAMS = 8, THREAD_STREAKS = 64, FIRST_DOUBT = 16 };

struct point {
  uint64_t work, used;
  int64_t punctual; // waits in a row that ended soon after the spinning began; below 0 after one that did not
  struct rule_point rule;
};

// What a thread has learnt, made at its first long wait.
struct learning {
  struct rule_waiter waiter;
  struct rule_wait wait;
  struct point points[THREAD_POINTS], *last;
  uint64_t waits;
  int64_t done_at;   // when work was last seen done
  int64_t left_at;   // when a copy's spinning was last left to the driver
  int64_t copy_time; // of a small copy, once its work is done; it rises slowly
};

// Never freed: a new thread takes over that of one that ended, with what it learnt.
struct thread {
  struct thread *next;
  atomic_bool taken;
  atomic_int tid;
  struct shared_thread *record;

  uint64_t work, launches; // since the last wait
  int64_t first_launch;
  int *errno_place;
  unsigned unreported; // launches
  int doubt;    // waits still to be checked although nothing long seems queued
  atomic_int captures; // begun here, and not relaxed
  struct learning *learning;

  uint64_t streams_version, streams_found;
  struct cached_stream {
    handle handle, context;
    struct stream *stream;
  } streams[THREAD_STREAMS];

  atomic_int watch;          // a futex word: see sleep.c
  _Atomic uintptr_t watched; // the program's event, or a struct stream
  _Atomic uint64_t returns;  // counts hooked calls
  atomic_bool in_driver;     // in a call beside which cuEventCreate can block
  atomic_bool exposed;       // the real call has no place in the stream yet

  long slack; // the timer slack to put back, or 0
  struct streak {
    uint64_t key;
    int64_t length; // of brief waits; below 0 after a long one
  } streaks[THREAD_STREAKS];
};

extern struct settings {
  int64_t late_ns, cpu_ppm;
  bool observe;
} settings;

extern struct thread *_Atomic all_threads;
extern THREAD_LOCAL struct thread *self;

// Sets self and returns it. It stays NULL if there is no memory for it.
SELDOM struct thread *thread_begin(void);

// Reports to the launcher.
void report_seen(unsigned seen);
void report_launches(struct thread *t);
SELDOM void report_failure(const struct call *call, int status);
void report_wait(const struct call *call, int64_t end, int64_t cpu);
void report_recovery(void);
void report_unmet(const struct rule_unmet *unmet);
void report_trace(const struct call *call, int kind, int64_t start, int64_t end, uint64_t count);
extern struct shared_totals *_Atomic totals;
#define REPORT(field, n) __atomic_fetch_add(&totals->field, (uint64_t)(n), __ATOMIC_RELAXED)

// Sleeping.

extern atomic_int contexts_ending;

// Between these two the thread uses events and handles that another could take
// away, so it can be called back. If watch_begin fails, a context is ending.
bool watch_begin(struct thread *t, uintptr_t watched, bool exposed);
void watch_end(struct thread *t);
bool recalled(const struct thread *t);

// Makes threads stop sleeping and enter their real calls, where they would be
// without us: those that watch this, or for 0 all; and with only_exposed, only those.
void recall(const struct thread *caller, uintptr_t watched, bool only_exposed);

// Sleeps for ns, or until recalled, and returns how long that took.
int64_t sleep_for(struct call *call, int64_t from, int64_t ns);
void sleep_end(struct thread *t);

// Calls look(h), and sleeps by the rule, while it gives NOT_READY and the thread
// is not recalled. Reports whether the work is done.
bool look_until_done(struct call *call, int (*look)(handle), handle h);
// Takes the end of the real call, for a small copy.
void copy_ended(struct call *call, int64_t end);

// Waiting.

extern atomic_int event_waiters;
extern atomic_int frees_in_driver; // beside these, cuEventRecord blocks
extern atomic_int copies_on_legacy, copies_on_blocking; // that are asleep

// For recall_overtaken, where there may be such a wait.
SELDOM void recall_exposed(const struct thread *caller, const struct stream *s, handle h);

int wait_stream(struct call *call, handle h);
int wait_copy(struct call *call, handle h, size_t bytes);
int wait_event(struct call *call, handle event);
int wait_context(struct call *call, handle context);

#endif
