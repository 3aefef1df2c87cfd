// Built with -DDRIVER, a driver that only notes where the runtime keeps the
// functions that it asks for. Built without, a program that loads the runtime and
// prints, for each request, whose function the runtime has kept.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

struct request {
  const char *name;
  void **kept;
  uint64_t flags;
};

#ifdef DRIVER
struct request requests[4096];
static int count;

static int refuse(void) { return 801; }

int cuInit(void) { return 0; }

int cuDriverGetVersion(int *number) { return *number = 13020, 0; }

int cuGetProcAddress_v2(const char *name, void **address, int asked, uint64_t flags, int *result) {
  (void)asked;
  if (result) *result = 0;
  *address = !strcmp(name, "cuGetProcAddress")     ? (void *)cuGetProcAddress_v2
             : !strcmp(name, "cuDriverGetVersion") ? (void *)cuDriverGetVersion
                                                   : (void *)refuse;
  if (count < 4095) requests[count++] = (struct request){name, address, flags};
  return 0;
}
#else
int cudaGetDeviceCount(int *count);

int main(void) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW);
  int count;
  printf("status %d\n", cudaGetDeviceCount(&count));
  for (struct request *r = dlsym(driver, "requests"); r->name; r++) {
    Dl_info place, function;
    if (!dladdr(r->kept, &place) || !dladdr(*r->kept, &function)) continue; // it was on the stack
    printf("%s %d %s\n", r->name, (int)r->flags, strrchr(function.dli_fname, '/') + 1);
  }
}
#endif
