// The kernels that kernels.go describes, for HIP:
//   hipcc --genco -O2 -o kernels.co kernels.hip
#include <hip/hip_runtime.h>

typedef unsigned long long u64;
typedef unsigned int u32;

// Device code cannot ask for the wall clock's rate. If the card's
// hipDeviceAttributeWallClockRate differs from this, build with -DTICK_NS=n.
#ifndef TICK_NS
#if defined(__gfx900__) || defined(__gfx906__) || defined(__gfx908__) || defined(__gfx90a__)
#define TICK_NS 40
#else
#define TICK_NS 10
#endif
#endif

static __device__ u64 now() {
#ifdef __HIP_DEVICE_COMPILE__
  return (u64)wall_clock64() * TICK_NS;
#else
  return 0; // the host pass parses device code, and never runs it
#endif
}

static __device__ void delay(u64 ns) {
  for (u64 start = now(); now() - start < ns;) {
  }
}

static __device__ u64 mix(u64 x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ x >> 27) * 0x94d049bb133111ebull;
  return x ^ x >> 31;
}

static __device__ u64 thread_index() {
  u64 block = ((u64)blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  return ((block * blockDim.z + threadIdx.z) * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}

static __device__ u64 thread_count() {
  return (u64)gridDim.x * gridDim.y * gridDim.z * blockDim.x * blockDim.y * blockDim.z;
}

extern "C" __global__ void busy(u64 ns, volatile u64 *out, u64 seed) {
  delay(ns);
  if (out) *out = mix(seed);
}

extern "C" __global__ void gate(volatile u64 *word, u64 max_ns) {
  for (u64 start = now(); *word == 0 && now() - start < max_ns;) {
  }
}

extern "C" __global__ void fault(u64 ns) {
  delay(ns);
  *(volatile u64 *)8 = ns;
}

extern "C" __global__ void count(volatile u64 *slots, volatile u64 *word, u64 n, u64 gap_ns) {
  for (u64 i = 0; i < n; i++) {
    delay(gap_ns);
    slots[i] = mix(i);
    __threadfence_system();
    *word = i + 1;
  }
}

extern "C" __global__ void reduce(const u32 *in, u64 n, u64 add, u32 *out) {
  u32 sum = 0;
  for (u64 i = thread_index(); i < n; i += thread_count()) sum += in[i] + (u32)add;
  if (sum) atomicAdd(out, sum);
}

extern "C" __global__ void blend(const u32 *in, u32 *scratch, u32 *out, u64 n) {
  for (u64 i = thread_index(); i < n; i += thread_count()) {
    u32 x = in[i], y = x * 3 + 1;
    scratch[i] = y;
    out[i] = y ^ x;
  }
}

extern "C" __global__ void leaky(const u32 *in, const u32 *scratch, u32 *out, u64 n) {
  for (u64 i = thread_index(); i < n; i += thread_count()) out[i] = in[i] + scratch[i];
}
