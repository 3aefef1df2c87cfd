// Sleeping and looking by the rule, and calling a sleeper back.
//
// Without us a waiting thread would be inside the driver, where its call has
// taken effect. Asleep in a hook it is not, so another thread could change what
// the call will mean: by recording its event again, destroying its stream or
// context, or queuing work before its copy. The hooks of those calls first
// recall the sleeper, and go on once it is in the driver.
//
//   IDLE -> WATCHING -> IDLE                by the thread
//           WATCHING -> RECALLED            by another
//                       RECALLED -> IDLE    by the thread, before a real call that may take long
#define _GNU_SOURCE
#include <linux/futex.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "preload.h"

enum { IDLE, WATCHING, RECALLED };

// A copy that is queued behind its work ends some microseconds sooner than one that
// is made after it. So where the work has often ended soon after the spinning began,
// the driver is left to do that spinning. If it then spins long, that stops in proportion.
#define PUNCTUAL (150 * US)
#define SPIN_PER_PUNCTUAL_WAIT (10 * US)
enum { PUNCTUAL_STREAK = 32 };

// A recalled thread is taken to be in the driver once its call has returned, or has
// used this much CPU, or has lasted this long. The limit is for one that is stopped.
#define ENTRY_CPU (100 * US)
#define ENTRY_TIME (50 * MS)
#define RECALL_LIMIT (1000 * MS)
#define RECALL_NAP (30 * US)

atomic_int contexts_ending;

// Unlike nanosleep, this is no cancellation point.
static void futex_sleep(atomic_int *word, int value, int64_t ns) {
  struct timespec t = {ns / (1000 * MS), ns % (1000 * MS)};
  syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, &t);
}

bool watch_begin(struct thread *t, uintptr_t watched, bool exposed) {
  atomic_store_explicit(&t->watched, watched, memory_order_relaxed);
  atomic_store_explicit(&t->exposed, exposed, memory_order_relaxed);
  t->watch = WATCHING;
  if (!contexts_ending) return true;
  watch_end(t);
  return false;
}

void watch_end(struct thread *t) { atomic_store_explicit(&t->watch, IDLE, memory_order_release); }

bool recalled(const struct thread *t) { return t->watch == RECALLED; }

// The kernel's name for the CPU clock of a thread of this process.
static clockid_t cpu_clock(int tid) { return (clockid_t)(~(unsigned)tid << 3 | 6); }

static void await_entry(struct thread *t, uint64_t returns) {
  atomic_int never = 0;
  for (int64_t limit = now() + RECALL_LIMIT; recalled(t) && now() < limit;) futex_sleep(&never, 0, RECALL_NAP);
  clockid_t clock = cpu_clock(t->tid);
  int64_t enough = clock_ns(clock) + ENTRY_CPU, limit = now() + ENTRY_TIME;
  while (t->returns == returns && clock_ns(clock) < enough && now() < limit) futex_sleep(&never, 0, RECALL_NAP);
}

void recall(const struct thread *caller, uintptr_t watched, bool only_exposed) {
  for (struct thread *t = all_threads; t; t = t->next) {
    uint64_t returns = t->returns;
    int state = t->watch;
    if (t == caller || state == IDLE || (watched && t->watched != watched) || (only_exposed && !t->exposed)) continue;
    if (!atomic_compare_exchange_strong(&t->watch, &state, RECALLED) && state == IDLE) continue;
    syscall(SYS_futex, &t->watch, FUTEX_WAKE_PRIVATE, 1);
    await_entry(t, returns);
  }
}

int64_t sleep_for(struct call *call, int64_t from, int64_t ns) {
  struct thread *t = call->thread;
  if (!t->slack) {
    t->slack = syscall(SYS_prctl, PR_GET_TIMERSLACK, 0L, 0L, 0L, 0L);
    if (t->slack > 1) prctl(PR_SET_TIMERSLACK, 1UL);
  }
  futex_sleep(&t->watch, WATCHING, ns);
  int64_t took = now() - from;
  REPORT(slept_ns, took);
  REPORT(sleeps, 1);
  report_trace(call, TRACE_SLEEP, from, from + took, (uint64_t)ns);
  return took;
}

