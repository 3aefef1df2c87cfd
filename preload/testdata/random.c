// Runs seeded random CUDA programs, and prints for each a digest of every status and every value
// read back. Several threads share streams, and use events, copies, frees and captures. Each thread
// orders its own work, so a digest does not depend on timing, and is the same however the program waits.
//
// Usage: random KERNELS.ptx PROGRAMS. It runs on the stand-in and on a GPU. Built with -DLIBRARY,
// it waits by gpuring's C library in place of the driver's synchronisations.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

typedef uintptr_t word;
enum { THREADS = 4, STEPS = 10, LEGACY = 1, PER_THREAD = 2, NON_BLOCKING = 1, NO_TIMING = 2, DEVICE_MAP = 2, THREAD_LOCAL = 1 };

static void *driver;
static word context, busy, shared_streams[2];
static pthread_barrier_t turn;
static long programs;

// A capture is broken by any thread's free or wait for the context, so those take turns with captures.
static pthread_rwlock_t captures = PTHREAD_RWLOCK_INITIALIZER;

static struct thread {
  pthread_t id;
  uint64_t state, digest, expected;
  word own_streams[2], stream, event, cell;
  volatile uint64_t *pinned;
} threads[THREADS];

// Every argument of these calls is a word. The name is looked up once at each place.
#define CU(name, ...)                                                                       \
  ({                                                                                        \
    static __thread int (*call)(word, word, word, word, word, word, word, word, word, word, word); \
    if (!call) *(void **)&call = dlsym(driver, #name);                                      \
    word a[11] = {__VA_ARGS__};                                                             \
    call(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]);                \
  })
#define MUST(call) must(call, #call)

static void must(long status, const char *what) {
  if (!status) return;
  fprintf(stderr, "random: %s: %ld\n", what, status);
  _exit(1);
}

#ifdef LIBRARY
#include "gpuring.h"
static gpuring_device device;

static int wait_and_close(int adopted, const gpuring_stream *s) {
  MUST(adopted);
  int status = gpuring_sync(*s);
  MUST(gpuring_stream_close(*s));
  return status;
}

static __thread gpuring_stream adopted;
#define SYNC_STREAM(s) wait_and_close(gpuring_adopt(device, (void *)(s), &adopted), &adopted)
#define SYNC_EVENT(e) wait_and_close(gpuring_adopt_event(device, (void *)(e), &adopted), &adopted)
#define SYNC_CONTEXT() wait_and_close(gpuring_adopt_all(device, &adopted), &adopted)
#else
#define SYNC_STREAM(s) CU(cuStreamSynchronize, s)
#define SYNC_EVENT(e) CU(cuEventSynchronize, e)
#define SYNC_CONTEXT() CU(cuCtxSynchronize, 0)
#endif

// What the kernel stores, too.
static uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

static uint64_t below(struct thread *t, uint64_t n) { return mix(++t->state) % n; }

static void note(struct thread *t, uint64_t value) { t->digest = mix(t->digest + value + 1); }

static void check(struct thread *t, uint64_t value) {
  note(t, value);
  MUST(value != t->expected);
}

// Some kernels are long enough to sleep through.
static uint64_t launch(struct thread *t, word stream) {
  uint64_t ns = below(t, 12) ? below(t, 8000) : below(t, 250000), seed = below(t, UINT64_MAX);
  void *parameters[] = {&ns, &t->cell, &seed};
  note(t, CU(cuLaunchKernel, busy, 1, 1, 1, 1, 1, 1, 0, stream, (word)parameters, 0));
  return mix(seed);
}

static void move_to(struct thread *t, word stream) {
  note(t, CU(cuEventRecord, t->event, t->stream));
  note(t, CU(cuStreamWaitEvent, stream, t->event, 0));
  t->stream = stream;
}

static void read_pinned(struct thread *t) {
  note(t, CU(cuMemcpyDtoHAsync_v2, (word)t->pinned, t->cell, 8, t->stream));
  switch (below(t, 4)) {
  case 0:
    note(t, CU(cuEventRecord, t->event, t->stream));
    note(t, SYNC_EVENT(t->event));
    break;
  case 1:
    pthread_rwlock_rdlock(&captures);
    note(t, SYNC_CONTEXT());
    pthread_rwlock_unlock(&captures);
    break;
  default:
    note(t, SYNC_STREAM(t->stream));
  }
  check(t, *t->pinned);
}

