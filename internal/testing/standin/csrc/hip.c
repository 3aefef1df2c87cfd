// What HIP alone has: a current device on each thread, and the older callback.
#include <stdio.h>

#include "core.h"

enum { COPY_DEFAULT = 4 };

EXPORT const char *hipGetErrorName(int status) { return status_name(status_name(status) ? status : UNKNOWN); }

EXPORT int hipDeviceGetPCIBusId(char *id, int room, int ordinal) {
  ENTER(NEED_INIT);
  TRY(check_ordinal(ordinal));
  snprintf(id, room, "ffff:%02x:00.0", ordinal);
  return OK;
}

EXPORT int hipGetDevice(int *ordinal) {
  ENTER(NEED_INIT);
  *ordinal = self.ordinal;
  return OK;
}

EXPORT int hipSetDevice(int ordinal) {
  ENTER(NEED_INIT);
  TRY(check_ordinal(ordinal));
  self.ordinal = ordinal;
  return OK;
}

// Events and modules outlive it.
EXPORT int hipDeviceReset(void) {
  ENTER(NEED_CONTEXT);
  destroy_objects(current(), 1 << STREAM | 1 << BLOCK);
  revive(current());
  return OK;
}

// Returns an ordinal, not a status.
EXPORT int hipGetStreamDeviceId(handle h) {
  static hook *cache;
  LOCK();
  object *s = NULL;
  if (enter(&cache, __func__, NEED_INIT) || (h && h != 2 && find(h, STREAM, 0, &s))) return -1;
  return s ? (int)(s->context->device - devices) : self.ordinal;
}

EXPORT int hipStreamAddCallback(handle h, void (*fn)(handle, int, void *), void *data, unsigned flags) {
  ENTER(NEED_SUBMIT);
  FIND_STREAM(s, h);
  if (!fn || flags) return INVALID_VALUE;
  if (s->capture) {
    s->capture = CAPTURE_BROKEN;
    return CAPTURE_UNSUPPORTED;
  }
  return submit(s, (op){.kind = OP_CALLBACK, .ref = fn, .args = {(uintptr_t)data, h}});
}

EXPORT int hipMemcpyAsync(uint64_t dst, uint64_t src, size_t bytes, int direction, handle h) {
  ENTER(NEED_SUBMIT);
  return direction < 0 || direction > COPY_DEFAULT ? INVALID_VALUE : copy(dst, src, bytes, h);
}
