// A library whose constructor, which runs with the loader locked, waits for another thread.
#include <stdlib.h>
#include <unistd.h>

__attribute__((constructor)) static void wait_for_thread(void) {
  int *flags = (int *)strtoull(getenv("SLOW_FLAGS"), NULL, 16);
  __atomic_store_n(&flags[0], 1, __ATOMIC_RELEASE);
  while (!__atomic_load_n(&flags[1], __ATOMIC_ACQUIRE)) usleep(200);
}
