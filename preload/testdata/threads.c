// Waits beside other threads' work, captures and destruction; and holds in launches.
#include "rig.h"

static handle stream, event, capturing;
static gate later;

static int feed(handle unused) {
  later = launch_gate(stream);
  return (void)unused, 0;
}

static int feed_and_record(handle on) { return feed(on) | CU(cuEventRecord, event, stream); }

static gate launch_and_record(void) {
  gate g = launch_gate(stream);
  OK(CU(cuEventRecord, event, stream));
  return g;
}

// Each wait must return while the later gate is still shut.
CASE(only_earlier_work_is_waited_for) {
  use_device(0);
  event = new_event(NO_TIMING);
  handle streams[] = {new_stream(NON_BLOCKING), LEGACY};
  for (int i = 0; i < 2; i++) {
    stream = streams[i];
    action *waits[] = {sync_stream, sync_context, copy_back, sync_event};
    for (action **wait = waits; wait < waits + 4; wait++) {
      bool on_event = *wait == sync_event;
      OK(sleep_through(launch_and_record(), *wait, on_event ? feed_and_record : feed, on_event ? event : stream));
      open_gate(later);
      OK(sync_stream(stream));
    }
  }
}

static int capture_state, waits_over;

static int capture_until_told(handle on) {
  handle graph;
  OK(CU(cuStreamBeginCapture_v2, on, GLOBAL));
  launch_store(on);
  __atomic_store_n(&capture_state, 1, __ATOMIC_RELEASE);
  AWAIT(READ(waits_over));
  return CU(cuStreamEndCapture, on, &graph);
}

static struct job capturer;

static int begin_capture(handle unused) {
  __atomic_store_n(&capture_state, 0, __ATOMIC_RELEASE);
  __atomic_store_n(&waits_over, 0, __ATOMIC_RELEASE);
  start(&capturer, capture_until_told, capturing);
  AWAIT(READ(capture_state));
  return (void)unused, 0;
}

static int end_capture(void) {
  __atomic_store_n(&waits_over, 1, __ATOMIC_RELEASE);
  return finish(&capturer);
}

CASE(a_capture_that_begins_during_a_wait_is_unharmed) {
  use_device(0);
  event = new_event(NO_TIMING);
  handle own = new_stream(NON_BLOCKING), pairs[][2] = {{own, new_stream(NON_BLOCKING)}, {own, own}, {LEGACY, new_stream(0)}};
  for (int i = 0; i < 3; i++) {
    stream = pairs[i][0], capturing = pairs[i][1];
    action *waits[] = {sync_stream, sync_context, copy_back, sync_event};
    for (action **wait = waits; wait < waits + 4; wait++) {
      OK(sleep_through(launch_and_record(), *wait, begin_capture, *wait == sync_event ? event : stream));
      OK(end_capture());
    }
  }
}

CASE(a_wait_that_a_capture_forbids_fails_at_once) {
  use_device(0);
  stream = new_stream(NON_BLOCKING), capturing = new_stream(NON_BLOCKING), event = new_event(NO_TIMING);
  gate g = launch_and_record();
  action *waits[] = {sync_stream, sync_context, sync_event};
  for (action **wait = waits; wait < waits + 3; wait++) {
    begin_capture(0);
    EQUAL((*wait)(*wait == sync_event ? event : stream), 900);
    EQUAL(end_capture(), 901);
  }

  int mode = RELAXED; // such a thread may wait, but not for the capturing stream
  OK(CU(cuThreadExchangeStreamCaptureMode, &mode));
  begin_capture(0);
  OK(sleep_through(g, sync_stream, NULL, stream));
  OK(end_capture());
  begin_capture(0);
  EQUAL(sync_stream(capturing), 900);
  EQUAL(end_capture(), 901);

  OK(CU(cuThreadExchangeStreamCaptureMode, &mode)); // with the captures over, waits sleep again
  OK(sleep_through(launch_gate(stream), sync_context, NULL, 0));
}

CASE(a_long_capture_gets_no_marks) {
  use_device(0);
  stream = new_stream(NON_BLOCKING);
  handle graph, exec;
  for (int i = 0; i < 300; i++) launch_store(stream);
  int records = calls("cuEventRecord");
  OK(CU(cuStreamBeginCapture_v2, stream, GLOBAL));
  gate g = launch_gate(stream);
  for (int i = 0; i < 500; i++) launch_store(stream);
  OK(CU(cuStreamEndCapture, stream, &graph));
  EQUAL(calls("cuEventRecord"), records);
  OK(sync_stream(stream));
  OK(CU(cuGraphInstantiateWithFlags, &exec, graph, 0ULL));
  OK(CU(cuGraphLaunch, exec, stream));
  OK(sleep_through(g, sync_stream, NULL, stream));
}

static int destroy_stream(handle h) { return CU(cuStreamDestroy_v2, h); }

static int destroy_event(handle h) { return CU(cuEventDestroy_v2, h); }

