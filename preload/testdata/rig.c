// Usage: cases CASE ROUTE, or cases alone to list them.
#include "rig.h"

#include <fcntl.h>
#include <sys/mman.h>

enum { TRACE_RECORDS = 1 << 16, GATES = 4096 };

struct shared *shared;
const char *route;
handle context;
uint64_t on_device;
static uint64_t gate_limit_ns = 120000000000;
char **arguments;

static struct {
  const char *name;
  void (*run)(void);
} cases[64];
static size_t case_count;

static void *driver;
static handle gate_kernel, busy_kernel;
static uint64_t *gates;
static unsigned gates_used;

void add_case(const char *name, void (*run)(void)) {
  cases[case_count].name = name;
  cases[case_count++].run = run;
}

void equal(long long got, long long want, const char *what, const char *file, int line) {
  if (got == want) return;
  fprintf(stderr, "%s:%d: %s is %lld, not %lld\n", file, line, what, got, want);
  _exit(1);
}

void *raw(const char *symbol) {
  void *found = dlsym(driver, symbol);
  equal(found != NULL, 1, symbol, __FILE__, __LINE__);
  return found;
}

// As the runtime does it: cuGetProcAddress by dlsym, then again from itself, then all else from that.
static void *by_address(const char *symbol, uint64_t flags) {
  int (*get)(const char *, void **, int, uint64_t, int *) = dlsym(driver, "cuGetProcAddress_v2");
  OK(get("cuGetProcAddress", (void **)&get, 12000, 0, NULL));
  char name[64];
  snprintf(name, sizeof name, "%s", symbol);
  char *suffix = strchr(name, '_');
  if (suffix) *suffix = 0;
  void *found = NULL;
  OK(get(name, &found, suffix && strcmp(symbol, "cuCtxCreate_v2") ? 13000 : 12000, flags, NULL));
  return found ? found : dlsym(driver, symbol);
}

void *routed(const char *symbol) {
  int before = errno;
  void *found = !strcmp(route, "dlsym") ? dlsym(driver, symbol) : by_address(symbol, strcmp(route, "per-thread") ? 0 : 2);
  equal(found != NULL, 1, symbol, __FILE__, __LINE__);
  errno = before;
  return found;
}

void prepare_context(void) {
  handle module;
  OK(CU(cuCtxGetCurrent, &context));
  OK(CU(cuModuleLoadData, &module, "any image"));
  OK(CU(cuModuleGetFunction, &gate_kernel, module, "gate"));
  OK(CU(cuModuleGetFunction, &busy_kernel, module, "busy"));
  OK(CU(cuMemHostAlloc, &gates, GATES * sizeof *gates, 0));
  OK(CU(cuMemAlloc_v2, &on_device, sizeof on_device));
  memset(gates, 0, GATES * sizeof *gates);
  gates_used = 0;
}

void use_device(int device) {
  OK(CU(cuInit, 0));
  OK(CU(cuDevicePrimaryCtxRetain, &context, device));
  OK(CU(cuCtxSetCurrent, context));
  prepare_context();
}

handle new_stream(unsigned flags) {
  handle stream;
  OK(CU(cuStreamCreate, &stream, flags));
  return stream;
}

handle new_event(unsigned flags) {
  handle event;
  OK(CU(cuEventCreate, &event, flags));
  return event;
}

gate launch_gate(handle stream) {
  unsigned n = __atomic_fetch_add(&gates_used, 1, __ATOMIC_RELAXED);
  TRUE(n < GATES);
  gate g = &gates[n];
  void *params[] = {&g, &gate_limit_ns};
  OK(CU(cuLaunchKernel, gate_kernel, 1, 1, 1, 1, 1, 1, 0, stream, params, NULL));
  return g;
}

void open_gate(gate g) { __atomic_store_n(g, 1, __ATOMIC_SEQ_CST); }

bool is_open(gate g) { return READ(*g); }

void launch_store(handle stream) {
  uint64_t ns = 0, seed = 1;
  void *params[] = {&ns, &on_device, &seed};
  struct {
    unsigned grid[3], block[3], shared_bytes;
    handle stream;
  } config = {{1, 1, 1}, {1, 1, 1}, 0, stream};
  OK(CU(cuLaunchKernelEx, &config, busy_kernel, params, NULL));
}

void launch_busy(handle stream, uint64_t ns) {
  uint64_t none = 0;
  void *params[] = {&ns, &none, &none};
  OK(CU(cuLaunchKernel, busy_kernel, 1, 1, 1, 1, 1, 1, 0, stream, params, NULL));
}

