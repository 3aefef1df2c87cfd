// What the cases share. They run on the CUDA stand-in with the library preloaded,
// and play the launcher too: they read the shared memory to see what it did.
#ifndef RIG_H
#define RIG_H

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../src/layout.h"

typedef uintptr_t handle;
enum { LEGACY = 1, PER_THREAD = 2, NON_BLOCKING = 1, BLOCKING_EVENT = 1, NO_TIMING = 2, GLOBAL = 0, RELAXED = 2 };

#define CASE(name)                                                            \
  static void name(void);                                                     \
  __attribute__((constructor)) static void add_##name(void) { add_case(#name, name); } \
  static void name(void)

#define EQUAL(got, want) equal((long long)(got), (long long)(want), #got, __FILE__, __LINE__)
#define TRUE(holds) EQUAL(!!(holds), 1)
#define OK(call) EQUAL(call, 0)
#define AWAIT(holds) for (int naps_ = 0; !(holds); usleep(200)) equal(++naps_ < 100000, 1, #holds, __FILE__, __LINE__)
#define READ(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)

// Calls the driver as a program does, by the route that was chosen; or one of the stand-in's own functions.
#define CU(symbol, ...) ((int (*)())routed(#symbol))(__VA_ARGS__)
#define RAW(symbol, ...) ((int (*)())raw(#symbol))(__VA_ARGS__)

extern struct shared *shared;
extern const char *route; // dlsym, address or per-thread
extern handle context;
extern uint64_t on_device; // 8 bytes
extern char **arguments;

void add_case(const char *name, void (*run)(void));
void equal(long long got, long long want, const char *what, const char *file, int line);
void *routed(const char *symbol);
void *raw(const char *symbol);

// Makes a device's primary context current and prepares it, or prepares the current one.
void use_device(int device);
void prepare_context(void);
handle new_stream(unsigned flags);
handle new_event(unsigned flags);

// A gate is a kernel that runs until it is opened, or for two minutes.
typedef uint64_t *gate;
gate launch_gate(handle stream);
void open_gate(gate g);
bool is_open(gate g);
// Launches a kernel that leaves a value other than 0 in on_device.
void launch_store(handle stream);
// Launches a kernel that runs for so long.
void launch_busy(handle stream, uint64_t ns);

struct shared_process *me(void);
// The record of the one thread that is in a call, or NULL.
struct shared_thread *in_a_call(void);
bool is_named(uint64_t name, const char *text);
uint64_t sleeps(void);
int calls(const char *symbol);

// Runs wait(on) on this thread. Once the library has slept in it, another thread
// runs meanwhile(on), if that is not NULL, and opens the gate. Returns wait's result.
typedef int action(handle on);
int sleep_through(gate g, action *wait, action *meanwhile, handle on);

// Runs an action on a thread of its own, in the same context.
struct job {
  pthread_t thread;
  action *act;
  handle on, context;
  int result, ended;
};
void start(struct job *job, action *act, handle on);
int finish(struct job *job);

action open_once_looked_at, sync_stream, sync_event, sync_context, copy_back;

#endif
