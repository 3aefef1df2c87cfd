// The calls that differ between the vendors in name alone.
#include <stdio.h>
#include <sys/mman.h>

#include "core.h"

enum { STREAM_NON_BLOCKING = 1, JUNK = 0xa5, JUNK_BYTES = 1 << 20 };

static const size_t largest_block = (size_t)4 << 30;

EXPORT int NAME(cuInit, hipInit)(unsigned flags) {
  ENTER(NEED_NOTHING);
  if (flags) return INVALID_VALUE;
  initialized = 1;
  return OK;
}

EXPORT int NAME(cuDriverGetVersion, hipRuntimeGetVersion)(int *number) {
  ENTER(NEED_NOTHING);
  *number = version;
  return OK;
}

EXPORT int NAME(cuDeviceGetCount, hipGetDeviceCount)(int *count) {
  ENTER(NEED_INIT);
  *count = DEVICES;
  return OK;
}

EXPORT int NAME(cuDeviceGet, hipDeviceGet)(int *dev, int ordinal) {
  ENTER(NEED_INIT);
  TRY(check_ordinal(ordinal));
  *dev = ordinal;
  return OK;
}

EXPORT int NAME(cuDeviceGetName, hipDeviceGetName)(char *name, int room, int dev) {
  ENTER(NEED_INIT);
  TRY(check_ordinal(dev));
  snprintf(name, room, "%s stand-in %d", NAME("CUDA", "HIP"), dev);
  return OK;
}

EXPORT int NAME(cuThreadExchangeStreamCaptureMode, hipThreadExchangeStreamCaptureMode)(int *mode) {
  ENTER(NEED_INIT);
  int old = self.mode;
  if (*mode < MODE_GLOBAL || *mode > MODE_RELAXED) return INVALID_VALUE;
  self.mode = *mode;
  *mode = old;
  return OK;
}

// Streams.

// CUDA enlarges its pool of streams when that is full, and to do so waits as a free does.
static int make_room_for_stream(context *c) {
  enum { FIRST_POOL = 35, MORE = 43 };
  BLOCK_WHILE(c->holding);
  int made = 0;
  for (stream *s = streams; s; s = s->next) made += s->object.context == c && s->object.live && !s->hidden;
  if (made < FIRST_POOL + MORE * c->enlarged) return OK;
  c->enlarged++;
  hold(c, &c->freeing, 1);
  int status = wait_for_context(c);
  hold(c, &c->freeing, -1);
  return status;
}

EXPORT int NAME(cuStreamCreate, hipStreamCreateWithFlags)(handle *h, unsigned flags) {
  ENTER(NEED_HEALTH);
  if (flags > STREAM_NON_BLOCKING) return INVALID_VALUE;
  if (!HIP) TRY(make_room_for_stream(current()));
  *h = new_stream(current(), !flags)->object.handle;
  return OK;
}

EXPORT int NAME(cuStreamDestroy_v2, hipStreamDestroy)(handle h) {
  ENTER(NEED_HEALTH);
  FIND(stream, s, STREAM, h);
  s->object.live = 0;
  if (s->shadow) {
    s->shadow->object.live = 0;
    pthread_cond_signal(&s->shadow->wake);
  }
  s->capture = CAPTURE_NONE;
  clear(&s->captured);
  pthread_cond_signal(&s->wake);
  return HIP ? wait_for(s, s->queued, 1) : OK;
}

// The default stream would depend on a blocking stream's capture.
static int implicit_capture(const stream *s) {
  if (s != s->object.context->legacy) return OK;
  for (stream *other = streams; other; other = other->next) {
    if (other->blocking && other->capture && other->object.context == s->object.context) return CAPTURE_IMPLICIT;
  }
  return OK;
}

static int may_wait(stream *s) {
  if (s->capture == CAPTURE_NONE) return unsafe_call(HIP);
  s->capture = CAPTURE_BROKEN;
  return CAPTURE_UNSUPPORTED;
}

// A query or sync of the default stream covers the blocking ones, and orders nothing.
static int covers(const stream *s, const stream *other) {
  return other == s || (s == s->object.context->legacy && other->blocking && other->object.context == s->object.context);
}

