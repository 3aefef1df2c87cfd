//go:build cgo

// Starts the Go runtime at the library's first call, and keeps that start from
// changing the host. Until then there is no thread and no signal handler of ours,
// so the host may fork.
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

#include "_cgo_export.h"
#include "process.h"

// capi.mk provides these two. They are weak for `go test`, which links a program.
#define OF_THE_BUILD __attribute__((weak, visibility("hidden")))

extern void (*const gr_runtime_constructors[])(int, char **) OF_THE_BUILD;

extern struct {
  int32_t flags;
  _GoString_ name;
} runtime_signals[] __asm__("runtime.sigtable") OF_THE_BUILD;

int gr_forked;

// Held across a fork too, so that a child never sees half a start.
static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;
static int started;

// The runtime counts its processors, and its threads get theirs, from the thread
// that starts it. The first caller may have been pinned to one core since loading.
static cpu_set_t loader_cpus;
static int has_loader_cpus;

static void before_fork(void) { pthread_mutex_lock(&starting); }

static void in_parent(void) { pthread_mutex_unlock(&starting); }

static void in_child(void) {
  gr_forked = started;
  has_loader_cpus = 0; // a worker's cores are its own to choose
  pthread_mutex_unlock(&starting);
}

__attribute__((constructor(101))) static void at_load(void) {
  has_loader_cpus = sched_getaffinity(0, sizeof loader_cpus, &loader_cpus) == 0;
  pthread_atfork(before_fork, in_parent, in_child);
}

// Whether the table is that of Go 1.26 and 1.27, in its layout, length and flags.
// An entry's flags are compared first: in another layout, its name may be no pointer.
static int signal_table_is_known(void) {
  enum { NOTIFY = 1, KILL = 2, UNBLOCK = 128, IGNORE = 256 };
  static const struct {
    int signal, flags;
    const char *name;
  } known[] = {
      {SIGHUP, NOTIFY | KILL, "SIGHUP"},
      {SIGPIPE, NOTIFY, "SIGPIPE"},
      {SIGURG, NOTIFY | IGNORE, "SIGURG"},
      {SIGPROF, NOTIFY | UNBLOCK, "SIGPROF"},
      {64, NOTIFY, "signal 64"},
  };
  if (!runtime_signals) return 0;
  for (size_t i = 0; i < sizeof known / sizeof *known; i++) {
    _GoString_ name = runtime_signals[known[i].signal].name;
    ptrdiff_t length = strlen(known[i].name);
    if (runtime_signals[known[i].signal].flags != known[i].flags || name.n < length || name.n > 100 ||
        memcmp(name.p, known[i].name, length)) {
      return 0;
    }
  }
  return 1;
}

// Left alone, the runtime handles SIGPIPE and SIGURG, changes the flags of the host's
// handlers, and unblocks SIGPROF, SIGCHLD and SIGRTMIN on its own threads, where a
// handler without SA_ONSTACK would overrun a goroutine's stack. It does none of that
// for a signal with no flags in its table. Faults stay, and so do the C library's own.
static void leave_signals_to_host(void) {
  for (int s = 1; s <= SIGRTMAX; s++) {
    int fault = s == SIGSEGV || s == SIGBUS || s == SIGFPE, reserved = s > SIGSYS && s < SIGRTMIN;
    if (!fault && !reserved) runtime_signals[s].flags = 0;
  }
}

// Returns arguments, environment and auxiliary vector, laid out as the kernel does.
// The process's own may have been written over, by a server that sets its title.
// The runtime keeps the block, and reads the strings only while it starts.
static char **runtime_arguments(void) {
  static const unsigned long tags[] = {AT_PAGESZ, AT_RANDOM, AT_SECURE, AT_HWCAP, AT_HWCAP2, AT_SYSINFO_EHDR};
  enum { TAGS = sizeof tags / sizeof *tags };
  size_t variables = 0;
  while (environ && environ[variables]) variables++;
  // With no handler for SIGURG, the runtime must not send it. The first GODEBUG counts.
  char *debug, **block = calloc(4 + variables + 2 * (TAGS + 1), sizeof *block), **next = block;
  if (!block || asprintf(&debug, "GODEBUG=%s,asyncpreemptoff=1", getenv("GODEBUG") ?: "") < 0) {
    free(block);
    return NULL;
  }
  *next++ = "libgpuring";
  *next++ = NULL;
  *next++ = debug;
  for (size_t i = 0; i < variables; i++) *next++ = environ[i];
  *next++ = NULL;
  for (size_t i = 0; i < TAGS; i++) {
    unsigned long value = getauxval(tags[i]);
    if (!value) continue;
    *next++ = (char *)tags[i];
    *next++ = (char *)value;
  }
  return block;
}

// The runtime aborts if it cannot open its poller's two descriptors, and before
// that it may keep two files of its cgroup. Returns 0 or an errno.
static int try_descriptors(void) {
  int fds[4], count = 0;
  while (count < 4 && (fds[count] = eventfd(0, EFD_CLOEXEC)) >= 0) count++;
  int why = count < 4 ? errno : 0;
  while (count) close(fds[--count]);
  return why;
}

// The runtime's threads keep this one's cores, and its mask, which blocks everything.
static void *run_runtime(void *arguments) {
  if (has_loader_cpus) sched_setaffinity(0, sizeof loader_cpus, &loader_cpus);
  leave_signals_to_host();
  for (int i = 0; gr_runtime_constructors[i]; i++) gr_runtime_constructors[i](1, arguments);
  grStart();
  return NULL;
}

// Returns 0 or an errno.
static int start(void) {
  struct rlimit before, after;
  if (getrlimit(RLIMIT_NOFILE, &before)) return errno;
  int why = try_descriptors();
  if (why) return why;
  char **arguments = runtime_arguments();
  if (!arguments) return ENOMEM;
  pthread_t thread;
  if ((why = pthread_create(&thread, NULL, run_runtime, arguments))) {
    free(arguments[2]);
    free(arguments);
    return why;
  }
  pthread_join(thread, NULL);
  // Go's package syscall has raised the soft limit to one below the hard one.
  if (getrlimit(RLIMIT_NOFILE, &after) == 0 && after.rlim_max == before.rlim_max && after.rlim_cur == after.rlim_max - 1) {
    setrlimit(RLIMIT_NOFILE, &before);
  }
  return 0;
}

int gr_start_runtime(void) {
  pthread_mutex_lock(&starting);
  if (!started && !signal_table_is_known()) {
    pthread_mutex_unlock(&starting);
    return FAIL(GPURING_ERR_UNSUPPORTED, "this build cannot keep Go's runtime away from the program's signals, and so "
                                         "does not start: build it with make and Go 1.26 or 1.27");
  }
  int why = started ? 0 : start();
  started = !why;
  pthread_mutex_unlock(&starting);
  if (!why) return GPURING_OK;
  char text[256];
  snprintf(text, sizeof text, "gpuring: the library needs four descriptors and a thread to start: %s", strerror(why));
  return gr_fail(GPURING_ERR_IO, text, strlen(text));
}
