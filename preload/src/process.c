// The settings, each thread's state, fork, and the memory shared with the launcher.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "preload.h"

struct settings settings;
struct thread *_Atomic all_threads;
THREAD_LOCAL struct thread *self;

static struct shared *shared; // NULL with no launcher
static uint64_t trace_records;
static struct shared_process unshared;
static struct shared_process *_Atomic process = &unshared;
struct shared_totals *_Atomic totals = &unshared.totals;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; // for joining
static uint32_t pid;                                     // 0 until the first hook
static atomic_bool started;
static pthread_key_t thread_key;

void report_seen(unsigned seen) {
  if (shared && ~LOAD(shared->seen) & seen) __atomic_fetch_or(&shared->seen, seen, __ATOMIC_RELAXED);
}

static bool take(uint32_t *owner, uint32_t *used, uint32_t index) {
  uint32_t none = 0;
  if (LOAD(*owner) || !__atomic_compare_exchange_n(owner, &none, pid, false, __ATOMIC_ACQ_REL, __ATOMIC_RELAXED)) {
    return false;
  }
  uint32_t seen = LOAD(*used);
  for (int tries = 0; seen <= index && tries < SHARED_THREADS; tries++) {
    if (__atomic_compare_exchange_n(used, &seen, index + 1, false, __ATOMIC_ACQ_REL, __ATOMIC_RELAXED)) break;
  }
  return true;
}

static struct shared_process *record_of(uint32_t of) {
  uint32_t used = LOAD(shared->processes_used);
  for (uint32_t i = 0; i < used && i < SHARED_PROCESSES; i++) {
    if (LOAD(shared->processes[i].pid) == of) return &shared->processes[i];
  }
  return NULL;
}

static struct shared_process *take_process_record(void) {
  struct shared_process *p = record_of(pid);
  for (uint32_t i = 0; !p && i < SHARED_PROCESSES; i++) {
    if (!take(&shared->processes[i].pid, &shared->processes_used, i)) continue;
    p = &shared->processes[i];
    STORE(p->since_ns, (uint64_t)now());
  }
  if (!p) report_seen(SEEN_FULL);
  return p ? p : &shared->others;
}

static struct shared_thread *take_thread_record(int tid) {
  for (uint32_t i = 0; i < SHARED_THREADS; i++) {
    if (!take(&shared->threads[i].pid, &shared->threads_used, i)) continue;
    STORE(shared->threads[i].tid, (uint32_t)tid);
    return &shared->threads[i];
  }
  report_seen(SEEN_FULL);
  return NULL;
}

static void free_thread_record(struct shared_thread *record) {
  STORE(record->since_ns, 0);
  STORE(record->pid, 0);
}

static void thread_ended(void *state) {
  struct thread *t = state;
  report_launches(t);
  if (t->record) free_thread_record(t->record);
  self = NULL;
  t->taken = false;
}

// CUDA cannot be used across a fork, so the child starts with nothing.
static void forked(void) {
  lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  if (self) pthread_setspecific(thread_key, NULL);
  self = NULL;
  all_threads = NULL;
  pid = 0;
  contexts_ending = event_waiters = frees_in_driver = copies_on_legacy = copies_on_blocking = 0;
  driver_after_fork();
  variables_after_fork();
  streams_after_fork();
  events_after_fork();
}

static int64_t number(const char *variable, double scale, double least, double most) {
  const char *text = getenv(variable);
  char *end;
  double value = text ? strtod(text, &end) : 0;
  return text && !*end && value >= least && value <= most ? (int64_t)(value * scale + 0.5) : 0;
}

