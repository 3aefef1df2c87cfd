// What the C files and the Go side need of each other.
#ifndef GPURING_PROCESS_H
#define GPURING_PROCESS_H

#include "gpuring.h"

// Comes before each call into Go. It returns GPURING_OK if this thread may make
// one, and otherwise fails as gr_fail does.
int gr_enter(void);

// Comes after each call that gr_enter allowed, and returns code.
int gr_leave(int code);

// Starts the Go runtime unless it runs, or fails as gr_fail does. The calling
// thread must have every signal blocked.
int gr_start_runtime(void);

// Whether this process is a fork of one in which the runtime had started.
extern int gr_forked;

// Keeps a message as the calling thread's last error, and returns code.
int gr_fail(int code, const char *message, size_t length);

#define FAIL(code, text) gr_fail(code, "gpuring: " text, sizeof "gpuring: " text - 1)

// Has the devices closed at exit, before the handlers registered so far run.
void gr_close_at_exit(void);

#endif
