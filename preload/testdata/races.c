// Another thread acts at the worst moment of a wait. The stand-in holds a call at its entry to make that moment last.
#include "rig.h"

static handle stream, event;
static gate later;

static int feed(handle on) { return later = launch_gate(on), 0; }

static void hang(const char *symbol, int on) { OK(RAW(standin_hang, symbol, on)); }

static void start_asleep(struct job *job, action *wait, handle on) {
  uint64_t slept = sleeps();
  start(job, wait, on);
  AWAIT(sleeps() > slept);
}

// A release that is not the last ends nothing, but wakes every sleeper.
static void wake_sleepers(void) {
  OK(CU(cuDevicePrimaryCtxRetain, &context, 0));
  OK(CU(cuDevicePrimaryCtxRelease_v2, 0));
}

CASE(a_woken_wait_covers_no_later_work_and_breaks_no_capture) {
  use_device(0);
  stream = new_stream(NON_BLOCKING);
  for (int i = 0; i < 4; i++) {
    struct job job;
    handle graph;
    gate g = launch_gate(stream);
    start_asleep(&job, i % 2 ? sync_context : sync_stream, stream);
    OK(i < 2 ? feed(stream) : CU(cuStreamBeginCapture_v2, stream, GLOBAL));
    wake_sleepers();
    TRUE(!READ(job.ended));
    open_gate(g);
    OK(finish(&job));
    if (i >= 2) OK(CU(cuStreamEndCapture, stream, &graph));
    open_gate(later);
    OK(sync_stream(stream));
  }
}

// A kernel's first launch does this: it waits for the same work, to load its module.
CASE(a_launch_that_has_not_returned_is_later_work) {
  use_device(0);
  stream = new_stream(NON_BLOCKING);
  const char *symbols[] = {"cuStreamSynchronize", "cuCtxSynchronize"};
  for (int i = 0; i < 2; i++) {
    struct job waiter, feeder;
    gate g = launch_gate(stream);
    start_asleep(&waiter, i ? sync_context : sync_stream, stream);
    hang("cuLaunchKernel", 1);
    hang(symbols[i], 1);
    start(&feeder, feed, stream);
    AWAIT(RAW(standin_hung, "cuLaunchKernel"));
    open_gate(g);
    AWAIT(READ(waiter.ended) || RAW(standin_hung, symbols[i]));
    hang("cuLaunchKernel", 0);
    finish(&feeder);
    hang(symbols[i], 0);
    OK(finish(&waiter));
    open_gate(later);
    OK(sync_stream(stream));
  }
}

static int destroy_event(handle h) { return CU(cuEventDestroy_v2, h); }

static int destroy_stream(handle h) { return CU(cuStreamDestroy_v2, h); }

static int capture_state;

static int capture_until_told(handle on) {
  handle graph;
  OK(CU(cuStreamBeginCapture_v2, on, GLOBAL));
  AWAIT(READ(capture_state));
  return CU(cuStreamEndCapture, on, &graph);
}

// A thread that waited for the same work goes on at just this moment.
CASE(nothing_gets_between_the_last_look_and_the_real_call) {
  use_device(0);
  action *acts[] = {destroy_event, destroy_stream, capture_until_told};
  const char *reaches[] = {"cuEventDestroy_v2", "cuStreamDestroy_v2", "cuStreamBeginCapture_v2"};
  for (int i = 0; i < 3; i++) {
    struct job waiter, next;
    stream = new_stream(NON_BLOCKING), event = new_event(NO_TIMING);
    const char *symbol = i ? "cuStreamSynchronize" : "cuEventSynchronize";
    gate g = launch_gate(stream);
    OK(CU(cuEventRecord, event, stream));
    start_asleep(&waiter, i ? sync_stream : sync_event, i ? stream : event);
    hang(symbol, 1);
    open_gate(g);
    AWAIT(RAW(standin_hung, symbol));
    int before = calls(reaches[i]);
    start(&next, acts[i], i ? stream : event);
    for (int naps = 0; naps < 20 && calls(reaches[i]) == before; naps++) usleep(1000); // it must not get there
    hang(symbol, 0);
    OK(finish(&waiter));
    __atomic_store_n(&capture_state, i == 2, __ATOMIC_RELEASE);
    OK(finish(&next));
  }
}

// The legacy stream and the blocking ones wait for each other's earlier work.
CASE(a_copy_stays_ahead_of_later_work_on_a_stream_that_it_is_ordered_with) {
  use_device(0);
  handle blocking = new_stream(0), pairs[][2] = {{LEGACY, blocking}, {blocking, LEGACY}, {LEGACY, PER_THREAD}};
  for (int i = 0; i < 3; i++) {
    struct job job;
    gate g = launch_gate(pairs[i][0]);
    start_asleep(&job, copy_back, pairs[i][0]);
    feed(pairs[i][1]);
    open_gate(g);
    OK(finish(&job));
    open_gate(later);
    OK(sync_context(0));
  }

  struct job job; // work on any other stream leaves it asleep
  gate g = launch_gate(LEGACY);
  start_asleep(&job, copy_back, LEGACY);
  feed(new_stream(NON_BLOCKING));
  uint64_t slept = sleeps();
  AWAIT(sleeps() > slept + 1);
  open_gate(g);
  OK(finish(&job));
  open_gate(later);
}

static int (*sync_function)(handle);

static int sync_once_loading(handle flags) {
  AWAIT(READ(((int *)flags)[0]));
  int status = sync_function(LEGACY);
  __atomic_store_n(&((int *)flags)[1], 1, __ATOMIC_RELEASE);
  return status;
}

// Run with SLOW_LIBRARY naming slow.c, whose constructor waits for the other thread's call.
CASE(with_the_loader_locked_a_first_call_returns) {
  static int flags[2];
  struct job job;
  char address[32];
  use_device(0);
  sync_function = routed("cuStreamSynchronize");
  snprintf(address, sizeof address, "%p", (void *)flags);
  setenv("SLOW_FLAGS", address, 1);
  start(&job, sync_once_loading, (handle)flags);
  AWAIT(calls("cuCtxSetCurrent") == 2);
  alarm(20);
  TRUE(dlopen(getenv("SLOW_LIBRARY"), RTLD_NOW));
  OK(finish(&job));
}
