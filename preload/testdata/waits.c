// One thread's waits: what is served, what passes through, and what stays the same.
#include "rig.h"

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
  EQUAL(me()->by_call[CALL_COPY - CALL_STREAM], 18);
  EQUAL(me()->totals.launches, 39 + 18);
  TRUE(me()->totals.slept_ns > 0 && me()->totals.slept_ns < me()->totals.waited_ns);
  EQUAL(shared->seen, SEEN_LOADED | SEEN_DRIVER | SEEN_HOOK);

  use_device(1);
  check_all_waits();
  OK(CU(cuCtxCreate_v2, &context, 0, 1));
  prepare_context();
  check_all_waits();
}

static int questions(void) { return calls("cuStreamQuery") + calls("cuEventQuery") + calls("cuEventRecord") + calls("cuCtxRecordEvent"); }

// A wait that happens to be slow makes the next few hundred look, so this may take some rounds.
static bool asks_nothing(void (*round)(handle), handle stream) {
  for (int tries = 0; tries < 1000000; tries++) {
    int before = questions();
    round(stream);
    if (questions() == before) return true;
  }
  return false;
}

static void idle_waits(handle stream) {
  OK(sync_stream(stream));
  OK(sync_context(0));
  OK(copy_back(stream));
}

static void wait_for_finished_work(handle stream) {
  launch_store(stream);
  OK(RAW(cuStreamSynchronize, stream));
  OK(sync_stream(stream));
}

CASE(idle_waits_ask_the_driver_nothing) {
  use_device(0);
  handle stream = new_stream(NON_BLOCKING);
  OK(sleep_through(launch_gate(stream), sync_stream, NULL, stream));
  TRUE(asks_nothing(idle_waits, stream));
  OK(sleep_through(launch_gate(stream), sync_stream, NULL, stream));
}

CASE(work_that_always_ends_first_is_not_looked_at) {
  use_device(0);
  handle stream = new_stream(NON_BLOCKING);
  TRUE(asks_nothing(wait_for_finished_work, stream));
  OK(sleep_through(launch_gate(stream), sync_stream, NULL, stream)); // other work is
}

// Opens the gate once the real call has been reached, and has lasted a while.
static void check_passes_through(gate g, action *wait, handle on, const char *symbol) {
  struct job job;
  uint64_t slept = sleeps();
  int real = calls(symbol);
  start(&job, wait, on);
  AWAIT(calls(symbol) > real);
  usleep(2000);
  open_gate(g);
  OK(finish(&job));
  EQUAL(sleeps(), slept);
}

static int open_later(handle g) {
  int real = calls("cuStreamSynchronize");
  uint64_t slept = sleeps();
  for (int naps = 0; naps < 50 && calls("cuStreamSynchronize") == real && sleeps() == slept; naps++) usleep(1000);
  usleep(2000);
  open_gate((gate)g);
  return 0;
}

CASE(work_queued_past_the_hooks_is_found_out) {
  use_device(0);
  handle stream = new_stream(NON_BLOCKING);
  TRUE(asks_nothing(idle_waits, stream));
  for (uint64_t slept = sleeps(); sleeps() == slept;) { // one long wait is spun through
    struct job job;
    start(&job, open_later, (handle)launch_gate_by(raw("cuLaunchKernel"), stream));
    OK(sync_stream(stream));
    finish(&job);
  }
  for (int i = 0; i < 3; i++) OK(sleep_through(launch_gate_by(raw("cuLaunchKernel"), stream), sync_stream, NULL, stream));
}

static int open_once_asleep_or_copying(handle g) {
  for (uint64_t slept = sleeps(); sleeps() == slept && !RAW(standin_holding);) usleep(200);
  usleep(2000);
  open_gate((gate)g);
  return 0;
}

CASE(after_steady_copies_at_most_one_long_one_is_spun_through) {
  use_device(0);
  uint64_t usual = gate_limit_ns, spun = 0;
  gate_limit_ns = 300000;
  for (int i = 0; i < 200; i++) {
    launch_gate(0);
    OK(copy_back(0));
  }
  gate_limit_ns = usual;
  for (int i = 0; i < 8; i++) {
    struct job job;
    uint64_t slept = me()->totals.slept_ns;
    start(&job, open_once_asleep_or_copying, (handle)launch_gate(0));
    OK(copy_back(0));
    finish(&job);
    spun += me()->totals.slept_ns == slept;
  }
  TRUE(spun <= 1);
}

