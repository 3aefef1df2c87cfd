// Streams, each run in order by a thread of its own, and the test kernels.
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "core.h"

enum { QUEUE_DEPTH = 1021, MOST_BLOCKING_RECORDS = 56, GATE_LOOK_NS = 100000 };
enum { BUSY, GATE, FAULT, COUNT, REDUCE, BLEND, LEAKY };

const char *const kernel_names[KERNELS] = {"busy", "gate", "fault", "count", "reduce", "blend", "leaky"};
const int kernel_args[KERNELS] = {3, 2, 1, 4, 4, 4, 4};

static int64_t now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec * INT64_C(1000000000) + t.tv_nsec;
}

static int64_t after(int64_t t, uint64_t ns) { return ns > (uint64_t)(INT64_MAX - t) ? INT64_MAX : t + (int64_t)ns; }

stream *new_stream(context *c, int blocking) {
  stream *s = new_object(STREAM, sizeof *s, c);
  pthread_condattr_t attr;
  pthread_condattr_init(&attr);
  pthread_condattr_setclock(&attr, CLOCK_MONOTONIC);
  pthread_cond_init(&s->wake, &attr);
  pthread_condattr_destroy(&attr);
  s->blocking = blocking;
  s->next = streams;
  return streams = s;
}

void append(queue *q, op o) {
  op *node = allocate(sizeof *node);
  *node = o;
  node->next = NULL;
  *(q->head ? &q->tail->next : &q->head) = node;
  q->tail = node;
}

static void pop(queue *q) {
  op *o = q->head;
  q->head = o->next;
  free(o);
}

void clear(queue *q) {
  while (q->head) pop(q);
}

static device *device_of(const stream *s) { return s->object.context->device; }

// Whether the stream has work that may go on. A fault or the end of its context stops it.
static int running(const stream *s) { return s->retired < s->queued && !device_of(s)->status; }

static int sleep_until(stream *s, int64_t end) {
  struct timespec t = {end / 1000000000, end % 1000000000};
  while (running(s) && now() < end) pthread_cond_timedwait(&s->wake, &lock, &t);
  return running(s);
}

// Returns n values of the given size, or faults the device.
static void *touch(stream *s, uint64_t addr, uint64_t n, uint64_t size) {
  if (n == 0 || (n <= UINT64_MAX / size && addr % size == 0 && block_at(addr, n * size))) return (void *)addr;
  fault(device_of(s), ILLEGAL_ADDRESS, 0);
  return NULL;
}

static void store(stream *s, uint64_t addr, uint64_t value) {
  if (running(s) && touch(s, addr, 1, 8)) __atomic_store_n((uint64_t *)addr, value, __ATOMIC_SEQ_CST);
}

static uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
  x = (x ^ x >> 27) * UINT64_C(0x94d049bb133111eb);
  return x ^ x >> 31;
}

static void run_kernel(stream *s, int kernel, const uint64_t *a) {
  int64_t start = now();
  switch (kernel) {
  case BUSY:
    if (sleep_until(s, after(start, a[0])) && a[1]) store(s, a[1], mix(a[2]));
    break;
  case GATE:
    while (touch(s, a[0], 1, 8) && !__atomic_load_n((uint64_t *)a[0], __ATOMIC_SEQ_CST) &&
           now() < after(start, a[1]) && sleep_until(s, now() + GATE_LOOK_NS)) {
    }
    break;
  case FAULT:
    if (sleep_until(s, after(start, a[0]))) store(s, 8, 0);
    break;
  case COUNT:
    for (uint64_t i = 0; i < a[2] && sleep_until(s, start = after(start, a[3])); i++) {
      store(s, a[0] + 8 * i, mix(i));
      store(s, a[1], i + 1);
    }
    break;
  case REDUCE: {
    uint32_t *in = touch(s, a[0], a[1], 4), *out = touch(s, a[3], 1, 4);
    for (uint64_t i = 0; i < a[1] && running(s); i++) *out += in[i] + (uint32_t)a[2];
    break;
  }
  default: {
    uint32_t *in = touch(s, a[0], a[3], 4), *scratch = touch(s, a[1], a[3], 4), *out = touch(s, a[2], a[3], 4);
    for (uint64_t i = 0; i < a[3] && running(s); i++) {
      if (kernel == BLEND) scratch[i] = in[i] * 3 + 1;
      out[i] = kernel == BLEND ? scratch[i] ^ in[i] : scratch[i] + in[i];
    }
  }
  }
}

