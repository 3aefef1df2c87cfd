// A thread's waits. A look is a moment at which work was found pending: a yield by the driver,
// or with -polls a query that said so, or a yield by the program. Looks that follow each other
// closely are one wait, and at each the rule may have the thread sleep.
//
// Nothing says that a wait has ended. That is found at the end of the hooked call, or at the next
// look or call. So between two looks the thread holds nothing, and a wait can be dropped there.
#ifndef GPURING_SLEEP_H
#define GPURING_SLEEP_H

#include "record.h"

#pragma GCC visibility push(hidden)

// From the variables GPURING_RUN_LATE_US, _CPU, _OBSERVE and _POLLS. A bad value counts as none.
extern struct settings {
  int64_t late_ns, cpu_ppm;
  bool observe, polls;
  bool program_yields; // it has asked for the yield flag itself, so a look with no sleep really yields
} settings;

enum waiting_in { NO_CALL, IN_CALL, IN_SYNC, IN_COPY, IN_QUEUING };

extern THREAD_LOCAL struct waiter {
  // The hooks write these.
  enum waiting_in in;
  uint32_t call; // its name
  uint64_t on;
  uint64_t work, launches; // what was launched since the last wait: the same hash for the same launches
  int64_t first_launch;
  bool queried; // a query has just found work pending, so a yield is part of that loop
  bool synced;  // since then a synchronisation was brief: the next launch begins new work

  // These are of the current call, or outside one of the current wait.
  int64_t since;  // its start or first look, or 0
  bool looked;
  int64_t spun, slept;

  // These are of the current wait.
  int64_t began, left; // its first look, or 0; the end of its last
  int64_t looks_from;
  uint64_t looks, gaps, key;
  bool ruled, woke; // the rule has it; the last look slept

  uint64_t brief;         // a bit for each kind of wait, by hash, that was brief the last time
  int64_t cpu, cpu_at;    // the thread's CPU clock, and when that was read
  struct learning *learning;
} waiter;

void sleep_read_settings(void);
// Prepares for threads, before the first hook.
void sleep_prepare(void);

// Stand in for sched_yield: in the driver, and with -polls everywhere else.
int sleep_driver_yields(void);
int sleep_program_yields(void);
// With -polls, takes the look that the same query made last.
void sleep_before_query(uint32_t call, uint64_t on);

// Times a call from its start, and not from its first look.
void sleep_time_call(void);
// Ends what began at waiter.since. With synchronises, it is a wait even if the driver never yielded.
void sleep_end(bool synchronises);

#pragma GCC visibility pop

#endif