CASE(blocking_waits_pass_through) {
  use_device(0);
  handle stream = new_stream(NON_BLOCKING), event = new_event(BLOCKING_EVENT);
  gate g = launch_gate(stream);
  OK(CU(cuEventRecord, event, stream));
  check_passes_through(g, sync_event, event, "cuEventSynchronize");
  TRUE(shared->seen & SEEN_BLOCKING);

  OK(CU(cuDevicePrimaryCtxSetFlags_v2, 0, 4));
  check_passes_through(launch_gate(stream), sync_stream, stream, "cuStreamSynchronize");
  check_passes_through(launch_gate(stream), sync_context, 0, "cuCtxSynchronize");
  check_passes_through(launch_gate(stream), copy_unified, stream, "cuMemcpyAsync");

  event = new_event(NO_TIMING); // the driver spins for such an event, whatever the context's flag
  g = launch_gate(stream);
  OK(CU(cuEventRecord, event, stream));
  OK(sleep_through(g, sync_event, NULL, event));
}

CASE(copies_that_do_not_wait_are_not_made_to) {
  use_device(0);
  handle stream = new_stream(NON_BLOCKING);
  uint64_t *pinned, other;
  OK(CU(cuMemHostAlloc, &pinned, sizeof *pinned, 0));
  OK(CU(cuMemAlloc_v2, &other, sizeof other));
  gate g = launch_gate(stream);
  OK(CU(cuMemcpyDtoHAsync_v2, pinned, on_device, sizeof *pinned, stream));
  OK(CU(cuMemcpyAsync, pinned, on_device, sizeof *pinned, stream));
  OK(CU(cuMemcpyAsync, other, on_device, sizeof other, stream));
  OK(CU(cuMemcpyDtoHAsync_v2, &copied, on_device, (size_t)0, stream));
  EQUAL(me()->totals.waits, 0);
  OK(sleep_through(g, sync_stream, NULL, stream));
}

CASE(a_stream_does_not_wait_for_later_legacy_work) {
  use_device(0);
  handle stream = new_stream(0);
  gate g = launch_gate(stream), later = launch_gate(LEGACY);
  OK(sleep_through(g, sync_stream, NULL, stream));
  open_gate(later);
}

CASE(our_own_failures_pass_through) {
  use_device(0);
  handle stream = new_stream(NON_BLOCKING);
  OK(RAW(standin_fail_next, "cuEventCreate", 2)); // it then asks the stream
  OK(sleep_through(launch_gate(stream), sync_stream, NULL, stream));
  const char *ours[] = {"cuEventQuery", "cuStreamQuery", "cuStreamIsCapturing", "cuThreadExchangeStreamCaptureMode"};
  for (int i = 0; i < 4; i++) {
    gate g = launch_gate(stream);
    OK(RAW(standin_fail_next, ours[i], 999));
    check_passes_through(g, sync_stream, stream, "cuStreamSynchronize");
  }
}

static int fault(handle unused) { return (void)unused, RAW(standin_hang, "cuStreamSynchronize", 1) | RAW(standin_fault, 0, 710, 0); }

static int let_real_call_go(handle g) {
  AWAIT(is_open((gate)g));
  return RAW(standin_hang, "cuStreamSynchronize", 0);
}

CASE(errors_are_the_drivers) {
  use_device(0);
  handle stream = new_stream(NON_BLOCKING);
  OK(RAW(standin_fail_next, "cuStreamSynchronize", 999));
  EQUAL(sleep_through(launch_gate(stream), sync_stream, NULL, stream), 999);
  EQUAL(CU(cuLaunchKernelEx, NULL, (handle)0, NULL, NULL), 1);
  EQUAL(me()->fault, 0);

  struct job job;
  gate g = launch_gate(stream);
  start(&job, let_real_call_go, (handle)g);
  EQUAL(sleep_through(g, sync_stream, fault, stream), 710);
  finish(&job);
  EQUAL(sync_context(0), 710);
  EQUAL(me()->fault, 710);
  EQUAL(me()->fault_call, CALL_STREAM);
  EQUAL(me()->faults, 1);
  OK(CU(cuDevicePrimaryCtxReset_v2, 0));
  EQUAL(me()->fault, 0);
}

static pthread_t waiter;
static int signals;

static void count_signal(int number) { (void)number, __atomic_fetch_add(&signals, 1, __ATOMIC_SEQ_CST); }

static int interrupt(handle unused) {
  for (int sent = 1; sent <= 20; sent++) {
    OK(pthread_kill(waiter, SIGUSR1));
    AWAIT(READ(signals) == sent);
  }
  return (void)unused, 0;
}

