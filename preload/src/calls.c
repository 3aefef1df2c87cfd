// What each hook notes. It calls the driver's function at once.
#include "hooks.h"

#include <stdarg.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <unwind.h>

#include "faults.h"
#include "kernels.h"
#include "queries.h"
#include "sleep.h"

static THREAD_LOCAL struct {
  uint64_t serial;
  uint64_t capture; // captures_ended plus 1, as it was when the thread began one
  bool knows_gpu;
  word context; // whose GPU that is
  struct _pthread_cleanup_buffer *cleanup; // of the call that it is in
  word readable;                           // a page above a caller's frame
} own;

static HOT_DATA uint64_t captures_ended;
static HOT_DATA word last_stream; // that got a launch

static SELDOM void first_call_of_thread(void) {
  record_thread();
  own.knows_gpu = false;
}

// Only calls that need a context ask for this, since a context may be current before it is usable.
static SELDOM void find_gpu(struct driver *d) {
  KEEP_ERRNO;
  uint8_t uuid[16];
  int device;
  own.knows_gpu = true;
  if (!shared || !d->cuCtxGetCurrent || !d->cuCtxGetDevice || !d->cuDeviceGetUuid_v2) return;
  if (d->cuCtxGetCurrent(&own.context) != OK || !own.context || d->cuCtxGetDevice(&device) != OK || (unsigned)device >= SHARED_GPUS) return;
  if (!LOAD(d->gpus[device]) && d->cuDeviceGetUuid_v2(uuid, device) == OK) STORE(d->gpus[device], record_name(NAME_GPU, uuid, sizeof uuid));
  record_gpu(device, LOAD(d->gpus[device]));
}

static SELDOM void after_failed_question(struct hook *h, int status) {
  if (h->kind != STATUS || waiter.in != NO_CALL || !faults_is_fatal(status)) return;
  if (!thread) first_call_of_thread();
  hooks_name(h);
  faults_note(LOAD(h->call) & CALL_NAME, status);
}

typedef word launch(word, word, word, word, word, word, word, word, word, word, word);
typedef word configured_launch(word, word, word, word);

// One call of a hook.
struct call {
  const struct hook *hook;
  enum kind kind;
  struct driver *driver;
  word *a;
  word launched;     // a kernel or graph,
  int name;          // and its name, or UNSEEN
  uint64_t launches; // that came before a synchronisation
};

static INLINE void use_context(struct call *c, enum waiting_in in) {
  if (!own.knows_gpu) find_gpu(c->driver);
  waiter.in = in;
  if (in == IN_QUEUING) return;
  c->launches = LOAD(process->totals.launches);
  if (in != IN_CALL) sleep_time_call();
}

static INLINE bool is_captured(void) { return RARELY(own.capture) && own.capture == LOAD(captures_ended) + 1; }

static INLINE void before_launch(struct call *c, word what, unsigned x, unsigned y, unsigned z) {
  struct waiter *w = &waiter;
  use_context(c, IN_QUEUING);
  c->name = kernels_find(c->launched = what);
  if (kernels_unasked(c->name)) c->name = kernels_name(c->driver, what);
  STORE(thread->kernel, c->name > 0 ? (uint32_t)c->name : 0);
  if (is_captured()) return;
  if (RARELY(w->synced || !w->launches)) {
    w->work = w->launches = w->synced = 0;
    w->first_launch = now();
  }
  w->launches += !launches_block;
  w->work = mix(mix(w->work, what), x ^ (uint64_t)y << 32 ^ (uint64_t)z << 48);
}

static INLINE void before(struct call *c) {
  const word *a = c->a;
  const struct {
    unsigned grid[3], block[3], shared_bytes;
    word stream;
  } *config = (const void *)a[0];
  if (c->kind == LAUNCH) {
    before_launch(c, a[0], (unsigned)a[1], (unsigned)a[2], (unsigned)a[3]);
  } else if (c->kind == LAUNCH_CONFIG) {
    if (RARELY(!config)) return;
    STORE(thread->on, waiter.on = config->stream);
    before_launch(c, a[1], config->grid[0], config->grid[1], config->grid[2]);
  } else if (c->kind == LAUNCH_GRAPH) {
    before_launch(c, a[0], 0, 0, 0);
  } else if (c->hook->in != NO_CALL) {
    use_context(c, c->hook->in);
  }
}

static INLINE word stream_of(const struct call *c) { return c->hook->argument == NONE && c->kind != LAUNCH_CONFIG ? ANY : waiter.on; }

