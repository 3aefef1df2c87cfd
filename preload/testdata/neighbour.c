// Another preloaded library, which finds the functions that it wraps in the two usual ways.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

int neighbour_syncs, neighbour_pids;

int cuStreamSynchronize(void *stream) {
  int (*real)(void *) = dlsym(getenv("BY_HANDLE") ? dlopen("libcuda.so.1", RTLD_NOW) : RTLD_NEXT, "cuStreamSynchronize");
  __atomic_fetch_add(&neighbour_syncs, 1, __ATOMIC_SEQ_CST);
  return real(stream);
}

// If dlsym took the preload library for its caller, this would find itself.
pid_t getppid(void) {
  pid_t (*real)(void) = dlsym(RTLD_NEXT, "getppid");
  __atomic_fetch_add(&neighbour_pids, 1, __ATOMIC_SEQ_CST);
  return real == getppid ? -1 : real();
}

void *dlopen(const char *path, int flags) {
  void *(*real)(const char *, int) = dlsym(RTLD_NEXT, "dlopen");
  return real(path, flags);
}
