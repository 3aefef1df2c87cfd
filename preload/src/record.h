// What the library tells the launcher. With no launcher, all of it goes to memory that nobody reads.
#ifndef GPURING_RECORD_H
#define GPURING_RECORD_H

#include "base.h"
#include "layout.h"

#pragma GCC visibility push(hidden)

extern struct shared *shared; // NULL until record_prepare, and with no launcher
extern struct shared_process *process;

// NULL until record_thread, and again in a forked child and once the thread has ended.
extern THREAD_LOCAL struct shared_thread *thread;

// Finds the memory, if there is a launcher. Every process does this, so it must be quick and leave no trace.
bool record_open(void);
// Maps all of it and prepares for threads and forks, before the first hook.
void record_prepare(void);
SELDOM void record_thread(void);

void record_seen(uint32_t seen);

// Returns the index of a name, which is added if it is new, or 0 if there is no room.
SELDOM uint32_t record_name(uint32_t kind, const void *bytes, size_t length);

// Notes the GPU of the thread's context.
void record_gpu(int ordinal, uint32_t name);
// Notes that a synchronisation which began at since has succeeded.
void record_finished(int64_t since);
// Adds a wait, which is of kind TRACE_WAIT or TRACE_HOLD, to the totals and the trace.
void record_wait(const struct shared_trace *wait, int64_t cpu);
void record_trace(const struct shared_trace *span);

#pragma GCC visibility pop

#endif
