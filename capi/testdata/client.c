// A host of the library: client DRIVER CASE. With the driver cuda it plays an
// engine on the stand-in that GPURING_CUDA_LIBRARY names.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <gpuring.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "check.h"

#define CU(name, ...) OK(((int (*)())dlsym(cuda, #name))(__VA_ARGS__))

static void *cuda, *context, *busy, *gate;

static void load_kernel(void) {
  void *module;
  CU(cuModuleLoadData, &module, "any image");
  CU(cuModuleGetFunction, &busy, module, "busy");
  CU(cuModuleGetFunction, &gate, module, "gate");
}

static void start_engine(void) {
  CHECK(cuda = dlopen(getenv("GPURING_CUDA_LIBRARY"), RTLD_NOW));
  CU(cuInit, 0);
  CU(cuDevicePrimaryCtxRetain, &context, 0);
  CU(cuCtxSetCurrent, context);
  load_kernel();
}

static gpuring_stream new_stream(void) {
  gpuring_stream s;
  void *native;
  if (cuda) {
    CU(cuStreamCreate, &native, 1);
    OK(gpuring_adopt(device, native, &s));
  } else {
    OK(gpuring_stream_new(device, &s));
  }
  return s;
}

static void launch(void *native, int64_t ns) {
  int64_t zero = 0;
  void *args[] = {&ns, &zero, &zero};
  CU(cuLaunchKernel, busy, 1, 1, 1, 1, 1, 1, 0, native, args, NULL);
}

// Queues work that lasts until the word that it returns is set.
static _Atomic uint64_t *launch_gate(void *native) {
  _Atomic uint64_t *word;
  CU(cuMemHostAlloc, &word, sizeof *word, 2);
  *word = 0;
  void *args[] = {&word, (void *)&HOUR};
  CU(cuLaunchKernel, gate, 1, 1, 1, 1, 1, 1, 0, native, args, NULL);
  return word;
}

static void *native_of(gpuring_stream s) {
  void *native;
  OK(gpuring_stream_native(s, &native));
  return native;
}

static gpuring_mark work(gpuring_stream s, int64_t ns) {
  if (cuda) {
    launch(native_of(s), ns);
  } else {
    OK(gpuring_sim_work(s, ns));
  }
  gpuring_mark m;
  OK(gpuring_record(s, 0, 0, &m));
  return m;
}

static int readable(int fd, int timeout_ms) {
  int n;
  while ((n = poll(&(struct pollfd){fd, POLLIN, 0}, 1, timeout_ms)) < 0) {}
  return n;
}

typedef struct {
  pthread_t thread;
  gpuring_stream stream;
  int64_t timeout;
  int code;
} waiter;

static void *run_waiter(void *arg) {
  waiter *w = arg;
  CHECK(!*gpuring_last_error()); // whatever other threads have met
  w->code = gpuring_sync_with(w->stream, 0, 0, w->timeout, NULL);
  return NULL;
}

static void start_waiter(waiter *w, gpuring_stream s, int64_t timeout) {
  *w = (waiter){.stream = s, .timeout = timeout};
  OK(pthread_create(&w->thread, NULL, run_waiter, w));
}

static int join(waiter *w) {
  OK(pthread_join(w->thread, NULL));
  return w->code;
}

static void case_sync(void) {
  gpuring_stream streams[2] = {new_stream()};
  gpuring_point point, again;
  OK(gpuring_adopt(device, NULL, &streams[1]));
  OK(gpuring_get_point(device, "decode", "flag;rows>=8:poll", &point));
  OK(gpuring_get_point(device, "decode", " FLAG ; rows >= 8 : poll ", &again));
  CHECK(point == again);
  for (int i = 0; i < 100; i++) { // past the wrap of the sequence numbers
    int64_t began = now();
    gpuring_stream s = streams[i % 2];
    gpuring_mark m = work(s, MS / 2);
    int ended;
    OK(i % 3 == 0 ? gpuring_sync(s) : i % 3 == 1 ? gpuring_sync_with(s, point, i, HOUR, NULL) : gpuring_wait(m, -1));
    CHECK(now() - began >= MS / 2);
    OK(gpuring_poll(m, &ended));
    CHECK(ended);
  }
  gpuring_stats s = stats();
  CHECK(s.streams == 2 && s.served_by_callers > 0 && s.pending_waits == 0 && s.wait_time.sum_ns > 0 && !s.lost);
  gpuring_info info = GPURING_INIT(gpuring_info);
  OK(gpuring_get_info(device, &info));
  CHECK(!strcmp(info.driver, options.driver) && *info.name && *info.backend && info.max_marks > 0);
  CHECK(gpuring_abi_version() == (GPURING_ABI_MAJOR << 16 | GPURING_ABI_MINOR));
  OK(gpuring_health(device));
}

