// A call means beside other threads what it means plain. Each case would hang, or read a wrong
// value, if a hook queued anything, or made its call late.
#include "rig.h"

static handle other_stream, memory, graph;
static gate other_gate;

static int free_memory(handle unused) { return (void)unused, CU(cuMemFree_v2, memory); }

CASE(a_sync_beside_a_free_waits_for_its_own_stream_alone) {
  use_device(0);
  struct job freeing, syncing;
  handle stream = new_stream(NON_BLOCKING);
  OK(CU(cuMemAlloc_v2, &memory, (size_t)8));
  gate slow = launch_gate(new_stream(NON_BLOCKING)), quick = launch_gate(stream);
  start(&freeing, free_memory, 0);
  AWAIT(RAW(standin_holding));
  start(&syncing, sync_stream, stream);
  AWAIT(calls("cuStreamSynchronize"));
  open_gate(quick);
  OK(finish(&syncing));
  open_gate(slow);
  OK(finish(&freeing));
}

static int set_flags(handle flags) { return CU(cuCtxSetFlags, (unsigned)flags); }

CASE(a_call_that_blocks_on_one_gpu_holds_back_none_on_another) {
  use_device(0);
  struct job freeing, setting;
  OK(CU(cuMemAlloc_v2, &memory, (size_t)8));
  gate g = launch_gate(new_stream(NON_BLOCKING));
  start(&freeing, free_memory, 0);
  AWAIT(RAW(standin_holding));
  start(&setting, set_flags, 1);
  AWAIT(calls("cuCtxSetFlags"));
  use_device(1);
  OK(CU(cuDevicePrimaryCtxSetFlags_v2, 1, 1));
  open_gate(g);
  OK(finish(&freeing) | finish(&setting));
}

static int retain(handle device) { return CU(cuDevicePrimaryCtxRetain, &memory, (int)device); }
static int make_blocking(handle device) { return CU(cuDevicePrimaryCtxSetFlags_v2, (int)device, 4); }

CASE(flags_that_are_set_during_a_retain_are_kept) {
  use_device(0);
  struct job retaining, setting;
  unsigned flags;
  OK(RAW(standin_hang, "cuDevicePrimaryCtxSetFlags_v2", 1));
  start(&retaining, retain, 1);
  AWAIT(RAW(standin_hung, "cuDevicePrimaryCtxSetFlags_v2") == 1);
  start(&setting, make_blocking, 1);
  AWAIT(RAW(standin_hung, "cuDevicePrimaryCtxSetFlags_v2") == 2);
  OK(RAW(standin_hang, "cuDevicePrimaryCtxSetFlags_v2", 0));
  OK(finish(&retaining) | finish(&setting));
  OK(CU(cuDevicePrimaryCtxGetState, 1, &flags, &(int){0}));
  EQUAL(flags, 4);
}

static int work_on_the_other_stream(handle unused) {
  launch_store(other_stream);
  return (void)unused, sync_stream(other_stream);
}

CASE(a_sync_of_the_legacy_stream_orders_no_others) {
  use_device(0);
  other_stream = new_stream(0);
  OK(sleep_through(launch_gate(new_stream(0)), sync_stream, work_on_the_other_stream, LEGACY));
}

static int queue_a_gate(handle stream) {
  other_gate = launch_gate(stream);
  return 0;
}

CASE(only_earlier_work_is_waited_for) {
  use_device(0);
  action *waits[] = {sync_stream, sync_context, copy_back};
  for (int i = 0; i < 6; i++) {
    handle stream = i % 2 ? LEGACY : new_stream(NON_BLOCKING);
    OK(sleep_through(launch_gate(stream), waits[i / 2], queue_a_gate, stream));
    open_gate(other_gate);
    OK(sync_context(0));
  }
}

static uint64_t value;

static int read_value(handle stream) { return CU(cuMemcpyDtoHAsync_v2, &value, on_device, sizeof value, stream); }
static int erase_value(handle stream) { return CU(cuMemsetD8Async, on_device, 0, sizeof value, stream); }

CASE(a_copy_is_not_overtaken) {
  use_device(0);
  handle stream = new_stream(NON_BLOCKING);
  gate g = launch_gate(stream);
  launch_store(stream);
  OK(sleep_through(g, read_value, erase_value, stream));
  TRUE(value);
  OK(read_value(stream));
  EQUAL(value, 0);
}

static int record_behind_a_gate(handle event) { return queue_a_gate(other_stream) | CU(cuEventRecord, event, other_stream); }

CASE(an_event_that_is_recorded_again_does_not_prolong_a_wait) {
  use_device(0);
  handle event = new_event(NO_TIMING);
  gate g = launch_gate(other_stream = new_stream(NON_BLOCKING));
  OK(CU(cuEventRecord, event, other_stream));
  OK(sleep_through(g, sync_event, record_behind_a_gate, event));
  open_gate(other_gate);
}

static int capture(handle unused) {
  OK(CU(cuStreamBeginCapture_v2, other_stream, GLOBAL));
  launch_store(other_stream);
  uint64_t before = sleeps();
  AWAIT(sleeps() > before + 1);
  return (void)unused, CU(cuStreamEndCapture, other_stream, &graph);
}

CASE(captures_are_as_they_are_plain) {
  use_device(0);
  handle stream = new_stream(NON_BLOCKING), event = new_event(NO_TIMING);
  other_stream = new_stream(NON_BLOCKING);
  OK(sleep_through(launch_gate(stream), sync_stream, capture, stream));
  EQUAL(me()->totals.launches, 1);

  OK(CU(cuStreamBeginCapture_v2, stream, RELAXED));
  OK(CU(cuEventRecord, event, stream));
  EQUAL(sync_event(event), 907);
  EQUAL(sync_stream(stream), 900);
  EQUAL(CU(cuStreamEndCapture, stream, &graph), 901);
  launch_store(stream);
  EQUAL(me()->totals.launches, 2);
}

static int take_steps(handle stream) {
  for (int i = 0; i < 5; i++) {
    launch_busy(stream, 300000);
    OK(i % 2 ? sync_stream(stream) : copy_back(stream));
  }
  return 0;
}

CASE(many_threads_come_and_go) {
  enum { AT_ONCE = 8, ROUNDS = 5 };
  use_device(0);
  for (int round = 0; round < ROUNDS; round++) {
    struct job jobs[AT_ONCE];
    for (int i = 0; i < AT_ONCE; i++) start(&jobs[i], take_steps, i % 2 ? LEGACY : new_stream(NON_BLOCKING));
    for (int i = 0; i < AT_ONCE; i++) OK(finish(&jobs[i]));
  }
  EQUAL(me()->totals.waits, AT_ONCE * ROUNDS * 5);
  TRUE(shared->threads_used <= AT_ONCE + 1);
}
