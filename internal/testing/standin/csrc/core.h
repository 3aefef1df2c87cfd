// The stand-in driver's core, which cuda.c and hip.c each give a vendor's face.
// One lock guards everything; only host callbacks and waits run without it.
#ifndef STANDIN_CORE_H
#define STANDIN_CORE_H

#include <pthread.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))

#if HIP
#define NAME(cuda, hip) hip
#else
#define NAME(cuda, hip) cuda
#endif

// Our name, the number, and the vendors' names less their prefixes.
#define STATUSES(X) \
  X(INVALID_VALUE, 1, INVALID_VALUE, InvalidValue) \
  X(OUT_OF_MEMORY, 2, OUT_OF_MEMORY, OutOfMemory) \
  X(NOT_INITIALIZED, 3, NOT_INITIALIZED, NotInitialized) \
  X(DEINITIALIZED, 4, DEINITIALIZED, Deinitialized) \
  X(NO_DEVICE, 100, NO_DEVICE, NoDevice) \
  X(INVALID_DEVICE, 101, INVALID_DEVICE, InvalidDevice) \
  X(INVALID_CONTEXT, 201, INVALID_CONTEXT, InvalidContext) \
  X(ECC, 214, ECC_UNCORRECTABLE, ECCNotCorrectable) \
  X(INVALID_HANDLE, 400, INVALID_HANDLE, InvalidHandle) \
  X(ILLEGAL_STATE, 401, ILLEGAL_STATE, IllegalState) \
  X(NOT_FOUND, 500, NOT_FOUND, NotFound) \
  X(NOT_READY, 600, NOT_READY, NotReady) \
  X(ILLEGAL_ADDRESS, 700, ILLEGAL_ADDRESS, IllegalAddress) \
  X(LAUNCH_TIMEOUT, 702, LAUNCH_TIMEOUT, LaunchTimeOut) \
  X(CONTEXT_DESTROYED, 709, CONTEXT_IS_DESTROYED, ContextIsDestroyed) \
  X(ASSERT, 710, ASSERT, Assert) \
  X(LAUNCH_FAILED, 719, LAUNCH_FAILED, LaunchFailure) \
  X(NOT_PERMITTED, 800, NOT_PERMITTED, NotPermitted) \
  X(NOT_SUPPORTED, 801, NOT_SUPPORTED, NotSupported) \
  X(CAPTURE_UNSUPPORTED, 900, STREAM_CAPTURE_UNSUPPORTED, StreamCaptureUnsupported) \
  X(CAPTURE_INVALIDATED, 901, STREAM_CAPTURE_INVALIDATED, StreamCaptureInvalidated) \
  X(CAPTURE_IMPLICIT, 906, STREAM_CAPTURE_IMPLICIT, StreamCaptureImplicit) \
  X(CAPTURED_EVENT, 907, CAPTURED_EVENT, CapturedEvent) \
  X(CAPTURE_WRONG_THREAD, 908, STREAM_CAPTURE_WRONG_THREAD, StreamCaptureWrongThread) \
  X(UNKNOWN, 999, UNKNOWN, Unknown)

#define X(name, number, ...) name = number,
enum { OK, STATUSES(X) };
#undef X

enum { DEVICES = 2, CONTEXT_DEPTH = 16, KERNELS = 7, KERNEL_ARGS = 4 };
enum { MODE_GLOBAL, MODE_THREAD_LOCAL, MODE_RELAXED };
enum { SCHEDULE_YIELD = 2, SCHEDULE_BLOCKING = 4, SCHEDULE = 7 }; // bits of a context's flags
enum { EVENT_BLOCKING = 1, EVENT_NO_TIMING = 2 };
enum { CAPTURE_NONE, CAPTURE_ACTIVE, CAPTURE_BROKEN };

typedef uintptr_t handle;
typedef struct context context;
typedef struct stream stream;

// The first five are in the order that standin_live reports them.
typedef enum { STREAM, EVENT, BLOCK, GRAPH, MODULE, EXEC, FUNCTION, CONTEXT } kind;

// Objects are never freed nor handles reused, but by standin_reuse, so every stale use is seen.
typedef struct {
  kind kind;
  int live;
  handle handle;
  context *context;
} object;

typedef struct {
  int status; // of the fault, or 0
  int silent; // no submission has revealed it yet
  context *primary;
  int references; // to the primary context
  unsigned flags; // those that the primary context starts with
} device;

struct context {
  object object;
  device *device;
  stream *legacy, *whole, *loading;
  uint64_t id; // a primary context keeps its handle through a reset, but not this
  unsigned flags;
  int holding; // calls that wait for its work, and keep others out meanwhile
  int freeing; // those of them that free memory, or enlarge the pool of streams
  int enlarged; // how often that was done
};

