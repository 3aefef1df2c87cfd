// A driver call runs in a scope: its context is known to be alive and is current,
// and the capture mode is relaxed. Both are put back before the return.
#ifndef GPURING_NATIVE_SCOPE_H
#define GPURING_NATIVE_SCOPE_H

#include "native.h"

typedef struct {
  const gn_api *api;
  gn_result result;
  int switched; // whether there is a context or device to put back
  gn_context context;
  int ordinal;
  gn_mode mode; // to put back
} scope;

static inline int note(scope *c, int call, gn_status status) {
  c->result.call = call;
  c->result.status = status;
  return status == GN_OK;
}

// Makes a vendor call, keeps its status as the scope's result, and is true on success.
#define TRY(c, name, ...) note(&(c), GN_CALL_##name, (c).api->name ? (c).api->name(__VA_ARGS__) : GN_MISSING)

static inline scope scope_of(const gn_api *api) { return (scope){.api = api, .mode = GN_MODE_RELAXED}; }

// In any other mode a mere query destroys another thread's global capture.
static inline int relax(scope *c) {
  gn_mode mode = GN_MODE_RELAXED;
  if (!TRY(*c, exchange_mode, &mode)) return 0;
  c->mode = mode;
  return 1;
}

// Numbers the threads from 1. Their pthread_t would not do, since those are used again.
uint64_t gn_thread(void);

// A reset or a cuCtxDestroy takes our streams, events and memory along, whoever
// holds a reference. Without cuCtxGetId that shows only until the context's next use.
static inline int alive(scope *c, gn_device d) {
  int gone;
  if (c->api->context_id) {
    unsigned long long id = 0;
    gone = TRY(*c, context_id, d.context, &id)
               ? id != d.context_id
               : c->result.status == GN_CONTEXT_DESTROYED || c->result.status == GN_INVALID_CONTEXT;
  } else if (c->api->context_state) {
    unsigned flags;
    int active = 1;
    gone = TRY(*c, context_state, d.dev, &flags, &active) && !active;
  } else {
    return 1;
  }
  return note(c, c->result.call, !gone ? c->result.status : d.primary ? GN_RESET : GN_GONE);
}

// Must be followed by leave, even if it fails.
static inline int enter(scope *c, gn_device d) {
  *c = scope_of((const gn_api *)d.api);
  if (d.thread && d.thread != gn_thread()) return note(c, 0, GN_MOVED);
  if (!alive(c, d)) return 0;
  if (c->api->hip) {
    if (!TRY(*c, current_get, &c->ordinal)) return 0;
    c->switched = c->ordinal != d.ordinal;
    if (c->switched && !TRY(*c, current_set, d.ordinal)) return 0;
  } else {
    if (!TRY(*c, context_get, &c->context)) return 0;
    c->switched = c->context != d.context;
    if (c->switched && !TRY(*c, context_set, d.context)) return 0;
  }
  return relax(c);
}

// A failure to restore is not reported: the call itself has had its effect.
static inline gn_result leave(scope *c) {
  // After a fault ROCm 7 gives statuses that a bad argument gives too. A call that
  // has no other way to fail tells the two apart.
  if (c->api->hip && c->result.status > GN_OK && c->result.status != GN_NOT_READY) {
    int ordinal;
    c->result.lost = c->api->current_get(&ordinal) != GN_OK;
  }
  if (c->mode != GN_MODE_RELAXED) c->api->exchange_mode(&c->mode);
  if (c->switched) {
    if (c->api->hip) {
      c->api->current_set(c->ordinal);
    } else {
      c->api->context_set(c->context);
    }
  }
  return c->result;
}

// Callers name the default stream 1 on both vendors; older HIP knows it only as 0.
static inline gn_stream handle(const scope *c, gn_stream s) { return c->api->hip && s == GN_STREAM_LEGACY ? 0 : s; }

// Asking is harmless to a capture; a query or sync of its stream destroys it,
// and a record would become part of the graph.
static inline int not_capturing(scope *c, gn_stream s) {
  gn_capture capture = GN_CAPTURE_NONE;
  if (!TRY(*c, stream_capturing, handle(c, s), &capture)) return 0;
  return capture == GN_CAPTURE_NONE || note(c, GN_CALL_stream_capturing, GN_CAPTURING);
}

#endif
