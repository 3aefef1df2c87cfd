// The rival: preloaded, it sets the blocking-sync flag on every device's primary context.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

__attribute__((constructor)) static void set_flag(void) {
  enum { BLOCKING_SYNC = 4 };
  void *driver = dlopen("libcuda.so.1", RTLD_NOW);
  int (*init)(unsigned) = driver ? dlsym(driver, "cuInit") : NULL;
  int (*set_flags)(int, unsigned) = driver ? dlsym(driver, "cuDevicePrimaryCtxSetFlags_v2") : NULL;
  if (!init || !set_flags || init(0) || set_flags(0, BLOCKING_SYNC)) {
    fputs("flag: cannot set the blocking-sync flag\n", stderr);
    exit(1);
  }
  for (int device = 1; set_flags(device, BLOCKING_SYNC) == 0; device++) {
  }
  unsetenv("LD_PRELOAD"); // compilers and other children need no GPU
}
