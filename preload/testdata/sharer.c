// A GPU sharer, as clusters preload one: it holds a process to a quota of device memory. It gets
// in by exported names, by dlsym and by cuGetProcAddress. Built with -DFORWARDS it has no dlsym,
// and is to stand in for libcuda.so.1. SHARER_DRIVER names the real driver, and SHARER_QUOTA_MB the quota.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef uintptr_t word;
typedef int function(word, word, word, word, word, word, word, word, word, word, word);
#define PARAMETERS word a, word b, word c, word d, word e, word f, word g, word h, word i, word j, word k
#define ARGUMENTS a, b, c, d, e, f, g, h, i, j, k

int sharer_launches;
static size_t used;

// Past every other preloaded library's dlsym, as sharers do.
static void *own_dlsym(void *library, const char *symbol) {
  static void *(*of_glibc)(void *, const char *);
  if (!of_glibc) of_glibc = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5") ?: dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.17");
  return of_glibc(library, symbol);
}

static function *real(const char *symbol) { return own_dlsym(dlopen(getenv("SHARER_DRIVER") ?: "libcuda.so.1", RTLD_NOW), symbol); }

static int allocate(PARAMETERS) {
  enum { OUT_OF_MEMORY = 2 };
  if (used + b > (size_t)atol(getenv("SHARER_QUOTA_MB")) << 20) return OUT_OF_MEMORY;
  int status = real("cuMemAlloc_v2")(ARGUMENTS);
  if (!status) used += b;
  return status;
}

static int launch(PARAMETERS) {
  __atomic_fetch_add(&sharer_launches, 1, __ATOMIC_RELAXED);
  return real("cuLaunchKernel")(ARGUMENTS);
}

static int get_address(PARAMETERS);

static const struct {
  const char *symbol;
  function *own;
} taken[] = {{"cuMemAlloc_v2", allocate}, {"cuLaunchKernel", launch}, {"cuGetProcAddress_v2", get_address}};

// It knows a function by its address, and so relies on every way of finding one giving the same.
static int get_address(PARAMETERS) {
  int status = real("cuGetProcAddress_v2")(ARGUMENTS);
  for (size_t n = 0; !status && n < sizeof taken / sizeof *taken; n++) {
    if (*(function **)b == real(taken[n].symbol)) *(function **)b = taken[n].own;
  }
  return status;
}

function cuMemAlloc_v2 __attribute__((alias("allocate"))), cuLaunchKernel __attribute__((alias("launch"))),
    cuGetProcAddress_v2 __attribute__((alias("get_address")));

#ifdef FORWARDS
#define FORWARD(symbol) \
  int symbol(PARAMETERS) { return real(#symbol)(ARGUMENTS); }
FORWARD(cuInit)
FORWARD(cuDevicePrimaryCtxRetain)
FORWARD(cuCtxSetCurrent)
FORWARD(cuCtxGetFlags)
FORWARD(cuModuleLoadData)
FORWARD(cuModuleGetFunction)
FORWARD(cuStreamSynchronize)
#ifdef YIELDS // as one with locks of its own does
int sched_yield(void);
int sharer_yield(void) { return sched_yield(); }
#endif
#else
// The rest must leave by a jump, for RTLD_NEXT to mean what its caller meant: build with -O2.
void *dlsym(void *library, const char *symbol) {
  for (size_t n = 0; library != RTLD_NEXT && n < sizeof taken / sizeof *taken; n++) {
    if (!strcmp(symbol, taken[n].symbol)) return taken[n].own;
  }
  return own_dlsym(library, symbol);
}
#endif
