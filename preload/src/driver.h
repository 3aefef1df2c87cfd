// A loaded driver, as the hooks know it.
#ifndef GPURING_DRIVER_H
#define GPURING_DRIVER_H

#include "record.h"

typedef uintptr_t word;

enum { OK = 0, NO_DEVICE = 100, NOT_READY = 600 };

// The functions that we call ourselves, past any other interposer. An old driver lacks some. A
// failure would show in the program's CUDA_LOG_FILE, so none is called to find out whether it fails.
#define OWN_CALLS(X)                                                       \
  X(cuCtxGetCurrent, word *)                                               \
  X(cuCtxGetDevice, int *)                                                 \
  X(cuDeviceGetUuid_v2, uint8_t *, int)                                    \
  X(cuDevicePrimaryCtxGetState, int, unsigned *, int *)                    \
  X(cuDevicePrimaryCtxSetFlags_v2, int, unsigned)                          \
  X(cuPointerGetAttributes, unsigned, const int *, unsigned **, word)      \
  X(cuFuncGetName, const char **, word)                                    \
  X(cuKernelGetName, const char **, word)                                  \
  X(cuGraphGetNodes, word, word *, size_t *)                               \
  X(cuGraphNodeGetType, word, int *)                                       \
  X(cuGraphKernelNodeGetParams_v2, word, void *)                           \
  X(cuGraphChildGraphNodeGetGraph, word, word *)

struct driver {
#define X(symbol, ...) int (*symbol)(__VA_ARGS__);
  OWN_CALLS(X)
#undef X
  uint32_t gpus[SHARED_GPUS]; // their names

  // See flags.c.
  struct asked {
    word context;
    unsigned schedule;
    unsigned sets_begun, sets_ended, setting; // of a device: the program's calls that set its flags, and the last one's
  } asked[1024];
};

// One type fits all of the driver's functions: they take up to sixteen words and four floating-point
// numbers, and the caller clears the stack. What is past a function's last argument is junk, as is
// the upper half of a 32-bit one.
#define WORDS(a) a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], a[12], a[13], a[14], a[15]
typedef word function(word, word, word, word, word, word, word, word, word, word, word, word, word, word, word, word, double,
                      double, double, double);

#endif
