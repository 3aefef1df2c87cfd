//go:build cgo

// How the library lives in a host's process: loading, fork, exit and last errors.
#include "process.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "_cgo_export.h"

int gr_forked;

// A key, not a thread-local array: Go's own thread-local word puts all of ours in
// the static block, of which a process that uses dlopen has little to spare.
static pthread_key_t error_key;
static int has_error_key;
static sigset_t loader_mask;

enum { ERROR_ROOM = 2048 };

static void note_fork(void) { gr_forked = 1; }

// The Go runtime starts between these two, and its threads keep the mask that it
// starts with. Left open, they would take signals that the host blocks later in
// order to read them with sigwait or signalfd.
__attribute__((constructor(101))) static void before_runtime(void) {
  has_error_key = pthread_key_create(&error_key, free) == 0;
  pthread_atfork(NULL, NULL, note_fork);
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &loader_mask);
}

__attribute__((constructor)) static void after_runtime(void) { pthread_sigmask(SIG_SETMASK, &loader_mask, NULL); }

static void close_devices(void) {
  if (!gr_forked) grExit();
}

void gr_close_at_exit(void) { atexit(close_devices); }

int gr_fail(int code, const char *message, size_t length) {
  if (!has_error_key) return code;
  char *text = pthread_getspecific(error_key);
  if (!text && (!(text = malloc(ERROR_ROOM)) || pthread_setspecific(error_key, text))) {
    free(text);
    return code;
  }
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
