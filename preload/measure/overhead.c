// What a hook adds to a call that has nothing to wait for. Run under `gpuring run`,
// it takes turns between each hooked function and the driver's own, and prints the medians.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define CHECK(call) check(call, #call)

enum { ROUNDS = 1001, LONG_RUN = 512 };

struct api {
  int (*launch)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **);
  int (*stream_sync)(void *), (*event_sync)(void *), (*context_sync)(void), (*record)(void *, void *);
  int (*read_back)(void *, void *, size_t);
};

static const char ptx[] = ".version 6.0\n.target sm_50\n.address_size 64\n.visible .entry nothing() { ret; }\n";
static struct api own, hooked;
static void *stream, *event, *kernel, *memory;
static char pageable[64 << 10];

static void check(int status, const char *what) {
  if (!status) return;
  fprintf(stderr, "%s: status %d\n", what, status);
  exit(1);
}

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return (double)t.tv_sec * 1e6 + (double)t.tv_nsec / 1e3;
}

static void launch(const struct api *api) { CHECK(api->launch(kernel, 1, 1, 1, 1, 1, 1, 0, stream, NULL, NULL)); }

// Launches work and lets it end, unknown to the hooks.
static void finished_work(const struct api *api) {
  launch(api);
  CHECK(own.stream_sync(stream));
}

static double launches(const struct api *api) {
  double start = now();
  for (int i = 0; i < LONG_RUN; i++) launch(api);
  double each = (now() - start) / LONG_RUN;
  CHECK(api->stream_sync(stream));
  return each;
}

static double idle_stream(const struct api *api) {
  double start = now();
  CHECK(api->stream_sync(stream));
  return now() - start;
}

static double idle_context(const struct api *api) {
  double start = now();
  CHECK(api->context_sync());
  return now() - start;
}

static double finished_stream(const struct api *api) {
  finished_work(api);
  return idle_stream(api);
}

static double finished_context(const struct api *api) {
  finished_work(api);
  return idle_context(api);
}

static double finished_event(const struct api *api) {
  CHECK(api->record(event, stream));
  CHECK(own.stream_sync(stream));
  double start = now();
  CHECK(api->event_sync(event));
  return now() - start;
}

static double round_trip(const struct api *api) {
  double start = now();
  launch(api);
  CHECK(api->stream_sync(stream));
  return now() - start;
}

static double readback(const struct api *api) {
  double start = now();
  CHECK(api->read_back(pageable, memory, sizeof pageable));
  return now() - start;
}

static int by_value(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

static void compare(const char *name, double (*time)(const struct api *), int rounds) {
  static double us[2][ROUNDS];
  for (int i = 0; i < rounds; i++) {
    us[0][i] = time(&own);
    us[1][i] = time(&hooked);
  }
  for (int i = 0; i < 2; i++) qsort(us[i], (size_t)rounds, sizeof **us, by_value);
  double plain = us[0][rounds / 2], with = us[1][rounds / 2];
  printf("| %s | %.2f | %+.2f |\n", name, plain, with - plain);
}

// Every lookup gives the hook. The driver's own function is where its file says, which nm reads.
static void *unhooked(void *driver, const char *symbol) {
  struct link_map *loaded;
  char command[PATH_MAX + 128];
  uintptr_t offset = 0;
  CHECK(dlinfo(driver, RTLD_DI_LINKMAP, &loaded));
  CHECK(setenv("DRIVER", loaded->l_name, 1));
  snprintf(command, sizeof command, "nm -D --defined-only \"$DRIVER\" | grep ' %s$'", symbol);
  FILE *found = popen(command, "r");
  check(!found || fscanf(found, "%lx", &offset) != 1 || pclose(found), symbol);
  return (void *)(loaded->l_addr + offset);
}

static struct api bind(void *(*find)(void *, const char *), void *driver) {
  return (struct api){find(driver, "cuLaunchKernel"), find(driver, "cuStreamSynchronize"), find(driver, "cuEventSynchronize"),
                      find(driver, "cuCtxSynchronize"), find(driver, "cuEventRecord"), find(driver, "cuMemcpyDtoH_v2")};
}

int main(void) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context, *module;
  check(!driver, "loading libcuda.so.1");
  own = bind(unhooked, driver);
  hooked = bind(dlsym, driver);
  check(own.launch == hooked.launch, "finding the hooks of gpuring run");

#define CALL(symbol, types, ...) CHECK(((int(*) types)dlsym(driver, #symbol))(__VA_ARGS__))
  CALL(cuInit, (unsigned), 0);
  CALL(cuDevicePrimaryCtxRetain, (void **, int), &context, 0);
  CALL(cuCtxSetCurrent, (void *), context);
  CALL(cuModuleLoadData, (void **, const char *), &module, ptx);
  CALL(cuModuleGetFunction, (void **, void *, const char *), &kernel, module, "nothing");
  CALL(cuStreamCreate, (void **, unsigned), &stream, 1);
  CALL(cuEventCreate, (void **, unsigned), &event, 2);
  CALL(cuMemAlloc_v2, (void **, size_t), &memory, sizeof pageable);

  puts("| call | plain, µs | added, µs |\n|---|---|---|");
  compare("a launch", launches, ROUNDS / 10);
  compare("a sync of an idle stream", idle_stream, ROUNDS);
  compare("a sync of an idle context", idle_context, ROUNDS);
  compare("the first sync of a stream whose work has ended", finished_stream, ROUNDS);
  compare("the same, of a context", finished_context, ROUNDS);
  compare("the same, of an event", finished_event, ROUNDS);
  compare("an empty kernel and its sync", round_trip, ROUNDS);
  compare("a 64 KiB readback", readback, ROUNDS);
}
