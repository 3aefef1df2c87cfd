// One thread's waits: what is served, what passes through, and what stays the same.
#include "rig.h"

#include <setjmp.h>
#include <signal.h>
#include <sys/prctl.h>

enum { HOST = 1, DEVICE = 2, UNIFIED = 4 };

static uint64_t copied;

struct place {
  unsigned type;
  void *host;
  uint64_t device, array;
};

static int sync_context_v2(handle unused) { return (void)unused, CU(cuCtxSynchronize_v2, context); }
static int copy_to_host(handle stream) { return CU(cuMemcpyDtoHAsync_v2, &copied, on_device, sizeof copied, stream); }
static int copy_unified(handle stream) { return CU(cuMemcpyAsync, &copied, on_device, sizeof copied, stream); }
static int copy_now(handle unused) { return (void)unused, CU(cuMemcpyDtoH_v2, &copied, on_device, sizeof copied); }
static int copy_unified_now(handle unused) { return (void)unused, CU(cuMemcpy, &copied, on_device, sizeof copied); }

static int copy_2d_now(handle unused) {
  struct {
    struct {
      size_t at[2];
      struct place place;
      size_t pitch;
    } from, to;
    size_t size[2];
  } c = {{.place = {DEVICE, .device = on_device}}, {.place = {HOST, .host = &copied}}, {sizeof copied, 1}};
  return (void)unused, CU(cuMemcpy2D_v2, &c);
}

static int copy_3d(handle stream) {
  struct {
    struct {
      size_t at[4];
      struct place place;
      size_t layout[3];
    } from, to;
    size_t size[3];
  } c = {{.place = {UNIFIED, .device = on_device}}, {.place = {UNIFIED, .device = (uintptr_t)&copied}}, {sizeof copied, 1, 1}};
  return CU(cuMemcpy3DAsync_v2, &c, stream);
}

static void check_copy(action *copy, handle stream) {
  OK(CU(cuMemsetD8Async, on_device, 0, sizeof on_device, stream ? stream : strcmp(route, "per-thread") ? LEGACY : PER_THREAD));
  gate g = launch_gate(stream);
  launch_store(stream);
  copied = 0;
  OK(sleep_through(g, copy, NULL, stream));
  TRUE(copied);
}

static void check_all_waits(void) {
  handle streams[] = {new_stream(NON_BLOCKING), new_stream(0), 0, LEGACY, PER_THREAD}, event = new_event(NO_TIMING);
  for (handle *s = streams; s < streams + 5; s++) {
    int real = calls("cuStreamSynchronize");
    OK(sleep_through(launch_gate(*s), sync_stream, NULL, *s));
    EQUAL(calls("cuStreamSynchronize"), real + 1);
    OK(sleep_through(launch_gate(*s), sync_context, NULL, 0));
    OK(sleep_through(launch_gate(*s), sync_context_v2, NULL, 0));
    gate g = launch_gate(*s);
    OK(CU(cuEventRecord, event, *s));
    OK(sleep_through(g, sync_event, NULL, event));
    check_copy(copy_to_host, *s);
    check_copy(copy_unified, *s);
    check_copy(copy_3d, *s);
  }
  check_copy(copy_now, 0);
  check_copy(copy_unified_now, 0);
  check_copy(copy_2d_now, 0);
  OK(sleep_through(launch_gate(streams[1]), sync_stream, NULL, LEGACY)); // it waits for blocking streams
}

CASE(every_wait_sleeps) {
  use_device(0);
  check_all_waits();
  EQUAL(me()->totals.waits, 39);
  EQUAL(me()->totals.launches, 39 + 18);
  TRUE(me()->totals.slept_ns > 0 && me()->totals.slept_ns < me()->totals.waited_ns);
  EQUAL(shared->seen & ~SEEN_BLOCKING, SEEN_LOADED | SEEN_DRIVER | SEEN_HOOK | SEEN_YIELD);

  use_device(1);
  check_all_waits();
  OK(CU(cuCtxCreate_v2, &context, 0, 1));
  prepare_context();
  check_all_waits();
}

static int upload(handle unused) { return (void)unused, CU(cuMemcpyHtoD_v2, on_device, &copied, sizeof copied); }
static int free_memory(handle memory) { return CU(cuMemFree_v2, memory); }
static int free_pinned(handle memory) { return CU(cuMemFreeHost, memory); }
static int load_module(handle unused) { return CU(cuModuleLoadData, &unused, "any image"); }
static int sync_unhooked(handle stream) { return RAW(standin_private_sync, stream); }

