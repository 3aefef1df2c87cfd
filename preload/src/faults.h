// Whether the process's GPU is broken, as the statuses of its calls tell.
#ifndef GPURING_FAULTS_H
#define GPURING_FAULTS_H

#include "driver.h"

#pragma GCC visibility push(hidden)

SELDOM void faults_note_failure(uint32_t call, int status);
SELDOM void faults_note_init(uint32_t call, int status);
// A call that began at since, after so many launches, has seen work end well.
void faults_note_finished(uint64_t launches, int64_t since);
void faults_clear(void);

#pragma GCC visibility pop

#endif
