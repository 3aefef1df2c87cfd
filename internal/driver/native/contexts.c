// What a stream's handle means on the calling thread. No call here waits for the device.
#include "scope.h"

uint64_t gn_thread(void) {
  static uint64_t threads;
  static __thread uint64_t serial;
  return serial ? serial : (serial = __atomic_add_fetch(&threads, 1, __ATOMIC_RELAXED));
}

// The value is 1 + the ordinal of the thread's device, or 0 if it has none.
gn_result gn_current(const gn_api *api, int devices) {
  scope c = scope_of(api);
  gn_dev current, dev;
  if (api->hip) {
    if (TRY(c, current_get, &c.ordinal)) c.result.value = 1 + c.ordinal;
  } else if (TRY(c, context_get, &c.context) && c.context && TRY(c, context_device, &current)) {
    for (int i = 0; i < devices && TRY(c, device_get, &dev, i); i++) {
      if (dev == current) c.result.value = 1 + i;
    }
  }
  return c.result;
}

// Whether CUDA is seen to be in use: the thread has a context, or a device its primary one.
int gn_has_context(const gn_api *api, int devices) {
  scope c = scope_of(api);
  int active = gn_current(api, devices).value != 0;
  unsigned flags;
  gn_dev dev;
  for (int i = 0; i < devices && !active && TRY(c, device_get, &dev, i); i++) TRY(c, context_state, dev, &flags, &active);
  return active;
}

gn_result gn_alive(gn_device d) {
  scope c = scope_of((const gn_api *)d.api);
  alive(&c, d);
  return c.result;
}

// Sets at to the current context, which is not the primary one, if that is on the
// same device. It must have an id, or its end could not be seen.
static int own_context(scope *c, gn_context context, gn_device *at) {
  unsigned long long id = 0;
  gn_dev dev = at->dev;
  int known = !c->api->context_id || TRY(*c, context_id, context, &id);
  if (known && TRY(*c, context_device, &dev) && dev != at->dev) return 0;
  if (c->result.status != GN_OK || !c->api->context_id) return note(c, GN_CALL_context_id, GN_FOREIGN);
  at->context = context;
  at->context_id = id;
  at->primary = 0;
  return 1;
}

// Reads only the stream's owner, which leaves a capture on it alone.
static void find_owner(scope *c, gn_stream s, gn_device *at) {
  gn_context owner = 0;
  if (c->api->hip) {
    if (!c->api->stream_device) {
      note(c, GN_CALL_stream_device, GN_MISSING);
    } else if (c->api->stream_device(s) != at->ordinal) {
      note(c, GN_CALL_stream_device, GN_FOREIGN);
    }
  } else if (TRY(*c, stream_context, s, &owner) && owner != at->context) {
    c->switched = 1;
    if (!TRY(*c, context_set, owner) || !own_context(c, owner, at)) note(c, GN_CALL_stream_context, GN_FOREIGN);
  }
}

// A default stream is the current context's. If the thread has none on this device,
// at stays as it is.
static void find_current(scope *c, gn_device home, gn_device *at) {
  gn_context current = 0;
  if (c->api->hip || !alive(c, home) || !TRY(*c, context_get, &current) || !current) return;
  if (current == home.context) {
    *at = home;
  } else {
    own_context(c, current, at);
  }
}

// On entry at is what to assume where the thread says nothing.
gn_result gn_locate(gn_device home, gn_stream s, gn_device *at) {
  scope c = scope_of((const gn_api *)home.api);
  if (s <= GN_STREAM_PER_THREAD) {
    find_current(&c, home, at);
  } else if (enter(&c, home)) {
    *at = home;
    find_owner(&c, s, at);
  }
  at->thread = s == GN_STREAM_PER_THREAD ? gn_thread() : 0;
  return leave(&c);
}

gn_result gn_locate_again(gn_device home, gn_stream s, gn_device at) {
  gn_result r = {0};
  gn_device now = at;
  if (!at.primary && ((r = gn_alive(home)).status || (r = gn_alive(at)).status)) return r;
  r = gn_locate(home, s, &now);
  if (r.status == GN_OK && (now.context != at.context || now.context_id != at.context_id || now.thread != at.thread)) {
    r.status = GN_MOVED;
  }
  return r;
}
