// Sleeping in a launch, before the stream's queue is full.
//
// The driver takes about a thousand operations on a stream, and then spins inside
// the next launch. So a stream that is far ahead of its last wait gets an event, a
// mark, every so many operations, and a launch sleeps while too many are pending.
// The device then still has nearly a full queue before it.
#include "preload.h"

enum {
  FEWEST_MARKS = 2,
  LEVEL_MARKS = 16,   // so many in a row, with the stream far behind but no further, mean a shorter queue
  LIMIT_LASTS = 1024, // marks, after which that is found out anew

  // A mark takes about 6 µs, which is lost where the host is the slower side. So once so
  // many in a row were done by the time of the next, there is none for so many operations.
  KEPT_UP = 8,
  MARK_PAUSE = 16 * MARK_EVERY,
};

// The queued work may be waiting for the very launch that is held, so a hold
// ends after a few times what a mark has been taking, within these bounds.
#define SHORTEST_LIMIT (100 * MS)
#define LONGEST_LIMIT (2000 * MS)
#define SHORTEST_NAP (50 * US)
#define LONGEST_NAP (1 * MS)

// When observing, a launch on a stream that is far ahead counts as held if it takes this long.
#define SLOW_LAUNCH (30 * US)

static void drop_oldest(struct marks *m) {
  event_give(&m->events[m->first]);
  m->first = (m->first + 1) % HOLD_MARKS;
  m->count--;
}

void marks_reset(struct marks *m) {
  if (atomic_exchange(&m->taken, true)) return; // the next owner finds them done or dead
  while (m->count) drop_oldest(m);
  m->limit_lasts = m->deepest = m->kept_up = 0;
  m->due = 0;
  m->pace = 0;
  m->expired = false;
  m->taken = false;
}

static void drop_done(struct marks *m) {
  unsigned before = m->count;
  while (m->count) {
    struct event *oldest = &m->events[m->first];
    if (event_alive(oldest) && cu.event_query(oldest->handle) == NOT_READY) break;
    drop_oldest(m);
  }
  if (m->count == before) return;
  int64_t at = now();
  if (m->count) m->pace = (at - m->moved) / (before - m->count);
  m->moved = at;
  m->expired = false;
}

// Drops the marks that are done, and reports whether the stream needs none for a while.
static bool keeps_up(struct marks *m) {
  if (!m->count) return false;
  drop_done(m);
  m->kept_up = m->count ? 0 : m->kept_up + (m->kept_up < KEPT_UP);
  return m->kept_up == KEPT_UP;
}

// Launches with large arguments, and graphs, fill the queue sooner. The driver
// then holds them itself, and the count of pending marks stays level.
static unsigned limit_of(struct marks *m) {
  if (m->limit_lasts) {
    m->limit_lasts--;
    return m->limit;
  }
  if (m->count < FEWEST_MARKS || m->count > m->deepest) {
    m->deepest = m->count;
    m->level = 0;
  } else if (++m->level == LEVEL_MARKS) {
    m->limit = m->deepest > FEWEST_MARKS ? m->deepest - 1 : FEWEST_MARKS;
    m->limit_lasts = LIMIT_LASTS;
    m->deepest = 0;
  }
  return HOLD_MARKS;
}

static void report_hold(struct call *call, int64_t end, int64_t cpu, bool expired) {
  REPORT(holds, 1);
  REPORT(held_ns, end - call->began);
  REPORT(waited_ns, end - call->began);
  REPORT(cpu_ns, cpu);
  report_trace(call, TRACE_HOLD, call->began, end, expired);
}

static void hold(struct call *call, struct marks *m, unsigned limit) {
  struct thread *t = call->thread;
  int64_t at = call->began = now(), cpu = clock_ns(CLOCK_THREAD_CPUTIME_ID);
  int64_t deadline = at + clamp(4 * m->pace, SHORTEST_LIMIT, LONGEST_LIMIT);
  while (m->count >= limit && !recalled(t) && !(m->expired = at >= deadline)) {
    int64_t lasts = m->pace > at - call->began ? m->pace : at - call->began;
    at += sleep_for(call, at, clamp(lasts / 2, SHORTEST_NAP, LONGEST_NAP));
    drop_done(m);
  }
  sleep_end(t);
  m->deepest = 0;
  report_hold(call, at, clock_ns(CLOCK_THREAD_CPUTIME_ID) - cpu, m->expired);
}

static void mark(struct call *call, struct marks *m, handle h, struct scope *scope) {
  handle context;
  int capture;
  if (cu.stream_capturing(h, &capture) != OK || capture) return;
  if (cu.stream_context(h, &context) != OK || !scope_enter(scope, context)) return;
  struct event event = event_take(context); // first, since it finds out if the context is a new one
  if (!event.handle) return;

  if (keeps_up(m)) {
    m->due += MARK_PAUSE;
    event_give(&event);
    return;
  }
  unsigned limit = m->expired ? HOLD_MARKS : limit_of(m);
  if (m->count >= limit && !m->expired) hold(call, m, limit);
  if (m->count == HOLD_MARKS || recalled(call->thread) || cu.event_record(event.handle, h) != OK) {
    event_give(&event);
    return;
  }
  if (!m->count) m->moved = now();
  m->events[(m->first + m->count++) % HOLD_MARKS] = event;
}

void hold_and_mark(struct call *call, struct stream *s, handle h) {
  if (frees_in_driver || atomic_exchange(&s->marks.taken, true)) return;
  struct scope scope;
  s->marks.due = s->queued + MARK_EVERY;
  if (watch_begin(call->thread, (uintptr_t)s, true) && scope_open(&scope)) {
    mark(call, &s->marks, h, &scope);
    scope_close(&scope);
  }
  watch_end(call->thread);
  s->marks.taken = false;
}

void hold_observe(struct call *call, const struct stream *s) {
  if (s->queued - s->synced < FEWEST_MARKS * MARK_EVERY) return;
  int64_t end = now();
  if (end - call->began > SLOW_LAUNCH) report_hold(call, end, end - call->began, false);
}
