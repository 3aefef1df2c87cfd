#include "record.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

// What pthread_atfork calls. musl has no such symbol.
__attribute__((weak)) int __register_atfork(void (*before)(void), void (*parent)(void), void (*child)(void), void *library);

static struct shared_process unshared_process;
static THREAD_LOCAL struct shared_thread unshared_thread;

HOT_DATA struct shared *shared;
struct shared_process *process = &unshared_process;
THREAD_LOCAL struct shared_thread *thread;

// Until the driver is loaded only the first page is mapped, since a program may lock all that it has.
enum { FIRST_PAGE = 4096 };
static HOT_DATA struct shared *mapped;
static size_t whole_size;

static HOT_DATA uint64_t trace_records;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; // for taking the process's record
static uint32_t pid;                                     // 0 until that is taken
static pthread_key_t thread_key;
static bool prepared;
static THREAD_LOCAL uint32_t tid, gpu_name;

HOT void record_seen(uint32_t seen) {
  if (mapped && ~LOAD(mapped->seen) & seen) __atomic_fetch_or(&mapped->seen, seen, __ATOMIC_RELAXED);
}

static bool map_whole(bool whole) {
  void *moved = (void *)syscall(SYS_mremap, mapped, shared ? whole_size : FIRST_PAGE, whole ? whole_size : FIRST_PAGE, MREMAP_MAYMOVE);
  if (moved == MAP_FAILED) return false;
  mapped = moved;
  shared = whole ? mapped : NULL;
  return true;
}

static const char *read_number(const char *text, uint32_t *number) {
  for (*number = 0; *text >= '0' && *text <= '9'; text++) *number = *number * 10 + (uint32_t)(*text - '0');
  return text;
}

// Returns the pid that the launcher knows this process by, which in a PID namespace of its own only /proc tells.
static uint32_t identify(uint32_t *thread_id) {
  char link[64] = {0};
  uint32_t process_id;
  if (LOAD(shared->by_proc) && syscall(SYS_readlinkat, AT_FDCWD, "/proc/thread-self", link, sizeof link / 2) > 0) {
    read_number(read_number(link, &process_id) + strlen("/task/"), thread_id);
    return process_id;
  }
  *thread_id = (uint32_t)syscall(SYS_gettid);
  return (uint32_t)syscall(SYS_getpid);
}

static struct shared_process *record_of(uint32_t owner) {
  for (uint32_t i = 0; i < LOAD(shared->processes_used) && i < SHARED_PROCESSES; i++) {
    if (LOAD(shared->processes[i].pid) == owner) return &shared->processes[i];
  }
  return NULL;
}

static void free_thread(struct shared_thread *t) {
  STORE(t->call, 0);
  STORE(t->poll_since_ns, 0);
  STORE(t->pid, 0);
}

// An exec ends the other threads wherever they are, and the calls that they were in.
static void forget_previous_image(void) {
  if (!LOAD(mapped->processes_used) || !map_whole(true)) return;
  uint32_t me = identify(&tid);
  struct shared_process *p = record_of(me);
  if (p) STORE(p->fault.broken, 0);
  for (uint32_t i = 0; p && i < LOAD(shared->threads_used) && i < SHARED_THREADS; i++) {
    if (LOAD(shared->threads[i].pid) == me) free_thread(&shared->threads[i]);
  }
  map_whole(false);
}

// Only a file that cannot shrink is mapped: touching a page past its end would kill the program.
// Another preloaded library may wrap libc's functions, and not be ready yet, so these are bare system calls.
bool record_open(void) {
  const char *path = getenv("GPURING_RUN_MEMORY"), *token = getenv("GPURING_RUN_TOKEN");
  long fd = path && token ? syscall(SYS_openat, AT_FDCWD, path, O_RDWR | O_CLOEXEC | O_NOCTTY | O_NONBLOCK) : -1;
  if (fd < 0) return false;
  long seals = syscall(SYS_fcntl, fd, F_GET_SEALS);
  size_t size = seals >= 0 && seals & F_SEAL_SHRINK ? (size_t)syscall(SYS_lseek, fd, 0L, SEEK_END) : 0;
  struct shared *s = size < sizeof *s ? MAP_FAILED : (void *)syscall(SYS_mmap, NULL, FIRST_PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0L);
  syscall(SYS_close, fd);
  if (s == MAP_FAILED) return false;
  if (LOAD(s->magic) != SHARED_MAGIC || strncmp((char *)s->token, token, sizeof s->token)) {
    syscall(SYS_munmap, s, FIRST_PAGE);
    return false;
  }
  syscall(SYS_madvise, s, FIRST_PAGE, MADV_DONTDUMP);
  uint64_t records = LOAD(s->trace_records);
  trace_records = records <= (size - sizeof *s) / sizeof(struct shared_trace) ? records : 0;
  mapped = s;
  whole_size = size;
  forget_previous_image();
  record_seen(SEEN_LOADED);
  return true;
}

static void thread_ended(void *unused) {
  (void)unused;
  if (thread) free_thread(thread);
  thread = NULL;
}

static void forked(void) {
  lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  process = &unshared_process;
  pid = 0;
  thread = NULL;
}

void record_prepare(void) {
  if (prepared || !__register_atfork || !mapped || !map_whole(true)) return;
  prepared = !pthread_key_create(&thread_key, thread_ended) && !__register_atfork(NULL, NULL, forked, NULL);
}

