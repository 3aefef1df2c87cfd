#include "calls.h"

#include <stdarg.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <unwind.h>

#include "faults.h"
#include "kernels.h"
#include "queries.h"
#include "sleep.h"
#include "table.h"

static struct driver drivers[DRIVERS];

static struct hook {
  function *real;
  const char *symbol;
  const struct row *row;
  uint32_t call; // as in struct shared_thread, with no serial; 0 until the first call
  uint8_t driver, kind;
  int8_t argument;
} hooks[DRIVERS * HOOKS_OF_DRIVER];

static THREAD_LOCAL struct {
  uint64_t serial;
  uint64_t capture; // captures_ended plus 1, as it was when the thread began one
  bool knows_gpu;
  word context; // whose GPU that is
  struct _pthread_cleanup_buffer *cleanup; // of the call that it is in
  word readable;                           // a page above a caller's frame
} own;

static uint64_t captures_ended;
static word last_stream; // that got a launch
static bool launches_block; // each launch waits for its kernel

// Hook n is a few instructions that put n into the fifth floating-point argument, and jump to enter.
// UCX hooks a function by moving its first instructions, and knows how to move these.
enum { THUNK_BYTES = 16 };
HIDDEN extern char calls_thunks[];
_Static_assert(LENGTH(hooks) == 3072, "as many as there are thunks");
__asm__(".pushsection .text\n"
        ".p2align 4\n"
        ".globl calls_thunks\n"
        ".hidden calls_thunks\n"
        "calls_thunks:\n"
        ".cfi_startproc\n"
        ".set number, 0\n"
        ".rept 3072\n"
#ifdef __x86_64__
        "  mov $number, %eax\n"
        "  jmp 1f\n"
#else
        "  hint 34\n" // bti c
        "  mov w16, number\n"
        "  b 1f\n"
#endif
        "  .p2align 4\n"
        "  .set number, number + 1\n"
        ".endr\n"
#ifdef __x86_64__
        "1: movd %eax, %xmm4\n"
        "  jmp calls_enter\n"
#else
        "1: fmov s4, w16\n"
        "  b calls_enter\n"
#endif
        ".cfi_endproc\n"
        ".popsection\n");

static bool fits(const char *pattern, const char *symbol) {
  while (*pattern && *pattern == *symbol) pattern++, symbol++;
  return *pattern == '*' || (!*pattern && (!*symbol || !strcmp(symbol, "_ptsz") || !strcmp(symbol, "_ptds")));
}

void calls_forget(int driver) {
  const char *blocking = getenv("CUDA_LAUNCH_BLOCKING");
  launches_block = blocking && *blocking == '1';
  memset(&drivers[driver], 0, sizeof *drivers);
  memset(&hooks[driver * HOOKS_OF_DRIVER], 0, HOOKS_OF_DRIVER * sizeof *hooks);
}

static struct hook *place_of(int driver, const void *real) {
  for (uint64_t probe = 0, hash = mix(0, (word)real); probe < HOOKS_OF_DRIVER; probe++) {
    struct hook *h = &hooks[driver * HOOKS_OF_DRIVER + (hash + probe) % HOOKS_OF_DRIVER];
    if (!h->real || (void *)h->real == real) return h;
  }
  return NULL;
}

void *calls_hook_of(int driver, const void *real) {
  struct hook *h = place_of(driver, real);
  return h && h->real ? calls_thunks + (h - hooks) * THUNK_BYTES : NULL;
}