static int sync_with_errno(handle stream) {
  errno = EDOM;
  return sync_stream(stream);
}

CASE(the_thread_is_left_as_it_was) {
  use_device(0);
  handle stream = new_stream(NON_BLOCKING), current;
  int mode = 1;
  waiter = pthread_self();
  OK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = count_signal}, NULL));
  OK(prctl(PR_SET_TIMERSLACK, 77777UL));
  OK(CU(cuThreadExchangeStreamCaptureMode, &mode));

  OK(sleep_through(launch_gate(stream), sync_with_errno, interrupt, stream));
  EQUAL(errno, EDOM);
  EQUAL(prctl(PR_GET_TIMERSLACK), 77777);
  OK(CU(cuThreadExchangeStreamCaptureMode, &mode));
  EQUAL(mode, 1);

  handle first = context; // a wait for another context than the current one
  gate g = launch_gate(stream);
  use_device(1);
  handle second = context;
  context = first;
  OK(sleep_through(g, sync_context_v2, NULL, 0));
  OK(CU(cuCtxGetCurrent, &current));
  EQUAL(current, second);
}

CASE(events_go_with_their_context) {
  for (int round = 0; round < 6; round++) {
    if (round % 3 < 2) use_device(0);
    if (round % 3 == 2) OK(CU(cuCtxCreate_v2, &context, 0, 0));
    prepare_context();
    for (int i = 0; i < 300; i++) launch_store(0); // so that the stream has marks
    OK(sleep_through(launch_gate(0), sync_stream, NULL, 0));
    if (round % 3 == 0) OK(CU(cuDevicePrimaryCtxReset_v2, 0));
    if (round % 3 < 2) OK(CU(cuDevicePrimaryCtxRelease_v2, 0));
    if (round % 3 == 2) OK(CU(cuCtxDestroy_v2, context));
  }
  int live[7];
  OK(RAW(standin_live, live));
  EQUAL(live[1], 0);
}

CASE(events_are_used_again) {
  use_device(0);
  int made = 0;
  for (int round = 0; round < 50; round++) {
    handle stream = new_stream(NON_BLOCKING);
    gate g = launch_gate(stream);
    for (int i = 0; i < 200; i++) launch_store(stream);
    OK(sleep_through(g, sync_stream, NULL, stream));
    OK(CU(cuStreamDestroy_v2, stream));
    OK(CU(cuDevicePrimaryCtxRetain, &context, 0)); // a release that is not the last ends nothing
    OK(CU(cuDevicePrimaryCtxRelease_v2, 0));
    if (!round) made = calls("cuEventCreate");
  }
  EQUAL(calls("cuEventCreate"), made);
}

CASE(a_reset_past_the_hooks_is_noticed) {
  for (int round = 0; round < 2; round++) {
    use_device(0);
    for (int i = 0; i < 300; i++) launch_store(0);
    OK(sleep_through(launch_gate(0), sync_stream, NULL, 0));
    OK(RAW(cuDevicePrimaryCtxReset_v2, 0));
  }
}

CASE(an_unknown_version_is_not_hooked) {
  void *known, *unknown;
  OK(RAW(standin_version, 14000));
  OK(CU(cuGetProcAddress_v2, "cuCtxSynchronize", &unknown, 14000, (uint64_t)0, NULL));
  EQUAL(unknown, raw("standin_future_form"));
  OK(CU(cuGetProcAddress_v2, "cuStreamSynchronize", &known, 14000, (uint64_t)0, NULL));
  TRUE(known && known != raw("cuStreamSynchronize"));
  OK(CU(cuGetProcAddress_v2, "cuMemcpyDtoH", &unknown, 2000, (uint64_t)0, NULL));
  EQUAL(unknown, NULL);
  EQUAL(CU(cuGetProcAddress_v2, "cuStreamSynchronize", &known, 15000, (uint64_t)0, NULL), 1);
}

// Run with GPURING_RUN_OBSERVE=1.
CASE(with_observe_nothing_changes) {
  use_device(0);
  handle stream = new_stream(NON_BLOCKING);
  gate g = launch_gate(stream);
  for (int i = 0; i < 1000; i++) launch_store(stream);
  check_passes_through(g, sync_stream, stream, "cuStreamSynchronize");
  EQUAL(questions() + calls("cuEventCreate"), 0);
  EQUAL(me()->totals.waits, 1);
  TRUE(me()->totals.waited_ns >= 2000000 && me()->totals.cpu_ns > 0 && me()->totals.cpu_ns <= me()->totals.waited_ns);
}
