// What has been queued on each stream, so that a wait with nothing long before
// it needs no question to the driver. It decides how a wait is spent, never
// whether work is done, so a race here costs some CPU and no more.
#define _GNU_SOURCE
#include <stdlib.h>

#include "preload.h"

enum { BUCKETS = 256, BRIEF_OPERATIONS = 16 };

_Atomic uint64_t queue_order, legacy_order, captures_begun;
atomic_int busy_streams, captures, global_captures;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct stream *table[BUCKETS], *unused;
static _Atomic uint64_t version; // changes when a stream is forgotten

static struct stream **bucket(handle h) { return &table[mix(0, h) % BUCKETS]; }

static struct stream *search(handle h, handle context, const struct thread *owner) {
  struct stream *s = *bucket(h);
  while (s && !(s->handle == h && s->owner == owner && (!context || s->context == context))) s = s->next;
  return s;
}

static struct stream *insert(handle h, handle context, struct thread *owner) {
  struct stream *s = unused;
  if (s) unused = s->next;
  else if (!(s = calloc(1, sizeof *s))) return NULL;
  s->handle = h, s->context = context, s->owner = owner;
  s->synced = s->queued;
  s->next = *bucket(h);
  return *bucket(h) = s;
}

struct stream *stream_find(struct thread *t, handle h, bool add) {
  handle context = 0; // the default streams are those of the current one
  if (h <= STREAM_PER_THREAD && (cu.current(&context) != OK || !context)) return NULL;
  if (t->streams_version != version) {
    t->streams_version = version;
    for (size_t i = 0; i < THREAD_STREAMS; i++) t->streams[i].stream = NULL;
  }
  for (struct cached_stream *c = t->streams; c < t->streams + THREAD_STREAMS; c++) {
    if (c->stream && c->handle == h && c->context == context) return c->stream;
  }

  struct thread *owner = h == STREAM_PER_THREAD ? t : NULL;
  pthread_mutex_lock(&lock);
  struct stream *s = search(h, context, owner);
  pthread_mutex_unlock(&lock);
  handle its = context;
  if (!s && add && (its || cu.stream_context(h, &its) == OK)) {
    pthread_mutex_lock(&lock);
    if (!(s = search(h, context, owner))) s = insert(h, its, owner);
    pthread_mutex_unlock(&lock);
  }
  if (s) t->streams[t->streams_found++ % THREAD_STREAMS] = (struct cached_stream){h, context, s};
  return s;
}

static void set_busy(struct stream *s, bool busy) {
  if (s->busy != busy && atomic_exchange(&s->busy, busy) != busy) busy_streams += busy ? 1 : -1;
}

// Brief work counts as long while any stream is busy, since it may be ordered behind that.
void stream_queued(struct stream *s, handle h, bool brief) {
  uint64_t order = queue_order + 1, queued = s->queued + 1;
  SET(queue_order, order);
  SET(s->queued, queued);
  if (brief && queued - s->synced <= BRIEF_OPERATIONS && !busy_streams) return;
  SET(s->long_order, order);
  if (h == STREAM_LEGACY) SET(legacy_order, order);
  set_busy(s, true);
}

void stream_synced(struct stream *s, uint64_t queued) {
  SET(s->synced, queued);
  if (s->queued == queued) set_busy(s, false);
}

void streams_synced(handle context, uint64_t order) {
  if (!busy_streams || queue_order != order) return;
  pthread_mutex_lock(&lock);
  for (size_t i = 0; i < BUCKETS && busy_streams; i++) {
    for (struct stream *s = table[i]; s; s = s->next) {
      if (s->context == context) stream_synced(s, s->queued);
    }
  }
  pthread_mutex_unlock(&lock);
}

static void count_capture(struct thread *t, int mode, int change) {
  captures += change;
  if (mode == CAPTURE_GLOBAL) global_captures += change;
  if (mode != CAPTURE_RELAXED) t->captures += change;
}

void stream_capture_begins(struct stream *s, struct thread *t, int mode) {
  stream_capture_ended(s);
  count_capture(t, mode, 1);
  s->capture_mode = mode;
  s->capturer = t;
  captures_begun++;
}

void stream_capture_ended(struct stream *s) {
  struct thread *t = atomic_exchange(&s->capturer, NULL);
  if (t) count_capture(t, s->capture_mode, -1);
}

static void forget_among(struct stream **link, handle h) {
  for (struct stream *s; (s = *link);) {
    if (h && s->handle != h) {
      link = &s->next;
      continue;
    }
    *link = s->next;
    set_busy(s, false);
    stream_capture_ended(s);
    marks_reset(&s->marks);
    s->next = unused;
    unused = s;
    version++;
  }
}

void streams_forget(handle h) {
  pthread_mutex_lock(&lock);
  if (h) forget_among(bucket(h), h);
  for (size_t i = 0; i < BUCKETS && !h; i++) forget_among(&table[i], 0);
  pthread_mutex_unlock(&lock);
}

// The lock keeps the stream from being destroyed meanwhile.
bool streams_record_latest(struct thread *t, handle context, handle event) {
  struct stream *latest = NULL;
  pthread_mutex_lock(&lock);
  for (size_t i = 0; i < BUCKETS; i++) {
    for (struct stream *s = table[i]; s; s = s->next) {
      if (s->context != context || !s->busy || (s->owner && s->owner != t)) continue;
      if (!latest || s->long_order > latest->long_order) latest = s;
    }
  }
  bool recorded = latest && cu.event_record(event, latest->handle) == OK;
  pthread_mutex_unlock(&lock);
  return recorded;
}

void streams_after_fork(void) {
  lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  for (size_t i = 0; i < BUCKETS; i++) table[i] = NULL;
  unused = NULL;
  busy_streams = captures = global_captures = 0;
}
