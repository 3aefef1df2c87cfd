// The native programs that measure.py times, with the protocol of programs.py. They know nothing of gpuring.
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include <thrust/device_vector.h>
#include <thrust/reduce.h>
#include <thrust/sort.h>
#include <thrust/tabulate.h>

#define CHECK(call) check(call, #call)

static void check(cudaError_t status, const char *what) {
  if (status == cudaSuccess) return;
  fprintf(stderr, "%s: %s\n", what, cudaGetErrorString(status));
  exit(1);
}

__device__ long long clock_ns() {
  long long ns;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
  return ns;
}

__global__ void busy(long long us) {
  for (long long end = clock_ns() + us * 1000; clock_ns() < end;) continue;
}

struct scramble {
  __device__ unsigned operator()(unsigned i) const { return i * 2654435761u >> 7; }
};

static char *on_device() {
  static char *memory;
  if (!memory) CHECK(cudaMalloc(&memory, 256 << 20));
  return memory;
}

// Each sort allocates and frees its temporaries.
static long thrust_loop() {
  static thrust::device_vector<unsigned> keys(8 << 20);
  long sum = 0;
  for (int i = 0; i < 40; i++) {
    thrust::tabulate(keys.begin(), keys.end(), scramble());
    thrust::sort(keys.begin(), keys.end());
    sum += thrust::reduce(keys.begin(), keys.end());
  }
  return sum;
}

static long frees() {
  for (int i = 0; i < 20; i++) {
    void *memory;
    CHECK(cudaMalloc(&memory, 4 << 20));
    busy<<<1, 1>>>(2000);
    CHECK(cudaFree(memory));
  }
  return 0;
}

static long readbacks() {
  static std::vector<char> host(64 << 10);
  for (int i = 0; i < 1000; i++) CHECK(cudaMemcpy(host.data(), on_device(), host.size(), cudaMemcpyDeviceToHost));
  return 0;
}

static long large_copies() {
  static std::vector<char> host(256 << 20, 1);
  CHECK(cudaMemcpy(on_device(), host.data(), host.size(), cudaMemcpyHostToDevice));
  CHECK(cudaMemcpy(host.data(), on_device(), host.size(), cudaMemcpyDeviceToHost));
  return host.back();
}

// The stream stands still for each host function, so their delay is most of a turn.
static long host_functions() {
  static long calls;
  calls = 0;
  for (int i = 0; i < 200; i++) {
    busy<<<1, 1>>>(20);
    CHECK(cudaLaunchHostFunc(0, [](void *) { calls++; }, nullptr));
  }
  CHECK(cudaDeviceSynchronize());
  return calls;
}

static void take_steps(cudaStream_t stream, int steps) {
  for (int i = 0; i < steps; i++) {
    busy<<<1, 1, 0, stream>>>(2000);
    CHECK(cudaStreamSynchronize(stream));
  }
}

static long one_stream() {
  take_steps(0, 200);
  return 0;
}

static long six_threads() {
  static cudaStream_t streams[6];
  std::vector<std::thread> threads;
  for (cudaStream_t &stream : streams) {
    if (!stream) CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    threads.emplace_back(take_steps, stream, 150);
  }
  for (std::thread &thread : threads) thread.join();
  return 0;
}

static long queries() {
  static cudaEvent_t event;
  if (!event) CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  for (int i = 0; i < 25; i++) {
    busy<<<1, 1>>>(2000);
    CHECK(cudaEventRecord(event));
    while (cudaEventQuery(event) == cudaErrorNotReady) continue;
  }
  return 0;
}

int main(int count, char **names) {
  std::map<std::string, std::function<long()>> turns = {
      {"thrust", thrust_loop},    {"frees", frees},      {"readbacks", readbacks},     {"large-copies", large_copies},
      {"host-functions", host_functions}, {"steps", one_stream}, {"six-threads", six_threads}, {"queries", queries},
  };
  CHECK(cudaFree(nullptr));
  for (int i = 1; i < count; i++) {
    if (!turns.count(names[i])) return fprintf(stderr, "there is no program %s\n", names[i]), 2;
  }
  std::cout << "ready" << std::endl;
  for (std::string name; std::getline(std::cin, name);) std::cout << turns.at(name)() << std::endl;
}
