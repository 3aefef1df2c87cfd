// What the library must leave alone in its host: host CASE. Each case makes the
// library's first call itself, on the simulated device.
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "check.h"

static gpuring_stream busy_stream(int64_t ns) {
  gpuring_stream s;
  OK(gpuring_stream_new(device, &s));
  OK(gpuring_sim_work(s, ns));
  return s;
}

static void use(void) {
  OK(gpuring_open(&options, &device));
  OK(gpuring_sync(busy_stream(MS)));
}

// Runs body in a child, and returns its wait status.
static int in_child(void (*body)(void)) {
  pid_t child = fork();
  if (child == 0) {
    body();
    exit(0);
  }
  int status;
  CHECK(waitpid(child, &status, 0) == child);
  return status;
}

// Counts the other threads, and calls visit, unless it is NULL, with each.
static int other_threads(void (*visit)(pid_t)) {
  int count = 0;
  DIR *tasks = opendir("/proc/self/task");
  CHECK(tasks);
  for (struct dirent *entry; (entry = readdir(tasks));) {
    pid_t tid = atoi(entry->d_name);
    if (!tid || tid == gettid()) continue;
    count++;
    if (visit) visit(tid);
  }
  closedir(tasks);
  return count;
}

static void case_fork_before_use(void) {
  CHECK(gpuring_abi_version() && *gpuring_code_name(1) && !*gpuring_last_error());
  CHECK(other_threads(NULL) == 0);
  struct sigaction action;
  for (int s = 1; s <= SIGRTMAX; s++) {
    CHECK(sigaction(s, NULL, &action) || action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN);
  }
  OK(in_child(use));
  use();
}

static atomic_int handled, stop;

// As a profiler's or a crash reporter's does, it needs far more than a goroutine's stack.
// Eight of them may be nested.
static void deep_handler(int s) {
  volatile char frame[48 << 10];
  for (size_t i = 0; i < sizeof frame; i += 8) frame[i] = s;
  handled++;
}

static void case_settings_stay(void) {
  struct sigaction before[NSIG] = {0}, after;
  struct rlimit limit;
  sigset_t blocked, mask;
  signal(SIGUSR1, deep_handler);
  for (int s = 1; s < NSIG; s++) sigaction(s, NULL, &before[s]);
  sigemptyset(&blocked);
  sigaddset(&blocked, SIGCHLD);
  sigaddset(&blocked, SIGURG);
  OK(pthread_sigmask(SIG_SETMASK, &blocked, NULL));
  OK(getrlimit(RLIMIT_NOFILE, &limit));
  limit.rlim_cur = 100;
  OK(setrlimit(RLIMIT_NOFILE, &limit));
  OK(clearenv());
  use();
  OK(getrlimit(RLIMIT_NOFILE, &limit));
  CHECK(limit.rlim_cur == 100 && !getenv("GODEBUG"));
  OK(pthread_sigmask(SIG_SETMASK, NULL, &mask));
  for (int s = 1; s < NSIG; s++) {
    CHECK(sigismember(&mask, s) == sigismember(&blocked, s));
    if (s == SIGSEGV || s == SIGBUS || s == SIGFPE || sigaction(s, NULL, &after)) continue;
    CHECK(after.sa_handler == before[s].sa_handler && after.sa_flags == before[s].sa_flags);
  }
}

static void *short_life(void *stream) {
  gpuring_stream s = *(gpuring_stream *)stream;
  OK(gpuring_sim_work(s, MS / 4));
  OK(gpuring_sync(s));
  FAILS(BAD_HANDLE, gpuring_sync(0)); // garbage, since the collector shrinks stacks
  return NULL;
}

static void *keep_waiting(void *unused) {
  gpuring_stream s = busy_stream(0);
  for (pthread_t fresh; !stop;) {
    for (int i = 0; i < 8; i++) short_life(&s);
    OK(pthread_create(&fresh, NULL, short_life, &s));
    OK(pthread_join(fresh, NULL));
  }
  return unused;
}

static int sending;

static void send_to(pid_t tid) { tgkill(getpid(), tid, sending); }

// Every thread gets every signal, the library's own too, whenever the handler came.
static void case_handlers_without_onstack(void) {
  const int signals[] = {SIGUSR1, SIGPROF, SIGCHLD, SIGRTMIN, SIGURG, SIGPIPE, SIGALRM, SIGTRAP};
  enum { SIGNALS = sizeof signals / sizeof *signals };
  OK(setenv("GOGC", "1", 1));
  OK(setenv("GODEBUG", "asyncpreemptoff=0", 1));
  signal(SIGUSR1, deep_handler);
  use();
  for (int i = 1; i < SIGNALS; i++) signal(signals[i], deep_handler);
  OK(setitimer(ITIMER_PROF, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL));
  pthread_t threads[8];
  for (int i = 0; i < 8; i++) OK(pthread_create(&threads[i], NULL, keep_waiting, NULL));
  for (int i = 0; i < 50 * SIGNALS || handled < 2000; i++) {
    sending = signals[i % SIGNALS];
    other_threads(send_to);
    usleep(500);
  }
  stop = 1;
  for (int i = 0; i < 8; i++) OK(pthread_join(threads[i], NULL));
  OK(gpuring_close(device));
}

static void *wait_an_hour(void *stream) {
  FAILS(DEVICE_LOST, gpuring_sync(*(gpuring_stream *)stream));
  return NULL;
}

static void call_from_handler(int s) {
  FAILS(INVALID, gpuring_health(device));
  deep_handler(s);
}

