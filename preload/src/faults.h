// Whether the process's GPU is broken, as the statuses of its calls tell.
#ifndef GPURING_FAULTS_H
#define GPURING_FAULTS_H

#include "driver.h"

#pragma GCC visibility push(hidden)

bool faults_is_fatal(int status);
SELDOM void faults_note(uint32_t call, int status);
SELDOM void faults_note_init(uint32_t call, int status);
// Says that a GPU, given as its ordinal plus 1, was reset at since, or has finished work in a call that began then.
void faults_clear(uint32_t gpu, int64_t since);

#pragma GCC visibility pop

#endif
