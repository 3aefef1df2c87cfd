// What is done around each kind of call. forms.h says which hook serves which function.
#include "inline.h"

// Copying or filling up to this many bytes takes a few microseconds.
enum { BRIEF_BYTES = 256 << 10 };

enum { LAUNCHES_PER_REPORT = 32 };

static INLINE handle explicit_stream(const struct call *call, handle h) {
  return h ? h : call->per_thread ? STREAM_PER_THREAD : STREAM_LEGACY;
}

static INLINE handle stream_of(const struct call *call) {
  return explicit_stream(call, call->form->stream < 0 ? 0 : call->arg[call->form->stream]);
}

// Queuing.

static INLINE int enqueue(struct call *call, handle h, bool brief) {
  struct stream *s = stream_find(call->thread, h, false);
  if (s && s->capturer) return call_real(call); // nothing is queued
  report_call(call, h, clock_ns(settings.observe ? CLOCK_MONOTONIC : CLOCK_MONOTONIC_COARSE)); // enough to see a stall
  recall_overtaken(call->thread, s, h);
  if (s && !settings.observe && mark_is_due(s)) hold_and_mark(call, s, h);
  // The work can be in the stream long before the call returns.
  SET(queue_order, queue_order + 1);
  if (s) SET(s->entered, s->entered + 1);
  int status = call_real_blocking(call);
  if (status != OK) return status;
  if (s && settings.observe) hold_observe(call, s);
  if (s || (s = stream_find(call->thread, h, true))) stream_queued(s, h, brief);
  return OK;
}

static INLINE int launch(struct call *call, handle h, handle what, const unsigned grid[3]) {
  struct thread *t = call->thread;
  int status = enqueue(call, h, false);
  if (status != OK || !call->began) return status;
  if (!t->launches++) t->first_launch = now();
  t->work = mix(mix(t->work, what), grid[0] ^ (uint64_t)grid[1] << 32 ^ (uint64_t)grid[2] << 48);
  if (++t->unreported == LAUNCHES_PER_REPORT) report_launches(t);
  return OK;
}

HOT int hook_launch(struct call *call) {
  const uintptr_t *a = call->arg;
  return launch(call, stream_of(call), a[0], (unsigned[]){(unsigned)a[1], (unsigned)a[2], (unsigned)a[3]});
}

HOT int hook_launch_config(struct call *call) {
  const struct {
    unsigned grid[3], block[3], shared_bytes;
    handle stream;
  } *config = (const void *)call->arg[0];
  return config ? launch(call, explicit_stream(call, config->stream), call->arg[1], config->grid) : call_real(call);
}

int hook_launch_graph(struct call *call) { return launch(call, stream_of(call), call->arg[0], (unsigned[3]){0}); }

int hook_enqueue(struct call *call) {
  return enqueue(call, stream_of(call), call->form->detail >= 0 && call->arg[call->form->detail] <= BRIEF_BYTES);
}

static void recall_from_event(struct call *call) {
  if (event_waiters && call->arg[0]) recall(call->thread, call->arg[0], false);
}

int hook_record(struct call *call) {
  recall_from_event(call);
  return enqueue(call, stream_of(call), true);
}

// Copies. One from the device waits inside the call if it is to pageable memory,
// or to any host memory with no stream given.

enum { MEMORY_PAGEABLE = 0, MEMORY_UNKNOWN = -1 };

static int memory_at(uintptr_t address) {
  enum { MEMORY_TYPE = 2, INVALID_VALUE = 1 };
  unsigned type = 0;
  if (!cu.pointer_attribute || !address) return MEMORY_UNKNOWN;
  int status = cu.pointer_attribute(&type, MEMORY_TYPE, address);
  return status == OK ? (int)type : status == INVALID_VALUE ? MEMORY_PAGEABLE : MEMORY_UNKNOWN;
}

// One end of a copy, as CUDA_MEMCPY2D and CUDA_MEMCPY3D describe it.
struct place {
  unsigned type;
  uintptr_t host, device, array;
};

static bool on_device(struct place p) {
  return p.type == MEMORY_UNIFIED ? memory_at(p.device) == MEMORY_DEVICE : p.type == MEMORY_DEVICE || p.type == MEMORY_ARRAY;
}

static bool waits_for(const struct call *call, struct place p) {
  bool synchronous = call->form->stream < 0;
  if (p.type != MEMORY_HOST && p.type != MEMORY_UNIFIED) return false;
  if (p.type == MEMORY_HOST && synchronous) return p.host;
  int memory = memory_at(p.type == MEMORY_HOST ? p.host : p.device);
  return memory == MEMORY_PAGEABLE || (synchronous && memory == MEMORY_HOST);
}