int touches(const op *o, const block *b) {
  // Bit i is set where argument i is an address.
  static const unsigned of_op[OP_KERNEL] = {[OP_WORD] = 1, [OP_COPY] = 3, [OP_PAGEABLE] = 3, [OP_FILL] = 1};
  static const unsigned of_kernel[KERNELS] = {[BUSY] = 2, [GATE] = 1, [COUNT] = 3, [REDUCE] = 9, [BLEND] = 7, [LEAKY] = 7};
  unsigned addresses = o->kind == OP_KERNEL ? of_kernel[o->kernel] : of_op[o->kind];
  for (int i = 0; i < KERNEL_ARGS; i++) {
    if (addresses >> i & 1 && o->args[i] - b->addr < b->bytes) return 1;
  }
  return 0;
}

static void call_host(const op *o) {
  self.in_callback = 1;
  pthread_mutex_unlock(&lock);
  if (o->kind == OP_HOST) {
    ((void (*)(void *))o->ref)((void *)o->args[0]);
  } else {
    ((void (*)(handle, int, void *))o->ref)(o->args[1], OK, (void *)o->args[0]);
  }
  pthread_mutex_lock(&lock);
  self.in_callback = 0;
}

static void run(stream *s, const op *o) {
  const uint64_t *a = o->args;
  switch (o->kind) {
  case OP_RECORD: {
    event *e = o->ref;
    if (e->stream == s && e->count == s->retired + 1) e->time = now();
    break;
  }
  case OP_WAIT:
    while (running(s) && ((stream *)o->ref)->retired < a[0]) pthread_cond_wait(&changed, &lock);
    break;
  case OP_WORD:
    if (!drop_words) store(s, a[0], a[1]);
    break;
  case OP_HOST:
  case OP_CALLBACK:
    if (!drop_callbacks) call_host(o);
    break;
  case OP_COPY:
    if (touch(s, a[0], a[2], 1) && touch(s, a[1], a[2], 1)) memmove((void *)a[0], (void *)a[1], a[2]);
    break;
  case OP_PAGEABLE:
    memmove((void *)a[0], (void *)a[1], a[2]);
    break;
  case OP_FILL:
    if (touch(s, a[0], a[2], 1)) memset((void *)a[0], (int)a[1], a[2]);
    break;
  case OP_KERNEL:
    run_kernel(s, o->kernel, a);
  }
  if (running(s)) s->retired++;
  pthread_cond_broadcast(&changed);
}

static int is_blocking_record(const op *o) { return !HIP && o->kind == OP_RECORD && ((event *)o->ref)->flags & EVENT_BLOCKING; }

// On CUDA the record of a plain event only notes how far the stream's work goes.
static int takes_place(const op *o) {
  return HIP || is_blocking_record(o) || (o->kind == OP_RECORD ? !(((event *)o->ref)->flags & EVENT_NO_TIMING) : o->kind != OP_WAIT);
}

static void count_places(stream *s, const op *o, int more) {
  s->places += more * takes_place(o);
  s->blocking_records += more * is_blocking_record(o);
}

static void *serve(void *arg) {
  stream *s = arg;
  prctl(PR_SET_NAME, "standin");
  prctl(PR_SET_TIMERSLACK, 1);
  LOCK();
  for (;;) {
    if (running(s)) {
      run(s, s->work.head);
      count_places(s, s->work.head, -1);
      pop(&s->work);
    } else if (s->object.live && !device_of(s)->status) {
      pthread_cond_wait(&s->wake, &lock);
    } else {
      break;
    }
  }
  clear(&s->work);
  s->has_thread = 0;
  return NULL;
}

// The thread takes no signals: they are the host program's.
static int start_thread(stream *s) {
  sigset_t all, old;
  pthread_t thread;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &old);
  s->has_thread = pthread_create(&thread, NULL, serve, s) == 0;
  pthread_sigmask(SIG_SETMASK, &old, NULL);
  return s->has_thread ? pthread_detach(thread) : OUT_OF_MEMORY;
}

