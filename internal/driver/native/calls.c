// The driver calls.
#include "scope.h"

gn_result gn_count(const gn_api *api) {
  scope c = scope_of(api);
  int count = 0;
  if (TRY(c, init, 0) && TRY(c, device_count, &count)) c.result.value = count > 0 ? count : 0;
  return c.result;
}

static void probe(const gn_api *api, gn_dev dev, gn_info *info) {
  int wide = 1;
  if (!api->hip && api->device_attribute(&wide, GN_ATTRIBUTE_WORDS, dev) != GN_OK) wide = 0;
  info->words = wide && api->write_word && api->host_alloc && api->host_address && api->host_free;
  info->bells = api->stream_wait && (api->host_func || api->add_callback);
  info->graphs = api->capture_begin && api->capture_end && api->graph_instantiate && api->graph_destroy &&
                 api->exec_launch && api->exec_destroy;
  info->timing = api->event_elapsed != NULL;
}

// The primary context is the one that engines use. Its flags are theirs to set.
gn_result gn_open(const gn_api *api, int ordinal, gn_device *d, gn_info *info) {
  scope c = scope_of(api);
  *d = (gn_device){.api = (uintptr_t)api, .ordinal = ordinal, .primary = 1};
  relax(&c); // with no context yet, a refusal is no reason to stop
  if (TRY(c, version, &info->version) && TRY(c, device_get, &d->dev, ordinal) &&
      TRY(c, device_name, info->name, GN_TEXT - 1, d->dev)) {
    probe(api, d->dev, info);
    if (api->hip) {
      TRY(c, device_bus_id, info->bus_id, GN_TEXT - 1, ordinal);
    } else if (TRY(c, device_uuid, &info->uuid, d->dev) && TRY(c, context_retain, &d->context, d->dev) &&
               api->context_id && !TRY(c, context_id, d->context, &d->context_id)) {
      api->context_release(d->dev);
    }
  }
  return leave(&c);
}

// A context that was reset is not released: that could end the one that has taken its place.
gn_result gn_close(gn_device d) {
  scope c = scope_of((const gn_api *)d.api);
  if (c.api->hip || (!alive(&c, d) && c.result.status == GN_RESET)) return (gn_result){0};
  relax(&c); // a lost context must still be released
  TRY(c, context_release, d.dev);
  return leave(&c);
}

gn_result gn_stream_new(gn_device d) {
  scope c;
  gn_stream s = 0;
  if (enter(&c, d) && TRY(c, stream_create, &s, GN_STREAM_NON_BLOCKING)) c.result.value = s;
  return leave(&c);
}

gn_result gn_stream_destroy(gn_device d, gn_stream s) {
  scope c;
  if (enter(&c, d)) TRY(c, stream_destroy, handle(&c, s));
  return leave(&c);
}

gn_result gn_stream_uncaptured(gn_device d, gn_stream s) {
  scope c;
  if (enter(&c, d)) not_capturing(&c, s);
  return leave(&c);
}

gn_result gn_stream_query(gn_device d, gn_stream s) {
  scope c;
  if (enter(&c, d) && not_capturing(&c, s)) TRY(c, stream_query, handle(&c, s));
  return leave(&c);
}

gn_result gn_stream_sync(gn_device d, gn_stream s) {
  scope c;
  if (enter(&c, d) && not_capturing(&c, s)) TRY(c, stream_sync, handle(&c, s));
  return leave(&c);
}

gn_result gn_stream_wait(gn_device d, gn_stream s, gn_event e) {
  scope c;
  if (enter(&c, d) && not_capturing(&c, s)) TRY(c, stream_wait, handle(&c, s), e, 0);
  return leave(&c);
}

// The callback's reference is kept even if queueing fails: the status may be
// that of earlier work, and the callback may run all the same.
static void queue_bell(scope *c, gn_stream s, gn_bell *bell) {
  gn_bell_retain(bell);
  if (!c->api->host_func && c->api->add_callback) {
    TRY(*c, add_callback, s, gn_bell_callback, bell, 0);
  } else {
    TRY(*c, host_func, s, gn_bell_ring, bell);
  }
}

gn_result gn_ring(gn_device d, gn_stream s, gn_bell *bell) {
  scope c;
  if (enter(&c, d) && not_capturing(&c, s)) queue_bell(&c, handle(&c, s), bell);
  return leave(&c);
}

gn_result gn_event_new(gn_device d, unsigned flags) {
  scope c;
  gn_event e = 0;
  if (enter(&c, d) && TRY(c, event_create, &e, flags)) c.result.value = e;
  return leave(&c);
}

gn_result gn_event_destroy(gn_device d, gn_event e) {
  scope c;
  if (enter(&c, d)) TRY(c, event_destroy, e);
  return leave(&c);
}

// The word follows the event, so that whoever sees it finds the event done.
gn_result gn_record(gn_device d, gn_stream s, gn_event e, gn_addr word, uint64_t value) {
  scope c;
  if (enter(&c, d) && not_capturing(&c, s) && TRY(c, event_record, e, handle(&c, s)) && word &&
      !TRY(c, write_word, handle(&c, s), word, value, 0) && !gn_is_fatal(c.api->hip, c.result.status)) {
    c.result.status = GN_OK;
  }
  return leave(&c);
}

