// An engine with its own streams and its own epoll loop. Each stream runs a chain
// of kernels, and the loop launches the next when gpuring says that one has ended.
// It exits non-zero if a completion is early, lost or doubled.
#include <cuda_runtime.h>
#include <gpuring.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <ctime>

#define REQUIRE(holds, why) ((holds) ? (void)0 : fail(__LINE__, why))
#define GPURING(call) REQUIRE((call) == GPURING_OK, gpuring_last_error())
#define CUDA(call) REQUIRE((call) == cudaSuccess, cudaGetErrorString(cudaGetLastError()))

constexpr int kStreams = 8;
constexpr uint64_t kSteps = 500;
constexpr uint64_t kMillisecond = 1000000;

static void fail(int line, const char *why) {
  std::fprintf(stderr, "FAILED at line %d: %s\n", line, why);
  std::exit(1);
}

static double seconds(clockid_t clock) {
  timespec t;
  clock_gettime(clock, &t);
  return t.tv_sec + t.tv_nsec * 1e-9;
}

// Runs for ns, and only then stores its step's number.
__global__ void work(uint64_t ns, uint64_t step, uint64_t *out) {
  uint64_t began, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(began));
  do {
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  } while (now - began < ns);
  *out = step;
}

struct Chain {
  cudaStream_t native;
  gpuring_stream stream;
  uint64_t *result;  // pinned
  uint64_t step;

  gpuring_mark launch(uint64_t ns) {
    work<<<1, 1, 0, native>>>(ns, ++step, result);
    CUDA(cudaPeekAtLastError());
    gpuring_mark mark;
    GPURING(gpuring_record(stream, 0, 0, &mark));
    return mark;
  }

  bool landed() const { return *static_cast<volatile uint64_t *>(result) == step; }
};

static uint64_t length(uint64_t chain) { return kMillisecond + chain * kMillisecond / kStreams; }

static void add(int epoll, int fd) {
  epoll_event event = {};
  event.events = EPOLLIN;
  event.data.fd = fd;
  REQUIRE(fd >= 0 && epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event) == 0, "epoll_ctl");
}

static void run_loop(Chain *chains, gpuring_queue queue, int queue_fd) {
  // The engine's own timer shares the loop, and bounds the run.
  int epoll = epoll_create1(EPOLL_CLOEXEC), timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC);
  itimerspec limit = {};
  limit.it_value.tv_sec = 20;
  add(epoll, queue_fd);
  add(epoll, timer);
  timerfd_settime(timer, 0, &limit, nullptr);

  double began = seconds(CLOCK_MONOTONIC), cpu = seconds(CLOCK_PROCESS_CPUTIME_ID);
  for (int i = 0; i < kStreams; i++) GPURING(gpuring_watch(queue, chains[i].launch(length(i)), i));
  for (int running = kStreams; running > 0;) {
    epoll_event event;
    if (epoll_wait(epoll, &event, 1, -1) < 0) {
      REQUIRE(errno == EINTR, "epoll_wait");
      continue;
    }
    REQUIRE(event.data.fd == queue_fd, "a completion never came");
    gpuring_completion done[kStreams];
    size_t count;
    GPURING(gpuring_drain(queue, done, kStreams, &count));
    for (size_t i = 0; i < count; i++) {
      uint64_t token = done[i].token;
      REQUIRE(done[i].code == GPURING_OK, gpuring_code_name(done[i].code));
      REQUIRE(token < kStreams && chains[token].landed(), "a completion came before its kernel's result");
      if (chains[token].step < kSteps) {
        GPURING(gpuring_watch(queue, chains[token].launch(length(token)), token));
      } else {
        running--;
      }
    }
  }
  double elapsed = seconds(CLOCK_MONOTONIC) - began;
  cpu = seconds(CLOCK_PROCESS_CPUTIME_ID) - cpu;
  for (int i = 0; i < kStreams; i++) REQUIRE(chains[i].step == kSteps, "a completion came twice");
  std::printf("%d streams of %d kernels in %.3f s on %.2f cores; the longest stream's kernels alone take %.3f s\n", kStreams,
              static_cast<int>(kSteps), elapsed, cpu / elapsed, kSteps * length(kStreams - 1) * 1e-9);
  close(timer);
  close(epoll);
}

// A timeout or a cancel ends a wait, not the work, and the mark stays good.
static void interrupt(Chain &chain, gpuring_queue queue) {
  gpuring_mark mark = chain.launch(300 * kMillisecond);
  REQUIRE(gpuring_wait(mark, kMillisecond) == GPURING_ERR_TIMEOUT, "the wait did not time out");
  GPURING(gpuring_watch(queue, mark, 99));
  GPURING(gpuring_cancel(queue, 99));
  gpuring_completion done;
  size_t count;
  GPURING(gpuring_drain(queue, &done, 1, &count));
  REQUIRE(count == 1 && done.token == 99 && done.code == GPURING_ERR_CANCELLED, "the watch was not cancelled");
  GPURING(gpuring_wait(mark, 10000 * kMillisecond));
  REQUIRE(chain.landed(), "a wait returned before its kernel's result");
}

int main() {
  CUDA(cudaSetDevice(0));
  gpuring_options options = GPURING_INIT(gpuring_options);
  options.driver = "cuda";
  options.stall_limit_ns = 20000 * kMillisecond;
  gpuring_device device;
  GPURING(gpuring_open(&options, &device));
  gpuring_info info = GPURING_INIT(gpuring_info);
  GPURING(gpuring_get_info(device, &info));
  std::printf("%s, on %s\n", info.name, info.backend);

  Chain chains[kStreams] = {};
  for (Chain &chain : chains) {
    CUDA(cudaStreamCreateWithFlags(&chain.native, cudaStreamNonBlocking));
    CUDA(cudaMallocHost(&chain.result, sizeof *chain.result));
    *chain.result = 0;
    GPURING(gpuring_adopt(device, chain.native, &chain.stream));
    chain.launch(kMillisecond);
    GPURING(gpuring_sync(chain.stream));  // in place of cudaStreamSynchronize
    REQUIRE(chain.landed(), "a sync returned before its kernel's result");
    chain.step = 0;
    *chain.result = 0;
  }

  gpuring_queue queue;
  int queue_fd;
  GPURING(gpuring_queue_new(kStreams, &queue, &queue_fd));
  run_loop(chains, queue, queue_fd);
  interrupt(chains[0], queue);
  GPURING(gpuring_health(device));

  // Exit needs no closing, even with a wait pending.
  GPURING(gpuring_watch(queue, chains[0].launch(100 * kMillisecond), 0));
  std::puts("ok");
}
