// A context that would spin gets the yield flag, and the program reads back the flags that it set.
// Each function stands for one of the driver's, which it calls as real with the arguments a.
#ifndef GPURING_FLAGS_H
#define GPURING_FLAGS_H

#include "driver.h"

// at is which argument holds the flags.
typedef word flags_call(struct driver *d, function *real, word *a, int at);

HIDDEN flags_call flags_create, flags_set, flags_get, flags_retain, flags_set_primary;

// Corrects what cuDevicePrimaryCtxGetState has said.
HIDDEN void flags_show_primary(struct driver *d, word device, unsigned *flags);

#endif