EXPORT int NAME(cuStreamQuery, hipStreamQuery)(handle h) {
  ENTER(NEED_HEALTH);
  FIND_STREAM(s, h);
  TRY(may_wait(s));
  if (HIP && s == current()->legacy) TRY(follow_default(s));
  BLOCK_WHILE(!HIP && s->full);
  if (!s->object.live) return violation(INVALID_HANDLE, "the stream was destroyed during the call");
  for (stream *other = streams; other; other = other->next) {
    if (covers(s, other) && other->retired < other->queued) return NOT_READY;
  }
  return OK;
}

EXPORT int NAME(cuStreamSynchronize, hipStreamSynchronize)(handle h) {
  ENTER(NEED_HEALTH);
  FIND_STREAM(s, h);
  TRY(may_wait(s));
  if (s != current()->legacy) return wait_for(s, s->queued, 0);
  size_t count = 0;
  stream *first = streams;
  for (stream *other = first; other; other = other->next) count++;
  uint64_t queued[count], *next = queued;
  for (stream *other = first; other; other = other->next) *next++ = other->queued;
  next = queued;
  int sleep = (s->object.context->flags & SCHEDULE) == SCHEDULE_BLOCKING; // the flags count as they are at the start
  spun += !HIP && !sleep;
  for (stream *other = first; other; other = other->next, next++) {
    if (covers(s, other)) TRY(wait_for(other, *next, sleep));
  }
  return OK;
}

EXPORT int NAME(cuStreamIsCapturing, hipStreamIsCapturing)(handle h, int *capture) {
  ENTER(NEED_HEALTH);
  FIND_STREAM(s, h);
  TRY(implicit_capture(s));
  *capture = s->capture;
  return OK;
}

// HIP's event keeps a bare pointer to the stream that it was last recorded on.
static int reach_event(event *e) {
  if (!HIP || !e->stream) return OK;
  if (!e->stream->object.live && !e->stream->hidden) violation(OK, "the event's stream is destroyed");
  BLOCK_WHILE(e->syncing);
  return health(e->object.context->device);
}

EXPORT int NAME(cuStreamWaitEvent, hipStreamWaitEvent)(handle h, handle event_handle, unsigned flags) {
  ENTER(NEED_SUBMIT);
  FIND_STREAM(s, h);
  event *e;
  TRY(find(event_handle, EVENT, 0, (object **)&e));
  if (flags) return INVALID_VALUE;
  TRY(reach_event(e));
  if (e->captured) return violation(NOT_SUPPORTED, "the stand-in cannot fork a capture");
  return e->stream ? submit(s, (op){.kind = OP_WAIT, .ref = e->stream, .args = {e->count}}) : OK;
}

EXPORT int NAME(cuStreamWriteValue64_v2, hipStreamWriteValue64)(handle h, uint64_t addr, uint64_t value, unsigned flags) {
  ENTER(NEED_SUBMIT);
  FIND_STREAM(s, h);
  if (flags || addr % 8 || !block_at(addr, 8)) return INVALID_VALUE;
  return submit(s, (op){.kind = OP_WORD, .args = {addr, value}});
}

EXPORT int NAME(cuLaunchHostFunc, hipLaunchHostFunc)(handle h, void (*fn)(void *), void *data) {
  ENTER(NEED_SUBMIT);
  FIND_STREAM(s, h);
  return fn ? submit(s, (op){.kind = OP_HOST, .ref = fn, .args = {(uintptr_t)data}}) : INVALID_VALUE;
}

// Events.

EXPORT int NAME(cuEventCreate, hipEventCreateWithFlags)(handle *h, unsigned flags) {
  ENTER(NEED_HEALTH);
  if (flags > (EVENT_BLOCKING | EVENT_NO_TIMING)) return INVALID_VALUE;
  BLOCK_WHILE(!HIP && current()->holding);
  event *e = new_object(EVENT, sizeof *e, current());
  e->flags = flags;
  *h = e->object.handle;
  return OK;
}

EXPORT int NAME(cuEventDestroy_v2, hipEventDestroy)(handle h) {
  ENTER(NEED_HEALTH);
  FIND(event, e, EVENT, h);
  e->object.live = 0;
  return OK;
}

static int busy(const stream *s) { return s && s->retired < s->queued; }

// CUDA's record falls behind the default stream's work, if its stream is a blocking one, and behind
// a lazy load. Its stream does not, so it is made on a hidden one that follows them all.
int record(event *e, stream *s) {
  context *c = s->object.context;
  BLOCK_WHILE(HIP ? e->syncing : c->freeing || s->copying || s->full);
  if (!HIP && s->object.live && !s->capture && s != c->legacy && (busy(c->loading) || (s->blocking && busy(c->legacy)))) {
    if (!s->shadow) (s->shadow = new_stream(c, 0))->hidden = 1;
    TRY(follow(s->shadow, s));
    if (s->blocking) TRY(follow(s->shadow, c->legacy));
    if (c->loading) TRY(follow(s->shadow, c->loading));
    s = s->shadow;
  }
  return submit(s, (op){.kind = OP_RECORD, .ref = e});
}