static void case_timeout(void) {
  gpuring_stream s = new_stream();
  gpuring_mark early = work(s, MS), m;
  work(s, HOUR);
  OK(gpuring_wait(early, HOUR));
  int64_t began = now();
  FAILS(TIMEOUT, gpuring_sync_with(s, 0, 0, 5 * MS, &m));
  CHECK(now() - began >= 5 * MS && m.stream == s);
  FAILS(TIMEOUT, gpuring_wait(m, 0));

  waiter seated, parked;
  start_waiter(&seated, s, GPURING_FOREVER);
  await_waits(1);
  start_waiter(&parked, s, 5 * MS);
  FAILS(TIMEOUT, join(&parked));
  start_waiter(&parked, s, INT64_MAX);
  await_waits(2);
  OK(gpuring_stream_cancel(s));
  FAILS(CANCELLED, join(&seated));
  FAILS(CANCELLED, join(&parked));
  FAILS(TIMEOUT, gpuring_wait(m, MS));

  start_waiter(&seated, s, GPURING_FOREVER);
  await_waits(1);
  OK(gpuring_stream_close(s));
  FAILS(CLOSED, join(&seated));
}

static void case_handles(void) {
  gpuring_stream s = new_stream(), other;
  gpuring_point point;
  gpuring_mark m = work(s, MS), forged = {s, m.sequence + 1};
  int ended;
  FAILS(BAD_HANDLE, gpuring_sync(0));
  FAILS(BAD_HANDLE, gpuring_sync(device));
  SAYS("open stream");
  FAILS(BAD_HANDLE, gpuring_sync_with(s, s, 0, -1, NULL));
  FAILS(BAD_HANDLE, gpuring_wait((gpuring_mark){0}, -1));
  FAILS(BAD_HANDLE, gpuring_wait(forged, -1));
  FAILS(INVALID, gpuring_sync_with(s, 0, -1, -1, NULL));
  FAILS(INVALID, gpuring_record(s, 0, 0, NULL));
  FAILS(INVALID, gpuring_poll(m, NULL));
  FAILS(INVALID, gpuring_adopt(device, NULL, NULL));
  FAILS(INVALID, gpuring_stream_native(s, NULL));
  FAILS(INVALID, gpuring_get_point(device, NULL, NULL, &point));
  FAILS(PLAN, gpuring_get_point(device, "p", "flag:colour=3", &point));
  SAYS("colour");
  if (!cuda) FAILS(FOREIGN_STREAM, gpuring_adopt(device, (void *)2, &other));
  if (cuda) FAILS(INVALID, gpuring_sim_work(s, MS));

  OK(gpuring_stream_close(s));
  other = new_stream();
  CHECK(other != s);
  FAILS(BAD_HANDLE, gpuring_stream_close(s));
  FAILS(BAD_HANDLE, gpuring_poll(m, &ended));
  OK(gpuring_get_point(device, "p", NULL, &point));
  gpuring_device old = device;
  OK(gpuring_close(old));
  OK(gpuring_open(&options, &device));
  FAILS(BAD_HANDLE, gpuring_close(old));
  FAILS(BAD_HANDLE, gpuring_sync(other));
  FAILS(BAD_HANDLE, gpuring_sync_with(new_stream(), point, 0, -1, NULL));
}

