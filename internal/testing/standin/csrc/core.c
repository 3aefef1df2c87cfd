// Objects, contexts, the entry to every call, and the switches that tests throw.
#include "core.h"

#include <stdio.h>
#include <sys/mman.h>

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
__thread thread_state self;
device devices[DEVICES];
stream *streams;
block *blocks;
int initialized, drop_words, drop_callbacks, version = NAME(13000, 60300003), spun, lazy;

struct hook {
  hook *next;
  char *symbol;
  int calls, hang, hung, fail;
};

static hook *hooks;
static object **objects;
static size_t object_count, object_room;
static int reclaimed;
static char violations[16384];

void unlock_at_return(int *unused) {
  (void)unused;
  pthread_mutex_unlock(&lock);
}

static void *checked(void *p) {
  if (!p) abort();
  return p;
}

void *allocate(size_t bytes) { return checked(calloc(1, bytes)); }

int violation(int status, const char *what) {
  size_t used = strlen(violations);
  snprintf(violations + used, sizeof violations - used, "%s: %s\n", self.call, what);
  return status;
}

const char *status_name(int status) {
  switch (status) {
  case OK: return NAME("CUDA_SUCCESS", "hipSuccess");
#define X(name, number, cuda, hip) case name: return NAME("CUDA_ERROR_" #cuda, "hipError" #hip);
    STATUSES(X)
  }
  return NULL;
}

// Where the library was loaded sets its handles apart from another copy's.
static handle first_handle(void) { return (uintptr_t)&objects >> 12 << 28; }

void *new_object(kind kind, size_t bytes, context *owner) {
  if (object_count == object_room) {
    object_room = 2 * object_room + 64;
    objects = checked(realloc(objects, object_room * sizeof *objects));
  }
  object *o = allocate(bytes);
  *o = (object){.kind = kind, .live = 1, .handle = first_handle() + object_count, .context = owner};
  return objects[object_count++] = o;
}

// Returns the object, live or not, or NULL.
object *lookup(handle h, kind kind) {
  size_t index = h - first_handle();
  return index < object_count && objects[index]->kind == kind ? objects[index] : NULL;
}

int find(handle h, kind kind, int own, object **found) {
  int bad = kind == CONTEXT ? INVALID_CONTEXT : HIP && kind == STREAM ? CONTEXT_DESTROYED : INVALID_HANDLE;
  if (!(*found = lookup(h, kind))) return violation(bad, "unknown handle");
  if (!(*found)->live) return violation(bad, "freed handle");
  if (own && (*found)->context != current()) return violation(INVALID_HANDLE, "wrong context");
  return OK;
}

static stream *per_thread_stream(context *c) {
  static uint64_t threads;
  if (!self.serial) self.serial = ++threads;
  stream *s = streams;
  while (s && !(s->owner == self.serial && s->object.context == c && s->object.live)) s = s->next;
  if (!s) {
    s = new_stream(c, 1);
    s->hidden = 1;
    s->owner = self.serial;
  }
  return s;
}

int find_stream(handle h, stream **found) {
  if (h > 2 || (HIP && h == 1)) return find(h, STREAM, 1, (object **)found); // older HIP has no stream 1
  *found = h == 2 ? per_thread_stream(current()) : current()->legacy;
  return OK;
}

void revive(context *c) {
  static uint64_t ids;
  c->object.live = 1;
  c->id = ++ids;
  c->flags = c->device->flags;
  c->legacy = new_stream(c, 0);
  c->legacy->hidden = 1;
}

context *new_context(device *d) {
  context *c = new_object(CONTEXT, sizeof *c, NULL);
  c->device = d;
  revive(c);
  return c;
}

context *primary(device *d) { return d->primary ? d->primary : (d->primary = new_context(d)); }

context *current(void) {
  if (HIP) return primary(&devices[self.ordinal]);
  return self.depth ? self.stack[self.depth - 1] : NULL;
}

static void wake_all(void) {
  for (stream *s = streams; s; s = s->next) pthread_cond_signal(&s->wake);
  pthread_cond_broadcast(&changed);
}

static int counted(const object *o) {
  return o->live && o->kind != CONTEXT && o->kind != FUNCTION && !(o->kind == STREAM && ((stream *)o)->hidden);
}

static int has_context(const device *d) {
  for (size_t i = 0; i < object_count; i++) {
    if (objects[i]->kind == CONTEXT && objects[i]->live && ((context *)objects[i])->device == d) return 1;
  }
  return 0;
}

// Bit k of kinds selects the objects of kind k.
void destroy_objects(context *c, unsigned kinds) {
  for (size_t i = 0; i < object_count; i++) {
    object *o = objects[i];
    if (o->context != c || !(kinds >> o->kind & 1)) continue;
    reclaimed += counted(o) && !c->device->status;
    if (o->kind == BLOCK && o->live) unmap((block *)o);
    o->live = 0;
  }
  for (stream *s = streams; s && kinds >> STREAM & 1; s = s->next) {
    if (s->object.context != c) continue;
    s->retired = s->queued; // its thread drops whatever is left
    s->capture = CAPTURE_NONE;
  }
  wake_all();
}

void destroy_context(context *c) {
  destroy_objects(c, ~0u);
  c->object.live = 0;
  if (c == c->device->primary) c->device->flags = 0;
  if (!has_context(c->device)) c->device->status = c->device->silent = 0;
}

int health(const device *d) { return d->silent ? OK : d->status; }

// HIP keeps one error for the whole process.
void fault(device *where, int status, int silent) {
  for (device *d = devices; d < devices + DEVICES; d++) {
    if (d != where && !HIP) continue;
    if (!d->status) {
      d->status = status;
      d->silent = 1;
    }
    d->silent &= silent;
  }
  wake_all();
}

