// Events of our own, kept by context, and which of the program's are blocking ones.
//
// Ours are never destroyed: they go with their context, and are then forgotten.
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>

#include "preload.h"

enum { EVENT_NO_TIMING = 2, SPARE_EVENTS = 32, BUCKETS = 1024 };

// Never freed, but used again for another context.
struct context {
  struct context *next;
  handle handle; // 0 once it has ended
  unsigned long long id;
  int device;
  _Atomic uint64_t life;
  handle *spare;
  size_t count, room;
};

struct blocking {
  struct blocking *next;
  handle event;
};

// No call of the driver is made under either.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER, blocking_lock = PTHREAD_MUTEX_INITIALIZER;
static struct context *contexts;
static struct blocking *_Atomic blocking[BUCKETS];

static void forget(struct context *c) {
  c->handle = 0;
  c->count = 0;
  c->life++;
}

// The id tells a context from an earlier one with its handle, however that ended.
static struct context *find_context(handle h, unsigned long long id, int device) {
  struct context *unused = NULL;
  for (struct context *c = contexts; c; c = c->next) {
    if (c->handle == h && c->id == id) return c;
    if (c->handle == h) forget(c);
    if (!c->handle) unused = c;
  }
  if (!unused && (unused = calloc(1, sizeof *unused))) {
    unused->next = contexts;
    contexts = unused;
  }
  if (unused) unused->handle = h, unused->id = id, unused->device = device;
  return unused;
}

static bool any_in_driver(void) {
  struct thread *t = all_threads;
  while (t && !t->in_driver) t = t->next;
  return t;
}

// Creating an event waits for other threads' copies, frees and launches into a
// full queue, and these may be waiting for us. So several are made when there is none.
static void create(struct event *event) {
  for (int i = 0; i < SPARE_EVENTS && !any_in_driver(); i++) {
    struct event made = *event;
    if (cu.event_create(&made.handle, EVENT_NO_TIMING) != OK) return;
    if (event->handle) event_give(&made);
    else *event = made;
  }
}

struct event event_take(handle context) {
  unsigned long long id = 0;
  int device = -1;
  if (cu.context_id && cu.context_id(context, &id) != OK) return (struct event){0};
  if (cu.context_device) cu.context_device(&device);

  pthread_mutex_lock(&lock);
  struct context *c = find_context(context, id, device);
  struct event event = {.context = c, .life = c ? c->life : 0, .handle = c && c->count ? c->spare[--c->count] : 0};
  pthread_mutex_unlock(&lock);
  if (c && !event.handle) create(&event);
  return event;
}

bool event_alive(const struct event *event) { return event->handle && event->life == event->context->life; }

void event_give(struct event *event) {
  struct context *c = event->context;
  if (!event->handle) return;
  pthread_mutex_lock(&lock);
  if (c->count == c->room) {
    handle *larger = realloc(c->spare, (c->room + SPARE_EVENTS) * sizeof *larger);
    if (larger) c->spare = larger, c->room += SPARE_EVENTS;
  }
  if (event_alive(event) && c->count < c->room) c->spare[c->count++] = event->handle;
  pthread_mutex_unlock(&lock);
  event->handle = 0;
}

void events_forget_context(handle context) {
  pthread_mutex_lock(&lock);
  for (struct context *c = contexts; c; c = c->next) {
    if (!context || c->handle == context) forget(c);
  }
  pthread_mutex_unlock(&lock);
}

void events_forget_device(int device) {
  pthread_mutex_lock(&lock);
  for (struct context *c = contexts; c; c = c->next) {
    if (c->device == device || c->device < 0) forget(c);
  }
  pthread_mutex_unlock(&lock);
}

static struct blocking *_Atomic *bucket(handle event) { return &blocking[mix(0, event) % BUCKETS]; }

void event_set_blocking(handle event, bool is) {
  struct blocking *_Atomic *first = bucket(event);
  if (!is && !*first) return;
  pthread_mutex_lock(&blocking_lock);
  struct blocking *before = NULL, *b = *first;
  while (b && b->event != event) before = b, b = b->next;
  if (is && !b && (b = malloc(sizeof *b))) {
    *b = (struct blocking){*first, event};
    *first = b;
  } else if (!is && b) {
    if (before) before->next = b->next;
    else *first = b->next;
    free(b);
  }
  pthread_mutex_unlock(&blocking_lock);
}

bool event_is_blocking(handle event) {
  if (!*bucket(event)) return false;
  pthread_mutex_lock(&blocking_lock);
  struct blocking *b = *bucket(event);
  while (b && b->event != event) b = b->next;
  pthread_mutex_unlock(&blocking_lock);
  return b;
}

void events_after_fork(void) {
  lock = blocking_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  contexts = NULL;
  for (size_t i = 0; i < BUCKETS; i++) {
    if (blocking[i]) blocking[i] = NULL;
  }
}
