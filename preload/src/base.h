// The library that `gpuring run` puts into a program. Every call goes to the driver at once.
// Contexts get the yield flag, so a waiting driver calls sched_yield between its looks, and
// that is where the thread sleeps. There is no thread of ours, and no signal handler.
//
// Each part knows only of those above it here:
//
//   rule     how long to sleep
//   record   the memory shared with the launcher; layout.h is its layout
//   sleep    the driver's sched_yield, and a thread's current wait
//   hooks    one for each of the driver's functions; with table and flags
//   calls    what each hook notes; with kernels, queries and faults
//   entry    getting the hooks in front of the driver; with objects
//
// This header comes first in every file, and holds what they all use.
#ifndef GPURING_BASE_H
#define GPURING_BASE_H

#define _GNU_SOURCE 1
#undef _FORTIFY_SOURCE // the library must load into musl programs too, and so needs nothing that only glibc has

#include <errno.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#if defined __x86_64__
#define OLDEST_GLIBC "GLIBC_2.2.5"
#elif defined __aarch64__
#define OLDEST_GLIBC "GLIBC_2.17"
#else
#error "the preload library is for x86-64 and arm64"
#endif

// glibc 2.34 gave these new versions. With the old ones, a library built there loads on 2.28.
#define OLD_VERSION(name) __asm__(".symver " #name "," #name "@" OLDEST_GLIBC)
OLD_VERSION(pthread_key_create);
OLD_VERSION(pthread_setspecific);
OLD_VERSION(_pthread_cleanup_push);
OLD_VERSION(_pthread_cleanup_pop);

// Unlike pthread_cleanup_push's, these handlers also run when a longjmp leaves their frame.
#if __has_attribute(noplt)
#define DIRECT __attribute__((noplt))
#else
#define DIRECT
#endif
DIRECT void _pthread_cleanup_push(struct _pthread_cleanup_buffer *buffer, void (*handler)(void *), void *argument);
DIRECT void _pthread_cleanup_pop(struct _pthread_cleanup_buffer *buffer, int run);

#define US INT64_C(1000)
#define MS (1000 * US)
#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define HIDDEN __attribute__((visibility("hidden")))
#define THREAD_LOCAL __attribute__((tls_model("initial-exec"))) __thread

// Between two launches a Python program runs so much code that ours leaves the nearest caches.
// So a launch costs by the cache lines and pages that it touches, and these put something on them, or keep it off.
#define INLINE inline __attribute__((always_inline))
#define SELDOM __attribute__((cold, noinline))
#define RARELY(condition) __builtin_expect(!!(condition), false)
#define HOT __attribute__((hot))
#define HOT_DATA __attribute__((section(".data")))

#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELEASE)
#define ADD(place, n) __atomic_fetch_add(&(place), n, __ATOMIC_RELAXED)

// Puts errno back when the block ends.
#define KEEP_ERRNO __attribute__((cleanup(restore_errno), unused)) int kept_errno = errno
static inline void restore_errno(const int *kept) { errno = *kept; }

static inline int64_t clock_ns(clockid_t clock) {
  struct timespec t = {0};
  clock_gettime(clock, &t);
  return t.tv_sec * 1000 * MS + t.tv_nsec;
}

static inline int64_t now(void) { return clock_ns(CLOCK_MONOTONIC); }

static inline int64_t clamp(int64_t x, int64_t least, int64_t most) { return x < least ? least : x > most ? most : x; }

static inline uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * UINT64_C(0x9e3779b97f4a7c15);
  return hash ^ hash >> 32;
}

#endif
