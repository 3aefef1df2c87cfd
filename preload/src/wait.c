// Waits for streams, events and contexts, and inside copies to the host.
//
// An event of ours marks the work that was queued before the call. Once that is
// done, the real call finds nothing left. If more was queued meanwhile, the real
// call would wait for that too, and if a capture began, it could break that: then
// the driver's wait for our event stands in for it.
#include "inline.h"

// A wait that lasts this long, with nothing long queued through the hooks, shows
// that the program has other ways to queue work. So many waits then look first.
#define UNSEEN_WORK (100 * US)
enum { DOUBT = 256 };

// A look that finds the work done costs as much as the real call, over a microsecond.
// So a wait that has been brief many times in a row, after the same launches, goes
// to the driver with no look. Each long one puts that off in proportion to its length.
#define BRIEF_WAIT (30 * US)
#define LONG_WAIT (100 * US)
#define SPIN_PER_BRIEF_WAIT (US / 10)
enum { BRIEF_STREAK = 32 };

// Up to this size a copy takes no longer than a call does.
enum { SMALL_COPY = 64 << 10 };

atomic_int event_waiters, frees_in_driver, copies_on_legacy, copies_on_blocking;

struct wait {
  struct call *call;
  struct scope scope;
  struct event event;
  struct streak *streak;
  uint64_t captures_begun;
  bool expected; // something long is known to be queued
  bool open;     // the scope is
  bool done;     // the work was seen to end
};

static void measure_cpu(struct call *call) { call->cpu_from = clock_ns(CLOCK_THREAD_CPUTIME_ID); }

// Whether the capture rules forbid this thread to wait. The real call then fails
// at once, and must do so as it would without us.
static bool forbidden(const struct wait *w) {
  if (w->scope.mode == CAPTURE_RELAXED) return false;
  return w->call->thread->captures || (w->scope.mode == CAPTURE_GLOBAL && global_captures);
}

static struct streak *streak_of(struct call *call) {
  struct thread *t = call->thread;
  uint64_t key = mix(mix(call->form->call == CALL_EVENT ? 0 : t->work, call->on), (uint64_t)call->form->call);
  struct streak *streak = &t->streaks[key % THREAD_STREAKS];
  if (streak->key != key) *streak = (struct streak){.key = key};
  return streak;
}

static void count_streak(struct streak *streak, int64_t waited) {
  if (waited < BRIEF_WAIT) streak->length++;
  if (waited > LONG_WAIT && streak->length > -waited / SPIN_PER_BRIEF_WAIT) streak->length = -waited / SPIN_PER_BRIEF_WAIT;
}

// Reports whether the wait is ours to spend. If so, the thread is in the relaxed
// capture mode until the end, so that a capture which begins later comes to no harm.
static bool begin(struct wait *w, struct call *call, handle on, bool expected) {
  struct thread *t = call->thread;
  *w = (struct wait){.call = call, .expected = expected, .captures_begun = captures_begun};
  report_call(call, on, now());
  if (!expected && !t->doubt) return false;
  if (!expected) t->doubt--;
  w->streak = streak_of(call);
  if (w->streak->length >= BRIEF_STREAK) return false;
  if (settings.observe) {
    measure_cpu(call);
    return false;
  }
  if (!scope_open(&w->scope)) return false;
  w->open = !forbidden(w);
  if (!w->open) scope_close(&w->scope);
  return w->open;
}

// Makes the real call, or the one that stands in for it. If the work is done that
// takes a moment, for which the thread stays watching: another that waited for the
// same work may be about to destroy the handle, or to begin a capture.
static int call_driver(struct wait *w, bool fed) {
  struct call *call = w->call;
  struct thread *t = call->thread;
  bool copy = call->form->call == CALL_COPY;
  if (w->done) t->exposed = true; // before captures_begun is read
  bool stand_in = !copy && w->event.handle && (w->done || recalled(t)) && (fed || captures_begun != w->captures_begun);
  if (w->open && !stand_in) scope_leave(&w->scope);
  if (copy || !w->done) watch_end(t);
  int status = stand_in ? cu.event_synchronize(w->event.handle) : copy ? call_real_blocking(call) : call_real(call);
  if (w->open) scope_close(&w->scope);
  watch_end(t);
  return status;
}

// With fed, the real call would now wait for more than it was asked to.
static int finish(struct wait *w, bool fed) {
  struct call *call = w->call;
  struct thread *t = call->thread;
  int status = call_driver(w, fed);
  event_give(&w->event);

  int64_t end = now(), waited = end - call->began;
  if (call->small_copy && status == OK) copy_ended(call, end);
  // Where the first look found the work done, any delay was the host's.
  int64_t for_work = w->open && !call->cpu_from ? 0 : waited;
  if (w->streak) count_streak(w->streak, for_work);
  if (!w->expected && for_work > UNSEEN_WORK) t->doubt = DOUBT;
  report_wait(call, end, call->cpu_from ? clamp(clock_ns(CLOCK_THREAD_CPUTIME_ID) - call->cpu_from, 0, waited) : waited);
  // A wait that had nothing to do with the launches leaves them for the next.
  if ((w->expected && call->form->call != CALL_EVENT) || for_work > BRIEF_WAIT) {
    t->work = t->launches = 0;
    t->first_launch = 0;
  }
  return status;
}

static bool blocks_already(struct call *call, bool blocking) {
  if (!blocking) return false;
  report_seen(SEEN_BLOCKING);
  measure_cpu(call);
  return true;
}

static bool context_blocks(void) {
  enum { SCHEDULE = 7, BLOCKING = 4 };
  unsigned flags;
  return cu.context_flags && cu.context_flags(&flags) == OK && (flags & SCHEDULE) == BLOCKING;
}

