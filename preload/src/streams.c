// What has been queued on each stream, so that a wait with nothing long before
// it needs no question to the driver. It decides how a wait is spent, never
// whether work is done, so a race here costs some CPU and no more.
#define _GNU_SOURCE
#include <stdlib.h>

#include "preload.h"

enum { BUCKETS = 256 };

_Atomic uint64_t queue_order, legacy_order, captures_begun, streams_version;
atomic_int busy_streams, captures, global_captures;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct stream *table[BUCKETS], *unused;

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

struct stream *stream_look_up(struct thread *t, handle h, handle context, bool add) {
  if (t->streams_version != streams_version) {
    t->streams_version = streams_version;
    for (size_t i = 0; i < THREAD_STREAMS; i++) t->streams[i].stream = NULL;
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

void stream_set_busy(struct stream *s, bool busy) {
  if (s->busy != busy && atomic_exchange(&s->busy, busy) != busy) busy_streams += busy ? 1 : -1;
}

void stream_synced(struct stream *s, uint64_t queued) {
  SET(s->synced, queued);
  if (s->queued == queued) stream_set_busy(s, false);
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
    stream_set_busy(s, false);
    stream_capture_ended(s);
    marks_reset(&s->marks);
    s->next = unused;
    unused = s;
    streams_version++;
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
