/* gpuring: wait for GPU streams at the speed of spinning and the CPU of sleeping.
 *
 * Any thread may call anything here, but no signal handler and no vendor host
 * callback. A call that returns int gives GPURING_OK or a code, and
 * gpuring_last_error() then has the details. Besides the codes it names, each
 * can fail with
 *   GPURING_ERR_BAD_HANDLE  a handle is 0, closed, or of another kind
 *   GPURING_ERR_INVALID     a required pointer is NULL, or a value is out of range
 *   GPURING_ERR_FORKED      the process is a fork of one that had made such a call
 *   GPURING_ERR_IO          the first call found no descriptor or thread; try again
 *
 * Within one GPURING_ABI_MAJOR, functions, codes and flags are only added, and
 * structs that begin with `size` only grow at their ends.
 */
#ifndef GPURING_H
#define GPURING_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define GPURING_ABI_MAJOR 1
#define GPURING_ABI_MINOR 2

/* The codes have the same numbers in Go and Python. */
enum {
  GPURING_OK = 0,
  GPURING_ERR_INTERNAL = 1,        /* a failure that has no better code */
  GPURING_ERR_INVALID = 2,         /* a bad argument */
  GPURING_ERR_PLAN = 3,            /* plan text that does not parse */
  GPURING_ERR_CLOSED = 4,          /* the reactor, device or stream is closed */
  GPURING_ERR_CANCELLED = 5,       /* the wait was cancelled; the work may still run */
  GPURING_ERR_TIMEOUT = 6,         /* the wait's deadline passed; the work may still run */
  GPURING_ERR_LIMIT = 7,           /* a stated limit is reached; nothing was accepted */
  GPURING_ERR_UNSUPPORTED = 8,     /* this build, kernel or device cannot do it */
  GPURING_ERR_NO_LOOP = 9,         /* the call needs a loop, and the naive backend has none */
  GPURING_ERR_BACKEND = 10,        /* the backend that was asked for cannot start */
  GPURING_ERR_FALLBACK = 11,       /* warning: something else runs than was asked for */
  GPURING_ERR_NO_DRIVER = 12,      /* the vendor's library cannot be loaded */
  GPURING_ERR_NO_DEVICE = 13,      /* the driver has no such device */
  GPURING_ERR_DRIVER = 14,         /* a driver call failed */
  GPURING_ERR_DEVICE_LOST = 15,    /* the device is poisoned, for good */
  GPURING_ERR_STALLED = 16,        /* a stream has made no progress for the stall time */
  GPURING_ERR_STUCK = 17,          /* a driver call does not return */
  GPURING_ERR_CAPTURING = 18,      /* the stream is capturing a graph */
  GPURING_ERR_FOREIGN_STREAM = 19, /* the stream belongs to a context or thread that cannot be served */
  GPURING_ERR_SELF_WAIT = 20,      /* a blocking call was made on the loop that would have to end it */
  GPURING_ERR_PANIC = 21,          /* a callback or task panicked or called runtime.Goexit */
  GPURING_ERR_DO_NOT_REUSE = 22,   /* the GPU may still touch the memory */
  GPURING_ERR_DEADLOCKED = 23,     /* tasks await each other in a cycle */
  GPURING_ERR_IO = 24,             /* a system call failed */
  GPURING_ERR_BAD_HANDLE = 25,     /* a null or stale handle in the C API */
  GPURING_ERR_FORKED = 26,         /* a call in a forked child */
  GPURING_ERR_ABANDONED = 27,      /* the readback was abandoned */
  GPURING_ERR_REFUSED = 28,        /* a submission was refused before anything was queued */
  GPURING_ERR_NOT_SUBMITTED = 29,  /* the driver refused a submission's first command */
  GPURING_ERR_INDETERMINATE = 30,  /* part of a submission may be running */
  GPURING_ERR_SUBMITTED = 31,      /* a submission failed after all of it was queued */
  GPURING_ERR_NO_ENTRY = 32,       /* the registry has no such entry */
  GPURING_ERR_NO_CAPABILITY = 33,  /* the entry lacks a capability */
  GPURING_ERR_DRIVER_CHANGED = 34  /* the entry now has another kind of driver */
};

/* Handles are checked, and never reused. 0 is no handle. */
typedef uint64_t gpuring_device;
typedef uint64_t gpuring_stream;
typedef uint64_t gpuring_point;
typedef uint64_t gpuring_queue;

/* The work queued on a stream up to some moment. Copy it freely: it has no
 * release call, and lasts as long as its stream's handle. */
typedef struct gpuring_mark {
  gpuring_stream stream;
  uint64_t sequence; /* opaque */
} gpuring_mark;

/* A timeout that never passes. So is any other negative one. */
#define GPURING_FOREVER INT64_C(-1)