// Some captures are broken on purpose, by a wait that they forbid.
static void capture(struct thread *t) {
  word graph = 0, ready, stream = t->own_streams[1];
  pthread_rwlock_wrlock(&captures);
  note(t, CU(cuStreamBeginCapture_v2, stream, THREAD_LOCAL));
  uint64_t value = launch(t, stream), how = below(t, 6);
  if (how == 0) note(t, CU(cuStreamSynchronize, stream));
  if (how == 1) note(t, CU(cuEventRecord, t->event, stream)), note(t, CU(cuEventSynchronize, t->event));
  int status = CU(cuStreamEndCapture, stream, (word)&graph);
  pthread_rwlock_unlock(&captures);
  note(t, status);
  if (status) return;
  note(t, CU(cuGraphInstantiateWithFlags, (word)&ready, graph, 0));
  note(t, CU(cuGraphLaunch, ready, t->stream));
  t->expected = value;
  read_pinned(t);
  note(t, CU(cuGraphExecDestroy, ready));
  note(t, CU(cuGraphDestroy, graph));
}

static void step(struct thread *t) {
  word streams[] = {LEGACY, PER_THREAD, shared_streams[0], shared_streams[1], t->own_streams[0]}, memory;
  uint64_t value, kind = below(t, 32);
  if (kind < 10) {
    t->expected = launch(t, t->stream);
  } else if (kind < 15) {
    move_to(t, streams[below(t, 5)]);
  } else if (kind < 20) {
    note(t, CU(cuMemcpyDtoHAsync_v2, (word)&value, t->cell, 8, t->stream));
    check(t, value);
  } else if (kind < 26) {
    read_pinned(t);
  } else if (kind < 28) {
    value = t->expected = below(t, UINT64_MAX);
    note(t, CU(cuMemcpyHtoDAsync_v2, t->cell, (word)&value, 8, t->stream));
  } else if (kind < 30) {
    t->expected = (value = below(t, 256)) * 0x0101010101010101;
    note(t, CU(cuMemsetD8Async, t->cell, value, 8, t->stream));
  } else if (kind < 31) {
    pthread_rwlock_rdlock(&captures);
    note(t, CU(cuMemAlloc_v2, (word)&memory, 256));
    note(t, CU(cuMemFree_v2, memory));
    pthread_rwlock_unlock(&captures);
  } else {
    capture(t);
  }
}

// The first thread also sets how the context waits, and prints.
static void *run(void *argument) {
  struct thread *t = argument;
  long number = t - threads;
  MUST(CU(cuCtxSetCurrent, context));
  for (long seed = 1; seed <= programs; seed++) {
    unsigned flags;
    t->state = mix(seed * THREADS + number);
    t->digest = 0;
    if (!number) note(t, CU(cuCtxSetFlags, (word[]){0, 0, 0, 0, 1, 2, 3, 4}[below(t, 8)])); // 3 is refused
    pthread_barrier_wait(&turn);
    if (number <= seed % THREADS) {
      t->stream = t->own_streams[0];
      t->expected = launch(t, t->stream);
      for (int i = 0; i < STEPS; i++) step(t);
      read_pinned(t);
    }
    static uint64_t digests[THREADS];
    digests[number] = t->digest;
    pthread_barrier_wait(&turn);
    if (number) continue;
    MUST(CU(cuCtxGetFlags, (word)&flags));
    printf("%ld %x %016lx\n", seed, flags, mix(mix(mix(digests[0]) + digests[1]) + digests[2]) + digests[3]);
  }
  return NULL;
}

int main(int count, char **arguments) {
  static char ptx[1 << 16];
  word module;
  FILE *file = count == 3 ? fopen(arguments[1], "r") : NULL;
  must(!file || !fread(ptx, 1, sizeof ptx - 1, file) || (programs = atol(arguments[2])) < 1, "usage: random KERNELS.ptx PROGRAMS");
  must(!(driver = dlopen("libcuda.so.1", RTLD_NOW)), "loading libcuda.so.1");
  MUST(CU(cuInit, 0));
  MUST(CU(cuDevicePrimaryCtxRetain, (word)&context, 0));
  MUST(CU(cuCtxSetCurrent, context));
  MUST(CU(cuModuleLoadData, (word)&module, (word)ptx));
  MUST(CU(cuModuleGetFunction, (word)&busy, module, (word) "busy"));
#ifdef LIBRARY
  MUST(gpuring_open(&(gpuring_options){.size = sizeof(gpuring_options), .driver = "cuda"}, &device));
#endif
  for (word i = 0; i < 2; i++) MUST(CU(cuStreamCreate, (word)&shared_streams[i], i));
  for (struct thread *t = threads; t < threads + THREADS; t++) {
    MUST(CU(cuStreamCreate, (word)&t->own_streams[0], (t - threads) % 2));
    MUST(CU(cuStreamCreate, (word)&t->own_streams[1], NON_BLOCKING));
    MUST(CU(cuEventCreate, (word)&t->event, NO_TIMING));
    MUST(CU(cuMemAlloc_v2, (word)&t->cell, 8));
    MUST(CU(cuMemHostAlloc, (word)&t->pinned, 8, DEVICE_MAP));
  }
  pthread_barrier_init(&turn, NULL, THREADS);
  for (int i = 0; i < THREADS; i++) MUST(pthread_create(&threads[i].id, NULL, run, &threads[i]));
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i].id, NULL);
  return 0;
}