static uint64_t waits_in(const char *call) {
  for (int i = 0; i < SHARED_NAMES; i++) {
    if (is_named(i, call)) return shared->names[i].count;
  }
  return 0;
}

CASE(waits_inside_other_calls_sleep_and_are_named) {
  use_device(0);
  handle memory, pinned;
  OK(CU(cuMemAlloc_v2, &memory, (size_t)8));
  OK(CU(cuMemHostAlloc, &pinned, (size_t)8, 0));
  const struct {
    action *wait;
    handle on;
    const char *name;
  } waits[] = {{upload, 0, "cuMemcpyHtoD"}, {free_memory, memory, "cuMemFree"}, {free_pinned, pinned, "cuMemFreeHost"},
               {load_module, 0, "cuModuleLoadData"}, {sync_unhooked, LEGACY, "other"}};
  for (size_t i = 0; i < sizeof waits / sizeof *waits; i++) {
    uint64_t waited = me()->totals.waited_ns;
    OK(sleep_through(launch_gate(LEGACY), waits[i].wait, NULL, waits[i].on));
    OK(CU(cuDeviceGetCount, &(int){0})); // the next call finds that a wait with no hook has ended
    TRUE(waits_in(waits[i].name) > 0 && me()->totals.waited_ns > waited);
  }
  EQUAL(me()->totals.waits, 0);
  EQUAL(in_a_call(), NULL);
}

static int fill_queue(handle stream) {
  for (int i = 0; i < 1100; i++) launch_store(stream);
  return 0;
}

CASE(a_launch_behind_a_full_queue_sleeps_and_no_other_does) {
  use_device(0);
  handle stream = new_stream(NON_BLOCKING);
  gate g = launch_gate(stream);
  for (int i = 0; i < 1000; i++) launch_store(stream);
  EQUAL(sleeps() + me()->totals.holds, 0);
  OK(sleep_through(g, fill_queue, NULL, stream));
  TRUE(me()->totals.holds > 0 && me()->totals.waited_ns > 0);
  EQUAL(me()->totals.waits, 0);
  OK(sync_stream(stream));
}

CASE(copies_that_do_not_wait_are_no_waits_and_idle_syncs_are) {
  use_device(0);
  handle stream = new_stream(NON_BLOCKING);
  uint64_t *pinned, other;
  OK(CU(cuMemHostAlloc, &pinned, sizeof *pinned, 0));
  OK(CU(cuMemAlloc_v2, &other, sizeof other));
  gate g = launch_gate(stream);
  OK(CU(cuMemcpyDtoHAsync_v2, pinned, on_device, sizeof *pinned, stream));
  OK(CU(cuMemcpyAsync, pinned, on_device, sizeof *pinned, stream));
  OK(CU(cuMemcpyAsync, other, on_device, sizeof other, stream));
  EQUAL(me()->totals.waits, 0);
  OK(sleep_through(g, sync_stream, NULL, stream));
  OK(sync_stream(stream));
  OK(copy_back(stream));
  EQUAL(me()->totals.waits, 3);
}

CASE(nothing_is_queued_or_made_for_the_library) {
  use_device(0);
  for (int i = 0; i < 20; i++) {
    OK(sleep_through(launch_gate(0), i % 2 ? sync_context : copy_back, NULL, 0));
    OK(CU(cuDevicePrimaryCtxRetain, &context, 0));
    OK(CU(cuDevicePrimaryCtxRelease_v2, 0));
  }
  const char *never[] = {"cuEventCreate", "cuEventRecord", "cuCtxRecordEvent", "cuEventQuery", "cuStreamQuery", "cuCtxSetFlags",
                         "cuThreadExchangeStreamCaptureMode"};
  for (size_t i = 0; i < sizeof never / sizeof *never; i++) EQUAL(calls(never[i]), 0);
  EQUAL(calls("cuDevicePrimaryCtxSetFlags_v2"), 1);
  EQUAL(calls("cuFuncGetName"), 1);
}

static void check_no_sleep(gate g, action *wait, handle on) {
  struct job job;
  uint64_t slept = sleeps(), waits = me()->totals.waits;
  start(&job, open_once_looked_at, (handle)g);
  OK(wait(on));
  finish(&job);
  EQUAL(sleeps(), slept);
  EQUAL(me()->totals.waits, waits + 1);
}