CASE(what_is_waited_for_may_be_destroyed) {
  use_device(0);
  stream = new_stream(NON_BLOCKING), event = new_event(NO_TIMING);
  OK(sleep_through(launch_and_record(), sync_event, destroy_event, event));
  OK(sleep_through(launch_gate(stream), sync_stream, destroy_stream, stream));

  struct job job;
  uint64_t slept = sleeps();
  launch_gate(stream = new_stream(NON_BLOCKING));
  start(&job, sync_stream, stream);
  AWAIT(sleeps() > slept);
  OK(CU(cuDevicePrimaryCtxRelease_v2, 0));
  EQUAL(finish(&job), 709);
}

static int copy_forward(handle on) { return CU(cuMemcpyAsync, on_device, &(uint64_t){0}, sizeof on_device, on); }

static int free_memory(handle memory) { return CU(cuMemFree_v2, memory); }

// Beside these the driver would block our own event's creation, or its recording.
CASE(a_wait_does_not_queue_behind_blocked_calls) {
  use_device(0);
  handle other = new_stream(NON_BLOCKING), memory;
  stream = new_stream(NON_BLOCKING);
  OK(CU(cuMemAlloc_v2, &memory, (size_t)8));
  for (int i = 0; i < 2; i++) {
    struct job job;
    gate blocker = launch_gate(other);
    start(&job, i ? free_memory : copy_forward, i ? memory : other);
    AWAIT(RAW(standin_holding));
    OK(sleep_through(launch_gate(stream), sync_stream, NULL, stream));
    open_gate(blocker);
    OK(finish(&job));
  }
}

static int launch_many(handle count) {
  for (handle i = 0; i < count; i++) launch_store(stream);
  return 0;
}

static int check_queue_is_nearly_full(handle unused) {
  TRUE(READ(me()->totals.launches) > 850);
  return (void)unused, 0;
}

CASE(launches_sleep_before_the_queue_is_full) {
  use_device(0);
  stream = new_stream(NON_BLOCKING);
  OK(sleep_through(launch_gate(stream), launch_many, check_queue_is_nearly_full, 3000));
  OK(sync_stream(stream));
  TRUE(me()->totals.holds > 0 && me()->totals.held_ns > 0);
}

CASE(a_stream_that_keeps_up_gets_few_events_and_is_held_again_once_it_falls_behind) {
  use_device(0);
  stream = new_stream(NON_BLOCKING);
  int before = calls("cuEventRecord");
  for (int i = 0; i < 60; i++) {
    launch_many(100);
    OK(RAW(cuStreamSynchronize, stream));
  }
  int events = calls("cuEventRecord") - before;
  TRUE(events >= 8 && events <= 12); // and not one in 128

  while (!me()->totals.holds) launch_busy_by(routed("cuLaunchKernel"), stream, 300000);
}

// The gate opens only after the launches, which the driver has room for.
CASE(a_hold_ends_and_does_not_recur_until_the_stream_moves) {
  use_device(0);
  stream = new_stream(NON_BLOCKING);
  for (uint64_t round = 1; round <= 2; round++) {
    gate g = launch_gate(stream);
    launch_many(1010);
    EQUAL(me()->totals.holds, round);
    open_gate(g);
    OK(sync_stream(stream));
  }
}

// Work that the hooks do not see fills the queue at half the count.
CASE(a_shorter_queue_is_found_out) {
  use_device(0);
  stream = new_stream(NON_BLOCKING);
  while (!me()->totals.holds) {
    launch_store(stream);
    launch_busy_by(raw("cuLaunchKernel"), stream, 300000);
  }
}

static int work_at_random(handle seed) {
  unsigned state = (unsigned)seed;
  handle own = new_stream(seed % 2), mine = new_event(NO_TIMING);
  for (int i = 0; i < 150; i++) {
    handle on = (handle[]){own, stream, LEGACY, PER_THREAD}[rand_r(&state) % 4];
    gate g = launch_gate(on);
    for (int n = rand_r(&state) % 16 ? 1 : 200; n > 0; n--) launch_store(on);
    open_gate(g);
    OK(CU(cuEventRecord, rand_r(&state) % 2 ? mine : event, on));
    switch (rand_r(&state) % 6) {
    case 0: OK(sync_stream(on)); break;
    case 1: OK(sync_event(mine)); break;
    case 2: OK(sync_event(event)); break;
    case 3: OK(sync_context(0)); break;
    case 4: OK(copy_back(own)); break;
    case 5: OK(destroy_stream(own)), own = new_stream(seed % 2);
    }
  }
  return sync_context(0);
}

CASE(many_threads_come_and_go) {
  use_device(0);
  stream = new_stream(NON_BLOCKING), event = new_event(NO_TIMING);
  struct job jobs[4];
  for (handle round = 0; round < 2; round++) {
    for (handle i = 0; i < 4; i++) start(&jobs[i], work_at_random, 4 * round + i);
    for (int i = 0; i < 4; i++) OK(pthread_join(jobs[i].thread, NULL) | jobs[i].result);
  }
  TRUE(shared->threads_used <= 5);
}
