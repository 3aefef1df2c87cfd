#include "sleep.h"

#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "rule.h"

// A look takes the driver a fraction of a microsecond, and Python a few. After a longer gap, the
// thread has done something else. Right after a sleep everything is slower.
#define GAP (6 * US)
#define GAP_AFTER_SLEEP (30 * US)
enum { MOST_GAPS = 4 }; // in a row, between the queries of one wait

// No sleep fits into a wait this short. One that was, after the same launches, spins this long unruled.
#define BRIEF (20 * US)

// Reading the CPU clock is a system call. A call that is shorter than this is taken to have spun,
// and a longer one starts from a reading that is up to this old.
#define MEASURED (100 * US)
#define CPU_READING_LASTS MS

// A launch that waits after this many that did not is behind a full queue, and there is no hurry. It
// sleeps for a share of the time that the launches have taken, but no longer than a thousand
// empty kernels run, unless it has waited for many times that already.
enum { FAR_AHEAD = 64, AHEAD_SHARE = 128, HELD_SHARE = 32 };
#define SHORTEST_HOLD (50 * US)
#define USUAL_HOLD MS
#define LONGEST_HOLD (10 * MS)

enum { POINTS = 32 };

// Never freed: a new thread takes over that of one that has ended, with what it learnt.
struct learning {
  struct learning *next;
  bool taken;
  struct rule_waiter waiter;
  struct rule_wait wait;
  uint64_t waits, keys[POINTS], used[POINTS];
  struct rule_point points[POINTS], *point;
};

HOT_DATA struct settings settings;
THREAD_LOCAL struct waiter waiter;

static struct learning *all_learning;
static pthread_key_t learning_key;
static bool prepared;
static uint32_t unhooked_name, yield_name;

static int64_t number(const char *variable, double scale, double least, double most) {
  const char *text = getenv(variable);
  char *end;
  double value = text ? strtod(text, &end) : 0;
  return text && !*end && value >= least && value <= most ? (int64_t)(value * scale + 0.5) : 0;
}

void sleep_read_settings(void) {
  settings.late_ns = number("GPURING_RUN_LATE_US", 1e3, 1, 1e6);
  settings.cpu_ppm = number("GPURING_RUN_CPU", 1e6, 0.001, 1);
  settings.observe = number("GPURING_RUN_OBSERVE", 1, 1, 1);
  settings.polls = number("GPURING_RUN_POLLS", 1, 1, 1);
}

static void thread_ended(void *learning) {
  waiter.learning = NULL;
  waiter.ruled = false;
  STORE(((struct learning *)learning)->taken, false);
}

void sleep_prepare(void) {
  if (prepared) return;
  prepared = !pthread_key_create(&learning_key, thread_ended);
  unhooked_name = record_name(NAME_CALL, "other", strlen("other"));
  yield_name = record_name(NAME_CALL, "sched_yield", strlen("sched_yield"));
}

