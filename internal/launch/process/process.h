// What package process cannot do in Go: see the state that the runtime replaces at
// start, fork without exec, and learn who sent a signal.
#ifndef GPURING_PROCESS_H
#define GPURING_PROCESS_H

#include <stddef.h>
#include <stdint.h>

// One caught signal, as it is written to the pipe.
struct caught_signal {
	int64_t at_ns; // CLOCK_MONOTONIC
	int32_t number;
	int32_t sender; // 0 for the kernel, or for a process outside this PID namespace
};

// Catches every signal that is to be passed on, and SIGCHLD, and writes each to fd,
// which must not block. Ignores SIGTTOU, so that a message never stops the group.
void process_catch_signals(int fd);

struct process_request {
	char *path, **argv, **envp;
	int witness_fd;        // on which the witness answers
	int last_fd;           // the highest that is open
	size_t arguments_size; // of this process's own command line, which the witness replaces
};

// Starts the program with the signal dispositions, signal mask, descriptor limit and
// closed standard streams that this process began with, and starts the witness.
// Returns 0, or an errno with no child left.
int process_start(const struct process_request *s, int *program, int *witness);

// Gives this process the default action of a signal. Returns if that does not end it.
void process_raise(int number);

#endif