void *calls_add(int driver, const char *symbol, void *real) {
#define X(name, ...) \
  if (!strcmp(symbol, #name)) drivers[driver].name = real;
  OWN_CALLS(X)
#undef X
  const struct row *row = rows;
  while (!fits(row->symbol, symbol)) row++;
  struct hook *h = row->kind == NO_HOOK ? NULL : place_of(driver, real);
  enum kind kind = row->kind == FILL && strstr(symbol, "Async") ? QUEUE : row->kind;
  if (h) *h = (struct hook){real, symbol, row, 0, (uint8_t)driver, kind, (int8_t)row->argument};
  return calls_hook_of(driver, real);
}

static SELDOM void first_call(struct hook *h) {
  bool may_compile = h->kind >= COMPILE || h->kind == LAUNCH || h->kind == LAUNCH_CONFIG;
  record_seen(SEEN_HOOK);
  STORE(h->call, CALL_ANY | record_name(NAME_CALL, h->symbol, strcspn(h->symbol, "_")) | (may_compile ? CALL_MAY_COMPILE : 0));
}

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

static SELDOM void note_unwatched_fault(struct hook *h, int status) {
  if (!thread) first_call_of_thread();
  first_call(h);
  faults_note(LOAD(h->call) & CALL_NAME, status);
}

typedef word launch(word, word, word, word, word, word, word, word, word, word, word);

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

static INLINE bool is_captured(void) { return own.capture && own.capture == LOAD(captures_ended) + 1; }

static INLINE void before_launch(struct call *c, word what, unsigned x, unsigned y, unsigned z) {
  struct waiter *w = &waiter;
  use_context(c, IN_QUEUING);
  c->name = kernels_find(c->launched = what);
  if (kernels_unasked(c->name)) c->name = kernels_name(c->driver, what);
  STORE(thread->kernel, c->name > 0 ? (uint32_t)c->name : 0);
  if (is_captured()) return;
  if (w->synced || !w->launches) {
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
  switch (c->kind) {
  case LAUNCH:
    before_launch(c, a[0], (unsigned)a[1], (unsigned)a[2], (unsigned)a[3]);
    break;
  case LAUNCH_CONFIG:
    if (!config) break;
    STORE(thread->on, waiter.on = config->stream);
    before_launch(c, a[1], config->grid[0], config->grid[1], config->grid[2]);
    break;
  case LAUNCH_GRAPH:
    before_launch(c, a[0], 0, 0, 0);
    break;
  case QUEUE:
  case RECORD:
    use_context(c, IN_QUEUING);
    break;
  case SYNC_STREAM:
  case SYNC:
    use_context(c, IN_SYNC);
    break;
  case FILL:
  case QUERY_EVENT:
  case QUERY_STREAM:
    use_context(c, IN_CALL);
    break;
  case COPY:
  case COPY_BACK:
  case COPY_ANY:
  case COPY_SHAPE:
    use_context(c, IN_COPY);
    break;
  default:
    break;
  }
}

static INLINE word stream_of(const struct call *c) { return c->hook->argument == NONE && c->kind != LAUNCH_CONFIG ? ANY : waiter.on; }

static INLINE void note_work(const struct call *c) {
  if (!LOAD(queries_pending)) return;
  if (c->kind != RECORD) queries_note_work(stream_of(c));
  if (c->kind == RECORD) queries_note_record(waiter.on);
  if (c->kind == LAUNCH_GRAPH && (!c->name || LOAD(kernels_graphs_record))) queries_note_record(ANY);
}

static INLINE void after_launch(struct call *c) {
  if (c->name == UNSEEN) c->name = c->kind == LAUNCH_GRAPH ? 0 : kernels_name(c->driver, c->launched);
  if (is_captured()) return;
  STORE(process->recent[ADD(process->totals.launches, 1) % SHARED_RECENT], (uint32_t)c->name);
  if (LOAD(last_stream) != waiter.on) STORE(last_stream, waiter.on);
  if (waiter.looked && !launches_block) ADD(process->totals.holds, 1);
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
static bool copy_synchronised(const struct call *c) {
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
static void give_hook(const struct call *c) {
  void **address = (void **)c->a[1], *hook = address ? calls_hook_of(c->hook->driver, *address) : NULL;
  if (hook) *address = hook;
}

// A context has gone, with its work, its captures and any fault.
static void after_context_ends(uint32_t gpu) {
  ADD(captures_ended, 1);
  STORE(process->settled, LOAD(process->totals.launches));
  STORE(process->finished, (uint64_t)now());
  faults_clear(gpu, now());
}

static SELDOM void after_rare_success(struct call call) {
  const struct call *c = &call;
  KEEP_ERRNO;
  const word *a = c->a;
  unsigned flags;
  int active = 0;
  switch (c->kind) {
  case RELEASE:
  case RESET:
    if (c->kind == RELEASE && c->driver->cuDevicePrimaryCtxGetState) c->driver->cuDevicePrimaryCtxGetState((int)a[0], &flags, &active);
    if (!active) after_context_ends((uint32_t)a[0] + 1);
    own.knows_gpu = false;
    break;
  case DESTROY:
    after_context_ends(LOAD(thread->gpu));
    own.knows_gpu = false;
    break;
  case BEGIN_CAPTURE:
    own.capture = LOAD(captures_ended) + 1;
    break;
  case GET_FUNCTION:
  case GET_KERNEL:
    kernels_note(*(word *)a[0], c->kind == GET_KERNEL ? UNASKED_KERNEL : UNASKED_FUNCTION);
    break;
  case KERNEL_TO_FUNCTION:
    kernels_note(*(word *)a[0], kernels_find(a[1]) == UNSEEN ? UNASKED_FUNCTION : kernels_name(c->driver, a[1]));
    break;
  case INSTANTIATE:
  case UPDATE:
    kernels_note_graph(c->driver, c->kind == UPDATE ? a[0] : *(word *)a[0], a[1]);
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
  if (status != OK) {
    if (status != NOT_READY && faults_is_fatal(status)) {
      if (!own.knows_gpu && kind != INIT) find_gpu(c->driver);
      faults_note(waiter.call, status);
    }
    return kind == SYNC || kind == SYNC_STREAM;
  }
  switch (kind) {
  case LAUNCH:
  case LAUNCH_CONFIG:
  case LAUNCH_GRAPH:
    after_launch(c);
    return false;
  case QUEUE:
  case FILL:
  case RECORD:
    note_work(c);
    return false;
  case COPY:
  case COPY_BACK:
  case COPY_ANY:
  case COPY_SHAPE:
    note_work(c);
    if (!copy_synchronised(c)) return false;
    // fall through
  case SYNC_STREAM:
  case SYNC:
  case QUERY_EVENT:
  case QUERY_STREAM:
    after_finish(c);
    return kind != QUERY_EVENT && kind != QUERY_STREAM;
  case SET_CURRENT:
    own.knows_gpu &= c->a[0] == own.context;
    return false;
  case SWITCH:
  case FLAGS:
    return own.knows_gpu = false;
  case PLAIN:
  case COMPILE:
    return false;
  default:
    after_rare_success(*c);
    return false;
  }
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

// A launch's kind is a constant where this is inlined, which leaves it a short, straight path.
static INLINE word call_hooked(struct hook *h, enum kind kind, word *a, double f0, double f1, double f2, double f3) {
  struct call c = {.hook = h, .kind = kind, .driver = &drivers[h->driver], .a = a};
  struct _pthread_cleanup_buffer cleanup;
  word on = kind == LAUNCH ? a[8] : kind == LAUNCH_CONFIG || kind == FLAGS || h->argument == NONE ? 0 : a[h->argument];
  bool is_query = kind == QUERY_EVENT || kind == QUERY_STREAM;

  // A call from within a call is a profiler's or a forwarding library's, and part of the outer one.
  // To look functions up is no use of the GPU.
  bool noted = __builtin_expect(waiter.in == NO_CALL && kind != GET_ADDRESS && kind != STATUS, true);
  if (noted) {
    if (!thread) first_call_of_thread();
    if (!LOAD(h->call)) first_call(h);
    uint32_t call = LOAD(h->call);
    if (is_query) queries_before(call & CALL_NAME, on);
    else if (__builtin_expect(waiter.since, 0)) sleep_end(false);
    _pthread_cleanup_push(own.cleanup = &cleanup, abandon, NULL);
    struct shared_thread *t = thread;
    waiter.in = IN_CALL;
    waiter.call = call & CALL_NAME;
    STORE(t->on, waiter.on = on);
    STORE(t->since_ns, 0);
    STORE(t->kernel, 0);
    STORE(t->call, call + (own.serial += CALL_SERIAL));
    before(&c);
  }

  word result;
  if (kind == LAUNCH || kind == LAUNCH_CONFIG) result = ((launch *)(void *)h->real)(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]);
  else if (kind == FLAGS) result = h->row->flags(c.driver, h->real, a, h->argument);
  else result = h->real(WORDS(a), f0, f1, f2, f3);

  if (kind == GET_ADDRESS && (int)result == OK) give_hook(&c);
  if (kind == STATUS && (int)result != OK && waiter.in == NO_CALL && faults_is_fatal((int)result)) note_unwatched_fault(h, (int)result);
  if (!noted) return result;
  if (!thread) first_call_of_thread(); // it has forked meanwhile
  bool synchronised = after(&c, (int)result);
  if (waiter.since && !is_query) sleep_end(synchronised);
  leave();
  _pthread_cleanup_pop(&cleanup, 0);
  if (is_query) queries_after(waiter.call, on, kind == QUERY_EVENT, (int)result);
  return result;
}

// The unwinder calls this as an exception passes calls_enter. The compiler's own would need libgcc_s in every process.
HIDDEN __attribute__((used)) _Unwind_Reason_Code calls_unwound(int version, _Unwind_Action actions) {
  (void)version;
  if (actions == _UA_CLEANUP_PHASE && own.cleanup) _pthread_cleanup_pop(own.cleanup, 1);
  return _URC_CONTINUE_UNWIND;
}

// Copies what may be arguments from a caller's frame. On a small stack of the program's own making, the next
// page may not be there. The kernel tells, by how it refuses a bad call that reads it.
static inline __attribute__((no_sanitize("address", "thread"))) void copy_stacked(word *to, const volatile word *from, size_t words) {
  word page = (word)(from + words - 1) & -(word)4096;
  if (page >= (word)from && page != own.readable) {
    KEEP_ERRNO;
    if (syscall(SYS_rt_sigprocmask, -1, page, NULL, 8) < 0 && errno == EFAULT) words = (page - (word)from) / sizeof(word);
    else own.readable = page;
  }
  for (size_t i = 0; i < words; i++) to[i] = from[i]; // a sanitizer's memcpy would object
}

#ifdef __x86_64__
#define IN_REGISTERS(each) each a0, each a1, each a2, each a3, each a4, each a5
#define REST_OF_ELEVEN(s) s[0], s[1], s[2], s[3], s[4]
#define ON_STACK(arguments) arguments->overflow_arg_area
#else
#define IN_REGISTERS(each) each a0, each a1, each a2, each a3, each a4, each a5, each a6, each a7
#define REST_OF_ELEVEN(s) s[0], s[1], s[2]
#define ON_STACK(arguments) arguments.__stack
#endif

HIDDEN __attribute__((hot, used)) word calls_enter(IN_REGISTERS(word), double f0, double f1, double f2, double f3, double number, ...) {
#ifdef __GCC_HAVE_DWARF2_CFI_ASM
  __asm__(".cfi_personality 0x1b, calls_unwound");
#endif
  enum { REGISTERS = sizeof((word[]){IN_REGISTERS()}) / sizeof(word) };
  struct hook *h = &hooks[(union { double bits; uint64_t number; }){number}.number];
  va_list rest;
  va_start(rest, number);
  const word *stacked = ON_STACK(rest);
  va_end(rest);
  if (h->kind == LAUNCH_CONFIG) return call_hooked(h, LAUNCH_CONFIG, (word[11]){IN_REGISTERS()}, 0, 0, 0, 0);
  if (__builtin_expect(h->kind == LAUNCH, true)) return call_hooked(h, LAUNCH, (word[11]){IN_REGISTERS(), REST_OF_ELEVEN(stacked)}, 0, 0, 0, 0);
  if (h->kind == GET_STATE) {
    word status = ((word(*)(word, word, word))(void *)h->real)(a0, a1, a2);
    if ((int)status == OK && a1) flags_show_primary(&drivers[h->driver], a0, (unsigned *)a1);
    return status;
  }
  word a[16] = {IN_REGISTERS()};
  copy_stacked(a + REGISTERS, stacked, LENGTH(a) - REGISTERS);
  return call_hooked(h, h->kind, a, f0, f1, f2, f3);
}