CASE(blocking_waits_stay_blocking) {
  use_device(0);
  handle stream = new_stream(NON_BLOCKING), event = new_event(BLOCKING_EVENT);
  gate g = launch_gate(stream);
  OK(CU(cuEventRecord, event, stream));
  check_no_sleep(g, sync_event, event);
  TRUE(shared->seen & SEEN_BLOCKING);

  OK(CU(cuDevicePrimaryCtxSetFlags_v2, 0, 4));
  OK(CU(cuDevicePrimaryCtxRetain, &context, 0));
  check_no_sleep(launch_gate(stream), sync_stream, stream);
  check_no_sleep(launch_gate(stream), sync_context, 0);
  check_no_sleep(launch_gate(stream), copy_unified, stream);
  EQUAL(shared->seen & SEEN_YIELD, 0);
}

static void check_flags(unsigned of_context, unsigned of_device) {
  enum { MAP_HOST = 8, BLOCKING = 4 };
  unsigned flags;
  OK(CU(cuCtxGetFlags, &flags));
  EQUAL(flags, of_context | MAP_HOST);
  OK(CU(cuDevicePrimaryCtxGetState, 0, &flags, &(int){0}));
  EQUAL(flags, of_device);
  prepare_context();
  if (!(of_context & BLOCKING)) OK(sleep_through(launch_gate(0), sync_stream, NULL, 0));
}

CASE(the_program_reads_back_the_flags_that_it_set) {
  const unsigned choices[] = {0, 1, 2, 4, 0x11, 0x80};
  OK(CU(cuInit, 0));
  for (const unsigned *first = choices; first < choices + 6; first++) {
    for (const unsigned *then = choices; then < choices + 6; then++) {
      OK(CU(cuDevicePrimaryCtxSetFlags_v2, 0, *first));
      use_device(0);
      check_flags(*first, *first);
      OK(CU(cuCtxSetFlags, *then));
      EQUAL(CU(cuCtxSetFlags, 3), 1);
      use_device(0);
      check_flags(*then, *first);
      OK(CU(cuDevicePrimaryCtxSetFlags_v2, 0, *then));
      check_flags(*then, *then);

      OK((first - choices) % 2 ? CU(cuCtxCreate_v2, &context, *first, 0) : CU(cuCtxCreate_v4, &context, NULL, *first, 0));
      check_flags(*first, *then);
      OK(CU(cuCtxDestroy_v2, context));

      OK(CU(cuDevicePrimaryCtxReset_v2, 0));
      use_device(0);
      check_flags(0, 0);
      OK(CU(cuDevicePrimaryCtxReset_v2, 0));
    }
  }
}

static int fault(handle unused) { return (void)unused, RAW(standin_fault, 0, 710, 0); }

CASE(errors_are_the_drivers) {
  use_device(0);
  handle stream = new_stream(NON_BLOCKING), memory;
  EQUAL(CU(cuLaunchKernelEx, NULL, (handle)0, NULL, NULL), 1);
  EQUAL(CU(cuMemAlloc_v2, &memory, (size_t)1 << 40), 2);
  EQUAL(me()->fault.broken + me()->totals.launches, 0);

  OK(RAW(standin_fail_next, "cuMemAlloc_v2", 999));
  EQUAL(CU(cuMemAlloc_v2, &memory, (size_t)8), 999);
  TRUE(me()->fault.broken && is_named(me()->fault.call, "cuMemAlloc"));
  OK(sync_stream(stream));
  EQUAL(me()->fault.broken, 0);

  struct job job;
  launch_gate(stream);
  start(&job, sync_stream, stream);
  AWAIT(sleeps());
  OK(fault(0));
  EQUAL(finish(&job), 710);
  EQUAL(sync_context(0), 710);
  TRUE(me()->fault.broken && me()->fault.status == 710 && is_named(me()->fault.call, "cuStreamSynchronize"));
  OK(CU(cuDevicePrimaryCtxReset_v2, 0));
  EQUAL(me()->fault.broken, 0);
}

CASE(a_fault_is_its_own_gpus_and_only_that_ones_recovery_clears_it) {
  handle memory, second;
  use_device(1);
  second = context;
  use_device(0);
  OK(sync_context(0));
  OK(RAW(standin_fault, 1, 700, 0));
  OK(CU(cuCtxSetCurrent, second));
  EQUAL(CU(cuMemAlloc_v2, &memory, (size_t)8), 700);
  OK(CU(cuCtxSetCurrent, context));
  OK(sync_context(0));
  OK(CU(cuDevicePrimaryCtxRelease_v2, 0));
  TRUE(me()->fault.broken && me()->fault.gpu == 2);
  OK(CU(cuDevicePrimaryCtxRelease_v2, 1));
  EQUAL(me()->fault.broken, 0);
}