// One caller sleeps for itself, and the other behind it.
static void case_handlers_run_during_waits(void) {
  use();
  signal(SIGUSR1, call_from_handler);
  gpuring_stream s = busy_stream(HOUR);
  pthread_t threads[2];
  for (int i = 0; i < 2; i++) OK(pthread_create(&threads[i], NULL, wait_an_hour, &s));
  await_waits(2);
  for (int i = 0; i < 2; i++) OK(pthread_kill(threads[i], SIGUSR1));
  while (handled < 2) usleep(200);
  CHECK(stats().pending_waits == 2);
  OK(gpuring_poison(device, NULL));
  for (int i = 0; i < 2; i++) OK(pthread_join(threads[i], NULL));
}

static void *terminate_later(void *unused) {
  sigset_t all;
  sigfillset(&all);
  OK(pthread_sigmask(SIG_SETMASK, &all, NULL));
  await_waits(1);
  OK(kill(getpid(), SIGTERM));
  return unused;
}

static void wait_until_terminated(void) {
  pthread_t thread;
  use();
  OK(pthread_create(&thread, NULL, terminate_later, NULL));
  gpuring_sync(busy_stream(HOUR));
}

static void exit_with_42(int s) { exit(s - SIGTERM + 42); }

static void case_sigterm_during_a_wait(void) {
  int status = in_child(wait_until_terminated);
  CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGTERM);
  signal(SIGTERM, exit_with_42);
  status = in_child(wait_until_terminated);
  CHECK(WIFEXITED(status) && WEXITSTATUS(status) == 42);
}

// A stall is warned of on the loop, and a fallback, where there is one, in gpuring_open.
static void warn_to_no_reader(void) {
  int ends[2];
  OK(pipe(ends));
  OK(close(ends[0]));
  CHECK(dup2(ends[1], STDERR_FILENO) == STDERR_FILENO);
  options.flags = 0;
  options.stall_after_ns = 10 * MS;
  options.stall_limit_ns = 200 * MS;
  OK(gpuring_open(&options, &device));
  FAILS(DEVICE_LOST, gpuring_sync(busy_stream(HOUR)));
  CHECK(stats().stalls > 0);
  OK(gpuring_close(device));
}

static void case_warning_to_no_reader(void) {
  signal(SIGPIPE, SIG_DFL);
  OK(in_child(warn_to_no_reader));
  signal(SIGPIPE, SIG_IGN);
  OK(in_child(warn_to_no_reader));
}

enum { ENOUGH_DESCRIPTORS = 12 };
static int spare_descriptors;

static void use_few_descriptors(void) {
  enum { LIMIT = 64 };
  OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){LIMIT, LIMIT}));
  while (dup(STDOUT_FILENO) >= 0) {}
  for (int i = 1; i <= spare_descriptors; i++) OK(close(LIMIT - i));
  gpuring_queue q;
  int fd, code = gpuring_open(&options, &device);
  if (!code) code = gpuring_sync_with(busy_stream(20 * MS), 0, 0, HOUR, NULL);
  if (!code) code = gpuring_queue_new(0, &q, &fd);
  if (code) CHECK(strcasestr(gpuring_last_error(), "too many open files"));
  CHECK(spare_descriptors > 0 || code == GPURING_ERR_IO);
  CHECK(spare_descriptors < ENOUGH_DESCRIPTORS || code == GPURING_OK);
  for (int i = LIMIT / 4; i < LIMIT * 3 / 4; i++) OK(close(i));
  use();
}

static void case_few_descriptors(void) {
  for (; spare_descriptors <= ENOUGH_DESCRIPTORS; spare_descriptors++) OK(in_child(use_few_descriptors));
}

static cpu_set_t all_cpus;

static void has_all_cpus(pid_t tid) {
  cpu_set_t cpus;
  CHECK(sched_getaffinity(tid, sizeof cpus, &cpus) || CPU_EQUAL(&cpus, &all_cpus));
}

static void case_pinned_first_caller(void) {
  cpu_set_t one;
  OK(sched_getaffinity(0, sizeof all_cpus, &all_cpus));
  CPU_ZERO(&one);
  CPU_SET(sched_getcpu(), &one);
  OK(sched_setaffinity(0, sizeof one, &one));
  use();
  CHECK(other_threads(has_all_cpus) > 0);
}

static void exit_with_43(int s) { _exit(s - SIGSEGV + 43); }

static void crash(void) {
  signal(SIGSEGV, exit_with_43);
  use();
  int *volatile nowhere = NULL;
  *nowhere = 1;
}

static void case_faults_reach_the_host(void) {
  int status = in_child(crash);
  CHECK(WIFEXITED(status) && WEXITSTATUS(status) == 43);
}

int main(int argc, char **argv) {
#define CASE(name) {#name, case_##name}
  static const struct {
    const char *name;
    void (*run)(void);
  } cases[] = {CASE(fork_before_use),       CASE(settings_stay),        CASE(handlers_without_onstack), CASE(handlers_run_during_waits),
               CASE(sigterm_during_a_wait), CASE(warning_to_no_reader), CASE(few_descriptors),          CASE(pinned_first_caller),
               CASE(faults_reach_the_host)};
  size_t i = 0;
  CHECK(argc == 2);
  while (strcmp(cases[i].name, argv[1])) CHECK(++i < sizeof cases / sizeof *cases);
  options.driver = "sim";
  options.flags = GPURING_QUIET;
  cases[i].run();
  return 0;
}