static void case_structs(void) {
  gpuring_device d;
  struct {
    gpuring_options known;
    uint64_t later;
  } newer = {options, 1};
  newer.known.size = sizeof newer;
  FAILS(UNSUPPORTED, gpuring_open(&newer.known, &d));
  newer.later = 0;
  OK(gpuring_open(&newer.known, &d));
  OK(gpuring_close(d));

  gpuring_options o = options;
  o.plan = "not a plan";
  FAILS(PLAN, gpuring_open(&o, &d));
  o.size = offsetof(gpuring_options, plan);
  OK(gpuring_open(&o, &d));
  OK(gpuring_close(d));
  o.flags = 1u << 31;
  FAILS(UNSUPPORTED, gpuring_open(&o, &d));
  o.size = 0;
  FAILS(INVALID, gpuring_open(&o, &d));
  FAILS(INVALID, gpuring_open(&options, NULL));
  o = options;
  o.driver = "abacus";
  FAILS(INVALID, gpuring_open(&o, &d));
  SAYS("abacus");
  CHECK(gpuring_open(NULL, &d) == (cuda ? GPURING_OK : GPURING_ERR_NO_DRIVER)); // never the simulated device

  gpuring_stats s[2] = {{.size = offsetof(gpuring_stats, pending_marks), .pending_marks = 77}, {.size = 77}};
  new_stream();
  OK(gpuring_get_stats(device, s));
  CHECK(s->streams == 1 && s->pending_marks == 77);
  s->size = sizeof s;
  OK(gpuring_get_stats(device, s));
  CHECK(s[0].size == sizeof *s && s[1].size == 77);
  FAILS(INVALID, gpuring_get_stats(device, NULL));
}

static void case_queue(void) {
  gpuring_queue q;
  gpuring_completion done[4];
  gpuring_mark m = work(new_stream(), HOUR);
  size_t n;
  int fd;
  FAILS(INVALID, gpuring_queue_new(GPURING_MAX_CAPACITY + 1, &q, &fd));
  OK(gpuring_queue_new(2, &q, &fd));
  OK(gpuring_watch(q, m, 0));
  FAILS(INVALID, gpuring_watch(q, m, 0));
  OK(gpuring_watch(q, m, UINT64_MAX));
  FAILS(LIMIT, gpuring_watch(q, m, 7));
  FAILS(INVALID, gpuring_cancel(q, 7));
  CHECK(!readable(fd, 0));
  OK(gpuring_cancel(q, UINT64_MAX));
  OK(gpuring_cancel(q, UINT64_MAX));
  CHECK(readable(fd, 0));
  FAILS(INVALID, gpuring_drain(q, done, 0, &n));
  OK(gpuring_drain(q, done, 4, &n));
  CHECK(n == 1 && done->token == UINT64_MAX && done->code == GPURING_ERR_CANCELLED && !readable(fd, 0));

  OK(gpuring_stream_close(m.stream));
  CHECK(readable(fd, -1));
  OK(gpuring_drain(q, done, 4, &n));
  CHECK(n == 1 && done->token == 0 && done->code == GPURING_ERR_CLOSED);

  OK(gpuring_watch(q, work(new_stream(), HOUR), 1));
  OK(gpuring_queue_close(q));
  CHECK(stats().pending_waits == 0);
  FAILS(BAD_HANDLE, gpuring_drain(q, done, 4, &n));
}

// One completion for each edge, with cancels racing: a lost wake-up hangs.
static void case_edges(void) {
  enum { STREAMS = 8, TOKENS = 2000 };
  static char seen[TOKENS];
  gpuring_stream streams[STREAMS];
  gpuring_queue q;
  int fd, epoll = epoll_create1(0), next = 0;
  OK(gpuring_queue_new(0, &q, &fd));
  struct epoll_event event = {.events = EPOLLIN | EPOLLET};
  OK(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event));
  for (int i = 0; i < STREAMS; i++) streams[i] = new_stream();
  for (int ended = 0; ended < TOKENS;) {
    for (; next < TOKENS && next - ended < 32; next++) {
      OK(gpuring_watch(q, work(streams[next % STREAMS], next % 50 * 1000), next));
      if (next % 5 == 0) OK(gpuring_cancel(q, next));
    }
    if (epoll_wait(epoll, &event, 1, -1) < 1) continue;
    gpuring_completion c;
    size_t n;
    OK(gpuring_drain(q, &c, 1, &n));
    CHECK(n == 1 && c.token < TOKENS && !seen[c.token]++);
    CHECK(c.code == GPURING_OK || (c.code == GPURING_ERR_CANCELLED && c.token % 5 == 0));
    ended++;
  }
  CHECK(!readable(fd, 0));
}

