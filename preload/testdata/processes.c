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

static struct shared_thread *in_a_call(void) {
  for (int i = 0; i < SHARED_THREADS; i++) {
    if (READ(shared->threads[i].pid) && READ(shared->threads[i].since_ns)) return &shared->threads[i];
  }
  return NULL;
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
  EQUAL(READ(t->call), CALL_STREAM);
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
    TRUE(r->pid == (uint32_t)getpid() && r->call == CALL_STREAM && r->on == LEGACY && r->start_ns <= r->end_ns);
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

// With no count of sleeps to go by, the gate opens once our event has been looked at.
static int open_once_looked_at(handle g) {
  int looks = calls("cuEventQuery");
  AWAIT(calls("cuEventQuery") > looks + 100);
  open_gate((gate)g);
  return 0;
}

static void serve_unwatched(void) {
  struct job job;
  start(&job, open_once_looked_at, (handle)launch_gate(LEGACY));
  OK(sync_stream(LEGACY));
  finish(&job);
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
  for (size_t i = 0; i < sizeof *shared; i++) ((char *)shared)[i] = (char)rand_r(&state);
  serve_unwatched();
}

// Run with another token, or with memory that could shrink.
CASE(with_other_memory_nothing_is_written) {
  use_device(0);
  serve_unwatched();
  EQUAL(shared->seen | shared->processes_used | shared->trace_next, 0);
}

// Run with neighbour.c preloaded too, before or after.
CASE(with_a_neighbour_both_are_called) {
  int *syncs = dlsym(RTLD_DEFAULT, "neighbour_syncs"), *pids = dlsym(RTLD_DEFAULT, "neighbour_pids");
  use_device(0);
  sleep_once();
  EQUAL(READ(*syncs), 1);
  EQUAL(me()->totals.waits, 1);
  int before = READ(*pids);
  EQUAL(getppid(), syscall(SYS_getppid));
  EQUAL(READ(*pids), before + 1);
}

static void *open_library(const char *variable, int scope) {
  void *library = dlopen(getenv(variable), RTLD_NOW | scope);
  TRUE(library);
  return library;
}

CASE(with_variables_of_the_same_names_a_library_is_served) {
  use_device(0);
  int scope = getenv("GLOBAL") ? RTLD_GLOBAL : RTLD_LOCAL;
  void *loader = open_library("LOADER", scope), *early = open_library("EARLY_USER", RTLD_LOCAL);
  OK(((int (*)(void))dlsym(loader, "load"))());
  for (int i = 0; i < 3; i++) {
    handle stream = new_stream(NON_BLOCKING);
    gate g = launch_gate(stream);
    void *library = i == 0 ? loader : i == 1 ? early : open_library("LATE_USER", RTLD_LOCAL);
    OK(sleep_through(g, dlsym(library, "synchronize"), NULL, stream));
  }
  EQUAL(me()->totals.waits, 3);
  void **variable = dlsym(scope == RTLD_GLOBAL ? RTLD_DEFAULT : loader, "cuEventSynchronize");
  TRUE(*variable == routed("cuEventSynchronize"));

  route = "link"; // a library that links the driver gets the function, whatever variables there are
  sleep_once();
}
