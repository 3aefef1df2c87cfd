// What CUDA alone has: contexts, and a stack of them on each thread.
#include "core.h"

enum { ATTRIBUTE_64_BIT_MEM_OPS = 122 };

EXPORT int cuGetErrorName(int status, const char **name) {
  *name = status_name(status);
  return *name ? OK : INVALID_VALUE;
}

EXPORT int cuDeviceGetUuid_v2(unsigned char uuid[16], int dev) {
  ENTER(NEED_INIT);
  TRY(check_ordinal(dev));
  memcpy(uuid, "gpuring-standin", 15);
  uuid[15] = (unsigned char)dev;
  return OK;
}

EXPORT int cuDeviceGetAttribute(int *value, int attribute, int dev) {
  ENTER(NEED_INIT);
  TRY(check_ordinal(dev));
  if (attribute != ATTRIBUTE_64_BIT_MEM_OPS) return INVALID_VALUE;
  *value = 1;
  return OK;
}

EXPORT int cuDevicePrimaryCtxRetain(handle *h, int dev) {
  ENTER(NEED_INIT);
  TRY(check_ordinal(dev));
  context *c = primary(&devices[dev]);
  if (!c->object.live) revive(c);
  devices[dev].references++;
  *h = c->object.handle;
  return OK;
}

EXPORT int cuDevicePrimaryCtxRelease_v2(int dev) {
  ENTER(NEED_INIT);
  TRY(check_ordinal(dev));
  if (devices[dev].references == 0) return violation(INVALID_CONTEXT, "more releases than retains");
  if (--devices[dev].references == 0) destroy_context(devices[dev].primary);
  return OK;
}

// As cudaDeviceReset does. The references stay, and the next one revives it.
EXPORT int cuDevicePrimaryCtxReset_v2(int dev) {
  ENTER(NEED_INIT);
  TRY(check_ordinal(dev));
  if (devices[dev].primary) destroy_context(devices[dev].primary);
  return OK;
}

EXPORT int cuDevicePrimaryCtxGetState(int dev, unsigned *flags, int *active) {
  ENTER(NEED_INIT);
  TRY(check_ordinal(dev));
  *flags = devices[dev].flags;
  *active = devices[dev].primary && devices[dev].primary->object.live;
  return OK;
}

// The one call that answers for a destroyed context.
EXPORT int cuCtxGetId(handle h, unsigned long long *id) {
  ENTER(NEED_INIT);
  context *c = h ? (context *)lookup(h, CONTEXT) : current();
  if (!c) return violation(INVALID_CONTEXT, "unknown handle");
  if (!c->object.live) return CONTEXT_DESTROYED;
  *id = c->id;
  return OK;
}

// The record goes on a hidden stream that follows all the others.
EXPORT int cuCtxRecordEvent(handle h, handle event_handle) {
  ENTER(NEED_SUBMIT);
  context *c;
  event *e;
  TRY(find(h, CONTEXT, 0, (object **)&c));
  TRY(find(event_handle, EVENT, 0, (object **)&e));
  if (e->object.context != c) return violation(INVALID_HANDLE, "wrong context");
  BLOCK_WHILE(c->freeing);
  int status = OK;
  for (stream *s = streams; s; s = s->next) {
    if (s->object.context == c && s->capture) {
      s->capture = CAPTURE_BROKEN;
      status = CAPTURE_UNSUPPORTED;
    }
  }
  TRY(status);
  if (!c->whole || !c->whole->object.live) c->whole = new_stream(c, 0);
  c->whole->hidden = 1;
  for (stream *s = streams; s; s = s->next) {
    if (s->object.context == c) TRY(follow(c->whole, s));
  }
  return record(e, c->whole);
}

EXPORT int cuCtxCreate_v2(handle *h, unsigned flags, int dev) {
  ENTER(NEED_INIT);
  TRY(check_ordinal(dev));
  if (check_flags(flags) || self.depth == CONTEXT_DEPTH) return INVALID_VALUE;
  *h = (self.stack[self.depth++] = new_context(&devices[dev]))->object.handle;
  current()->flags = flags;
  return OK;
}

EXPORT int cuCtxDestroy_v2(handle h) {
  ENTER(NEED_INIT);
  context *c;
  TRY(find(h, CONTEXT, 0, (object **)&c));
  if (c == c->device->primary) return violation(INVALID_CONTEXT, "the primary context is only released");
  if (c == current()) self.depth--;
  destroy_context(c);
  return OK;
}

EXPORT int cuCtxGetCurrent(handle *h) {
  ENTER(NEED_INIT);
  *h = current() ? current()->object.handle : 0;
  return OK;
}

// Replaces the top of the stack, or pops it for 0.
EXPORT int cuCtxSetCurrent(handle h) {
  ENTER(NEED_INIT);
  if (h == 0) {
    self.depth -= self.depth > 0;
    return OK;
  }
  context *c = NULL;
  for (device *d = devices; d < devices + DEVICES; d++) {
    if (d->primary && d->primary->object.handle == h) c = d->primary; // its handle outlives a release
  }
  if (!c) TRY(find(h, CONTEXT, 0, (object **)&c));
  self.depth += self.depth == 0;
  self.stack[self.depth - 1] = c;
  return OK;
}

EXPORT int cuCtxGetDevice(int *dev) {
  ENTER(NEED_CONTEXT);
  *dev = (int)(current()->device - devices);
  return OK;
}

EXPORT int cuStreamGetCtx(handle h, handle *owner) {
  ENTER(h <= 2 ? NEED_CONTEXT : NEED_INIT);
  object *s = NULL;
  if (h > 2) TRY(find(h, STREAM, 0, &s));
  *owner = (s ? s->context : current())->object.handle;
  return OK;
}

EXPORT int cuMemcpyAsync(uint64_t dst, uint64_t src, size_t bytes, handle h) {
  ENTER(NEED_SUBMIT);
  return copy(dst, src, bytes, h);
}

EXPORT int cuFuncLoad(handle h) {
  ENTER(NEED_HEALTH);
  FIND(function, f, FUNCTION, h);
  return f->module->object.live ? OK : violation(INVALID_HANDLE, "the function's module is unloaded");
}
