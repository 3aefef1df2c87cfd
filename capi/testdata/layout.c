// The ABI as released. Rows may be added; changing one breaks built programs.
#include <gpuring.h>

#define SIZE(type, bytes) _Static_assert(sizeof(type) == bytes, #type)
#define FIELD(type, field, offset, bytes) \
  _Static_assert(offsetof(type, field) == offset && sizeof(((type *)0)->field) == bytes, #type "." #field)
#define CALL(name, result, ...) _Static_assert(_Generic(name, result(*)(__VA_ARGS__): 1, default: 0), #name)

_Static_assert(GPURING_ABI_MAJOR == 1 && GPURING_STRICT == 1 && GPURING_QUIET == 2 && GPURING_FOREVER == -1, "constants");

SIZE(gpuring_mark, 16);
FIELD(gpuring_mark, stream, 0, 8);
FIELD(gpuring_mark, sequence, 8, 8);

SIZE(gpuring_completion, 16);
FIELD(gpuring_completion, token, 0, 8);
FIELD(gpuring_completion, code, 8, 4);

SIZE(gpuring_histogram, 216);
FIELD(gpuring_histogram, counts, 0, 208);
FIELD(gpuring_histogram, sum_ns, 208, 8);

SIZE(gpuring_options, 64);
FIELD(gpuring_options, size, 0, 4);
FIELD(gpuring_options, flags, 4, 4);
FIELD(gpuring_options, driver, 8, 8);
FIELD(gpuring_options, backend, 16, 8);
FIELD(gpuring_options, plan, 24, 8);
FIELD(gpuring_options, ordinal, 32, 4);
FIELD(gpuring_options, seats, 36, 4);
FIELD(gpuring_options, engine_streams, 40, 4);
FIELD(gpuring_options, max_marks, 44, 4);
FIELD(gpuring_options, stall_after_ns, 48, 8);
FIELD(gpuring_options, stall_limit_ns, 56, 8);

SIZE(gpuring_info, 784);
FIELD(gpuring_info, size, 0, 4);
FIELD(gpuring_info, ordinal, 4, 4);
FIELD(gpuring_info, hardware_queues, 8, 4);
FIELD(gpuring_info, max_marks, 12, 4);
FIELD(gpuring_info, driver, 16, 16);
FIELD(gpuring_info, driver_version, 32, 32);
FIELD(gpuring_info, backend, 64, 16);
FIELD(gpuring_info, name, 80, 128);
FIELD(gpuring_info, id, 208, 64);
FIELD(gpuring_info, fallback, 272, 512);

SIZE(gpuring_stats, 544);
FIELD(gpuring_stats, size, 0, 4);
FIELD(gpuring_stats, lost, 4, 4);
FIELD(gpuring_stats, streams, 8, 8);
FIELD(gpuring_stats, pending_marks, 16, 8);
FIELD(gpuring_stats, pending_waits, 24, 8);
FIELD(gpuring_stats, oldest_wait_ns, 32, 8);
FIELD(gpuring_stats, served_by_callers, 40, 8);
FIELD(gpuring_stats, served_by_loop, 48, 8);
FIELD(gpuring_stats, cancelled, 56, 8);
FIELD(gpuring_stats, failed, 64, 8);
FIELD(gpuring_stats, stalls, 72, 8);
FIELD(gpuring_stats, wakeups, 80, 8);
FIELD(gpuring_stats, caller_asleep_ns, 88, 8);
FIELD(gpuring_stats, loop_asleep_ns, 96, 8);
FIELD(gpuring_stats, loop_spinning_ns, 104, 8);
FIELD(gpuring_stats, wait_time, 112, 216);
FIELD(gpuring_stats, loop_lag, 328, 216);

SIZE(gpuring_point_stats, 640);
FIELD(gpuring_point_stats, size, 0, 4);
FIELD(gpuring_point_stats, name, 4, 260);
FIELD(gpuring_point_stats, waits, 264, 8);
FIELD(gpuring_point_stats, cpu_ns, 272, 8);
FIELD(gpuring_point_stats, surprises, 280, 8);
FIELD(gpuring_point_stats, late_wakeups, 288, 8);
FIELD(gpuring_point_stats, busy_loops, 296, 8);
FIELD(gpuring_point_stats, bells, 304, 8);
FIELD(gpuring_point_stats, lateness_sum_ns, 312, 8);
FIELD(gpuring_point_stats, lateness_counts, 320, 160);
FIELD(gpuring_point_stats, lateness_bounds_ns, 480, 160);

CALL(gpuring_abi_version, uint32_t, void);
CALL(gpuring_adopt, int, uint64_t, void *, uint64_t *);
CALL(gpuring_adopt_all, int, uint64_t, uint64_t *);
CALL(gpuring_adopt_event, int, uint64_t, void *, uint64_t *);
CALL(gpuring_cancel, int, uint64_t, uint64_t);
CALL(gpuring_close, int, uint64_t);
CALL(gpuring_code_name, const char *, int);
CALL(gpuring_current_device, int, const char *, int32_t *);
CALL(gpuring_drain, int, uint64_t, gpuring_completion *, size_t, size_t *);
CALL(gpuring_expect, int, uint64_t, int64_t);
CALL(gpuring_get_info, int, uint64_t, gpuring_info *);
CALL(gpuring_get_point, int, uint64_t, const char *, const char *, uint64_t *);
CALL(gpuring_get_point_stats, int, uint64_t, gpuring_point_stats *, size_t, size_t *);
CALL(gpuring_get_stats, int, uint64_t, gpuring_stats *);
CALL(gpuring_health, int, uint64_t);
CALL(gpuring_last_error, const char *, void);
CALL(gpuring_open, int, const gpuring_options *, uint64_t *);
CALL(gpuring_poison, int, uint64_t, const char *);
CALL(gpuring_poll, int, gpuring_mark, int *);
CALL(gpuring_queue_close, int, uint64_t);
CALL(gpuring_queue_new, int, uint32_t, uint64_t *, int *);
CALL(gpuring_record, int, uint64_t, uint64_t, int64_t, gpuring_mark *);
CALL(gpuring_record_async, int, uint64_t, uint64_t, int64_t, gpuring_mark *);
CALL(gpuring_sim_fault, int, uint64_t);
CALL(gpuring_sim_work, int, uint64_t, int64_t);
CALL(gpuring_stream_cancel, int, uint64_t);
CALL(gpuring_stream_keep, int, uint64_t, int, int *);
CALL(gpuring_stream_close, int, uint64_t);
CALL(gpuring_stream_native, int, uint64_t, void **);
CALL(gpuring_stream_new, int, uint64_t, uint64_t *);
CALL(gpuring_sync, int, uint64_t);
CALL(gpuring_sync_slice, int, uint64_t, uint64_t, int64_t, int64_t, gpuring_mark *);
CALL(gpuring_sync_with, int, uint64_t, uint64_t, int64_t, int64_t, gpuring_mark *);
CALL(gpuring_wait, int, gpuring_mark, int64_t);
CALL(gpuring_watch, int, uint64_t, gpuring_mark, uint64_t);
