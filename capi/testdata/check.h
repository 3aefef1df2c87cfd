// What the test programs share.
#include <gpuring.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define CHECK(holds) ((holds) ? (void)0 : fail(__FILE__, __LINE__, #holds))
#define OK(call) CHECK((call) == 0)
#define FAILS(code, call) CHECK((call) == GPURING_ERR_##code)
#define SAYS(text) CHECK(strstr(gpuring_last_error(), text))

static const int64_t MS = 1000000, HOUR = 3600000000000;
static gpuring_options options = GPURING_INIT(gpuring_options);
static gpuring_device device;

static inline void fail(const char *file, int line, const char *text) {
  dprintf(STDOUT_FILENO, "%s:%d: %s; last error: %s\n", file, line, text, gpuring_last_error());
  _exit(1);
}

static inline int64_t now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec * 1000 * MS + t.tv_nsec;
}

static inline gpuring_stats stats(void) {
  gpuring_stats s = GPURING_INIT(gpuring_stats);
  OK(gpuring_get_stats(device, &s));
  return s;
}

static inline void await_waits(uint64_t count) {
  while (stats().pending_waits != count) usleep(200);
}