static hook *hook_of(const char *symbol) {
  hook *h = hooks;
  while (h && strcmp(h->symbol, symbol)) h = h->next;
  if (h) return h;
  h = allocate(sizeof *h);
  *h = (hook){.next = hooks, .symbol = checked(strdup(symbol))};
  return hooks = h;
}

int enter(hook **cache, const char *call, need level) {
  hook *h = *cache ? *cache : (*cache = hook_of(call));
  self.call = call;
  h->calls++;
  if (self.in_callback) return violation(NOT_PERMITTED, "called inside a host callback");
  for (h->hung++; h->hang;) pthread_cond_wait(&changed, &lock);
  h->hung--;
  int fail = h->fail;
  h->fail = OK;
  TRY(fail);

  if (HIP) TRY(health(devices)); // even calls that need no device
  if (level >= NEED_INIT && !HIP && !initialized) return violation(NOT_INITIALIZED, "called before cuInit");
  if (level < NEED_CONTEXT) return OK;
  context *c = current();
  if (!c) return violation(INVALID_CONTEXT, "no current context");
  if (!c->object.live) return violation(CONTEXT_DESTROYED, "the current context is destroyed");
  if (level >= NEED_SUBMIT && c->device->silent) fault(c->device, 0, 0);
  return level >= NEED_HEALTH ? health(c->device) : OK;
}

// Applies the capture rules to a call that could synchronise. With strict, as in
// hipStreamQuery, the thread-local mode does not spare other threads' captures.
int unsafe_call(int strict) {
  int status = OK;
  if (self.mode == MODE_RELAXED) return OK;
  for (stream *s = streams; s; s = s->next) {
    if (s->capture == CAPTURE_NONE || s->capture_mode == MODE_RELAXED) continue;
    if (pthread_equal(s->capturer, pthread_self()) ||
        (s->capture_mode == MODE_GLOBAL && (self.mode == MODE_GLOBAL || strict))) {
      s->capture = CAPTURE_BROKEN;
      status = CAPTURE_UNSUPPORTED;
    }
  }
  return status;
}

block *block_at(uint64_t addr, uint64_t bytes) {
  for (block *b = blocks; b; b = b->next) {
    if (addr - b->addr < b->bytes && bytes <= b->bytes - (addr - b->addr)) return b;
  }
  return NULL;
}

// Whether addr is outside all that was ever allocated here.
int pageable(uint64_t addr) {
  for (size_t i = 0; i < object_count; i++) {
    block *b = (block *)objects[i];
    if (objects[i]->kind == BLOCK && addr - b->addr < b->bytes) return 0;
  }
  return addr >= 4096;
}

// The range stays reserved, so that a later access always crashes.
void unmap(block *b) {
  block **link = &blocks;
  while (*link != b) link = &(*link)->next;
  *link = b->next;
  b->object.live = 0;
  if (mmap((void *)b->addr, b->bytes, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == MAP_FAILED) abort();
}

// The switches. Each is described at its method in control.go.

EXPORT int standin_fault(int ordinal, int status, int silent) {
  LOCK();
  if (check_ordinal(ordinal) || status <= 0) return INVALID_VALUE;
  fault(&devices[ordinal], status, silent != 0);
  return OK;
}

EXPORT int standin_hang(const char *symbol, int hang) {
  LOCK();
  hook_of(symbol)->hang = hang;
  return pthread_cond_broadcast(&changed);
}

EXPORT int standin_hung(const char *symbol) {
  LOCK();
  return hook_of(symbol)->hung;
}

EXPORT int standin_calls(const char *symbol) {
  LOCK();
  return hook_of(symbol)->calls;
}

EXPORT int standin_fail_next(const char *symbol, int status) {
  LOCK();
  hook_of(symbol)->fail = status;
  return OK;
}

// Gives a destroyed stream's handle to a live one too, as a driver that reuses its memory does.
EXPORT int standin_reuse(handle destroyed, handle live) {
  LOCK();
  object *old = lookup(destroyed, STREAM), *successor = lookup(live, STREAM);
  if (!old || old->live || !successor) return INVALID_HANDLE;
  objects[destroyed - first_handle()] = successor;
  return OK;
}

EXPORT int standin_drop_signals(int words, int callbacks) {
  LOCK();
  drop_words = words;
  drop_callbacks = callbacks;
  return OK;
}

EXPORT int standin_lazy(int on) {
  LOCK();
  lazy = on && !HIP;
  return OK;
}

EXPORT int standin_holding(void) {
  LOCK();
  int calls = 0;
  for (stream *s = streams; s; s = s->next) {
    if (s == s->object.context->legacy) calls += s->object.context->holding;
  }
  return calls;
}

EXPORT int standin_spun(void) {
  LOCK();
  return spun;
}

EXPORT int standin_version(int number) {
  LOCK();
  version = number;
  return OK;
}

// Streams, events, allocations, graphs, modules, context references, reclaimed.
EXPORT int standin_live(int counts[7]) {
  LOCK();
  memset(counts, 0, 7 * sizeof *counts);
  for (size_t i = 0; i < object_count; i++) {
    object *o = objects[i];
    if (counted(o)) counts[o->kind == EXEC ? GRAPH : o->kind]++;
    if (o->kind == CONTEXT && o->live) {
      device *d = ((context *)o)->device;
      counts[5] += d->primary == (context *)o ? d->references : 1;
    }
  }
  counts[6] = reclaimed;
  return OK;
}

// Copies the violations, one a line, and returns the length of all of them.
EXPORT int standin_violations(char *text, size_t room) {
  LOCK();
  return snprintf(text, room, "%s", violations);
}