// Counts calls that wait for the device with a lock of the real driver held.
void hold(context *c, int *reason, int calls) {
  c->holding += calls;
  *reason += calls;
  pthread_cond_broadcast(&changed);
}

// Makes s wait for what is queued on other.
int follow(stream *s, stream *other) {
  if (other == s || other->retired == other->queued) return OK;
  for (op *o = s->retired < s->queued ? s->work.head : NULL; o; o = o->next) {
    if (o->kind == OP_WAIT && o->ref == other && o->args[0] == other->queued) return OK;
  }
  if (!s->has_thread) TRY(start_thread(s));
  s->queued++;
  append(&s->work, (op){.kind = OP_WAIT, .ref = other, .args = {other->queued}});
  count_places(s, s->work.tail, 1);
  return pthread_cond_signal(&s->wake);
}

// The legacy stream and the blocking streams of its context wait for each other.
int follow_default(stream *s) {
  context *c = s->object.context;
  if (s != c->legacy) return s->blocking ? follow(s, c->legacy) : OK;
  for (stream *other = streams; other; other = other->next) {
    if (other->blocking && other->object.context == c) TRY(follow(s, other));
  }
  return OK;
}

// Looks, without the lock, until the stream has got so far or its device has a fault. A look that
// is not to yield still gives up the core, but not through libc: here the GPU needs one too.
static void spin(const stream *s, uint64_t count, int yields) {
  const volatile device *d = device_of(s);
  yields = yields && !getenv("STANDIN_NEVER_YIELDS");
  pthread_mutex_unlock(&lock);
  while (__atomic_load_n(&s->retired, __ATOMIC_RELAXED) < count && (!d->status || d->silent)) {
    yields ? sched_yield() : syscall(SYS_sched_yield);
  }
  pthread_mutex_lock(&lock);
}

static int has_room(const stream *s, const op *o) {
  return !running(s) || (s->places < QUEUE_DEPTH && !(is_blocking_record(o) && s->blocking_records >= MOST_BLOCKING_RECORDS));
}

int submit(stream *s, op o) {
  if (s->capture == CAPTURE_BROKEN) return CAPTURE_INVALIDATED;
  if (s->capture == CAPTURE_ACTIVE) {
    if (o.kind == OP_RECORD) {
      ((event *)o.ref)->captured = 1;
    } else {
      append(&s->captured, o);
    }
    return OK;
  }
  if ((takes_place(&o) || s->full) && !has_room(s, &o)) {
    hold(s->object.context, &s->full, 1);
    while (!has_room(s, &o)) spin(s, s->retired + 1, !HIP);
    hold(s->object.context, &s->full, -1);
  }
  TRY(device_of(s)->status);
  if (!s->object.live) return violation(INVALID_HANDLE, "the stream was destroyed during the call");
  TRY(follow_default(s));

  int at_once = s->retired == s->queued && (o.kind == OP_RECORD || o.kind == OP_WORD);
  if (!at_once && !s->has_thread) TRY(start_thread(s));
  s->queued++;
  if (o.kind == OP_RECORD) {
    event *e = o.ref;
    e->stream = s;
    e->count = s->queued;
    e->captured = 0;
  }
  if (at_once) {
    run(s, &o);
  } else {
    append(&s->work, o);
    count_places(s, &o, 1);
    if (s->queued == s->retired + 1) pthread_cond_signal(&s->wake);
  }
  return OK;
}

// Unless it is to sleep, a wait is made as the context's flags say.
int wait_for(stream *s, uint64_t count, int sleep) {
  unsigned schedule = s->object.context->flags & SCHEDULE;
  while (s->retired < count && !health(device_of(s))) {
    if (sleep || schedule == SCHEDULE_BLOCKING) {
      pthread_cond_wait(&changed, &lock);
    } else {
      spin(s, count, schedule == SCHEDULE_YIELD);
    }
  }
  return s->object.context->object.live ? health(device_of(s)) : CONTEXT_DESTROYED;
}

int wait_for_context(context *c) {
  for (stream *s = streams; s; s = s->next) {
    if (s->object.context == c) TRY(wait_for(s, s->queued, HIP));
  }
  return OK;
}