void sleep_end(struct thread *t) {
  if (t->slack > 1) prctl(PR_SET_TIMERSLACK, (unsigned long)t->slack);
  t->slack = 0;
}

static struct learning *learning_of(struct thread *t) {
  if (!t->learning && (t->learning = calloc(1, sizeof *t->learning))) {
    rule_waiter_init(&t->learning->waiter, settings.late_ns, settings.cpu_ppm);
  }
  return t->learning;
}

static void learn(struct learning *l, int64_t done, int64_t spun) {
  struct rule_unmet unmet;
  l->last->punctual = spun < PUNCTUAL ? l->last->punctual + 1 : -spun / SPIN_PER_PUNCTUAL_WAIT;
  rule_done(&l->wait, &l->waiter, &l->last->rule, done);
  if (rule_review(&l->waiter, &unmet)) report_unmet(&unmet);
}

static struct point *point_of(struct learning *l, uint64_t work) {
  struct point *p = l->points, *oldest = p;
  for (; p < l->points + THREAD_POINTS && !(p->used && p->work == work); p++) {
    if (p->used < oldest->used) oldest = p;
  }
  if (p == l->points + THREAD_POINTS) {
    p = oldest;
    p->work = work;
    p->punctual = 0;
    if (l->last) rule_point_inherit(&p->rule, &l->last->rule);
  }
  p->used = ++l->waits;
  return l->last = p;
}

static int64_t sleep_and_learn(struct call *call, struct learning *l, int64_t from, int64_t ns) {
  int64_t cpu = rule_wants_cpu(&l->waiter) ? clock_ns(CLOCK_THREAD_CPUTIME_ID) : -1;
  int64_t took = sleep_for(call, from, ns);
  if (cpu >= 0) cpu = clock_ns(CLOCK_THREAD_CPUTIME_ID) - cpu;
  if (took >= ns) rule_slept(&l->waiter, ns, took, cpu); // or a signal cut it short
  return from + took;
}

bool look_until_done(struct call *call, int (*look)(handle), handle h) {
  struct thread *t = call->thread;
  int status = look(h);
  struct learning *l = status == NOT_READY ? learning_of(t) : NULL;
  if (!l) return status == OK;

  call->cpu_from = clock_ns(CLOCK_THREAD_CPUTIME_ID) - (now() - call->began);
  struct point *p = point_of(l, mix(t->work ? t->work : call->on, (uint64_t)call->form->call));
  int64_t at = now(), looks_from = call->began, spun_from = 0;
  uint64_t looks = 1;
  rule_begin(&l->wait, &l->waiter, &p->rule, at, t->first_launch);
  while ((status = look(h)) == NOT_READY && !recalled(t)) {
    at = now();
    looks++;
    int64_t ns = rule_pending(&l->wait, &l->waiter, at, 0);
    if (ns > 0) {
      report_trace(call, TRACE_LOOKS, looks_from, at, looks);
      looks_from = sleep_and_learn(call, l, at, ns);
      looks = 0;
      continue;
    }
    sleep_end(t); // now, and not when the program is waiting for us
    if (!spun_from) spun_from = at;
    if (call->small_copy && p->punctual >= PUNCTUAL_STREAK) {
      l->left_at = at;
      break;
    }
  }
  at = now();
  report_trace(call, TRACE_LOOKS, looks_from, at, looks + (status != NOT_READY));
  sleep_end(t);
  if (status != OK) return false;
  learn(l, l->done_at = at, spun_from ? at - spun_from : 0);
  return true;
}

void copy_ended(struct call *call, int64_t end) {
  struct learning *l = call->thread->learning;
  if (!l) return;
  if (l->done_at > call->began) l->copy_time = clamp(end - l->done_at, 0, l->copy_time + l->copy_time / 4 + US);
  if (l->left_at <= call->began) return;
  int64_t done = clamp(end - l->copy_time, l->left_at, end);
  rule_pending(&l->wait, &l->waiter, done, 0); // the driver was looking all the while
  learn(l, done, done - l->left_at);
}
