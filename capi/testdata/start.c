// Plays Go's runtime for ../start.c, with the table of signals that -D chooses, and
// prints what two tries at starting it did.
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include "_cgo_export.h"
#include "process.h"

#ifndef TABLE
#define TABLE "runtime.sigtable"
#endif

struct {
#ifdef NAME_FIRST
  _GoString_ name;
  int32_t flags;
#else
  int32_t flags;
  _GoString_ name;
#endif
#ifdef WIDER
  void *more;
#endif
} table[65] __asm__(TABLE);

static void describe(int signal, int flags, const char *name) {
  table[signal].flags = flags;
  table[signal].name = (_GoString_){name, strlen(name)};
}

void (*const gr_runtime_constructors[])(int, char **) = {NULL};

void grStart(void) { printf("started with flags %d\n", table[SIGURG].flags); }

int gr_fail(int code, const char *message, size_t length) {
  printf("%.*s\n", (int)length, message);
  return code;
}

int main(void) {
  describe(SIGHUP, 3, "SIGHUP: a");
  describe(SIGPIPE, 1, "SIGPIPE: b");
  describe(SIGURG, 257, "SIGURG: c");
  describe(SIGPROF, 129, "SIGPROF: d");
  describe(64, 1, "signal 64");
#ifdef OTHER_FLAGS
  table[SIGURG].flags = 513;
#endif
  for (int try = 0; try < 2; try++) printf("code %d\n", gr_start_runtime());
}