struct shared_process *me(void) {
  for (int i = 0; i < SHARED_PROCESSES; i++) {
    if (READ(shared->processes[i].pid) == (uint32_t)getpid()) return &shared->processes[i];
  }
  return &shared->others;
}

struct shared_thread *in_a_call(void) {
  for (int i = 0; i < SHARED_THREADS; i++) {
    if (READ(shared->threads[i].pid) && READ(shared->threads[i].call)) return &shared->threads[i];
  }
  return NULL;
}

bool is_named(uint64_t name, const char *text) {
  const struct shared_name *n = &shared->names[name & CALL_NAME];
  return n->length == strlen(text) && !memcmp(shared->text + n->at, text, n->length);
}

uint64_t sleeps(void) { return READ(me()->totals.sleeps); }

int calls(const char *symbol) { return RAW(standin_calls, symbol); }

static void *run_job(void *arg) {
  struct job *job = arg;
  OK(RAW(cuCtxSetCurrent, job->context));
  job->result = job->act(job->on);
  __atomic_store_n(&job->ended, 1, __ATOMIC_RELEASE);
  return NULL;
}

void start(struct job *job, action *act, handle on) {
  *job = (struct job){.act = act, .on = on, .context = context};
  OK(pthread_create(&job->thread, NULL, run_job, job));
}

int finish(struct job *job) {
  AWAIT(READ(job->ended));
  OK(pthread_join(job->thread, NULL));
  return job->result;
}

struct opener {
  gate gate;
  action *meanwhile;
  handle on;
  uint64_t sleeps;
};

static int open_once_asleep(handle arg) {
  struct opener *o = (struct opener *)arg;
  AWAIT(sleeps() > o->sleeps);
  if (o->meanwhile) OK(o->meanwhile(o->on));
  open_gate(o->gate);
  return 0;
}

int sleep_through(gate g, action *wait, action *meanwhile, handle on) {
  struct opener opener = {g, meanwhile, on, sleeps()};
  struct job job;
  start(&job, open_once_asleep, (handle)&opener);
  int status = wait(on), after = errno;
  TRUE(is_open(g));
  finish(&job);
  errno = after;
  return status;
}

// Opens a gate once the program's call has lasted a while, where no count of sleeps tells that it waits.
int open_once_looked_at(handle g) {
  struct shared_thread *t;
  AWAIT((t = in_a_call()) && READ(t->since_ns));
  usleep(5000);
  open_gate((gate)g);
  return 0;
}

int sync_stream(handle stream) { return CU(cuStreamSynchronize, stream); }

int sync_event(handle event) { return CU(cuEventSynchronize, event); }

int sync_context(handle unused) {
  (void)unused;
  return CU(cuCtxSynchronize);
}

int copy_back(handle stream) {
  uint64_t value;
  return CU(cuMemcpyDtoHAsync_v2, &value, on_device, sizeof value, stream);
}

static const size_t memory_bytes = sizeof *shared + TRACE_RECORDS * sizeof(struct shared_trace);

static void map(int fd) {
  shared = mmap(NULL, memory_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  TRUE(shared != MAP_FAILED);
}

// The library looks for the memory when it is loaded, so the program starts again.
static void make_memory_and_restart(void) {
  int fd = memfd_create("cases", MFD_ALLOW_SEALING);
  OK(ftruncate(fd, (off_t)memory_bytes));
  if (!getenv("UNSEALED")) OK(fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK));
  map(fd);
  shared->magic = SHARED_MAGIC;
  shared->trace_records = TRACE_RECORDS;
  strcpy((char *)shared->token, "token");
  char path[64];
  snprintf(path, sizeof path, "/proc/%d/fd/%d", getpid(), fd);
  setenv("GPURING_RUN_MEMORY", path, 1);
  setenv("GPURING_RUN_TOKEN", "token", 0);
  OK(execv(arguments[0], arguments));
}

int main(int count, char **given) {
  arguments = given;
  if (count < 3) {
    for (size_t i = 0; i < case_count; i++) puts(cases[i].name);
    return 0;
  }
  if (!getenv("GPURING_RUN_MEMORY")) make_memory_and_restart();
  map(open(getenv("GPURING_RUN_MEMORY"), O_RDWR | O_CLOEXEC));
  route = given[2];
  driver = dlopen("libcuda.so.1", RTLD_NOW);
  TRUE(driver);
  alarm(45); // before a gate opens by itself

  size_t i = 0;
  while (i < case_count && strcmp(cases[i].name, given[1])) i++;
  TRUE(i < case_count);
  cases[i].run();
  char violations[1024];
  RAW(standin_violations, violations, sizeof violations);
  fputs(violations, stderr);
  return violations[0] != 0;
}