/* Initialises a struct that begins with `size`:
 *   gpuring_options options = GPURING_INIT(gpuring_options); */
#ifdef __cplusplus
#define GPURING_INIT(type) ([] { type value = type(); value.size = sizeof value; return value; }())
#else
#define GPURING_INIT(type) {.size = sizeof(type)}
#endif

/* ---- The library. These three also work in a forked child. ---- */

/* The loaded library's GPURING_ABI_MAJOR << 16 | GPURING_ABI_MINOR. */
uint32_t gpuring_abi_version(void);

/* A code's stable name, such as "device_lost", or "unknown". */
const char *gpuring_code_name(int code);

/* The message of this thread's last failed call, or "". It is UTF-8, and valid
 * until the thread's next failed call. */
const char *gpuring_last_error(void);

/* ---- Devices ---- */

enum {
  GPURING_STRICT = 1, /* fail instead of falling back to another backend */
  GPURING_QUIET = 2   /* write no warnings to standard error */
};

/* 0 or NULL is the default of every field, and the best general setting. */
typedef struct gpuring_options {
  uint32_t size;
  uint32_t flags;
  const char *driver;     /* "cuda", "hip", "sim", or "auto": the first real one */
  const char *backend;    /* "io-uring", "epoll" or "naive" */
  const char *plan;       /* plan text; the default is "auto" */
  int32_t ordinal;        /* the vendor's device number */
  int32_t seats;          /* callers that may wait on their own threads at once; negative: none */
  int32_t engine_streams; /* streams that the process uses on this device, if known */
  int32_t max_marks;      /* unfinished marks per stream */
  int64_t stall_after_ns; /* no progress for so long is bad health; the default is 10 s */
  int64_t stall_limit_ns; /* no progress for so long poisons the device; the default is never */
} gpuring_options;

/* Opens a device, with a loop thread of its own. options may be NULL. Fails with
 * NO_DRIVER, NO_DEVICE, PLAN or BACKEND, and with UNSUPPORTED for an option that
 * this library is too old to know. */
int gpuring_open(const gpuring_options *options, gpuring_device *device);

/* Gives the ordinal of the calling thread's current device, or 0 if it has none. It
 * makes no context. driver is as in gpuring_options. Since 1.1. */
int gpuring_current_device(const char *driver, int32_t *ordinal);

/* Ends the device's waits with CLOSED, and its handle with those of its streams
 * and points. It does not wait for the GPU. TIMEOUT means that a driver call has
 * not returned in 10 s: the handles are gone, and the release goes on. */
int gpuring_close(gpuring_device device);

/* Gives the device up, for a failure that only the caller knows of, such as a
 * dead peer. Every wait ends with DEVICE_LOST and the cause, which may be NULL. */
int gpuring_poison(gpuring_device device, const char *cause);

/* GPURING_OK, or else DEVICE_LOST, CLOSED, STUCK or STALLED. The last two clear
 * by themselves. It never blocks. Asked repeatedly, it shows any fault within a
 * second, also one that no wait has met. */
int gpuring_health(gpuring_device device);

/* Each text ends in NUL, and is cut to fit. */
typedef struct gpuring_info {
  uint32_t size;
  int32_t ordinal;
  int32_t hardware_queues;
  int32_t max_marks;
  char driver[16];
  char driver_version[32];
  char backend[16]; /* the one that runs */
  char name[128];
  char id[64];        /* the same for one physical device in every process */
  char fallback[512]; /* why another backend runs than was asked for, or "" */
} gpuring_info;

/* The caller sets info->size, and gets back in it how many bytes were filled. */
int gpuring_get_info(gpuring_device device, gpuring_info *info);

#define GPURING_BUCKETS 26

/* counts[i] is of the durations above 2^(i-1) us, up to 2^i us. The first bucket
 * has no lower bound, and the last no upper one. */
typedef struct gpuring_histogram {
  uint64_t counts[GPURING_BUCKETS];
  uint64_t sum_ns;
} gpuring_histogram;

typedef struct gpuring_stats {
  uint32_t size;
  uint32_t lost; /* 1 once the device is poisoned */
  uint64_t streams;
  uint64_t pending_marks;
  uint64_t pending_waits;
  uint64_t oldest_wait_ns;
  /* The rest only grow. */
  uint64_t served_by_callers; /* waits that ended done, on their own threads */
  uint64_t served_by_loop;    /* the same, on the loop */
  uint64_t cancelled;         /* or timed out */
  uint64_t failed;
  uint64_t stalls;
  uint64_t wakeups;          /* of the loop and the callers */
  uint64_t caller_asleep_ns;
  uint64_t loop_asleep_ns;
  uint64_t loop_spinning_ns;
  gpuring_histogram wait_time;
  gpuring_histogram loop_lag;
} gpuring_stats;

