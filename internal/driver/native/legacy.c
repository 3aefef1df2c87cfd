// Driver calls whose progress another thread can follow. See legacy.go.
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "scope.h"

static int64_t read_clock(clockid_t clock) {
  struct timespec t = {0};
  clock_gettime(clock, &t);
  return t.tv_sec * 1000000000 + t.tv_nsec;
}

static void note_entry(gn_progress *p) {
  p->thread = syscall(SYS_gettid);
  pthread_getcpuclockid(pthread_self(), &p->clock);
  p->cpu = read_clock(p->clock);
  __atomic_store_n(&p->stage, GN_ENTERED, __ATOMIC_RELEASE);
}

static gn_result note_return(gn_progress *p, scope *c) {
  gn_result result = leave(c);
  __atomic_store_n(&p->stage, GN_RETURNED, __ATOMIC_RELEASE);
  return result;
}

// Gives the context the flag that lets its syncs sleep. The value is the schedule to restore.
gn_result gn_flag_blocking(gn_device d, gn_progress *p) {
  scope c;
  unsigned flags = GN_SCHEDULE_BLOCKING;
  note_entry(p);
  if (enter(&c, d) && TRY(c, context_flags, &flags) && (flags & GN_SCHEDULE) != GN_SCHEDULE_BLOCKING) {
    TRY(c, context_set_flags, (flags & ~GN_SCHEDULE) | GN_SCHEDULE_BLOCKING);
  }
  c.result.value = flags & GN_SCHEDULE;
  return note_return(p, &c);
}

// A flag that was there before, or a schedule that the program has set since, is left alone.
gn_result gn_restore_schedule(gn_device d, unsigned schedule, gn_progress *p) {
  scope c;
  unsigned flags;
  note_entry(p);
  if (enter(&c, d) && schedule != GN_SCHEDULE_BLOCKING && TRY(c, context_flags, &flags) && (flags & GN_SCHEDULE) == GN_SCHEDULE_BLOCKING) {
    TRY(c, context_set_flags, (flags & ~GN_SCHEDULE) | schedule);
  }
  return note_return(p, &c);
}

gn_result gn_legacy_sync(gn_device d, gn_progress *p) {
  scope c;
  if (enter(&c, d) && not_capturing(&c, GN_STREAM_LEGACY)) {
    note_entry(p);
    TRY(c, stream_sync, GN_STREAM_LEGACY);
  }
  return note_return(p, &c);
}

static int is_runnable(int thread) {
  char text[64] = {0};
  snprintf(text, sizeof text, "/proc/self/task/%d/stat", thread);
  int fd = open(text, O_RDONLY | O_CLOEXEC);
  if (fd < 0) return 0;
  const char *name_end = read(fd, text, sizeof text - 1) > 0 ? strrchr(text, ')') : NULL;
  close(fd);
  return name_end && !strncmp(name_end, ") R", 3);
}

// Returns the call's stage, having first let its thread run. A call is waiting once that thread
// sleeps or has spun. Time alone does not show that, since the thread may have lost its core.
int gn_stage(gn_progress *p) {
  enum { SPUN_NS = 200000 };
  sched_yield();
  int stage = __atomic_load_n(&p->stage, __ATOMIC_ACQUIRE);
  return stage == GN_ENTERED && (!is_runnable(p->thread) || read_clock(p->clock) - p->cpu >= SPUN_NS) ? GN_WAITING : stage;
}