static void lose(void (*cause)(void), const char *text) {
  gpuring_stream s = new_stream();
  gpuring_mark m = work(s, HOUR);
  gpuring_queue q;
  gpuring_completion c;
  waiter w;
  size_t n;
  int fd, ended;
  OK(gpuring_queue_new(0, &q, &fd));
  OK(gpuring_watch(q, m, 9));
  start_waiter(&w, s, GPURING_FOREVER);
  await_waits(2);
  cause();
  FAILS(DEVICE_LOST, join(&w));
  CHECK(readable(fd, -1));
  OK(gpuring_drain(q, &c, 1, &n));
  CHECK(n == 1 && c.token == 9 && c.code == GPURING_ERR_DEVICE_LOST);
  FAILS(DEVICE_LOST, gpuring_poll(m, &ended));
  FAILS(DEVICE_LOST, gpuring_health(device));
  SAYS(text);
  CHECK(ended && stats().lost);
}

static void fault(void) {
  if (cuda) {
    CU(standin_fault, 0, 700, 0);
  } else {
    OK(gpuring_sim_fault(device));
  }
}

static void poison(void) {
  static char cause[5000] = "rank 3 is gone: 100%s \xff";
  memset(cause + strlen(cause), 'x', 4000);
  OK(gpuring_poison(device, cause));
}

static void case_fault(void) { lose(fault, "700"); }
static void case_poison(void) { lose(poison, "rank 3 is gone: 100%s \xef\xbf\xbdx"); }

static void case_fork(void) {
  gpuring_stream s = new_stream();
  gpuring_mark m = work(s, 20 * MS);
  pid_t child = fork();
  if (child == 0) {
    gpuring_device d;
    gpuring_stats st = GPURING_INIT(gpuring_stats);
    FAILS(FORKED, gpuring_sync(s));
    FAILS(FORKED, gpuring_wait(m, -1));
    FAILS(FORKED, gpuring_get_stats(device, &st));
    FAILS(FORKED, gpuring_open(&options, &d));
    SAYS("fork");
    exit(0); // with the exit handlers
  }
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  OK(gpuring_wait(m, -1));
}

// Any thread of the library's that had the signal open would end the process.
static void case_signals(void) {
  sigset_t set;
  OK(pthread_sigmask(SIG_SETMASK, NULL, &set));
  CHECK(!sigismember(&set, SIGTERM));
  sigemptyset(&set);
  sigaddset(&set, SIGTERM);
  sigaddset(&set, SIGINT);
  OK(pthread_sigmask(SIG_BLOCK, &set, NULL));
  OK(gpuring_wait(work(new_stream(), MS), -1));
  OK(kill(getpid(), SIGTERM));
  OK(kill(getpid(), SIGINT));
  int signal;
  for (int i = 0; i < 2; i++) OK(sigwait(&set, &signal));
}

static void *preempt(void *thread) {
  await_waits(1);
  OK(pthread_kill(*(pthread_t *)thread, SIGURG));
  OK(gpuring_poison(device, NULL));
  return NULL;
}

// Python and Rust take their signal stacks away as they end, and Go would handle SIGURG on one.
static void case_altstack(void) {
  gpuring_mark m = work(new_stream(), HOUR);
  pthread_t self = pthread_self(), other;
  OK(sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, NULL));
  OK(pthread_create(&other, NULL, preempt, &self));
  FAILS(DEVICE_LOST, gpuring_wait(m, -1));
  OK(pthread_join(other, NULL));
}