/* Fills stats as gpuring_get_info fills info. It makes no driver call. */
int gpuring_get_stats(gpuring_device device, gpuring_stats *stats);

/* Gives the point of that name: a place in the program whose waits take a
 * similar time. plan may be NULL for the device's. The same name and plan give
 * the same handle. Fails with PLAN, and with LIMIT past 4,096 points on a device
 * or 256 bytes of name. */
int gpuring_get_point(gpuring_device device, const char *name, const char *plan, gpuring_point *point);

#define GPURING_LATENESS_BUCKETS 20

/* What waiting has cost at the points of one name. The counts only grow, and leave
 * out the plan "block". A wait's lateness is an upper bound on how long after the
 * end of its work that was seen. */
typedef struct gpuring_point_stats {
  uint32_t size;
  char name[260]; /* "" for marks with no point */
  uint64_t waits;
  uint64_t cpu_ns;
  /* The waits that may have been late, by cause. */
  uint64_t surprises;    /* the work ended when that was not expected */
  uint64_t late_wakeups; /* a sleep lasted longer than was asked */
  uint64_t busy_loops;   /* the thread that looked was serving other waits */
  uint64_t bells;        /* a host callback was slow to wake the waiter */
  uint64_t lateness_sum_ns;
  /* counts[i] is of those above bounds[i-1], up to bounds[i]. The last is UINT64_MAX. */
  uint64_t lateness_counts[GPURING_LATENESS_BUCKETS];
  uint64_t lateness_bounds_ns[GPURING_LATENESS_BUCKETS];
} gpuring_point_stats;

/* Fills up to room elements, in order of name, and sets *count to how many there
 * are, which may be more. The first is always that of "". The caller sets
 * stats[0].size, unless room is 0. It makes no driver call. Since 1.1. */
int gpuring_get_point_stats(gpuring_device device, gpuring_point_stats *stats, size_t room, size_t *count);

/* ---- Streams ---- */

/* Serves a cudaStream_t, CUstream or hipStream_t of any context on the device. It
 * must be alive while it is marked, and while a mark of it is waited for or watched.
 *
 * NULL, the legacy stream and the per-thread stream are those of the context that
 * is current on this thread, or of the primary one if that is not on the device.
 * Marking fails with FOREIGN_STREAM where the value would mean another stream: adopt
 * it once for each context, and the per-thread stream once for each thread.
 *
 * Fails with FOREIGN_STREAM for a stream of another device or vendor library, and
 * with LIMIT past 4,096 streams on a device. */
int gpuring_adopt(gpuring_device device, void *native, gpuring_stream *stream);

/* Serves a cudaEvent_t, CUevent or hipEvent_t, in place of cudaEventSynchronize.
 * The result is marked and closed as a stream is, and its marks end when the event
 * is done: at once if it was never recorded, and with either record if it is
 * recorded again meanwhile. The event must be alive as a stream must, and
 * while a mark of it is polled. Since 1.1. */
int gpuring_adopt_event(gpuring_device device, void *event, gpuring_stream *stream);

/* Serves every stream of the context that gpuring_adopt would find for NULL, in
 * place of cudaDeviceSynchronize. The result is marked and closed as a stream is.
 * Fails with UNSUPPORTED on HIP, and with drivers older than CUDA 12.5. Since 1.1. */
int gpuring_adopt_all(gpuring_device device, gpuring_stream *stream);

/* Makes a stream that does not synchronise with the default one. Fails with
 * LIMIT as gpuring_adopt does, or with DRIVER. */
int gpuring_stream_new(gpuring_device device, gpuring_stream *stream);

/* Gives the vendor's handle, to queue work on. */
int gpuring_stream_native(gpuring_stream stream, void **native);

/* Ends with CANCELLED each gpuring_sync and gpuring_wait that is now blocked on
 * the stream. Their work goes on, and later calls are not affected. */
int gpuring_stream_cancel(gpuring_stream stream);

/* A wait that times out or is cancelled stays until a driver call on its adopted stream
 * has returned, which is long only beside a launch on that stream's full queue. With
 * kept, it does not stay, and the caller keeps the stream alive until this call sets
 * *in_use to 0. in_use may be NULL. Since 1.2. */
int gpuring_stream_keep(gpuring_stream stream, int kept, int *in_use);

/* Ends the stream's waits with CLOSED, and its handle. It destroys the stream
 * unless that was adopted. Queued work still runs. It waits for a driver call that
 * is under way on the stream, and makes none on an adopted one. */
int gpuring_stream_close(gpuring_stream stream);

/* ---- Waiting ----
 *
 * A wait's result is GPURING_OK once the work is done. After DEVICE_LOST, CLOSED,
 * CANCELLED or TIMEOUT the work may still run, so keep the memory that it uses. */