EXPORT int NAME(cuEventRecord, hipEventRecord)(handle event_handle, handle h) {
  ENTER(NEED_SUBMIT);
  FIND(event, e, EVENT, event_handle);
  FIND_STREAM(s, h);
  return record(e, s);
}

static int event_state(const event *e) {
  if (e->captured) return CAPTURED_EVENT;
  return e->stream && e->stream->retired < e->count ? NOT_READY : OK;
}

// Finds an event, of any context, for a query or a sync. HIP does not tell an
// earlier record from one that is part of its stream's capture.
static int inspect_event(handle h, event **found) {
  TRY(find(h, EVENT, 0, (object **)found));
  TRY(unsafe_call(0));
  stream *s = (*found)->stream;
  if (HIP && s && s->capture) {
    s->capture = CAPTURE_BROKEN;
    return CAPTURED_EVENT;
  }
  TRY(reach_event(*found));
  return health((*found)->object.context->device);
}

EXPORT int NAME(cuEventQuery, hipEventQuery)(handle h) {
  ENTER(NEED_HEALTH);
  event *e;
  TRY(inspect_event(h, &e));
  return event_state(e);
}

// HIP 6.2 always spins, and later source takes the flag only if it stands alone.
static int sleeps(const event *e) {
  return HIP ? e->flags == EVENT_BLOCKING && version / 100000 != 602 : e->flags & EVENT_BLOCKING;
}

EXPORT int NAME(cuEventSynchronize, hipEventSynchronize)(handle h) {
  ENTER(NEED_HEALTH);
  event *e;
  TRY(inspect_event(h, &e));
  int state = event_state(e);
  if (state != NOT_READY) return state;
  spun += !sleeps(e);
  e->syncing++;
  state = wait_for(e->stream, e->count, sleeps(e));
  e->syncing--;
  pthread_cond_broadcast(&changed);
  return state;
}

EXPORT int NAME(cuEventElapsedTime, hipEventElapsedTime)(float *ms, handle from_handle, handle to_handle) {
  ENTER(NEED_HEALTH);
  FIND(event, from, EVENT, from_handle);
  FIND(event, to, EVENT, to_handle);
  if (!from->stream || !to->stream || (from->flags | to->flags) & EVENT_NO_TIMING) return INVALID_HANDLE;
  TRY(event_state(from));
  TRY(event_state(to));
  *ms = (float)((double)(to->time - from->time) / 1e6);
  return OK;
}

// Memory. It starts as junk, since no vendor promises zeroes.

static int map(uint64_t *addr, size_t bytes, int host) {
  TRY(unsafe_call(0));
  if (bytes == 0) return INVALID_VALUE;
  if (bytes > largest_block) return OUT_OF_MEMORY;
  void *mem = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mem == MAP_FAILED) return OUT_OF_MEMORY;
  memset(mem, JUNK, bytes < JUNK_BYTES ? bytes : JUNK_BYTES);
  block *b = new_object(BLOCK, sizeof *b, current());
  *b = (block){.object = b->object, .next = blocks, .addr = (uintptr_t)mem, .bytes = bytes, .host = host};
  blocks = b;
  *addr = b->addr;
  return OK;
}

static int in_use(const block *b) {
  for (stream *s = streams; s; s = s->next) {
    for (op *o = s->retired < s->queued ? s->work.head : NULL; o; o = o->next) {
      if (touches(o, b)) return 1;
    }
  }
  return 0;
}

// Freeing waits for all of the context's work, as the vendors' calls may.
static int free_block(uint64_t addr, int host) {
  TRY(unsafe_call(0));
  block *b = block_at(addr, 1);
  if (!b || b->addr != addr || b->host != host) return violation(INVALID_VALUE, "not a live allocation");
  if (in_use(b)) violation(OK, "queued work touches the memory");
  context *c = b->object.context;
  hold(c, &c->freeing, 1);
  int status = wait_for_context(c);
  hold(c, &c->freeing, -1);
  TRY(status);
  if (!b->object.live) return violation(INVALID_VALUE, "freed during the call");
  unmap(b);
  return OK;
}