static int copy(struct call *call, struct place to, struct place from, size_t bytes) {
  if (bytes && waits_for(call, to) && on_device(from)) return wait_copy(call, stream_of(call), bytes);
  return enqueue(call, stream_of(call), bytes <= BRIEF_BYTES);
}

int hook_copy_to_host(struct call *call) {
  return copy(call, (struct place){MEMORY_HOST, .host = call->arg[0]}, (struct place){.type = MEMORY_DEVICE}, call->arg[2]);
}

int hook_copy(struct call *call) {
  const uintptr_t *a = call->arg;
  return copy(call, (struct place){MEMORY_UNIFIED, .device = a[0]}, (struct place){MEMORY_UNIFIED, .device = a[1]}, a[2]);
}

int hook_copy_2d(struct call *call) {
  const struct {
    struct {
      size_t x, y;
      struct place place;
      size_t pitch;
    } from, to;
    size_t width, height;
  } *c = (const void *)call->arg[0];
  return c ? copy(call, c->to.place, c->from.place, c->width * c->height) : call_real(call);
}

int hook_copy_3d(struct call *call) {
  const struct {
    struct {
      size_t x, y, z, level;
      struct place place;
      size_t reserved, pitch, height;
    } from, to;
    size_t width, height, depth;
  } *c = (const void *)call->arg[0];
  return c ? copy(call, c->to.place, c->from.place, c->width * c->height * c->depth) : call_real(call);
}

// Waits.

int hook_stream_sync(struct call *call) { return wait_stream(call, stream_of(call)); }

int hook_event_sync(struct call *call) { return wait_event(call, call->arg[0]); }

int hook_context_sync(struct call *call) { return wait_context(call, 0); }

int hook_context_sync_v2(struct call *call) { return wait_context(call, call->arg[0]); }

// A program that only polls learns of a fault here, and so does the launcher.
int hook_query(struct call *call) { return call_real(call); }

int hook_free(struct call *call) {
  report_call(call, call->arg[0], now());
  frees_in_driver++;
  int status = call_real_blocking(call);
  frees_in_driver--;
  return status;
}

// Captures.

int hook_capture_begin(struct call *call) {
  handle h = stream_of(call);
  int capture;
  struct stream *s = cu.stream_capturing(h, &capture) == OK && !capture ? stream_find(call->thread, h, true) : NULL;
  if (!s) return call_real(call);
  stream_capture_begins(s, call->thread, (int)call->arg[call->form->detail]);
  recall(call->thread, 0, true);
  int status = call_real(call);
  if (status != OK) stream_capture_ended(s);
  return status;
}

int hook_capture_end(struct call *call) {
  handle h = stream_of(call);
  int status = call_real(call), capture;
  struct stream *s = stream_find(call->thread, h, false);
  if (s && (status == OK || cu.stream_capturing(h, &capture) != OK || !capture)) stream_capture_ended(s);
  return status;
}

// The ends of events, streams and contexts.

int hook_event_create(struct call *call) {
  enum { EVENT_BLOCKING = 1 };
  int status = call_real(call);
  if (status == OK) event_set_blocking(*(handle *)call->arg[0], call->arg[1] & EVENT_BLOCKING);
  return status;
}

int hook_event_destroy(struct call *call) {
  recall_from_event(call);
  event_set_blocking(call->arg[0], false);
  return call_real(call);
}

int hook_stream_destroy(struct call *call) {
  handle h = call->arg[0];
  struct stream *s = h > STREAM_PER_THREAD ? stream_find(call->thread, h, false) : NULL;
  if (s) {
    recall(call->thread, (uintptr_t)s, false);
    streams_forget(h);
  }
  return call_real(call);
}

// No thread uses an event of ours from before the call until the dead ones are forgotten.
static int end_context(struct call *call, bool (*forget)(struct call *)) {
  contexts_ending++;
  recall(call->thread, 0, false);
  int status = call_real(call);
  if (status == OK && forget(call)) {
    streams_forget(0);
    report_recovery();
  }
  contexts_ending--;
  return status;
}

static bool forget_context(struct call *call) {
  events_forget_context(call->arg[0]);
  return true;
}

static bool forget_all(struct call *call) {
  (void)call;
  events_forget_context(0);
  return true;
}

static bool forget_device(struct call *call) {
  events_forget_device((int)call->arg[0]);
  return true;
}

static bool forget_if_last(struct call *call) {
  unsigned flags;
  int active = 0;
  if (cu.primary_state && cu.primary_state((int)call->arg[0], &flags, &active) == OK && active) return false;
  return forget_device(call);
}

int hook_context_destroy(struct call *call) { return end_context(call, forget_context); }

int hook_green_destroy(struct call *call) { return end_context(call, forget_all); }

int hook_primary_reset(struct call *call) { return end_context(call, forget_device); }

int hook_primary_release(struct call *call) { return end_context(call, forget_if_last); }
