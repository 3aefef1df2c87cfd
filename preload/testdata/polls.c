// A program's own loops: which are the same unfinished work, and with -polls which sleep.
#include "rig.h"

#include <sched.h>
#include <time.h>

enum { NOT_READY = 600 };

static uint64_t polled_since(void) { return READ(shared->threads[0].poll_since_ns); }

CASE(polling_is_followed_until_the_work_ends_or_is_other_work) {
  use_device(0);
  handle stream = new_stream(NON_BLOCKING), event = new_event(NO_TIMING), other = new_event(NO_TIMING);
  gate g = launch_gate(stream);
  OK(CU(cuEventRecord, event, stream));
  EQUAL(CU(cuEventQuery, event), NOT_READY);
  uint64_t since = polled_since();
  OK(CU(cuEventRecord, other, stream));
  launch_store(stream);
  EQUAL(CU(cuEventQuery, event), NOT_READY);
  EQUAL(CU(cuEventQuery, other), NOT_READY);
  EQUAL(CU(cuEventQuery, event), NOT_READY);
  TRUE(since && polled_since() == since && shared->threads[0].poll_on == event);
  OK(CU(cuEventRecord, event, stream));
  EQUAL(CU(cuEventQuery, event), NOT_READY);
  TRUE(polled_since() > since);
  open_gate(g);
  AWAIT(CU(cuEventQuery, event) == 0);
  EQUAL(polled_since(), 0);

  g = launch_gate(stream);
  EQUAL(CU(cuStreamQuery, stream), NOT_READY);
  since = polled_since();
  launch_store(new_stream(NON_BLOCKING));
  EQUAL(CU(cuStreamQuery, stream), NOT_READY);
  TRUE(since && polled_since() == since);
  launch_store(stream); // a stream that is kept fed never reads as done
  EQUAL(CU(cuStreamQuery, stream), NOT_READY);
  TRUE(polled_since() > since);
  open_gate(g);
}

// These ask as fast as they can, so each finds its function once.
static int poll_with(const char *symbol, handle on, bool yielding) {
  int (*query)(handle) = routed(symbol), status;
  while ((status = query(on)) == NOT_READY) yielding ? sched_yield() : 0;
  return status;
}

static int poll_event(handle event) { return poll_with("cuEventQuery", event, false); }
static int poll_stream(handle stream) { return poll_with("cuStreamQuery", stream, false); }
static int poll_and_yield(handle stream) { return poll_with("cuStreamQuery", stream, true); }

static int yield_until_open(handle g) {
  while (!is_open((gate)g)) OK(sched_yield());
  return 0;
}

static int open_once_polled(handle g) {
  AWAIT(READ(me()->totals.polled_ns));
  open_gate((gate)g);
  return 0;
}

CASE(by_default_polling_is_timed_and_never_sleeps) {
  use_device(0);
  struct job job;
  gate g = launch_gate(0);
  for (int i = 0; i < 2000; i++) OK(sched_yield());
  start(&job, open_once_polled, (handle)g);
  OK(poll_stream(0));
  finish(&job);
  EQUAL(sleeps(), 0);
}

static void work_for(int64_t ns) {
  struct timespec from, at;
  clock_gettime(CLOCK_MONOTONIC, &from);
  do clock_gettime(CLOCK_MONOTONIC, &at);
  while ((at.tv_sec - from.tv_sec) * 1000000000 + at.tv_nsec - from.tv_nsec < ns);
}

// Run with GPURING_RUN_POLLS=1.
CASE(with_polls_only_loops_that_do_nothing_else_sleep) {
  use_device(0);
  handle stream = new_stream(NON_BLOCKING), event = new_event(NO_TIMING);
  gate g = launch_gate(stream);
  OK(CU(cuEventRecord, event, stream));
  for (int i = 0; i < 400; i++) {
    EQUAL(i < 200 ? CU(cuEventQuery, event) : sched_yield() + NOT_READY, NOT_READY);
    work_for(50000);
  }
  EQUAL(sleeps() + me()->totals.waited_ns, 0);

  OK(sleep_through(g, poll_event, NULL, event));
  OK(sleep_through(launch_gate(stream), poll_stream, NULL, stream));
  OK(sleep_through(launch_gate(stream), poll_and_yield, NULL, stream));
  g = launch_gate(stream);
  OK(sleep_through(g, yield_until_open, NULL, (handle)g));
  TRUE(me()->totals.waited_ns > 0 && me()->totals.waits == 0);
}
