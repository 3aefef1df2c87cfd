//go:build cgo

// The public functions. None enters Go in a forked child, and the Go side sees
// only structs of this version's size.
#include <string.h>

#include "_cgo_export.h"
#include "process.h"

#define ENTER(call) (gr_enter() ?: gr_leave(call))

uint32_t gpuring_abi_version(void) { return GPURING_ABI_MAJOR << 16 | GPURING_ABI_MINOR; }

const char *gpuring_code_name(int code) {
  static const char *const names[] = {
      "ok", "internal", "invalid", "plan", "closed", "cancelled", "timeout", "limit", "unsupported", "no_loop",
      "backend", "fallback", "no_driver", "no_device", "driver", "device_lost", "stalled", "stuck", "capturing",
      "foreign_stream", "self_wait", "panic", "do_not_reuse", "deadlocked", "io", "bad_handle", "forked",
      "abandoned", "refused", "not_submitted", "indeterminate", "submitted", "no_entry", "no_capability",
      "driver_changed",
  };
  return code >= 0 && (size_t)code < sizeof names / sizeof *names ? names[code] : "unknown";
}

// A size beyond these is no version's, but a field that was never set.
enum { MIN_SIZE = 8, MAX_SIZE = 16384 };

static int check_size(const uint32_t *size) {
  if (size && *size >= MIN_SIZE && *size <= MAX_SIZE && *size % 4 == 0) return GPURING_OK;
  return FAIL(GPURING_ERR_INVALID, "the struct is NULL, or its size is not set: initialise it with GPURING_INIT");
}

// Copies what both versions know of a struct that begins with its size.
static int give(uint32_t *to, const void *from, size_t known, int code) {
  if (code) return code;
  uint32_t size = *to < known ? *to : (uint32_t)known;
  memcpy(to, from, size);
  *to = size;
  return GPURING_OK;
}

int gpuring_open(const gpuring_options *options, gpuring_device *device) {
  if (device) *device = 0;
  gpuring_options known = {0};
  if (options) {
    if (check_size(&options->size)) return GPURING_ERR_INVALID;
    if (options->size % 8) return FAIL(GPURING_ERR_INVALID, "the options' size ends inside a field");
    for (size_t i = sizeof known; i < options->size; i++) {
      if (((const char *)options)[i]) return FAIL(GPURING_ERR_UNSUPPORTED, "an option is set that this library is too old to know");
    }
    memcpy(&known, options, options->size < sizeof known ? options->size : sizeof known);
  }
  return ENTER(grOpen(&known, device));
}

int gpuring_current_device(const char *driver, int32_t *ordinal) {
  if (ordinal) *ordinal = 0;
  return ENTER(grCurrentDevice((char *)driver, ordinal));
}

int gpuring_get_info(gpuring_device device, gpuring_info *info) {
  gpuring_info known = {0};
  if (check_size((uint32_t *)info)) return GPURING_ERR_INVALID;
  return give((uint32_t *)info, &known, sizeof known, ENTER(grInfo(device, &known)));
}

int gpuring_get_stats(gpuring_device device, gpuring_stats *stats) {
  gpuring_stats known = {0};
  if (check_size((uint32_t *)stats)) return GPURING_ERR_INVALID;
  return give((uint32_t *)stats, &known, sizeof known, ENTER(grStats(device, &known)));
}

int gpuring_get_point_stats(gpuring_device device, gpuring_point_stats *stats, size_t room, size_t *count) {
  if (count) *count = 0;
  if (room && check_size((uint32_t *)stats)) return GPURING_ERR_INVALID;
  return ENTER(grPointStats(device, stats, room ? stats->size : 0, room, count));
}

int gpuring_close(gpuring_device device) { return ENTER(grClose(device)); }

int gpuring_poison(gpuring_device device, const char *cause) { return ENTER(grPoison(device, (char *)cause)); }

int gpuring_health(gpuring_device device) { return ENTER(grHealth(device)); }

int gpuring_get_point(gpuring_device device, const char *name, const char *plan, gpuring_point *point) {
  if (point) *point = 0;
  return ENTER(grPoint(device, (char *)name, (char *)plan, point));
}