CASE(a_sync_of_another_stream_settles_no_launch) {
  use_device(0);
  handle stream = new_stream(NON_BLOCKING);
  launch_store(stream);
  OK(sync_stream(new_stream(NON_BLOCKING)));
  EQUAL(me()->settled, 0);
  OK(sync_stream(stream));
  EQUAL(me()->settled, 1);
}

static pthread_t waiter;
static int signals;

static void count_signal(int number) { __atomic_fetch_add(&signals, number > 0, __ATOMIC_SEQ_CST); }

static int interrupt(handle unused) {
  OK(pthread_kill(waiter, SIGUSR1));
  AWAIT(READ(signals));
  return (void)unused, 0;
}

static int sync_with_errno(handle stream) {
  int (*sync)(handle) = routed("cuStreamSynchronize");
  errno = EDOM;
  return sync(stream);
}

CASE(the_thread_is_left_as_it_was) {
  use_device(0);
  handle stream = new_stream(NON_BLOCKING);
  waiter = pthread_self();
  OK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = count_signal}, NULL));
  OK(prctl(PR_SET_TIMERSLACK, 77777UL));
  OK(sleep_through(launch_gate(stream), sync_with_errno, interrupt, stream));
  EQUAL(errno, EDOM);
  EQUAL(prctl(PR_GET_TIMERSLACK), 77777);
  OK(sleep_through(launch_gate(stream), sync_unhooked, NULL, stream));
  EQUAL(prctl(PR_GET_TIMERSLACK), 77777);
}

// The thread sanitizer holds a signal back until the thread is in a function that it knows.
#ifndef __SANITIZE_THREAD__
static sigjmp_buf back;

static void jump_back(int number) { siglongjmp(back, number); }

static int signal_once_asleep(handle before) {
  AWAIT(sleeps() > before + 3);
  return pthread_kill(waiter, SIGUSR1);
}

CASE(a_jump_out_of_a_wait_leaves_nothing_behind) {
  use_device(0);
  waiter = pthread_self();
  OK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = jump_back}, NULL));
  OK(prctl(PR_SET_TIMERSLACK, 77777UL));
  static struct job job;
  static gate g;
  g = launch_gate(LEGACY);
  start(&job, signal_once_asleep, sleeps());
  if (!sigsetjmp(back, 1)) equal(sync_stream(LEGACY), -1, "a wait that must not return", __FILE__, __LINE__);
  OK(finish(&job));
  EQUAL(prctl(PR_GET_TIMERSLACK), 77777);
  EQUAL(in_a_call(), NULL);
  OK(sleep_through(g, sync_stream, NULL, LEGACY));
  EQUAL(me()->totals.waits, 1);
}
#endif

CASE(a_function_that_is_not_the_drivers_own_is_not_hooked) {
  void *known, *unknown;
  OK(RAW(standin_version, 14000));
  OK(CU(cuGetProcAddress_v2, "cuCtxSynchronize", &unknown, 14000, (uint64_t)0, NULL));
  EQUAL(unknown, raw("standin_future_form"));
  OK(CU(cuGetProcAddress_v2, "cuStreamSynchronize", &known, 14000, (uint64_t)0, NULL));
  EQUAL(known, raw("cuStreamSynchronize"));
  OK(CU(cuGetProcAddress_v2, "cuMemcpyDtoH", &unknown, 2000, (uint64_t)0, NULL));
  EQUAL(unknown, NULL);
  EQUAL(CU(cuGetProcAddress_v2, "cuStreamSynchronize", &known, 15000, (uint64_t)0, NULL), 1);
}

// Run with GPURING_RUN_OBSERVE=1.
CASE(with_observe_waits_are_counted_and_never_sleep) {
  use_device(0);
  check_no_sleep(launch_gate(0), sync_stream, 0);
  TRUE(me()->totals.waited_ns >= 5000000 && me()->totals.cpu_ns > 0 && me()->totals.cpu_ns <= me()->totals.waited_ns);
  struct job job;
  start(&job, open_once_looked_at, (handle)launch_gate(0));
  OK(load_module(0));
  finish(&job);
  EQUAL(waits_in("cuModuleLoadData"), 1);
  EQUAL(sleeps(), 0);
}