static bool is_blocking(handle h) {
  enum { NON_BLOCKING = 1 };
  unsigned flags = 0;
  return !cu.stream_flags || cu.stream_flags(h, &flags) != OK || !(flags & NON_BLOCKING);
}

// The legacy stream and the blocking ones are ordered with each other too. A stream
// that may have joined a capture is not asked for its flags.
void recall_exposed(const struct thread *caller, const struct stream *s, handle h) {
  if (h == STREAM_LEGACY ? copies_on_blocking : copies_on_legacy && (captures || is_blocking(h))) recall(caller, 0, true);
  else if (s && s->exposed) recall(caller, (uintptr_t)s, true);
}

// An event on a blocking stream also waits for work queued later on the legacy
// stream, which a wait for the stream does not.
static bool behind_legacy(const struct stream *s, handle h) {
  return h != STREAM_LEGACY && legacy_order > s->long_order && is_blocking(h);
}

static bool capturing(handle h) {
  int capture;
  return cu.stream_capturing(h, &capture) != OK || capture;
}

// Spends the time until the work now on a stream is done. With no event to be
// had it asks the stream, which is right only while nothing more is queued.
static void spend_on_stream(struct wait *w, struct stream *s, handle h, bool copy) {
  struct call *call = w->call;
  handle context;
  if (!watch_begin(call->thread, (uintptr_t)s, false)) return;
  if (cu.stream_context(h, &context) != OK || !scope_enter(&w->scope, context)) return;
  if (blocks_already(call, context_blocks())) return;

  if (!frees_in_driver && (copy || !behind_legacy(s, h))) w->event = event_take(context);
  if (w->event.handle && cu.event_record(w->event.handle, h) != OK) event_give(&w->event);
  bool exposed = copy || !w->event.handle;
  atomic_int *ordered = !copy ? NULL : h == STREAM_LEGACY ? &copies_on_legacy : is_blocking(h) ? &copies_on_blocking : NULL;
  if (exposed) {
    call->thread->exposed = true;
    s->exposed++;
  }
  if (ordered) ++*ordered;
  if (!exposed || captures_begun == w->captures_begun) {
    w->done = w->event.handle ? look_until_done(call, cu.event_query, w->event.handle) : look_until_done(call, cu.stream_query, h);
  }
  if (ordered) --*ordered;
  if (exposed) s->exposed--;
}

int wait_stream(struct call *call, handle h) {
  struct wait w;
  struct stream *s = stream_find(call->thread, h, false);
  uint64_t queued = s ? s->queued : 0, entered = s ? s->entered : 0, order = queue_order;
  // The legacy stream waits for every blocking one.
  bool expected = h == STREAM_LEGACY ? busy_streams > 0 : s && s->busy;
  if (begin(&w, call, h, expected) && !capturing(h) && cu.stream_query(h) == NOT_READY) {
    if (!s && (s = stream_find(call->thread, h, true))) queued = s->queued, entered = s->entered;
    if (s) spend_on_stream(&w, s, h, false);
  }
  int status = finish(&w, h == STREAM_LEGACY ? queue_order != order : s && (s->entered != entered || s->queued != queued));
  if (s && status == OK) stream_synced(s, queued);
  return status;
}

int wait_copy(struct call *call, handle h, size_t bytes) {
  struct wait w;
  struct stream *s = stream_find(call->thread, h, false);
  uint64_t queued = s ? s->queued : 0;
  call->small_copy = bytes <= SMALL_COPY;
  recall_overtaken(call->thread, s, h);
  // Any stream but a non-blocking one orders the copy behind others.
  if (begin(&w, call, h, busy_streams > 0) && !capturing(h)) {
    if (!s && (s = stream_find(call->thread, h, true))) queued = s->queued;
    if (s) spend_on_stream(&w, s, h, true);
  }
  w.expected |= !call->small_copy; // the copying takes time too
  int status = finish(&w, false);
  if (s && status == OK && !captures) stream_synced(s, queued);
  return status;
}

int wait_event(struct call *call, handle event) {
  struct wait w;
  if (!begin(&w, call, event, busy_streams > 0) || blocks_already(call, event_is_blocking(event))) return finish(&w, false);
  event_waiters++;
  w.done = watch_begin(call->thread, event, false) && look_until_done(call, cu.event_query, event);
  int status = finish(&w, false);
  event_waiters--;
  return status;
}

// Before CUDA 12.5 no event covers a context. The stream that was fed last is then
// waited for, and the rest is left to the real call.
static void spend_on_context(struct wait *w, handle context) {
  struct call *call = w->call;
  if (!watch_begin(call->thread, context, false) || !scope_enter(&w->scope, context)) return;
  if (blocks_already(call, context_blocks()) || frees_in_driver) return;
  w->event = event_take(context);
  if (!w->event.handle) return;
  if (cu.context_record && cu.context_record(context, w->event.handle) == OK) {
    w->done = look_until_done(call, cu.event_query, w->event.handle);
    return;
  }
  call->thread->exposed = true;
  if (streams_record_latest(call->thread, context, w->event.handle)) look_until_done(call, cu.event_query, w->event.handle);
  event_give(&w->event); // it cannot stand in
}

int wait_context(struct call *call, handle context) {
  struct wait w;
  uint64_t order = queue_order;
  if (!context && cu.current(&context) != OK) context = 0;
  // Any capture in the context forbids it, whatever the modes.
  if (begin(&w, call, context, busy_streams > 0) && context && !captures) spend_on_context(&w, context);
  int status = finish(&w, queue_order != order);
  if (status == OK) streams_synced(context, order);
  return status;
}