static waiter left_behind;

// It runs after the library's handler, as a driver's teardown or a destructor does.
static void after_exit(void) {
  if (!left_behind.stream) return;
  FAILS(CLOSED, join(&left_behind));
  FAILS(CLOSED, gpuring_health(device));
  OK(gpuring_close(device));
}

static void case_exit(void) {
  gpuring_stream s = new_stream();
  gpuring_queue q;
  int fd;
  OK(gpuring_queue_new(0, &q, &fd));
  OK(gpuring_watch(q, work(s, HOUR), 1));
  start_waiter(&left_behind, s, GPURING_FOREVER);
  await_waits(2);
  exit(0);
}

static void case_environment(void) {
  gpuring_options o = {.size = sizeof o, .driver = "hip"};
  gpuring_device d;
  OK(setenv("GPURING_HIP_LIBRARY", "/set/by/the/host.so", 1));
  FAILS(NO_DRIVER, gpuring_open(&o, &d));
  SAYS("/set/by/the/host.so");
  OK(unsetenv("GPURING_HIP_LIBRARY"));
  CHECK(gpuring_open(&o, &d) == GPURING_OK || !strstr(gpuring_last_error(), "/set/by/the/host.so"));
}

static void case_slices(void) {
  gpuring_stream s = new_stream();
  gpuring_mark m;
  int ended;
  OK(gpuring_sync_slice(s, 0, 0, 0, &m));
  OK(gpuring_poll(m, &ended));
  CHECK(ended);
  FAILS(INVALID, gpuring_sync_slice(s, 0, -1, MS, NULL));
  FAILS(INVALID, gpuring_sync_with(s, 0, -1, MS, NULL));
  FAILS(INVALID, gpuring_record_async(s, 0, 0, NULL));
  for (int64_t took = HOUR; took >= 4 * MS;) { // a mark may cover later work if a busy host holds up its record
    OK(gpuring_wait(m, -1));
    work(s, MS);
    took = now();
    OK(gpuring_record_async(s, 0, 0, &m));
    took = now() - took;
  }
  work(s, HOUR);
  OK(gpuring_wait(m, -1));
  FAILS(TIMEOUT, gpuring_sync_slice(s, 0, 0, MS, &m));
  FAILS(TIMEOUT, gpuring_wait(m, MS));
}

static void case_point_stats(void) {
  gpuring_stream s = new_stream();
  gpuring_point point;
  size_t count;
  OK(gpuring_get_point(device, "decode", NULL, &point));
  FAILS(INVALID, gpuring_expect(s, -1));
  FAILS(INVALID, gpuring_expect(s, 25 * HOUR));
  for (int i = 0; i < 5; i++) {
    work(s, 2 * MS);
    OK(gpuring_expect(s, 2 * MS));
    OK(gpuring_sync_with(s, point, 0, -1, NULL));
  }
  OK(gpuring_get_point_stats(device, NULL, 0, &count));
  CHECK(count == 2);
  FAILS(INVALID, gpuring_get_point_stats(device, NULL, 1, &count));

  struct {
    gpuring_point_stats known;
    uint64_t later;
  } newer[3] = {{.known.size = sizeof *newer}, {.later = 77}, {.known.waits = 77}};
  FAILS(INVALID, gpuring_get_point_stats(device, &newer->known, 3, NULL));
  OK(gpuring_get_point_stats(device, &newer->known, 3, &count));
  const gpuring_point_stats *p = &newer[1].known;
  CHECK(count == 2 && !*newer->known.name && newer[1].later == 77 && newer[2].known.waits == 77);
  CHECK(p->size == sizeof *p && !strcmp(p->name, "decode") && p->waits == 5);
  CHECK(p->lateness_bounds_ns[5] == 50000 && p->lateness_bounds_ns[GPURING_LATENESS_BUCKETS - 1] == UINT64_MAX);
  uint64_t counted = 0;
  for (int i = 0; i < GPURING_LATENESS_BUCKETS; i++) counted += p->lateness_counts[i];
  CHECK(counted == 5);

  gpuring_point_stats one[2] = {GPURING_INIT(gpuring_point_stats)};
  OK(gpuring_get_point_stats(device, one, 1, &count));
  CHECK(count == 2 && one[1].size == 0);
}