// Vendors' handles cross as integers, since Go's collector objects to pointers such as 1.
int gpuring_adopt(gpuring_device device, void *native, gpuring_stream *stream) {
  if (stream) *stream = 0;
  return ENTER(grAdopt(device, (uintptr_t)native, stream));
}

int gpuring_adopt_event(gpuring_device device, void *event, gpuring_stream *stream) {
  if (stream) *stream = 0;
  return ENTER(grAdoptEvent(device, (uintptr_t)event, stream));
}

int gpuring_adopt_all(gpuring_device device, gpuring_stream *stream) {
  if (stream) *stream = 0;
  return ENTER(grAdoptAll(device, stream));
}

int gpuring_stream_new(gpuring_device device, gpuring_stream *stream) {
  if (stream) *stream = 0;
  return ENTER(grStreamNew(device, stream));
}

int gpuring_stream_native(gpuring_stream stream, void **native) {
  uintptr_t raw = 0;
  int code = ENTER(grStreamNative(stream, native ? &raw : NULL));
  if (native) *native = (void *)raw;
  return code;
}

int gpuring_stream_cancel(gpuring_stream stream) { return ENTER(grStreamCancel(stream)); }

int gpuring_stream_keep(gpuring_stream stream, int kept, int *in_use) {
  if (in_use) *in_use = 0;
  return ENTER(grStreamKeep(stream, kept, in_use));
}

int gpuring_stream_close(gpuring_stream stream) { return ENTER(grStreamClose(stream)); }

int gpuring_expect(gpuring_stream stream, int64_t length_ns) { return ENTER(grExpect(stream, length_ns)); }

int gpuring_sync(gpuring_stream stream) { return ENTER(grSync(stream, 0, 0, GPURING_FOREVER, NULL)); }

int gpuring_sync_with(gpuring_stream stream, gpuring_point point, int64_t rows, int64_t timeout_ns, gpuring_mark *mark) {
  if (mark) *mark = (gpuring_mark){0};
  return ENTER(grSync(stream, point, rows, timeout_ns, mark));
}

int gpuring_record(gpuring_stream stream, gpuring_point point, int64_t rows, gpuring_mark *mark) {
  if (mark) *mark = (gpuring_mark){0};
  return ENTER(grRecord(stream, point, rows, mark));
}

int gpuring_sync_slice(gpuring_stream stream, gpuring_point point, int64_t rows, int64_t slice_ns, gpuring_mark *mark) {
  if (mark) *mark = (gpuring_mark){0};
  return ENTER(grSyncSlice(stream, point, rows, slice_ns, mark));
}

int gpuring_record_async(gpuring_stream stream, gpuring_point point, int64_t rows, gpuring_mark *mark) {
  if (mark) *mark = (gpuring_mark){0};
  return ENTER(grRecordAsync(stream, point, rows, mark));
}

int gpuring_wait(gpuring_mark mark, int64_t timeout_ns) { return ENTER(grWait(mark, timeout_ns)); }

int gpuring_poll(gpuring_mark mark, int *ended) {
  if (ended) *ended = 0;
  return ENTER(grPoll(mark, ended));
}

int gpuring_queue_new(uint32_t capacity, gpuring_queue *queue, int *fd) {
  if (queue) *queue = 0;
  if (fd) *fd = -1;
  return ENTER(grQueueNew(capacity, queue, fd));
}

int gpuring_watch(gpuring_queue queue, gpuring_mark mark, uint64_t token) { return ENTER(grWatch(queue, mark, token)); }

int gpuring_cancel(gpuring_queue queue, uint64_t token) { return ENTER(grCancel(queue, token)); }

int gpuring_drain(gpuring_queue queue, gpuring_completion *completions, size_t room, size_t *count) {
  if (count) *count = 0;
  return ENTER(grDrain(queue, completions, room, count));
}

int gpuring_queue_close(gpuring_queue queue) { return ENTER(grQueueClose(queue)); }

int gpuring_sim_work(gpuring_stream stream, int64_t duration_ns) { return ENTER(grSimWork(stream, duration_ns)); }

int gpuring_sim_fault(gpuring_device device) { return ENTER(grSimFault(device)); }