// It does not call malloc, whose own locks may be what yields.
static SELDOM struct learning *take_learning(void) {
  if (!prepared) return NULL;
  KEEP_ERRNO;
  struct learning *l = LOAD(all_learning);
  while (l && __atomic_exchange_n(&l->taken, true, __ATOMIC_ACQUIRE)) l = l->next;
  if (!l) {
    if ((l = mmap(NULL, sizeof *l, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) == MAP_FAILED) return NULL;
    l->taken = true;
    l->point = l->points;
    rule_waiter_init(&l->waiter, settings.late_ns, settings.cpu_ppm);
    while (!__atomic_compare_exchange_n(&all_learning, &l->next, l, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) continue;
  }
  pthread_setspecific(learning_key, l);
  return waiter.learning = l;
}

// Finds what is known of a kind of wait. A new kind replaces the one that was used longest ago.
static void choose_point(struct learning *l, uint64_t key) {
  size_t i = 0, oldest = 0;
  for (; i < POINTS && l->keys[i] != key; i++) {
    if (l->used[i] < l->used[oldest]) oldest = i;
  }
  if (i == POINTS) {
    l->keys[i = oldest] = key;
    if (l->waits) rule_point_inherit(&l->points[i], l->point);
  }
  l->used[i] = ++l->waits;
  l->point = &l->points[i];
}

static void read_cpu(int64_t at) {
  waiter.cpu = clock_ns(CLOCK_THREAD_CPUTIME_ID);
  waiter.cpu_at = at;
}

static void restore_slack(void *slack) { syscall(SYS_prctl, PR_SET_TIMERSLACK, slack, 0L, 0L, 0L); }

// Unlike libc's sleeps, this is no cancellation point. A signal ends it, and the driver looks again.
static void sleep_exactly(int64_t ns) {
  KEEP_ERRNO;
  struct _pthread_cleanup_buffer cleanup;
  long slack = syscall(SYS_prctl, PR_GET_TIMERSLACK, 0L, 0L, 0L, 0L);
  _pthread_cleanup_push(&cleanup, restore_slack, (void *)slack);
  if (slack > 1) syscall(SYS_prctl, PR_SET_TIMERSLACK, 1L, 0L, 0L, 0L);
  syscall(SYS_nanosleep, &(struct timespec){ns / (1000 * MS), ns % (1000 * MS)}, NULL);
  _pthread_cleanup_pop(&cleanup, slack > 1);
}

static void trace_looks(int64_t until) {
  struct waiter *w = &waiter;
  if (!w->looks) return;
  record_trace(&(struct shared_trace){.kind = TRACE_LOOKS, .start_ns = w->looks_from, .end_ns = until, .count = w->looks});
  w->looks = 0;
}

static void sleep_from(int64_t at, int64_t ns) {
  struct waiter *w = &waiter;
  struct rule_waiter *host = w->ruled ? &w->learning->waiter : NULL;
  trace_looks(at);
  int64_t cpu = host && rule_wants_cpu(host) ? clock_ns(CLOCK_THREAD_CPUTIME_ID) : -1;
  sleep_exactly(ns);
  if (cpu >= 0) cpu = clock_ns(CLOCK_THREAD_CPUTIME_ID) - cpu;
  int64_t took = now() - at;
  if (host) rule_slept(host, ns, took, cpu);
  w->slept += took;
  w->spun -= took;
  w->left = at + took;
  ADD(process->totals.slept_ns, took);
  ADD(process->totals.sleeps, 1);
  record_trace(&(struct shared_trace){.kind = TRACE_SLEEP, .start_ns = at, .end_ns = w->left, .count = ns});
}

static bool far_ahead(void) { return waiter.in == IN_QUEUING && waiter.launches >= FAR_AHEAD; }

static uint64_t brief_bit(void) { return UINT64_C(1) << (waiter.key >> 58); }

// A wait is told from others by the call, and by what was launched before it. The later waits of
// one call, such as those for each piece of a large copy, are a kind of their own.
static void begin_wait(int64_t at) {
  struct waiter *w = &waiter;
  if (!w->since) STORE(thread->since_ns, w->since = at);
  w->key = mix(mix(w->work ? w->work : w->on, w->call), w->looked) | 1;
  if (w->in != NO_CALL && !w->looked && !(w->brief & brief_bit()) && at - w->since < MEASURED) read_cpu(at);
  w->began = at;
  w->looked = true;
}

static HOT void end_wait(void) {
  struct waiter *w = &waiter;
  struct learning *l = w->learning;
  struct rule_unmet unmet;
  trace_looks(w->left);
  if (w->ruled) {
    rule_done(&l->wait, &l->waiter, l->point, w->left);
    if (rule_review(&l->waiter, &unmet) && shared) {
      STORE(shared->unmet_late_us, (uint32_t)(unmet.late_ns / US));
      STORE(shared->unmet_cpu_ppm, (uint32_t)unmet.cpu_ppm);
    }
  }
  w->brief = w->left - w->began < BRIEF ? w->brief | brief_bit() : w->brief & ~brief_bit();
  w->spun += w->left - w->began;
  w->began = 0;
  w->ruled = w->woke = false;
}

static int64_t length_of_sleep(int64_t at, bool may_be_working) {
  struct waiter *w = &waiter;
  if (settings.observe) return 0;
  if (far_ahead()) {
    int64_t usual = clamp((at - w->first_launch) / AHEAD_SHARE, SHORTEST_HOLD, USUAL_HOLD);
    return clamp((at - w->began) / HELD_SHARE, usual, LONGEST_HOLD);
  }
  if (!w->ruled) {
    if ((may_be_working || w->brief & brief_bit()) && at - w->began < BRIEF) return 0;
    struct learning *l = w->learning ? w->learning : take_learning();
    if (!l) return 0;
    choose_point(l, w->key);
    rule_begin(&l->wait, &l->waiter, l->point, w->began, w->first_launch);
    w->ruled = true;
  }
  return rule_pending(&w->learning->wait, &w->learning->waiter, at, 0);
}

static bool after_gap(int64_t at) { return waiter.began && at - waiter.left > (waiter.woke ? GAP_AFTER_SLEEP : GAP); }

static HOT bool look(int64_t at, bool may_be_working) {
  struct waiter *w = &waiter;
  if (!w->began) begin_wait(at);
  if (!w->looks++) w->looks_from = at;
  w->left = at;
  int64_t ns = length_of_sleep(at, may_be_working);
  if (ns > 0) sleep_from(at, ns);
  else if (w->looks == 1) w->left = now(); // the start of a wait takes time, which is no gap
  return w->woke = ns > 0;
}

// Takes a look outside any hooked call.
static bool look_between_calls(int64_t at, uint32_t call, uint64_t on) {
  struct waiter *w = &waiter;
  if (w->since && (after_gap(at) || w->call != call || w->on != on)) sleep_end(false);
  w->call = call;
  w->on = on;
  return look(at, call != unhooked_name);
}

// A query tells when the wait has ended. So one gap, as from an interrupt or cold caches, only costs a sleep.
void sleep_before_query(uint32_t call, uint64_t on) {
  int64_t at = now();
  bool gap = after_gap(at);
  waiter.gaps = gap ? waiter.gaps + 1 : 0;
  if (!gap || !waiter.ruled || waiter.gaps > MOST_GAPS) look_between_calls(at, call, on);
}

// The driver's own threads, which make no call, are left as they are.
HOT int sleep_driver_yields(void) {
  struct waiter *w = &waiter;
  bool slept;
  if (!thread) return sched_yield();
  if (w->in == NO_CALL) { // it came in by a private table
    slept = look_between_calls(now(), unhooked_name, 0);
    STORE(thread->poll_seen_ns, w->left);
    STORE(thread->poll_on, 0);
    STORE(thread->poll_call, unhooked_name);
    STORE(thread->poll_since_ns, w->since);
  } else {
    int64_t at = now();
    if (w->in != IN_SYNC && after_gap(at)) end_wait();
    if (!w->looked) {
      record_seen(SEEN_YIELD);
      STORE(thread->yielded, LOAD(thread->call));
    }
    slept = look(at, false);
  }
  if (slept || !(settings.program_yields || w->in == IN_QUEUING)) return 0; // it would not have yielded plain
  int result = sched_yield();
  w->left = now();
  return result;
}

int sleep_program_yields(void) {
  static THREAD_LOCAL int64_t first, last;
  static THREAD_LOCAL bool slept;
  if (waiter.in != NO_CALL) return sched_yield();
  // A thread that yields now and then gets no record.
  int64_t at = now();
  if (at - last > (slept ? GAP_AFTER_SLEEP : GAP)) first = at;
  if (!thread && at - first >= BRIEF) record_thread();
  slept = thread && !waiter.queried && look_between_calls(at, yield_name, 0);
  waiter.queried = false;
  int result = slept ? 0 : sched_yield();
  waiter.left = last = now();
  return result;
}

HOT void sleep_time_call(void) {
  STORE(thread->since_ns, waiter.since = now());
  if (waiter.since - waiter.cpu_at > CPU_READING_LASTS) read_cpu(waiter.since);
}

// Returns the CPU used in a call. The thread is taken to have run from the last reading to its start.
static int64_t cpu_of_call(int64_t end) {
  struct waiter *w = &waiter;
  int64_t length = end - w->since, before = w->cpu + w->since - w->cpu_at;
  if (length < MEASURED || w->in == NO_CALL || w->since - w->cpu_at > CPU_READING_LASTS) return length - w->slept;
  read_cpu(end);
  return clamp(w->cpu - before, 0, length);
}

HOT void sleep_end(bool synchronises) {
  struct waiter *w = &waiter;
  if (w->began) end_wait();
  int64_t end = w->in == NO_CALL ? w->left : now(), cpu = cpu_of_call(end), looking = w->spun + w->slept;
  bool is_long = end - w->since >= MEASURED;

  // What a copy uses beyond its looks, it uses to move pageable memory, unless waking can account for it.
  if (w->in == IN_COPY && is_long && cpu - w->spun > w->slept / 8 + BRIEF) {
    ADD(process->totals.copying_ns, cpu - w->spun);
    cpu = w->spun;
  } else if (synchronises && !w->looked && is_long) {
    if (cpu > clamp((end - w->since) / 2, 0, CPU_READING_LASTS / 2)) ADD(process->totals.unserved_ns, cpu);
    else if (end - w->since > CPU_READING_LASTS) record_seen(SEEN_BLOCKING);
  }
  if (synchronises) ADD(process->totals.waits, 1);
  bool by_driver = w->looked && (w->in != NO_CALL || w->call == unhooked_name);
  if (synchronises || by_driver || w->slept) {
    record_wait(&(struct shared_trace){.kind = w->in == IN_QUEUING ? TRACE_HOLD : TRACE_WAIT, .call = w->call, .on = w->on,
                                       .start_ns = w->since, .end_ns = end, .work = w->work, .count = w->launches}, cpu);
  }

  // A brief wait may have had nothing to do with the launches, and leaves them for the next. A thread
  // that is far ahead stays so until it synchronises.
  w->synced |= synchronises;
  if (looking >= BRIEF && (synchronises || w->launches < FAR_AHEAD)) w->work = w->launches = w->first_launch = 0;
  w->since = w->spun = w->slept = 0;
  w->looked = false;
}