static void hold_up_records(int hold) {
  CU(standin_hang, "cuEventCreate", hold);
  CU(standin_hang, "cuEventRecord", hold);
}

// As beside another thread's free. The marks that are given meanwhile are as good as any.
static void case_cuda_held_up(void) {
  gpuring_stream s = new_stream(), closed = new_stream();
  gpuring_mark first, second, never;
  gpuring_completion done;
  gpuring_queue q;
  size_t n;
  int fd, ended;
  OK(gpuring_queue_new(0, &q, &fd));
  _Atomic uint64_t *open = launch_gate(native_of(s));
  launch(native_of(closed), HOUR);
  hold_up_records(1);
  OK(gpuring_sync(new_stream()));
  FAILS(TIMEOUT, gpuring_sync_with(s, 0, 0, MS, &first));
  OK(gpuring_record_async(s, 0, 0, &second));
  CHECK(first.stream == s && second.sequence == first.sequence);
  FAILS(BAD_HANDLE, gpuring_wait((gpuring_mark){s, second.sequence + 1}, 0));
  FAILS(TIMEOUT, gpuring_wait(first, MS));
  OK(gpuring_poll(first, &ended));
  CHECK(!ended);
  OK(gpuring_watch(q, first, 1));
  OK(gpuring_watch(q, second, 2));
  OK(gpuring_cancel(q, 1));
  OK(gpuring_drain(q, &done, 1, &n));
  CHECK(n == 1 && done.token == 1 && done.code == GPURING_ERR_CANCELLED && !readable(fd, 0));
  OK(gpuring_record_async(closed, 0, 0, &never));
  OK(gpuring_watch(q, never, 3));

  hold_up_records(0);
  FAILS(TIMEOUT, gpuring_wait(first, 20 * MS));
  CHECK(!readable(fd, 0));
  *open = 1;
  OK(gpuring_wait(first, -1));
  CHECK(readable(fd, -1));
  OK(gpuring_drain(q, &done, 1, &n));
  CHECK(n == 1 && done.token == 2 && done.code == GPURING_OK);
  OK(gpuring_stream_close(closed));
  CHECK(readable(fd, -1));
  OK(gpuring_drain(q, &done, 1, &n));
  CHECK(n == 1 && done.token == 3 && done.code == GPURING_ERR_CLOSED);
}

// Nothing uses a stream once its waits have ended, and any number of them leaves room for more.
static void case_cuda_timeouts(void) {
  gpuring_stream s = new_stream();
  gpuring_mark m;
  int in_use = 1;
  _Atomic uint64_t *open = launch_gate(native_of(s));
  for (int i = 0; i < 1500; i++) FAILS(TIMEOUT, gpuring_sync_with(s, 0, 0, 0, &m));
  CHECK(stats().pending_marks <= 9);
  // A helper that is already past its event would be held up with the handle, and a wait must then stay for it.
  CU(standin_hang, "cuEventCreate", 1);
  while (!((int (*)(const char *))dlsym(cuda, "standin_hung"))("cuEventCreate")) FAILS(TIMEOUT, gpuring_sync_with(s, 0, 0, MS, &m));
  hold_up_records(1);
  FAILS(TIMEOUT, gpuring_sync_with(s, 0, 0, 200 * MS, &m));
  OK(gpuring_stream_keep(s, 0, &in_use));
  CHECK(!in_use);
  CU(cuStreamDestroy_v2, native_of(s));
  hold_up_records(0);
  *open = 1;
  OK(gpuring_stream_close(s));
}

