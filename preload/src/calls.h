// The hooks. Each stands in front of one of the driver's functions, calls it at once, and notes what happened.
#ifndef GPURING_CALLS_H
#define GPURING_CALLS_H

#include "driver.h"

#pragma GCC visibility push(hidden)

// A process has one driver, but a library that forwards to it may pass for another.
enum { DRIVERS = 3, HOOKS_OF_DRIVER = 1024 };

// Empties the place of a driver, which is below DRIVERS.
void calls_forget(int driver);
// Takes a function that a driver exports. It returns the hook to put in its place, or NULL for none.
void *calls_add(int driver, const char *symbol, void *real);
// Returns the hook in front of a function, or NULL.
void *calls_hook_of(int driver, const void *real);

#pragma GCC visibility pop

#endif