EXPORT int NAME(cuMemHostAlloc, hipHostMalloc)(uint64_t *mem, size_t bytes, unsigned flags) {
  ENTER(NEED_HEALTH);
  return flags & ~NAME(7u, 0xe0000007u) ? INVALID_VALUE : map(mem, bytes, 1);
}

EXPORT int NAME(cuMemHostGetDevicePointer_v2, hipHostGetDevicePointer)(uint64_t *addr, uint64_t mem, unsigned flags) {
  ENTER(NEED_HEALTH);
  block *b = block_at(mem, 1);
  if (flags || !b || !b->host) return INVALID_VALUE;
  *addr = mem;
  return OK;
}

EXPORT int NAME(cuMemFreeHost, hipHostFree)(uint64_t mem) {
  ENTER(NEED_SUBMIT);
  return free_block(mem, 1);
}

EXPORT int NAME(cuMemAlloc_v2, hipMalloc)(uint64_t *addr, size_t bytes) {
  ENTER(NEED_HEALTH);
  return map(addr, bytes, 0);
}

EXPORT int NAME(cuMemFree_v2, hipFree)(uint64_t addr) {
  ENTER(NEED_SUBMIT);
  return free_block(addr, 0);
}

// Memory that no call here made is the process's own, and pageable. A copy to it takes
// its place in the stream, and waits inside the call; so does one from it, as a large one does.
static int copy_pageable(uint64_t dst, uint64_t src, size_t bytes, stream *s) {
  if (s->capture) {
    s->capture = CAPTURE_BROKEN;
    return CAPTURE_UNSUPPORTED;
  }
  TRY(submit(s, (op){.kind = OP_PAGEABLE, .args = {dst, src, bytes}}));
  hold(s->object.context, &s->copying, 1);
  int status = wait_for(s, s->queued, HIP);
  hold(s->object.context, &s->copying, -1);
  return status;
}

int copy(uint64_t dst, uint64_t src, size_t bytes, handle h) {
  FIND_STREAM(s, h);
  if (bytes && !(block_at(dst, bytes) && block_at(src, bytes))) {
    int one_pageable = (pageable(dst) && block_at(src, bytes)) || (pageable(src) && block_at(dst, bytes));
    return one_pageable ? copy_pageable(dst, src, bytes, s) : INVALID_VALUE;
  }
  TRY(submit(s, (op){.kind = OP_COPY, .args = {dst, src, bytes}}));
  // CUDA's copy between two pinned buffers waits inside the call too.
  int waits = !HIP && bytes && !s->capture && block_at(dst, bytes) && block_at(dst, bytes)->host &&
              block_at(src, bytes) && block_at(src, bytes)->host;
  return waits ? wait_for(s, s->queued, 0) : OK;
}

EXPORT int NAME(cuMemsetD8Async, hipMemsetD8Async)(uint64_t dst, unsigned char value, size_t bytes, handle h) {
  ENTER(NEED_SUBMIT);
  FIND_STREAM(s, h);
  if (bytes && !block_at(dst, bytes)) return INVALID_VALUE;
  return submit(s, (op){.kind = OP_FILL, .args = {dst, value, bytes}});
}

// Modules. Every image holds the test kernels. On CUDA, loading one waits for the context's work.

EXPORT int NAME(cuModuleLoadData, hipModuleLoadData)(handle *h, const void *image) {
  ENTER(NEED_HEALTH);
  if (!image) return INVALID_VALUE;
  if (!HIP) TRY(wait_for_context(current()));
  module *m = new_object(MODULE, sizeof *m, current());
  for (int i = 0; i < KERNELS; i++) {
    function *f = new_object(FUNCTION, sizeof *f, current());
    f->module = m;
    f->kernel = i;
    m->functions[i] = f->object.handle;
  }
  *h = m->object.handle;
  return OK;
}

EXPORT int NAME(cuModuleUnload, hipModuleUnload)(handle h) {
  ENTER(NEED_HEALTH);
  FIND(module, m, MODULE, h);
  if (!HIP) TRY(wait_for_context(m->object.context));
  m->object.live = 0;
  return OK;
}

// A lazy load is done when all the work before it is.
static int load(context *c) {
  if (!c->loading || !c->loading->object.live) (c->loading = new_stream(c, 0))->hidden = 1;
  for (stream *s = streams; s; s = s->next) {
    if (s->object.context == c) TRY(follow(c->loading, s));
  }
  return OK;
}

