// The rule that says how long a wait may sleep: the twin of internal/predict,
// which docs/plans.md describes. A test there holds both to the same decisions.
//
// It is pure: no allocation, clock, lock, global or floating point. Times are
// nanoseconds on one monotonic clock, and above 0. One that is earlier than its
// wait's last counts as that. One wait goes like this:
//
//     if (the work is done) return;           // such a wait teaches nothing
//     rule_begin(&wait, waiter, point, now(), first_launch);
//     do {
//         int64_t t = now(), ns = rule_pending(&wait, waiter, t, flags);
//         if (ns > 0) { sleep(ns); rule_slept(waiter, ns, now() - t, cpu); }
//     } while (the work is pending);
//     struct rule_result r = rule_done(&wait, waiter, point, now());
//
// A wait may be dropped at any moment. The fields of all structures but
// rule_result and rule_unmet are the rule's own.
#ifndef GPURING_RULE_H
#define GPURING_RULE_H

#include <stdbool.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

enum {
    RULE_MODES = 16,
    RULE_ORIGINS = 2,
    RULE_SPANS = 2 * RULE_MODES + 1,
};

struct rule_mode {
    uint64_t seen;
    int64_t length, spread, trend;
};

struct rule_track {
    int64_t score, surprise, last;
    int count;
    struct rule_mode modes[RULE_MODES];
};

struct rule_lesson {
    int64_t origins[RULE_ORIGINS], pending, done;
};

// What is known of one kind of wait. All zeros is a point that knows nothing.
// Only rule_begin and rule_done touch it, so a lock need not span the wait.
struct rule_point {
    struct rule_lesson lesson;
    int64_t waits, scale;
    struct rule_track tracks[RULE_ORIGINS];
};

// What belongs to one waiting thread: its objectives, how it is doing against
// them, and what sleeping costs on this host.
struct rule_waiter {
    int64_t late_ns, cpu_ppm;
    int64_t owed, thrift, haste, returned;
    int64_t waits, misses, reached, thrifty, spent, allowed;
    int64_t overshoot[2], cpu[2], spread, queued, sleeps;
};

struct rule_span {
    int64_t from, to, density;
};

// One wait. It needs no initialising, and holds no pointer.
struct rule_wait {
    int64_t spin_until, seen, cpu, sleep, tolerated, lead;
    int64_t origins[RULE_ORIGINS], returned, scale, size, surprise, price, host_work;
    bool cold, trusting;
    int count;
    struct rule_span spans[RULE_SPANS];
};

// Flags of rule_pending.
enum {
    RULE_NO_SPIN = 1, // there is no core to spare: never returns 0
};

enum rule_cause {
    RULE_ON_TIME,
    RULE_SURPRISE,  // the work ended during a sleep, as that was planned
    RULE_LATE_WAKE, // the sleep overran
};

struct rule_result {
    int64_t late; // the work ended at most this long before it was seen done
    int64_t cpu;  // spent on spinning and waking, by the measured costs
    enum rule_cause cause;
};

// An objective that is out of reach, and what was reached. Fields are 0 for an
// objective that holds or is not set.
struct rule_unmet {
    int64_t late_ns; // about the 99th percentile
    int64_t cpu_ppm;
};

// Sets up a waiter. late_ns is auto:late_us times 1,000, and cpu_ppm is auto:cpu
// times 1,000,000. 0 is no such objective.
void rule_waiter_init(struct rule_waiter *waiter, int64_t late_ns, int64_t cpu_ppm);

// Starts a point for work that was not seen before from the point of the
// thread's previous wait, with little trust. So a program whose launches differ
// at every step is still learnt. The two may be the same point.
void rule_point_inherit(struct rule_point *point, const struct rule_point *previous);

// Starts a wait whose work was just found pending. launched is when the first
// launch since the thread's last wait was made, or 0 if there was none.
void rule_begin(struct rule_wait *wait, const struct rule_waiter *waiter, struct rule_point *point, int64_t now,
                int64_t launched);

// Takes a look that found the work pending, and returns how long to sleep before
// the next: at most 80 ms, and 0 to look again at once. Sleep with 1 ns of timer
// slack. Looking sooner is allowed. In a spin, most calls take a few instructions.
int64_t rule_pending(struct rule_wait *wait, struct rule_waiter *waiter, int64_t now, unsigned flags);

// Reports whether rule_slept would like the CPU time of the next sleep. It says
// so for a few sleeps only, since reading that clock is a system call.
bool rule_wants_cpu(const struct rule_waiter *waiter);

// Takes a sleep: how long was asked for, how long it took, and how far the
// thread's CPU clock moved across it, or -1 if that was not read.
void rule_slept(struct rule_waiter *waiter, int64_t asked, int64_t took, int64_t cpu);

// Ends a wait whose work was seen done at now. It is quick: the learning is left
// to the next rule_begin on that point.
struct rule_result rule_done(struct rule_wait *wait, struct rule_waiter *waiter, struct rule_point *point, int64_t now);

// Call it after each rule_done. It returns true, every few hundred waits, while
// an objective is out of reach; warn of the first.
bool rule_review(struct rule_waiter *waiter, struct rule_unmet *unmet);

#pragma GCC visibility pop

#endif