// Only a file that cannot shrink is mapped: touching a page past its end would kill the program.
static void map_shared(const char *path, const char *token) {
  int fd = open(path, O_RDWR | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
  if (fd < 0) return;
  int seals = fcntl(fd, F_GET_SEALS);
  off_t size = seals >= 0 && seals & F_SEAL_SHRINK ? lseek(fd, 0, SEEK_END) : 0;
  struct shared *s = MAP_FAILED;
  if (size >= (off_t)sizeof *s) s = mmap(NULL, (size_t)size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  close(fd);
  if (s == MAP_FAILED) return;
  if (LOAD(s->magic) != SHARED_MAGIC || strncmp(s->token, token, SHARED_TOKEN_BYTES)) {
    munmap(s, (size_t)size);
    return;
  }
  uint64_t records = LOAD(s->trace_records), room = ((size_t)size - sizeof *s) / sizeof(struct shared_trace);
  trace_records = records <= room ? records : 0;
  shared = s;
}

// An exec ends the other threads wherever they are, and the calls they were in.
static void forget_previous_image(void) {
  uint32_t me = (uint32_t)getpid(), used = LOAD(shared->threads_used);
  struct shared_process *p = record_of(me);
  if (!p) return;
  STORE(p->fault, 0);
  for (uint32_t i = 0; i < used && i < SHARED_THREADS; i++) {
    if (LOAD(shared->threads[i].pid) == me) free_thread_record(&shared->threads[i]);
  }
}

static int note_library(struct dl_phdr_info *info, size_t size, void *unused) {
  (void)size, (void)unused;
  if (strstr(info->dlpi_name, "/libamdhip64")) report_seen(SEEN_HIP);
  if (strstr(info->dlpi_name, "/libcuda.so")) report_seen(SEEN_DRIVER);
  return 0;
}

static void note_libraries(void) {
  if (shared) dl_iterate_phdr(note_library, NULL);
}

__attribute__((destructor)) static void stop(void) {
  if (self) report_launches(self);
  note_libraries();
}

// Calls that other libraries' constructors make before this one pass through.
__attribute__((constructor)) static void start(void) {
  int program_errno = errno;
  settings.late_ns = number("GPURING_RUN_LATE_US", 1e3, 1, 1e6);
  settings.cpu_ppm = number("GPURING_RUN_CPU", 1e6, 0.001, 1);
  settings.observe = number("GPURING_RUN_OBSERVE", 1, 1, 1);
  const char *path = getenv("GPURING_RUN_MEMORY"), *token = getenv("GPURING_RUN_TOKEN");
  if (path && token) map_shared(path, token);
  if (shared) forget_previous_image();
  report_seen(SEEN_LOADED);
  note_libraries();
  started = pthread_key_create(&thread_key, thread_ended) == 0 && pthread_atfork(NULL, NULL, forked) == 0;
  errno = program_errno;
}

static struct thread *take_thread(void) {
  for (struct thread *t = all_threads; t; t = t->next) {
    if (!atomic_exchange(&t->taken, true)) return t;
  }
  struct thread *t = calloc(1, sizeof *t);
  if (!t) return NULL;
  t->taken = true;
  t->next = all_threads;
  return all_threads = t;
}

static struct thread *join(void) {
  pthread_mutex_lock(&lock);
  if (!pid) {
    pid = (uint32_t)getpid();
    if (shared) process = take_process_record();
    totals = &process->totals;
    report_seen(SEEN_DRIVER | SEEN_HOOK);
  }
  struct thread *t = take_thread();
  pthread_mutex_unlock(&lock);
  if (!t) return NULL;

  t->tid = (int)syscall(SYS_gettid);
  t->record = shared ? take_thread_record(t->tid) : NULL;
  t->work = t->launches = 0;
  t->first_launch = 0;
  t->doubt = FIRST_DOUBT;
  t->errno_place = &errno;
  pthread_setspecific(thread_key, t);
  return t;
}

struct thread *thread_begin(void) {
  if (!started) return NULL;
  int program_errno = errno;
  self = join();
  errno = program_errno;
  return self;
}

void report_failure(const struct call *call, int status) {
  struct shared_process *p = process;
  if (!driver_broken(status) || LOAD(p->fault)) return;
  STORE(p->fault_call, (uint32_t)call->form->call);
  if (!__atomic_exchange_n(&p->fault, (uint32_t)status, __ATOMIC_ACQ_REL)) {
    __atomic_fetch_add(&p->faults, 1, __ATOMIC_RELAXED);
  }
}

void report_launches(struct thread *t) {
  if (t->unreported) REPORT(launches, t->unreported);
  t->unreported = 0;
}

void report_recovery(void) { STORE(process->fault, 0); }

void report_unmet(const struct rule_unmet *unmet) {
  if (!shared) return;
  STORE(shared->unmet_late_us, (uint32_t)(unmet->late_ns / US));
  STORE(shared->unmet_cpu_ppm, (uint32_t)unmet->cpu_ppm);
}

void report_wait(const struct call *call, int64_t end, int64_t cpu) {
  report_launches(call->thread);
  REPORT(waits, 1);
  REPORT(waited_ns, end - call->began);
  REPORT(cpu_ns, cpu);
  __atomic_fetch_add(&process->by_call[call->form->call - CALL_STREAM], 1, __ATOMIC_RELAXED);
  report_trace(call, TRACE_WAIT, call->began, end, call->thread->launches);
}

void report_trace(const struct call *call, int kind, int64_t start, int64_t end, uint64_t count) {
  if (!trace_records) return;
  uint64_t n = __atomic_fetch_add(&shared->trace_next, 1, __ATOMIC_RELAXED);
  struct shared_trace *r = (struct shared_trace *)(shared + 1) + (n & (trace_records - 1));
  STORE(r->stamp, 0);
  STORE(r->start_ns, (uint64_t)start);
  STORE(r->end_ns, (uint64_t)end);
  STORE(r->on, call->on);
  STORE(r->work, kind == TRACE_WAIT ? call->thread->work : 0);
  STORE(r->count, count);
  STORE(r->pid, pid);
  STORE(r->tid, (uint32_t)call->thread->tid);
  STORE(r->kind, (uint32_t)kind);
  STORE(r->call, (uint32_t)call->form->call);
  STORE(r->stamp, n + 1);
}