typedef struct {
  object object;
  unsigned flags;
  int captured;
  int syncing;    // calls of hipEventSynchronize, which keep others off the event
  stream *stream; // done when that has retired count operations
  uint64_t count;
  int64_t time;
} event;

typedef enum { OP_RECORD, OP_WAIT, OP_WORD, OP_HOST, OP_CALLBACK, OP_COPY, OP_PAGEABLE, OP_FILL, OP_KERNEL } op_kind;

typedef struct op {
  struct op *next;
  op_kind kind;
  int kernel;
  void *ref; // the event, the stream to wait for, or the host function
  uint64_t args[KERNEL_ARGS];
} op;

typedef struct {
  op *head, *tail;
} queue;

struct stream {
  object object;
  stream *next; // among all streams
  stream *shadow; // has the records that fall behind it
  int blocking, has_thread;
  int hidden;        // the driver's own, so it is no leak
  uint64_t owner;    // the thread whose per-thread stream it is, or 0
  int copying, full; // calls that wait in a pageable copy, and for room
  pthread_cond_t wake;
  queue work;
  uint64_t queued, retired;
  int places, blocking_records; // that its work takes in the queue, and has among that
  int capture, capture_mode;
  pthread_t capturer;
  queue captured;
};

typedef struct block {
  object object;
  struct block *next; // among the live ones
  uint64_t addr;
  size_t bytes;
  int host;
} block;

typedef struct {
  object object;
  queue ops;
} graph;

typedef struct {
  object object;
  handle functions[KERNELS];
  int found[KERNELS];
} module;

typedef struct {
  object object;
  module *module;
  int kernel;
} function;

typedef struct {
  context *stack[CONTEXT_DEPTH]; // CUDA's
  int depth;
  int ordinal; // HIP's
  int mode;
  uint64_t serial; // from its first use of a per-thread stream
  int in_callback;
  const char *call;
} thread_state;

extern pthread_mutex_t lock;
extern pthread_cond_t changed; // some stream has moved, or some switch was thrown
extern __thread thread_state self;
extern device devices[DEVICES];
extern stream *streams;
extern block *blocks;
extern int initialized, drop_words, drop_callbacks, version, spun, lazy;

// What an exported call needs; each level includes those before it.
typedef enum { NEED_NOTHING, NEED_INIT, NEED_CONTEXT, NEED_HEALTH, NEED_SUBMIT } need;

typedef struct hook hook;

#define TRY(call) \
  do { \
    int status_ = (call); \
    if (status_) return status_; \
  } while (0)

// Holds the lock until the function returns.
#define LOCK() __attribute__((cleanup(unlock_at_return), unused)) int locked_ = pthread_mutex_lock(&lock)

#define ENTER(level) \
  static hook *hook_; \
  LOCK(); \
  TRY(enter(&hook_, __func__, level))

// Keeps the call inside the driver for as long as the condition holds.
#define BLOCK_WHILE(condition) \
  while (condition) pthread_cond_wait(&changed, &lock)

// Declares name as the live object of the current context that the handle names.
#define FIND(type, name, kind, h) \
  type *name; \
  TRY(find(h, kind, 1, (object **)&name))

#define FIND_STREAM(name, h) \
  stream *name; \
  TRY(find_stream(h, &name))

static inline int check_ordinal(int ordinal) { return ordinal < 0 || ordinal >= DEVICES ? INVALID_DEVICE : OK; }

static inline int check_flags(unsigned flags) {
  unsigned schedule = flags & SCHEDULE;
  return flags > 0xff || schedule & (schedule - 1) ? INVALID_VALUE : OK;
}

// core.c
void unlock_at_return(int *unused);
void *allocate(size_t bytes);
int enter(hook **cache, const char *call, need level);
int violation(int status, const char *what);
const char *status_name(int status);
void *new_object(kind kind, size_t bytes, context *owner);
object *lookup(handle h, kind kind);
int find(handle h, kind kind, int own, object **found);
int find_stream(handle h, stream **found);
context *current(void);
context *new_context(device *d);
context *primary(device *d);
void revive(context *c);
void destroy_objects(context *c, unsigned kinds);
void destroy_context(context *c);
int health(const device *d);
void fault(device *d, int status, int silent);
int unsafe_call(int strict);
block *block_at(uint64_t addr, uint64_t bytes);
int pageable(uint64_t addr);
void unmap(block *b);

// stream.c
extern const char *const kernel_names[KERNELS];
extern const int kernel_args[KERNELS];
stream *new_stream(context *c, int blocking);
void append(queue *q, op o);
void clear(queue *q);
int submit(stream *s, op o);
int wait_for(stream *s, uint64_t count, int sleep);
int wait_for_context(context *c);
int follow(stream *s, stream *other);
int follow_default(stream *s);
void hold(context *c, int *reason, int calls);
int touches(const op *o, const block *b);

// api.c
int record(event *e, stream *s);
int copy(uint64_t dst, uint64_t src, size_t bytes, handle h);

#endif
