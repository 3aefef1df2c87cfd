// cuGetProcAddress: a base name, a version and flags select a function.
#include "core.h"

// The base name, the first version that gives this form, and its symbol; then its
// per-thread form. A name's later forms come after its earlier ones.
#define FORMS(PLAIN, BOTH)                                                          \
  PLAIN(cuGetProcAddress, 11030, cuGetProcAddress)                                  \
  PLAIN(cuGetProcAddress, 12000, cuGetProcAddress_v2)                               \
  PLAIN(cuInit, 2000, cuInit)                                                       \
  PLAIN(cuDriverGetVersion, 2020, cuDriverGetVersion)                               \
  PLAIN(cuDeviceGet, 2000, cuDeviceGet)                                             \
  PLAIN(cuDeviceGetCount, 2000, cuDeviceGetCount)                                   \
  PLAIN(cuDevicePrimaryCtxRetain, 7000, cuDevicePrimaryCtxRetain)                   \
  PLAIN(cuDevicePrimaryCtxRelease, 11000, cuDevicePrimaryCtxRelease_v2)             \
  PLAIN(cuDevicePrimaryCtxReset, 11000, cuDevicePrimaryCtxReset_v2)                 \
  PLAIN(cuDevicePrimaryCtxSetFlags, 11000, cuDevicePrimaryCtxSetFlags_v2)           \
  PLAIN(cuDevicePrimaryCtxGetState, 7000, cuDevicePrimaryCtxGetState)               \
  PLAIN(cuCtxCreate, 3020, cuCtxCreate_v2)                                          \
  PLAIN(cuCtxCreate, 12050, cuCtxCreate_v4)                                         \
  PLAIN(cuCtxGetFlags, 7000, cuCtxGetFlags)                                         \
  PLAIN(cuCtxSetFlags, 12010, cuCtxSetFlags)                                        \
  PLAIN(cuCtxDestroy, 4000, cuCtxDestroy_v2)                                        \
  PLAIN(cuCtxGetCurrent, 4000, cuCtxGetCurrent)                                     \
  PLAIN(cuCtxSetCurrent, 4000, cuCtxSetCurrent)                                     \
  PLAIN(cuCtxSynchronize, 2000, cuCtxSynchronize)                                   \
  PLAIN(cuCtxSynchronize, 13000, cuCtxSynchronize_v2)                               \
  PLAIN(cuCtxSynchronize, 14000, standin_future_form)                               \
  PLAIN(cuStreamCreate, 2000, cuStreamCreate)                                       \
  PLAIN(cuStreamDestroy, 4000, cuStreamDestroy_v2)                                  \
  PLAIN(cuEventCreate, 2000, cuEventCreate)                                         \
  PLAIN(cuEventDestroy, 4000, cuEventDestroy_v2)                                    \
  PLAIN(cuEventQuery, 2000, cuEventQuery)                                           \
  PLAIN(cuEventSynchronize, 2000, cuEventSynchronize)                               \
  PLAIN(cuMemAlloc, 3020, cuMemAlloc_v2)                                            \
  PLAIN(cuMemFree, 3020, cuMemFree_v2)                                              \
  PLAIN(cuMemHostAlloc, 2020, cuMemHostAlloc)                                       \
  PLAIN(cuMemFreeHost, 2000, cuMemFreeHost)                                         \
  PLAIN(cuModuleLoadData, 2000, cuModuleLoadData)                                   \
  PLAIN(cuModuleGetFunction, 2000, cuModuleGetFunction)                             \
  BOTH(cuStreamSynchronize, 2000, cuStreamSynchronize, cuStreamSynchronize_ptsz)    \
  BOTH(cuStreamQuery, 2000, cuStreamQuery, cuStreamQuery_ptsz)                      \
  BOTH(cuEventRecord, 2000, cuEventRecord, cuEventRecord_ptsz)                      \
  BOTH(cuLaunchKernel, 4000, cuLaunchKernel, cuLaunchKernel_ptsz)                   \
  BOTH(cuLaunchKernelEx, 11060, cuLaunchKernelEx, cuLaunchKernelEx_ptsz)            \
  BOTH(cuGraphLaunch, 10000, cuGraphLaunch, cuGraphLaunch_ptsz)                     \
  BOTH(cuMemcpy, 4000, cuMemcpy, cuMemcpy_ptds)                                     \
  BOTH(cuMemcpyAsync, 4000, cuMemcpyAsync, cuMemcpyAsync_ptsz)                      \
  BOTH(cuMemcpyDtoH, 3020, cuMemcpyDtoH_v2, cuMemcpyDtoH_v2_ptds)                   \
  BOTH(cuMemcpyDtoHAsync, 3020, cuMemcpyDtoHAsync_v2, cuMemcpyDtoHAsync_v2_ptsz)    \
  BOTH(cuMemcpyHtoD, 3020, cuMemcpyHtoD_v2, cuMemcpyHtoD_v2_ptds)                   \
  BOTH(cuMemcpyHtoDAsync, 3020, cuMemcpyHtoDAsync_v2, cuMemcpyHtoDAsync_v2_ptsz)    \
  BOTH(cuMemcpy2D, 3020, cuMemcpy2D_v2, cuMemcpy2D_v2_ptds)                         \
  BOTH(cuMemcpy3DAsync, 3020, cuMemcpy3DAsync_v2, cuMemcpy3DAsync_v2_ptsz)          \
  BOTH(cuStreamBeginCapture, 10010, cuStreamBeginCapture_v2, cuStreamBeginCapture_v2_ptsz) \
  BOTH(cuStreamEndCapture, 10000, cuStreamEndCapture, cuStreamEndCapture_ptsz)

#define PLAIN(name, since, symbol) EXPORT int symbol();
#define BOTH(name, since, symbol, per_thread) EXPORT int symbol(), per_thread();
FORMS(PLAIN, BOTH)
#undef PLAIN
#undef BOTH

// The symbol is quoted after expansion, so one that Build left out is "absent_...".
#define QUOTE(symbol) #symbol
#define PLAIN(name, since, symbol) {#name, QUOTE(symbol), since, symbol, symbol},
#define BOTH(name, since, symbol, per_thread) {#name, QUOTE(symbol), since, symbol, per_thread},
static const struct form {
  const char *name, *symbol;
  int since;
  void *plain, *per_thread;
} forms[] = {FORMS(PLAIN, BOTH)};

// What a later driver might give a known name to.
EXPORT int standin_future_form() { return NOT_SUPPORTED; }

// A name that is not known is no error: the address is NULL.
EXPORT int cuGetProcAddress_v2(const char *name, void **address, int asked, uint64_t flags, int *result) {
  enum { PER_THREAD = 2, FOUND = 0, NO_SYMBOL, VERSION_TOO_LOW };
  ENTER(NEED_NOTHING);
  if (!name || !address || asked > version || flags > PER_THREAD) return INVALID_VALUE;
  int outcome = NO_SYMBOL;
  *address = NULL;
  for (const struct form *f = forms; f < forms + sizeof forms / sizeof *f; f++) {
    if (strcmp(name, f->name) || strncmp(f->symbol, "absent_", 7) == 0) continue;
    if (asked >= f->since) *address = flags == PER_THREAD ? f->per_thread : f->plain;
    outcome = *address ? FOUND : VERSION_TOO_LOW;
  }
  if (result) *result = outcome;
  return OK;
}

EXPORT int cuGetProcAddress(const char *name, void **address, int asked, uint64_t flags) {
  return cuGetProcAddress_v2(name, address, asked, flags, NULL);
}