static INLINE void note_work(const struct call *c) {
  if (!RARELY(LOAD(queries_pending))) return;
  if (c->kind != RECORD) queries_note_work(stream_of(c));
  if (c->kind == RECORD) queries_note_record(waiter.on);
  if (c->kind == LAUNCH_GRAPH && (!c->name || LOAD(kernels_graphs_record))) queries_note_record(ANY);
}

static INLINE void after_launch(struct call *c) {
  if (c->name == UNSEEN) c->name = c->kind == LAUNCH_GRAPH ? 0 : kernels_name(c->driver, c->launched);
  if (is_captured()) return;
  STORE(process->recent[ADD(process->totals.launches, 1) % SHARED_RECENT], (uint32_t)c->name);
  if (RARELY(LOAD(last_stream) != waiter.on)) STORE(last_stream, waiter.on);
  if (RARELY(waiter.looked) && !launches_block) ADD(process->totals.holds, 1);
  note_work(c);
}

// Work has ended well. It is taken to include the last launch, unless it is known to be another stream's.
static INLINE void after_finish(const struct call *c) {
  enum { LEGACY = 1 };
  word last = LOAD(last_stream), on = c->kind == SYNC || c->kind == QUERY_EVENT ? ANY : stream_of(c);
  if (on == ANY || on == last || (on | last) == LEGACY) STORE(process->settled, c->launches);
  if (c->kind == QUERY_EVENT || c->kind == QUERY_STREAM) { // what it found done may be from before a fault
    if (LOAD(process->fault.broken) && c->launches > LOAD(process->fault.launches)) faults_clear(LOAD(thread->gpu), now());
    return;
  }
  if (LOAD(thread->poll_on) == waiter.on || (c->kind == SYNC && c->hook->argument == NONE)) STORE(thread->poll_since_ns, 0);
  record_finished(waiter.since);
  faults_clear(LOAD(thread->gpu), waiter.since);
}

// A copy synchronises if it is to pageable memory, or to any host memory with no stream given.
static INLINE bool copy_synchronised(const struct call *c) {
  enum { MEMORY_TYPE = 2, PAGEABLE = 0, PINNED = 1, UNKNOWN = 99 };
  bool has_stream = c->hook->argument != NONE;
  if (c->kind == COPY || c->kind == COPY_SHAPE) return c->kind == COPY_SHAPE && waiter.looked;
  if (c->kind == COPY_BACK && (waiter.looked || !has_stream)) return true;
  KEEP_ERRNO;
  unsigned type = UNKNOWN;
  if (c->a[0] && c->driver->cuPointerGetAttributes) c->driver->cuPointerGetAttributes(1, &(int){MEMORY_TYPE}, &(unsigned *){&type}, c->a[0]);
  return type == PAGEABLE || (type == PINNED && !has_stream);
}

// cuGetProcAddress gives the address of the function that the driver exports for the version asked.
static SELDOM void give_hook(int driver, void **address) {
  void *hook = hooks_find(driver, *address);
  if (hook) *address = hook;
}

// A context has gone, with its work, its captures and any fault.
static void after_context_ends(uint32_t gpu) {
  ADD(captures_ended, 1);
  STORE(process->settled, LOAD(process->totals.launches));
  STORE(process->finished, (uint64_t)now());
  faults_clear(gpu, now());
}

static SELDOM void after_rare_success(enum kind kind, const struct driver *d, word a0, word a1) {
  KEEP_ERRNO;
  unsigned flags;
  int active = 0;
  switch (kind) {
  case RELEASE:
  case RESET:
    if (kind == RELEASE && d->cuDevicePrimaryCtxGetState) d->cuDevicePrimaryCtxGetState((int)a0, &flags, &active);
    if (!active) after_context_ends((uint32_t)a0 + 1);
    own.knows_gpu = false;
    break;
  case DESTROY:
    after_context_ends(LOAD(thread->gpu));
    // fall through
  case SWITCH:
  case FLAGS:
    own.knows_gpu = false;
    break;
  case BEGIN_CAPTURE:
    own.capture = LOAD(captures_ended) + 1;
    break;
  case GET_FUNCTION:
  case GET_KERNEL:
    kernels_note(*(word *)a0, kind == GET_KERNEL ? UNASKED_KERNEL : UNASKED_FUNCTION);
    break;
  case KERNEL_TO_FUNCTION:
    kernels_note(*(word *)a0, kernels_find(a1) == UNSEEN ? UNASKED_FUNCTION : kernels_name(d, a1));
    break;
  case INSTANTIATE:
  case UPDATE:
    kernels_note_graph(d, kind == UPDATE ? a0 : *(word *)a0, a1);
    break;
  default:
    break;
  }
}

