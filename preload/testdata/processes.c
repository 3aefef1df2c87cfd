// What the launcher is told, and by whom: children, exec, and memory that is not to be trusted.
#include "rig.h"

#include <sys/syscall.h>
#include <sys/wait.h>

static void sleep_once(void) { OK(sleep_through(launch_gate(LEGACY), sync_stream, NULL, LEGACY)); }

static void reap(pid_t child) {
  int status;
  EQUAL(waitpid(child, &status, 0), child);
  EQUAL(status, 0);
}

CASE(a_call_that_hangs_in_the_driver_is_named) {
  use_device(0);
  handle stream = new_stream(NON_BLOCKING);
  struct job job;
  OK(RAW(standin_hang, "cuStreamSynchronize", 1));
  start(&job, sync_stream, stream);
  AWAIT(RAW(standin_hung, "cuStreamSynchronize"));
  struct shared_thread *t = in_a_call();
  TRUE(t);
  TRUE(is_named(READ(t->call), "cuStreamSynchronize"));
  EQUAL(READ(t->on), stream);
  EQUAL(READ(t->pid), getpid());
  OK(syscall(SYS_tgkill, getpid(), READ(t->tid), 0));
  OK(RAW(standin_hang, "cuStreamSynchronize", 0));
  OK(finish(&job));
  EQUAL(t->pid, 0);
  EQUAL(in_a_call(), NULL);
}

CASE(the_trace_has_each_wait_with_its_work) {
  use_device(0);
  sleep_once();
  sleep_once();
  launch_store(LEGACY);
  sleep_once();

  const struct shared_trace *records = (void *)(shared + 1), *waits[3];
  uint64_t count = 0, slept = 0, from = 0;
  for (const struct shared_trace *r = records; r < records + shared->trace_next; r++) {
    EQUAL(r->stamp, r - records + 1);
    TRUE(r->pid == (uint32_t)getpid() && r->start_ns <= r->end_ns);
    if (r->kind == TRACE_WAIT) TRUE(is_named(r->call, "cuStreamSynchronize") && r->on == LEGACY);
    if (r->kind == TRACE_SLEEP) slept += r->end_ns - r->start_ns;
    if (r->kind == TRACE_WAIT && count < 3) waits[count++] = r;
    if (r->kind != TRACE_WAIT) TRUE(r->start_ns >= from), from = r->end_ns;
  }
  EQUAL(count, 3);
  EQUAL(slept, me()->totals.slept_ns);
  TRUE(waits[0]->work == waits[1]->work && waits[1]->work != waits[2]->work);
  EQUAL(waits[2]->count, 2);
}

// The stand-in, unlike CUDA, can be used after a fork if no stream has a thread yet.
CASE(a_forked_child_reports_for_itself) {
  use_device(0);
  OK(sync_stream(LEGACY));
  pid_t child = fork();
  if (!child) {
    sleep_once();
    EQUAL(me()->totals.waits, 1);
    exit(0);
  }
  reap(child);
  EQUAL(me()->totals.sleeps, 0);
  sleep_once();
  EQUAL(me()->totals.waits, 2);
  EQUAL(shared->processes_used, 2);
}

CASE(a_child_that_closes_its_descriptors_still_reports) {
  if (getenv("AGAIN")) {
    use_device(0);
    sleep_once();
    return;
  }
  setenv("AGAIN", "1", 1);
  pid_t child = fork();
  if (!child) {
    for (int fd = 3; fd < 256; fd++) close(fd);
    OK(execv(arguments[0], arguments));
  }
  reap(child);
  EQUAL(shared->processes[0].pid, child);
  EQUAL(shared->processes_used, 1); // the parent has made no call
}

CASE(an_exec_leaves_no_wait_behind) {
  if (getenv("AGAIN")) EQUAL(in_a_call(), NULL);
  use_device(0);
  sleep_once();
  if (getenv("AGAIN")) {
    EQUAL(me()->totals.waits, 2);
    return;
  }
  struct job job;
  setenv("AGAIN", "1", 1);
  launch_gate(LEGACY);
  start(&job, sync_stream, LEGACY);
  AWAIT(in_a_call());
  OK(execv(arguments[0], arguments));
}

static void serve_unwatched(void) {
  launch_busy(LEGACY, 5000000);
  OK(sync_stream(LEGACY));
}

CASE(junk_in_the_memory_does_no_harm) {
  size_t kept = offsetof(struct shared, trace_records); // so that the next image takes it
  if (!getenv("AGAIN")) {
    memset((char *)shared + kept, 0xff, sizeof *shared - kept);
    setenv("AGAIN", "1", 1);
    OK(execv(arguments[0], arguments));
  }
  use_device(0);
  serve_unwatched();
  EQUAL(shared->others.totals.waits, 0); // it has wrapped round
  unsigned state = 1;
  for (size_t i = 0; i < offsetof(struct shared, text) / sizeof state; i++) ((unsigned *)shared)[i] = (unsigned)rand_r(&state);
  prepare_context();
  serve_unwatched();
}

// Run with another token, or with memory that could shrink.
CASE(with_other_memory_nothing_is_written) {
  use_device(0);
  serve_unwatched();
  EQUAL(shared->seen | shared->processes_used | shared->trace_next, 0);
}