EXPORT int NAME(cuModuleGetFunction, hipModuleGetFunction)(handle *f, handle h, const char *name) {
  ENTER(NEED_HEALTH);
  FIND(module, m, MODULE, h);
  for (int i = 0; i < KERNELS; i++) {
    if (strcmp(name, kernel_names[i]) == 0) {
      *f = m->functions[i];
      return lazy && !m->found[i]++ ? load(current()) : OK;
    }
  }
  return NOT_FOUND;
}

EXPORT int NAME(cuLaunchKernel, hipModuleLaunchKernel)(handle function_handle, unsigned gx, unsigned gy, unsigned gz,
                                                       unsigned bx, unsigned by, unsigned bz, unsigned shared_bytes,
                                                       handle h, void **params, void **extra) {
  ENTER(NEED_SUBMIT);
  BLOCK_WHILE(!HIP && current()->freeing);
  FIND(function, f, FUNCTION, function_handle);
  FIND_STREAM(s, h);
  if (!f->module->object.live) return violation(INVALID_HANDLE, "the function's module is unloaded");
  if (!gx || !gy || !gz || !bx || !by || !bz || (double)bx * by * bz > 1024) return INVALID_VALUE;
  if (shared_bytes > 48 << 10 || !params || extra) return INVALID_VALUE;
  op o = {.kind = OP_KERNEL, .kernel = f->kernel};
  for (int i = 0; i < kernel_args[f->kernel]; i++) memcpy(&o.args[i], params[i], sizeof o.args[i]);
  return submit(s, o);
}

// Graphs.

EXPORT int NAME(cuStreamBeginCapture_v2, hipStreamBeginCapture)(handle h, int mode) {
  ENTER(NEED_HEALTH);
  FIND_STREAM(s, h);
  if (mode < MODE_GLOBAL || mode > MODE_RELAXED) return INVALID_VALUE;
  if (s == current()->legacy) return CAPTURE_UNSUPPORTED;
  if (s->capture) return ILLEGAL_STATE;
  s->capture = CAPTURE_ACTIVE;
  s->capture_mode = mode;
  s->capturer = pthread_self();
  return OK;
}

EXPORT int NAME(cuStreamEndCapture, hipStreamEndCapture)(handle h, handle *result) {
  ENTER(NEED_HEALTH);
  FIND_STREAM(s, h);
  *result = 0;
  if (!s->capture) return ILLEGAL_STATE;
  if (s->capture_mode != MODE_RELAXED && !pthread_equal(s->capturer, pthread_self())) return CAPTURE_WRONG_THREAD;
  int broken = s->capture == CAPTURE_BROKEN;
  s->capture = CAPTURE_NONE;
  if (broken) {
    clear(&s->captured);
    return CAPTURE_INVALIDATED;
  }
  graph *g = new_object(GRAPH, sizeof *g, current());
  g->ops = s->captured;
  s->captured = (queue){0};
  *result = g->object.handle;
  return OK;
}

EXPORT int NAME(cuGraphInstantiateWithFlags, hipGraphInstantiateWithFlags)(handle *result, handle h, unsigned long long flags) {
  ENTER(NEED_HEALTH);
  FIND(graph, g, GRAPH, h);
  if (flags) return INVALID_VALUE;
  graph *exec = new_object(EXEC, sizeof *exec, current());
  for (op *o = g->ops.head; o; o = o->next) append(&exec->ops, *o);
  *result = exec->object.handle;
  return OK;
}

EXPORT int NAME(cuGraphDestroy, hipGraphDestroy)(handle h) {
  ENTER(NEED_HEALTH);
  FIND(graph, g, GRAPH, h);
  g->object.live = 0;
  clear(&g->ops);
  return OK;
}

EXPORT int NAME(cuGraphLaunch, hipGraphLaunch)(handle exec_handle, handle h) {
  ENTER(NEED_SUBMIT);
  FIND(graph, exec, EXEC, exec_handle);
  FIND_STREAM(s, h);
  for (op *o = exec->ops.head; o; o = o->next) TRY(submit(s, *o));
  return OK;
}

// The operations stay: a launch that waits for room may be reading them.
EXPORT int NAME(cuGraphExecDestroy, hipGraphExecDestroy)(handle h) {
  ENTER(NEED_HEALTH);
  FIND(graph, exec, EXEC, h);
  exec->object.live = 0;
  return OK;
}
