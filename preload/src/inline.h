// The steps that every call takes. Between two launches, a Python program runs so
// much code that ours has left the nearest caches. So a launch costs by the lines
// and pages of code that it touches, and these steps are inlined to keep them few.
#ifndef GPURING_PRELOAD_INLINE_H
#define GPURING_PRELOAD_INLINE_H

#include "preload.h"

// Makes the real call, with errno as the program and then the driver left it.
static INLINE int call_real(struct call *call) {
  const uintptr_t *a = call->arg;
  *call->thread->errno_place = call->program_errno;
  int status = call->real(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]);
  call->program_errno = *call->thread->errno_place;
  return status;
}

// The same, for a call that may wait inside the driver while it keeps others out.
static INLINE int call_real_blocking(struct call *call) {
  SET(call->thread->in_driver, true);
  int status = call_real(call);
  SET(call->thread->in_driver, false);
  return status;
}

static INLINE void report_call(struct call *call, handle on, int64_t began) {
  struct shared_thread *record = call->thread->record;
  call->began = began;
  call->on = on;
  if (!record) return;
  STORE(record->call, (uint32_t)call->form->call);
  STORE(record->on, on);
  STORE(record->since_ns, (uint64_t)call->began);
}

static INLINE void report_return(const struct call *call, int status) {
  if (call->began && call->thread->record) STORE(call->thread->record->since_ns, 0);
  if (status != OK && status != NOT_READY) report_failure(call, status);
}

// Returns the record of a stream, or NULL. With add, the handle must be valid.
static INLINE struct stream *stream_find(struct thread *t, handle h, bool add) {
  handle context = 0; // the default streams are those of the current one
  if (h <= STREAM_PER_THREAD && (cu.current(&context) != OK || !context)) return NULL;
  if (t->streams_version == streams_version) {
    for (struct cached_stream *c = t->streams; c < t->streams + THREAD_STREAMS; c++) {
      if (c->stream && c->handle == h && c->context == context) return c->stream;
    }
  }
  return stream_look_up(t, h, context, add);
}

// Brief work counts as long while any stream is busy, since it may be ordered behind that.
static INLINE void stream_queued(struct stream *s, handle h, bool brief) {
  enum { BRIEF_OPERATIONS = 16 };
  uint64_t order = queue_order + 1, queued = s->queued + 1;
  SET(queue_order, order);
  SET(s->queued, queued);
  if (brief && queued - s->synced <= BRIEF_OPERATIONS && !busy_streams) return;
  SET(s->long_order, order);
  if (h == STREAM_LEGACY) SET(legacy_order, order);
  if (!s->busy) stream_set_busy(s, true);
}

static INLINE bool mark_is_due(const struct stream *s) {
  uint64_t queued = s->queued;
  return queued >= s->marks.due && queued - s->synced >= MARK_EVERY;
}

// Recalls the waits that work on a stream would get in front of. s may be NULL.
static INLINE void recall_overtaken(const struct thread *caller, const struct stream *s, handle h) {
  if ((h == STREAM_LEGACY ? copies_on_blocking : copies_on_legacy) || (s && s->exposed)) recall_exposed(caller, s, h);
}

#endif