static bool take(uint32_t *owner, uint32_t *used, uint32_t index) {
  uint32_t seen = 0;
  if (LOAD(*owner) || !__atomic_compare_exchange_n(owner, &seen, pid, false, __ATOMIC_ACQ_REL, __ATOMIC_RELAXED)) return false;
  for (int tries = 0; seen <= index && tries < SHARED_THREADS; tries++) {
    if (__atomic_compare_exchange_n(used, &seen, index + 1, false, __ATOMIC_ACQ_REL, __ATOMIC_RELAXED)) break;
  }
  return true;
}

// torchrun's comes first, since Slurm or MPI may have started one torchrun on each node.
static uint32_t rank_plus_one(void) {
  static const char *const variables[] = {"RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"};
  for (size_t i = 0; i < LENGTH(variables); i++) {
    const char *text = getenv(variables[i]);
    uint32_t rank;
    if (text && *text && !*read_number(text, &rank)) return rank + 1;
  }
  return 0;
}

static struct shared_process *take_process(void) {
  struct shared_process *p = record_of(pid);
  for (uint32_t i = 0; !p && i < SHARED_PROCESSES; i++) {
    if (!take(&shared->processes[i].pid, &shared->processes_used, i)) continue;
    p = &shared->processes[i];
    STORE(p->rank, rank_plus_one());
    STORE(p->before_ns, (uint64_t)clock_ns(CLOCK_PROCESS_CPUTIME_ID));
    STORE(p->since_ns, (uint64_t)now());
  }
  return p ? p : &shared->others;
}

void record_thread(void) {
  thread = &unshared_thread;
  if (!shared || !prepared) return;
  KEEP_ERRNO;
  uint32_t me = identify(&tid);
  pthread_mutex_lock(&lock);
  if (!pid) {
    pid = me;
    process = take_process();
  }
  pthread_mutex_unlock(&lock);

  for (uint32_t i = 0; i < SHARED_THREADS && thread == &unshared_thread && process != &shared->others; i++) {
    if (take(&shared->threads[i].pid, &shared->threads_used, i)) thread = &shared->threads[i];
  }
  if (thread == &unshared_thread) record_seen(SEEN_FULL);
  STORE(thread->tid, tid);
  STORE(thread->gpu, 0);
  STORE(thread->yielded, 0); // serials begin again
  pthread_setspecific(thread_key, thread);
}

uint32_t record_name(uint32_t kind, const void *bytes, size_t length) {
  enum { PROBES = 64, LONGEST = 8192 };
  if (!shared) return 0;
  uint64_t hash = kind;
  for (size_t i = 0; i < length; i++) hash = mix(hash, ((const uint8_t *)bytes)[i]);
  hash |= 1;
  if (length > LONGEST) length = LONGEST;
  bool launched = kind == NAME_KERNEL || kind == NAME_GRAPH;
  uint32_t first = launched ? SHARED_KERNELS_FROM : 1, end = launched ? SHARED_NAMES : SHARED_KERNELS_FROM;
  uint32_t text_from = launched ? SHARED_TEXT / 16 : 0, room = launched ? SHARED_TEXT - text_from : SHARED_TEXT / 16;
  for (uint64_t probe = 0; probe < PROBES; probe++) {
    uint32_t index = (uint32_t)(first + (hash / 2 + probe) % (end - first));
    struct shared_name *name = &shared->names[index];
    uint64_t found = 0;
    if (__atomic_compare_exchange_n(&name->hash, &found, hash, false, __ATOMIC_ACQ_REL, __ATOMIC_RELAXED)) {
      uint32_t at = ADD(shared->text_used[launched], (uint32_t)length);
      if (at > room - length) return index; // it stays without a kind
      memcpy(shared->text + text_from + at, bytes, length);
      STORE(name->at, text_from + at);
      STORE(name->length, (uint32_t)length);
      STORE(name->kind, kind);
      return index;
    }
    if (found == hash) return index;
  }
  return 0;
}

void record_gpu(int ordinal, uint32_t name) {
  STORE(process->gpus[ordinal], gpu_name = name);
  STORE(thread->gpu, (uint32_t)ordinal + 1);
}

HOT void record_finished(int64_t since) {
  STORE(process->finished, (uint64_t)since);
  if (shared) STORE(shared->names[gpu_name].finished, (uint64_t)since);
}

HOT void record_wait(const struct shared_trace *wait, int64_t cpu) {
  if (!shared) return;
  uint64_t waited = wait->end_ns - wait->start_ns;
  ADD(process->totals.waited_ns, waited);
  ADD(process->totals.cpu_ns, (uint64_t)cpu);
  ADD(shared->names[wait->call].count, 1);
  ADD(shared->names[wait->call].nanoseconds, waited);
  ADD(shared->names[gpu_name].count, 1);
  ADD(shared->names[gpu_name].nanoseconds, waited);
  record_trace(wait);
}

void record_trace(const struct shared_trace *span) {
  if (!trace_records) return;
  uint64_t n = ADD(shared->trace_next, 1);
  struct shared_trace *r = (struct shared_trace *)(shared + 1) + (n & (trace_records - 1));
  STORE(r->stamp, 0);
  STORE(r->start_ns, span->start_ns);
  STORE(r->end_ns, span->end_ns);
  STORE(r->on, span->on);
  STORE(r->work, span->work);
  STORE(r->count, span->count);
  STORE(r->pid, pid);
  STORE(r->tid, tid);
  STORE(r->kind, span->kind);
  STORE(r->call, span->call);
  STORE(r->stamp, n + 1);
}
