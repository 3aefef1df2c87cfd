// What entry.c and the Go side need of process.c.
#ifndef GPURING_PROCESS_H
#define GPURING_PROCESS_H

#include "gpuring.h"

// Set in a forked child, where the Go runtime has lost its threads and its locks.
extern int gr_forked;

// Keeps a message as the calling thread's last error, and returns code.
int gr_fail(int code, const char *message, size_t length);

// Has the devices closed at exit, before the handlers registered so far run.
void gr_close_at_exit(void);

#endif
