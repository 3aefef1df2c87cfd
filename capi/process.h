// What entry.c and the Go side need of process.c.
#ifndef GPURING_PROCESS_H
#define GPURING_PROCESS_H

#include "gpuring.h"

// Comes before each call into Go. It returns GPURING_OK if this thread may make
// one, and otherwise fails as gr_fail does.
int gr_admit(void);

// Keeps a message as the calling thread's last error, and returns code.
int gr_fail(int code, const char *message, size_t length);

#define FAIL(code, text) gr_fail(code, "gpuring: " text, sizeof "gpuring: " text - 1)

// Has the devices closed at exit, before the handlers registered so far run.
void gr_close_at_exit(void);

#endif