static void case_cuda_event(void) {
  void *event, *native = native_of(new_stream());
  gpuring_stream s;
  gpuring_mark m;
  FAILS(INVALID, gpuring_adopt_event(device, NULL, &s));
  CU(cuEventCreate, &event, 2);
  OK(gpuring_adopt_event(device, event, &s));
  OK(gpuring_sync(s)); // never recorded
  launch(native, 5 * MS);
  CU(cuEventRecord, event, native);
  launch(native, HOUR);
  OK(gpuring_record(s, 0, 0, &m));
  OK(gpuring_wait(m, -1));
  CU(cuEventQuery, event);
  CU(cuEventRecord, event, native);
  FAILS(TIMEOUT, gpuring_sync_with(s, 0, 0, MS, NULL));
  OK(gpuring_stream_close(s));
  CU(cuEventDestroy_v2, event);
}

static void case_cuda_all(void) {
  void *side = native_of(new_stream());
  gpuring_stream all;
  OK(gpuring_adopt_all(device, &all));
  for (int64_t timeout = -1; timeout <= HOUR; timeout += HOUR) {
    launch(side, 5 * MS);
    OK(gpuring_sync_with(all, 0, 0, timeout, NULL));
    CU(cuStreamQuery, side);
  }
}

static void *wait_elsewhere(void *stream) {
  FAILS(FOREIGN_STREAM, gpuring_sync_with(*(gpuring_stream *)stream, 0, 0, HOUR, NULL));
  return NULL;
}

// With a timeout too, these handles mean what they do on the caller's thread.
static void case_cuda_callers_streams(void) {
  void *own, *per_thread = (void *)2;
  gpuring_stream s, primary;
  pthread_t other;
  int32_t ordinal;
  OK(gpuring_adopt(device, per_thread, &s));
  launch(per_thread, 5 * MS);
  OK(gpuring_sync_with(s, 0, 0, HOUR, NULL));
  CU(cuStreamQuery, per_thread);
  OK(pthread_create(&other, NULL, wait_elsewhere, &s));
  OK(pthread_join(other, NULL));

  OK(gpuring_adopt(device, NULL, &primary));
  CU(cuCtxCreate_v2, &own, 0, 0);
  load_kernel();
  OK(gpuring_adopt(device, NULL, &s));
  launch(NULL, 5 * MS);
  wait_elsewhere(&primary);
  OK(gpuring_sync_with(s, 0, 0, HOUR, NULL));
  CU(cuStreamQuery, NULL);

  CU(cuCtxCreate_v2, &own, 0, 1);
  OK(gpuring_current_device(NULL, &ordinal));
  CHECK(ordinal == 1);
  FAILS(INVALID, gpuring_current_device("abacus", &ordinal));
  FAILS(INVALID, gpuring_current_device(NULL, NULL));
  CU(cuCtxSetCurrent, context);
}

static void case_codes(void) {
  for (int code = -1; code < 100; code++) puts(gpuring_code_name(code));
}

int main(int argc, char **argv) {
#define CASE(name) {#name, case_##name}
  static const struct {
    const char *name;
    void (*run)(void);
  } cases[] = {CASE(sync),  CASE(timeout), CASE(handles), CASE(structs), CASE(queue), CASE(edges),
               CASE(fault), CASE(poison),  CASE(fork),    CASE(signals), CASE(exit),  CASE(codes),
               CASE(environment), CASE(altstack), CASE(slices), CASE(cuda_held_up), CASE(cuda_timeouts), CASE(cuda_event), CASE(cuda_all),
               CASE(cuda_callers_streams), CASE(point_stats)};
  size_t i = 0;
  CHECK(argc == 3);
  while (strcmp(cases[i].name, argv[2])) CHECK(++i < sizeof cases / sizeof *cases);
  atexit(after_exit);
  options.driver = argv[1];
  options.flags = GPURING_QUIET;
  if (!strcmp(argv[1], "cuda")) start_engine();
  OK(gpuring_open(&options, &device));
  cases[i].run();
  OK(gpuring_close(device));
  if (cuda) {
    char violations[1024];
    void *current;
    ((int (*)(char *, size_t))dlsym(cuda, "standin_violations"))(violations, sizeof violations);
    fputs(violations, stderr);
    CU(cuCtxGetCurrent, &current);
    CHECK(current == context);
  }
  return 0;
}
