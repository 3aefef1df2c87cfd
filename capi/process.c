//go:build cgo

// How a host's threads enter the library, their last errors, and exit.
#define _GNU_SOURCE
#include "process.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "_cgo_export.h"

// Go's own thread-local word puts all of ours in the static block, of which a process
// that uses dlopen has little to spare. So anything larger is kept under a key.
static _Thread_local enum { UNPREPARED, OUTSIDE, INSIDE } thread_state __attribute__((tls_model("initial-exec")));
static pthread_once_t keys_once = PTHREAD_ONCE_INIT;
static pthread_key_t error_key, stack_key;
static int has_error_key, has_stack_key;

enum { ERROR_ROOM = 2048, STACK_ROOM = 512 << 10 };

// At a thread's end, when Go lets go of the thread too.
static void drop_stack(void *ours) {
  thread_state = UNPREPARED;
  stack_t stack;
  if (sigaltstack(NULL, &stack) == 0 && stack.ss_sp == ours && sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, NULL)) return;
  free(ours);
}

static void make_keys(void) {
  has_error_key = pthread_key_create(&error_key, free) == 0;
  has_stack_key = pthread_key_create(&stack_key, drop_stack) == 0;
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

// Go gives a signal stack to a thread that has none, and the host's handlers with
// SA_ONSTACK then run on it. Go's is only 32 KB, so ours comes first.
static void give_signal_stack(void) {
  pthread_once(&keys_once, make_keys);
  stack_t ours = {.ss_sp = has_stack_key ? own_block(stack_key, STACK_ROOM) : NULL, .ss_size = STACK_ROOM}, now;
  if (ours.ss_sp && sigaltstack(NULL, &now) == 0 && (now.ss_flags & SS_DISABLE)) sigaltstack(&ours, NULL);
}

static sigset_t block_signals(void) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  return before;
}

// A thread's first call grows its goroutine's stack, so that any handler fits on it:
// see withSignalRoom. Only that call blocks signals.
static int prepare_thread(void) {
  sigset_t before = block_signals();
  int code = gr_start_runtime();
  if (code == GPURING_OK) {
    give_signal_stack();
    grPrepareThread();
    thread_state = OUTSIDE;
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return code;
}

int gr_enter(void) {
  if (gr_forked) {
    return FAIL(GPURING_ERR_FORKED, "this process is a fork of one that had used the library, whose threads are gone: "
                                    "make the first call after the fork, or exec or spawn the child");
  }
  if (thread_state == INSIDE) return FAIL(GPURING_ERR_INVALID, "this thread is inside a call already: make none from a signal handler");
  int code = thread_state == UNPREPARED ? prepare_thread() : GPURING_OK;
  if (code == GPURING_OK) thread_state = INSIDE;
  return code;
}

int gr_leave(int code) {
  thread_state = OUTSIDE;
  return code;
}

static void *close_devices(void *unused) {
  if (gr_enter() == GPURING_OK) gr_leave(grExit());
  return unused;
}

// A handler that calls exit may have interrupted a call, which will never go on. Another
// thread then ends the waits, and is given only a moment, since it waits for that call too.
static void at_exit(void) {
  if (gr_forked || thread_state != INSIDE) {
    close_devices(NULL);
    return;
  }
  pthread_t thread;
  sigset_t before = block_signals();
  int failed = pthread_create(&thread, NULL, close_devices, NULL);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (failed) return;
  pthread_detach(thread);
  nanosleep(&(struct timespec){.tv_nsec = 50000000}, NULL);
}

void gr_close_at_exit(void) { atexit(at_exit); }

int gr_fail(int code, const char *message, size_t length) {
  pthread_once(&keys_once, make_keys);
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
  pthread_once(&keys_once, make_keys);
  const char *text = has_error_key ? pthread_getspecific(error_key) : NULL;
  return text ? text : "";
}