// Reports whether the call was one that synchronises.
static INLINE bool after(struct call *c, int status) {
  enum kind kind = c->kind;
  if (kind == END_CAPTURE) ADD(captures_ended, 1);
  if (kind == INIT) faults_note_init(waiter.call, status);
  if (RARELY(status != OK)) {
    if (status != NOT_READY && faults_is_fatal(status)) {
      if (!own.knows_gpu && kind != INIT) find_gpu(c->driver);
      faults_note(waiter.call, status);
    }
    return kind == SYNC || kind == SYNC_STREAM;
  }
  if (among(kind, LAUNCH, LAUNCH_GRAPH)) {
    after_launch(c);
  } else if (among(kind, QUEUE, QUERY_STREAM)) {
    if (kind <= COPY_SHAPE) note_work(c);
    if (kind <= FILL || (kind <= COPY_SHAPE && !copy_synchronised(c))) return false;
    after_finish(c);
    return kind <= SYNC;
  } else if (kind == SET_CURRENT) {
    own.knows_gpu &= c->a[0] == own.context;
  } else if (kind == KERNEL_TO_FUNCTION) { // cuBLAS asks before each launch
    int name = kernels_find(c->a[1]);
    if (name <= UNASKED_KERNEL || name != kernels_find(*(word *)c->a[0])) after_rare_success(kind, c->driver, c->a[0], c->a[1]);
  } else if (kind != PLAIN && kind != COMPILE) {
    after_rare_success(kind, c->driver, c->a[0], c->a[1]);
  }
  return false;
}

static INLINE void leave(void) {
  waiter.in = NO_CALL;
  STORE(thread->call, 0);
  own.cleanup = NULL;
}

// A jump or an exception has left the call, or the thread was cancelled.
static void abandon(void *unused) {
  (void)unused;
  if (!thread) first_call_of_thread();
  waiter.ruled = false; // the wait did not end, so it teaches nothing
  if (waiter.since) sleep_end(false);
  leave();
}

static INLINE word call_driver(const struct call *c, double f0, double f1, double f2, double f3) {
  const struct hook *h = c->hook;
  word *a = c->a;
  if (c->kind == LAUNCH) return ((launch *)(void *)h->real)(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]);
  if (c->kind == LAUNCH_CONFIG) return ((configured_launch *)(void *)h->real)(a[0], a[1], a[2], a[3]);
  if (RARELY(c->kind == FLAGS)) return hooks_flags(h)(c->driver, h->real, a, h->argument);
  return h->real(WORDS(a), f0, f1, f2, f3);
}

// A launch's kind is a constant where this is inlined, which leaves it a short, straight path. That
// holds only while nothing that is not inlined gets the address of c.
static INLINE word call_hooked(struct hook *h, enum kind kind, word *a, double f0, double f1, double f2, double f3) {
  struct call c = {.hook = h, .kind = kind, .driver = &drivers[h->driver], .a = a};
  struct _pthread_cleanup_buffer cleanup;
  word on = kind == LAUNCH ? a[8] : kind == LAUNCH_CONFIG || kind == FLAGS || h->argument == NONE ? 0 : a[h->argument];
  bool is_query = kind == QUERY_EVENT || kind == QUERY_STREAM;

  // A call from within a call is a profiler's or a forwarding library's, and part of the outer one.
  if (RARELY(waiter.in != NO_CALL)) return call_driver(&c, f0, f1, f2, f3);
  if (!thread) first_call_of_thread();
  if (!LOAD(h->call)) hooks_name(h);
  uint32_t call = LOAD(h->call);
  if (is_query) queries_before(call & CALL_NAME, on);
  else if (RARELY(waiter.since)) sleep_end(false);
  _pthread_cleanup_push(own.cleanup = &cleanup, abandon, NULL);
  struct shared_thread *t = thread;
  waiter.in = IN_CALL;
  waiter.call = call & CALL_NAME;
  STORE(t->on, waiter.on = on);
  STORE(t->since_ns, 0);
  STORE(t->kernel, 0);
  STORE(t->call, call + (own.serial += CALL_SERIAL));
  before(&c);

  word result = call_driver(&c, f0, f1, f2, f3);

  if (!thread) first_call_of_thread(); // it has forked meanwhile
  bool synchronised = after(&c, (int)result);
  if (RARELY(waiter.since) && !is_query) sleep_end(synchronised);
  leave();
  _pthread_cleanup_pop(&cleanup, 0);
  if (is_query) queries_after(waiter.call, on, kind == QUERY_EVENT, (int)result);
  return result;
}

