// A CUDA program that waits in every way that `gpuring run` serves, from several threads
// of two processes, and counts its waits. It fails if one returns before its kernel has ended.
// Usage: soak KERNELS.ptx WAITS. Each process prints its pid and its count.
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { THREADS = 4, LONG_NS = 600000, NON_BLOCKING = 1, DEVICE_MAP = 2, NO_TIMING = 2 };

static void *driver, *context, *busy;
static long quota;
static atomic_long waits;

static void fail(const char *what, long detail) {
  fprintf(stderr, "soak: %s: %ld\n", what, detail);
  _exit(1);
}

// Every argument of these calls is a word. The name is looked up once at each place.
#define CU(name, ...)                                                                          \
  do {                                                                                         \
    typedef uintptr_t w;                                                                       \
    static __thread int (*call)(w, w, w, w, w, w, w, w, w, w, w);                              \
    if (!call && !(*(void **)&call = dlsym(driver, #name))) fail("no " #name, 0);              \
    w a[11] = {__VA_ARGS__};                                                                   \
    int status = call(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]);      \
    if (status) fail(#name, status);                                                           \
  } while (0)

// What the kernel stores when it ends.
static uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

static void launch(void *stream, uint64_t ns, uint64_t out, uint64_t seed) {
  void *parameters[] = {&ns, &out, &seed};
  CU(cuLaunchKernel, (w)busy, 1, 1, 1, 1, 1, 1, 0, (w)stream, (w)parameters, 0);
}

static void *work(void *number) {
  void *stream, *event;
  volatile uint64_t *pinned;
  uint64_t mapped, on_device;
  CU(cuCtxSetCurrent, (w)context);
  CU(cuStreamCreate, (w)&stream, NON_BLOCKING);
  CU(cuEventCreate, (w)&event, NO_TIMING);
  CU(cuMemHostAlloc, (w)&pinned, 8, DEVICE_MAP);
  CU(cuMemHostGetDevicePointer_v2, (w)&mapped, (w)pinned, 0);
  CU(cuMemAlloc_v2, (w)&on_device, 8);
  for (uint64_t done = 0, seed = (uintptr_t)number << 40; done < (uint64_t)quota; done++, waits++) {
    uint64_t want = mix(++seed), way = (want >> 8) % 32, got;
    // Some kernels are worth a sleep, and now and then one is not as long as those before it.
    if (want % 64 == 0) launch(stream, (want >> 16) % 8 ? LONG_NS : (want >> 24) % (3 * LONG_NS), 0, 0);
    launch(stream, (want >> 32) % 4000, way < 6 ? on_device : mapped, seed);
    if (way < 6) {
      CU(cuMemcpyDtoHAsync_v2, (w)&got, on_device, 8, (w)stream);
    } else {
      if (way < 7) {
        CU(cuCtxSynchronize, 0);
      } else if (way < 16) {
        CU(cuEventRecord, (w)event, (w)stream);
        CU(cuEventSynchronize, (w)event);
      } else {
        CU(cuStreamSynchronize, (w)stream);
      }
      got = *pinned;
    }
    if (got != want) fail("a wait ended before its kernel, at seed", (long)seed);
    if (way % 4 == 0 && done + 1 < (uint64_t)quota) { // and one with nothing to wait for
      CU(cuStreamSynchronize, (w)stream);
      done++, waits++;
    }
  }
  return NULL;
}

static int soak(const char *ptx, long count) {
  void *module;
  int device;
  if (!(driver = dlopen("libcuda.so.1", RTLD_NOW))) fail(dlerror(), 0);
  CU(cuInit, 0);
  CU(cuDeviceGet, (w)&device, 0);
  CU(cuDevicePrimaryCtxRetain, (w)&context, (w)device);
  CU(cuCtxSetCurrent, (w)context);
  CU(cuModuleLoadData, (w)&module, (w)ptx);
  CU(cuModuleGetFunction, (w)&busy, (w)module, (w) "busy");
  pthread_t threads[THREADS];
  quota = (count + THREADS - 1) / THREADS;
  for (uintptr_t i = 0; i < THREADS; i++) {
    if (pthread_create(&threads[i], NULL, work, (void *)i)) fail("no thread", (long)i);
  }
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
  printf("%d %ld\n", getpid(), (long)waits);
  return 0;
}

int main(int argc, char **argv) {
  static char ptx[1 << 16];
  FILE *file = argc == 3 ? fopen(argv[1], "r") : NULL;
  long count = file ? atol(argv[2]) : 0;
  if (count < 100 || !fread(ptx, 1, sizeof ptx - 1, file)) fail("usage: soak KERNELS.ptx WAITS, at least", 100);
  // One after the other: a GPU gives two processes turns of milliseconds.
  int status = -1;
  if (fork() == 0) return soak(ptx, count / 10);
  if (wait(&status) < 0 || status) fail("the first process failed with status", status);
  return soak(ptx, count - count / 10);
}
