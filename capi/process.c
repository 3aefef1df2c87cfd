//go:build cgo

// How the library lives in a host's process: loading, fork, exit and last errors.
#include "process.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "_cgo_export.h"

// Set in a forked child, where the Go runtime has lost its threads and its locks.
static int forked;

// Keys, not thread-local arrays: Go's own thread-local word puts all of ours in
// the static block, of which a process that uses dlopen has little to spare.
static pthread_key_t error_key, stack_key;
static int has_error_key, has_stack_key;
static sigset_t loader_mask;

enum { ERROR_ROOM = 2048, STACK_ROOM = 65536 };

static void note_fork(void) { forked = 1; }

static void drop_stack(void *ours) {
  stack_t stack;
  if (sigaltstack(NULL, &stack) == 0 && stack.ss_sp == ours && sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, NULL)) return;
  free(ours);
}

// Returns the calling thread's block under a key, or NULL if there is no memory.
static void *own_block(pthread_key_t key, size_t bytes) {
  void *block = pthread_getspecific(key);
  if (!block && (block = malloc(bytes)) && pthread_setspecific(key, block)) {
    free(block);
    return NULL;
  }
  return block;
}

// Go aborts if it preempts a thread that has no signal stack, and looks for one only
// at a thread's first call. But hosts take theirs away later: Python's faulthandler
// does so before the exit handlers run.
static int has_signal_stack(void) {
  stack_t stack;
  if (sigaltstack(NULL, &stack) || !(stack.ss_flags & SS_DISABLE)) return 1;
  stack = (stack_t){.ss_sp = has_stack_key ? own_block(stack_key, STACK_ROOM) : NULL, .ss_size = STACK_ROOM};
  return stack.ss_sp && sigaltstack(&stack, NULL) == 0;
}

int gr_admit(void) {
  if (forked) {
    return FAIL(GPURING_ERR_FORKED, "this process is a fork of one that had loaded the library, whose threads are gone: "
                                    "load it after the fork, or exec or spawn the child");
  }
  return has_signal_stack() ? GPURING_OK : FAIL(GPURING_ERR_IO, "this thread has no signal stack, and none can be made");
}

// The Go runtime starts between these two, and its threads keep the mask that it
// starts with. Left open, they would take signals that the host blocks later in
// order to read them with sigwait or signalfd.
__attribute__((constructor(101))) static void before_runtime(void) {
  has_error_key = pthread_key_create(&error_key, free) == 0;
  has_stack_key = pthread_key_create(&stack_key, drop_stack) == 0;
  pthread_atfork(NULL, NULL, note_fork);
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &loader_mask);
}

__attribute__((constructor)) static void after_runtime(void) { pthread_sigmask(SIG_SETMASK, &loader_mask, NULL); }

static void close_devices(void) {
  if (gr_admit() == GPURING_OK) grExit();
}

void gr_close_at_exit(void) { atexit(close_devices); }

int gr_fail(int code, const char *message, size_t length) {
  char *text = has_error_key ? own_block(error_key, ERROR_ROOM) : NULL;
  if (!text) return code;
  if (length >= ERROR_ROOM) {
    length = ERROR_ROOM - 1;
    while (length && (message[length] & 0xC0) == 0x80) length--; // not inside a character
  }
  memcpy(text, message, length);
  text[length] = 0;
  return code;
}

const char *gpuring_last_error(void) {
  const char *text = has_error_key ? pthread_getspecific(error_key) : NULL;
  return text ? text : "";
}