gn_result gn_record_context(gn_device d, gn_event e) {
  scope c;
  if (enter(&c, d)) TRY(c, context_record, d.context, e);
  return leave(&c);
}

// These two keep off e while the stream guarded, if there is one, is capturing.

gn_result gn_query(gn_device d, gn_event e, gn_stream guarded) {
  scope c;
  if (enter(&c, d) && (!guarded || not_capturing(&c, guarded))) TRY(c, event_query, e);
  return leave(&c);
}

gn_result gn_event_sync(gn_device d, gn_event e, gn_stream guarded) {
  scope c;
  if (enter(&c, d) && (!guarded || not_capturing(&c, guarded))) TRY(c, event_sync, e);
  return leave(&c);
}

gn_result gn_elapsed(gn_device d, gn_event from, gn_event to, float *ms) {
  scope c;
  if (enter(&c, d)) TRY(c, event_elapsed, ms, from, to);
  return leave(&c);
}

gn_result gn_host_alloc(gn_device d, size_t bytes, void **mem) {
  scope c;
  if (enter(&c, d)) {
    unsigned flags = GN_HOST_PORTABLE | GN_HOST_MAPPED | (c.api->hip ? GN_HOST_COHERENT : 0);
    if (TRY(c, host_alloc, mem, bytes, flags) && !TRY(c, host_address, &c.result.value, *mem, 0) && c.api->host_free) {
      c.api->host_free(*mem);
    }
  }
  return leave(&c);
}

gn_result gn_host_free(gn_device d, void *mem) {
  scope c;
  if (enter(&c, d)) TRY(c, host_free, mem);
  return leave(&c);
}

gn_result gn_alloc(gn_device d, size_t bytes) {
  scope c;
  if (enter(&c, d)) TRY(c, mem_alloc, &c.result.value, bytes);
  return leave(&c);
}

gn_result gn_free(gn_device d, gn_addr addr) {
  scope c;
  if (enter(&c, d)) TRY(c, mem_free, addr);
  return leave(&c);
}

gn_result gn_copy(gn_device d, gn_stream s, gn_addr dst, gn_addr src, size_t bytes) {
  scope c;
  if (enter(&c, d)) {
    if (c.api->hip) {
      TRY(c, hip_copy, dst, src, bytes, GN_COPY_DEFAULT, handle(&c, s));
    } else {
      TRY(c, cu_copy, dst, src, bytes, s);
    }
  }
  return leave(&c);
}

gn_result gn_fill(gn_device d, gn_stream s, gn_addr dst, unsigned char value, size_t bytes) {
  scope c;
  if (enter(&c, d)) TRY(c, fill, dst, value, bytes, handle(&c, s));
  return leave(&c);
}

gn_result gn_module_load(gn_device d, const void *image) {
  scope c;
  gn_module m = 0;
  if (enter(&c, d) && TRY(c, module_load, &m, image)) c.result.value = m;
  return leave(&c);
}

gn_result gn_module_unload(gn_device d, gn_module m) {
  scope c;
  if (enter(&c, d)) TRY(c, module_unload, m);
  return leave(&c);
}

// Left to its first launch, a lazy load may wait for the whole context.
gn_result gn_function_get(gn_device d, gn_module m, const char *name) {
  scope c;
  gn_function f = 0;
  if (enter(&c, d) && TRY(c, function_get, &f, m, name) && (!c.api->function_load || TRY(c, function_load, f))) {
    c.result.value = f;
  }
  return leave(&c);
}

// The driver reads as many arguments as the kernel has, however many were given.
gn_result gn_launch(gn_device d, gn_stream s, gn_shape k, uint64_t *args) {
  uint64_t zero = 0;
  void *params[GN_MAX_ARGS];
  for (int i = 0; i < GN_MAX_ARGS; i++) params[i] = i < k.num_args ? &args[i] : &zero;
  scope c;
  if (enter(&c, d)) {
    TRY(c, launch, k.function, k.grid[0], k.grid[1], k.grid[2], k.block[0], k.block[1], k.block[2], k.shared_bytes,
        handle(&c, s), params, NULL);
  }
  return leave(&c);
}

gn_result gn_capture_begin(gn_device d, gn_stream s, gn_mode mode) {
  scope c;
  if (enter(&c, d) && not_capturing(&c, s)) TRY(c, capture_begin, handle(&c, s), mode);
  return leave(&c);
}

gn_result gn_capture_end(gn_device d, gn_stream s) {
  scope c;
  gn_graph graph = 0;
  gn_exec exec = 0;
  if (enter(&c, d) && TRY(c, capture_end, handle(&c, s), &graph)) {
    if (TRY(c, graph_instantiate, &exec, graph, 0)) c.result.value = exec;
    if (c.api->graph_destroy) c.api->graph_destroy(graph);
  }
  return leave(&c);
}

gn_result gn_graph_launch(gn_device d, gn_stream s, gn_exec g) {
  scope c;
  if (enter(&c, d)) TRY(c, exec_launch, g, handle(&c, s));
  return leave(&c);
}

gn_result gn_graph_destroy(gn_device d, gn_exec g) {
  scope c;
  if (enter(&c, d)) TRY(c, exec_destroy, g);
  return leave(&c);
}