// The unwinder calls this as an exception passes a hook. The compiler's own would need libgcc_s in every process.
HIDDEN __attribute__((used)) _Unwind_Reason_Code calls_unwound(int version, _Unwind_Action actions) {
  (void)version;
  if (actions == _UA_CLEANUP_PHASE && own.cleanup) _pthread_cleanup_pop(own.cleanup, 1);
  return _URC_CONTINUE_UNWIND;
}

// Counts how many words of a caller's frame can be read. On a small stack of the program's own making, the
// next page may not be there. The kernel tells, by how it refuses a bad call that reads it.
static size_t count_readable(const word *from, size_t words) {
  word page = (word)(from + words - 1) & -(word)4096;
  if (!RARELY(page >= (word)from && page != own.readable)) return words;
  KEEP_ERRNO;
  if (syscall(SYS_rt_sigprocmask, -1, page, NULL, 8) < 0 && errno == EFAULT) return (page - (word)from) / sizeof(word);
  own.readable = page;
  return words;
}

// Copies what may be arguments. A sanitizer's memcpy would object.
static inline __attribute__((no_sanitize("address", "thread"))) void copy_stacked(word *to, const volatile word *from, size_t words) {
#pragma GCC unroll 10
  for (size_t i = 0; i < words; i++) to[i] = from[i];
}

#ifdef __x86_64__
#define REGISTERS 6
#define IN_REGISTERS(each) each a0, each a1, each a2, each a3, each a4, each a5
#define ON_STACK(arguments) arguments->overflow_arg_area
#else
#define REGISTERS 8
#define IN_REGISTERS(each) each a0, each a1, each a2, each a3, each a4, each a5, each a6, each a7
#define ON_STACK(arguments) arguments.__stack
#endif

#ifdef __GCC_HAVE_DWARF2_CFI_ASM
#define NOTICE_EXCEPTIONS __asm__(".cfi_personality 0x1b, calls_unwound")
#else
#define NOTICE_EXCEPTIONS
#endif

#define ENTRY HIDDEN HOT __attribute__((used)) word
#define THEN_NUMBER double f0, double f1, double f2, double f3, double number

static INLINE struct hook *hook_of(double number) { return &hooks[(union { double bits; uint64_t number; }){number}.number]; }

ENTRY calls_enter(IN_REGISTERS(word), THEN_NUMBER, ...) {
  enum { STACKED = 16 - REGISTERS };
  NOTICE_EXCEPTIONS;
  va_list rest;
  va_start(rest, number);
  const word *stacked = ON_STACK(rest);
  va_end(rest);
  word a[16] = {IN_REGISTERS()};
  size_t readable = count_readable(stacked, STACKED);
  if (RARELY(readable < STACKED)) copy_stacked(a + REGISTERS, stacked, readable);
  else copy_stacked(a + REGISTERS, stacked, STACKED);
  struct hook *h = hook_of(number);
  if (among(h->kind, LAUNCH, LAUNCH_CONFIG)) __builtin_unreachable();
  return call_hooked(h, h->kind, a, f0, f1, f2, f3);
}

ENTRY calls_launch(word a0, word a1, word a2, word a3, word a4, word a5, word a6, word a7, word a8, word a9, word a10, THEN_NUMBER) {
  NOTICE_EXCEPTIONS;
  return call_hooked(hook_of(number), LAUNCH, (word[]){a0, a1, a2, a3, a4, a5, a6, a7, a8, a9, a10}, f0, f1, f2, f3);
}

ENTRY calls_launch_configured(word a0, word a1, word a2, word a3, THEN_NUMBER) {
  NOTICE_EXCEPTIONS;
  return call_hooked(hook_of(number), LAUNCH_CONFIG, (word[]){a0, a1, a2, a3}, f0, f1, f2, f3);
}

// These are no use of the GPU, and frameworks make some of them more often than they launch.
ENTRY calls_question(word a0, word a1, word a2, word a3, word a4, word a5, THEN_NUMBER, ...) {
  (void)f0, (void)f1, (void)f2, (void)f3;
  struct hook *h = hook_of(number);
  word a6 = 0;
  if (h->argument != NONE) { // otherwise the caller's stack may end before it
    va_list rest;
    va_start(rest, number);
    a6 = va_arg(rest, word);
    va_end(rest);
  }
  word status = ((word(*)(word, word, word, word, word, word, word))(void *)h->real)(a0, a1, a2, a3, a4, a5, a6);
  if (RARELY((int)status != OK)) after_failed_question(h, (int)status);
  else if (h->kind == GET_STATE && a1) flags_show_primary(&drivers[h->driver], a0, (unsigned *)a1);
  else if (h->kind == GET_ADDRESS && a1) give_hook(h->driver, (void **)a1);
  return status;
}
