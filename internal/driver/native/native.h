// The C half of package native. Each Go method makes one call declared here,
// because the current context and the capture mode belong to the OS thread and
// a goroutine may change threads between two calls.
#ifndef GPURING_NATIVE_H
#define GPURING_NATIVE_H

#include <pthread.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include "symbols.h"

#define GN_ROW(name, type, ...) typedef type name;
GN_TYPES(GN_ROW, GN_ROW, GN_ROW)
#undef GN_ROW

#define GN_ROW(name, value, ...) name = value,
enum { GN_CONSTANTS(GN_ROW, GN_ROW, GN_ROW) GN_FATAL(GN_ROW, GN_ROW, GN_ROW) };
#undef GN_ROW

#define GN_ROW(name, ...) GN_CALL_##name,
enum { GN_SYMBOLS(GN_ROW, GN_ROW, GN_ROW) GN_CALLS };
#undef GN_ROW

// Outcomes of our own, which no vendor uses as a status.
enum {
  GN_MISSING = -1,   // the library lacks the symbol
  GN_CAPTURING = -2, // the stream is capturing, so nothing was called
  GN_FOREIGN = -3,   // the stream is of another device, or of a context that cannot be served
  GN_MOVED = -4,     // the handle means another stream here than it did when adopted
  GN_RESET = -5,     // the primary context was destroyed, so nothing was called
  GN_GONE = -6,      // the same for another context
};

enum { GN_MAX_ARGS = 32, GN_TEXT = 256 };

// One library's symbols; those that it lacks are NULL.
#define GN_ONE(name, needed, symbol, result, params) result(*name) params;
#define GN_TWO(name, needed, cuda, hip, result, params) result(*name) params;
typedef struct {
  int hip;
  GN_SYMBOLS(GN_TWO, GN_ONE, GN_ONE)
} gn_api;
#undef GN_ONE
#undef GN_TWO

// Where a call is made. It is passed by value and free of pointer types, so that
// cgo checks nothing and there is nothing to free under a call that never returns.
typedef struct {
  uintptr_t api; // a gn_api, which lives for ever
  gn_context context;
  unsigned long long context_id; // handles are used again, and these are not
  uint64_t thread;               // the only one that may make the call, or 0
  gn_dev dev;
  int ordinal;
  int primary;
} gn_device;

typedef struct {
  uint64_t value; // what the call made, if anything
  gn_status status;
  short call; // the GN_CALL_ that gave status
  short lost; // HIP fails every call now, so status is fatal whatever it is
} gn_result;

typedef struct {
  char name[GN_TEXT], bus_id[GN_TEXT];
  gn_uuid uuid;
  int version;
  int words, bells, graphs, timing;
} gn_info;

typedef struct {
  gn_function function;
  unsigned grid[3], block[3], shared_bytes;
  int num_args;
} gn_shape;

typedef struct {
  uint32_t rung; // atomic; Go takes it without a call
  uint32_t refs; // atomic; one for Go and one for each queued callback
  pthread_mutex_t lock;
  int fd; // under lock; -1 once closed
} gn_bell;

// How far a thread has got with a driver call. The rest is set once stage is.
enum { GN_STARTING, GN_ENTERED, GN_WAITING, GN_RETURNED };
typedef struct {
  int stage; // atomic
  int thread;
  clockid_t clock;
  int64_t cpu;
} gn_progress;

// library.c
void *gn_dlopen(const char *path, char *why, size_t why_size);
int gn_is_loaded(const char *path);
unsigned long long gn_loads(void);
size_t gn_loaded_paths(char *paths, size_t room);
void *gn_open_if_driver(const char *path, int hip);
void gn_bind(gn_api *api, void *handle, int hip);
int gn_first_missing(const gn_api *api);
const char *gn_call_name(int hip, int call);
const char *gn_status_name(const gn_api *api, gn_status status);
int gn_is_fatal(int hip, gn_status status);

// bell.c
gn_bell *gn_bell_new(int fd);
void gn_bell_close(gn_bell *bell);
void gn_bell_retain(gn_bell *bell);
void gn_bell_release(gn_bell *bell);
void gn_bell_ring(void *bell);
void gn_bell_callback(gn_stream s, gn_status status, void *bell);

// contexts.c
gn_result gn_current(const gn_api *api, int devices);
int gn_has_context(const gn_api *api, int devices);
gn_result gn_alive(gn_device d);
gn_result gn_locate(gn_device home, gn_stream s, gn_device *at);
gn_result gn_locate_again(gn_device home, gn_stream s, gn_device at);

// legacy.c
gn_result gn_flag_blocking(gn_device d, gn_progress *p);
gn_result gn_restore_schedule(gn_device d, unsigned schedule, gn_progress *p);
gn_result gn_legacy_sync(gn_device d, gn_progress *p);
int gn_stage(gn_progress *p);

// calls.c
gn_result gn_count(const gn_api *api);
gn_result gn_open(const gn_api *api, int ordinal, gn_device *d, gn_info *info);
gn_result gn_close(gn_device d);

gn_result gn_stream_new(gn_device d);
gn_result gn_stream_destroy(gn_device d, gn_stream s);
gn_result gn_stream_uncaptured(gn_device d, gn_stream s);
gn_result gn_stream_query(gn_device d, gn_stream s);
gn_result gn_stream_sync(gn_device d, gn_stream s);
gn_result gn_stream_wait(gn_device d, gn_stream s, gn_event e);
gn_result gn_ring(gn_device d, gn_stream s, gn_bell *bell);

gn_result gn_event_new(gn_device d, unsigned flags);
gn_result gn_event_destroy(gn_device d, gn_event e);
gn_result gn_record(gn_device d, gn_stream s, gn_event e, gn_addr word, uint64_t value);
gn_result gn_record_context(gn_device d, gn_event e);
gn_result gn_query(gn_device d, gn_event e, gn_stream guarded);
gn_result gn_event_sync(gn_device d, gn_event e, gn_stream guarded);
gn_result gn_elapsed(gn_device d, gn_event from, gn_event to, float *ms);

gn_result gn_host_alloc(gn_device d, size_t bytes, void **mem);
gn_result gn_host_free(gn_device d, void *mem);
gn_result gn_alloc(gn_device d, size_t bytes);
gn_result gn_free(gn_device d, gn_addr addr);
gn_result gn_copy(gn_device d, gn_stream s, gn_addr dst, gn_addr src, size_t bytes);
gn_result gn_fill(gn_device d, gn_stream s, gn_addr dst, unsigned char value, size_t bytes);

gn_result gn_module_load(gn_device d, const void *image);
gn_result gn_module_unload(gn_device d, gn_module m);
gn_result gn_function_get(gn_device d, gn_module m, const char *name);
gn_result gn_launch(gn_device d, gn_stream s, gn_shape shape, uint64_t *args);

gn_result gn_capture_begin(gn_device d, gn_stream s, gn_mode mode);
gn_result gn_capture_end(gn_device d, gn_stream s);
gn_result gn_graph_launch(gn_device d, gn_stream s, gn_exec g);
gn_result gn_graph_destroy(gn_device d, gn_exec g);

#endif