/* Says how long the work of the stream's next mark or sync should take, up to 24
 * hours. 0 says nothing. A wrong length costs little. Since 1.1. */
int gpuring_expect(gpuring_stream stream, int64_t length_ns);

/* Waits for the work queued so far, in place of cudaStreamSynchronize. It returns
 * at once for an idle stream, and orders no streams. */
int gpuring_sync(gpuring_stream stream);

/* gpuring_sync with a point, rows and a timeout. mark may be NULL; otherwise it
 * gets the mark, so that a wait that timed out can be taken up again, or polled, while
 * the stream lives. Once eight such marks of a stream are unfinished, the last may
 * come to cover later work: so any number of timeouts use nothing up. */
int gpuring_sync_with(gpuring_stream stream, gpuring_point point, int64_t rows, int64_t timeout_ns, gpuring_mark *mark);

/* gpuring_sync_with for a caller that has no deadline, but returns now and then,
 * as an interpreter does to handle signals. It is faster, and a launch on the
 * stream's full queue may hold it up past the slice. Since 1.1. */
int gpuring_sync_slice(gpuring_stream stream, gpuring_point point, int64_t rows, int64_t slice_ns, gpuring_mark *mark);

/* Marks the work queued so far, and nothing later, as cudaEventRecord does. point may
 * be 0 for the stream's own. rows is the batch's size, on which lengths are learnt, or 0.
 * Fails with LIMIT while max_marks are unfinished, with DEVICE_LOST or DRIVER,
 * and with CAPTURING, leaving the capture whole, while the stream captures. */
int gpuring_record(gpuring_stream stream, gpuring_point point, int64_t rows, gpuring_mark *mark);

/* The first half of gpuring_sync_with, for an event loop. Another thread's free or
 * pageable copy can hold up a record for as long as a kernel runs; this then returns
 * within 10 ms. The mark may then cover later work too, and the record's failure is
 * its result. The per-thread stream is marked on the calling thread all the same.
 * Keep an adopted stream alive until a wait for the mark has returned. Since 1.1. */
int gpuring_record_async(gpuring_stream stream, gpuring_point point, int64_t rows, gpuring_mark *mark);

/* Blocks until the mark ends, and returns its result. A mark may be awaited many
 * times, or never. The plan "block" heeds no timeout and no cancel. */
int gpuring_wait(gpuring_mark mark, int64_t timeout_ns);

/* Sets *ended to 1 and returns the mark's result, or sets it to 0 and returns
 * GPURING_OK. It blocks no longer than a wait with a timeout of 0. */
int gpuring_poll(gpuring_mark mark, int *ended);

/* ---- Queues, for a host with its own event loop ---- */

#define GPURING_DEFAULT_CAPACITY 65536
#define GPURING_MAX_CAPACITY 4194304

typedef struct gpuring_completion {
  uint64_t token;
  int32_t code; /* the wait's result; gpuring_poll on the mark gives the message */
  uint32_t reserved;
} gpuring_completion;

/* Makes a queue, which serves marks of any device. capacity is the most tokens
 * that are watched and not yet drained, or 0 for the default. *fd is readable
 * exactly while there is something to drain. Poll it, level- or edge-triggered,
 * but do not read, write or close it. Fails with IO if there is no descriptor. */
int gpuring_queue_new(uint32_t capacity, gpuring_queue *queue, int *fd);

/* Has the queue give exactly one completion with this token, when the mark ends.
 * Fails, and then gives none, with LIMIT at the capacity, with INVALID if the
 * token is in use and not yet drained, and with NO_LOOP on the naive backend. */
int gpuring_watch(gpuring_queue queue, gpuring_mark mark, uint64_t token);

/* Makes the token complete now, with CANCELLED, unless it has its result
 * already. Fails with INVALID for a token that is unknown, or has been drained. */
int gpuring_cancel(gpuring_queue queue, uint64_t token);

/* Never blocks. Moves up to room completions, oldest first, and sets *count. If
 * it leaves some, the descriptor fires again. */
int gpuring_drain(gpuring_queue queue, gpuring_completion *completions, size_t room, size_t *count);

/* Drops what is watched or not yet drained, and closes the descriptor: take that
 * out of the host's loop first. */
int gpuring_queue_close(gpuring_queue queue);

/* ---- The driver "sim", for tests. On any other these fail with INVALID. ---- */

/* Queues work that lasts so long, and uses no CPU. */
int gpuring_sim_work(gpuring_stream stream, int64_t duration_ns);

/* Acts as a kernel's illegal address does. */
int gpuring_sim_fault(gpuring_device device);

#ifdef __cplusplus
}
#endif

#endif
