// Goes through each way into the hooks. Built with -DDRIVER it is a driver, and otherwise a
// program that takes the paths of three copies of that. It prints how many waits it made.
#include <dlfcn.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef long word;
typedef int function(word, word, word, word, word, word, word, word, word, word, word);

// All that the driver has of the small groups.
#define BOTH(X, name) X(name) X(name##_ptsz)
#define NAMES(X) \
  BOTH(X, cuLaunchKernel) BOTH(X, cuLaunchCooperativeKernel) BOTH(X, cuLaunchKernelEx) BOTH(X, cuStreamIsCapturing) \
  BOTH(X, cuStreamGetCaptureInfo) BOTH(X, cuStreamGetCaptureInfo_v2) BOTH(X, cuStreamGetCaptureInfo_v3) \
  X(cuDevicePrimaryCtxGetState) X(cuGetProcAddress) X(cuGetProcAddress_v2)

#ifdef DRIVER
extern "C" {
word got[11];
void (*meanwhile)();
int cuInit() { return 0; }
int cuCtxSynchronize() { return 0; }
#define X(name) \
  int name(word a, word b, word c, word d, word e, word f, word g, word h, word i, word j, word k) { \
    word all[] = {a, b, c, d, e, f, g, h, i, j, k}; \
    memcpy(got, all, sizeof all); \
    if (meanwhile) meanwhile(); \
    return 0; \
  }
NAMES(X)
}
#else
#define TRUE(holds) ((holds) ? (void)0 : exit(fprintf(stderr, "line %d: %s\n", __LINE__, #holds) != 0))

static void *driver;
static word config[8], sent[] = {(word)config, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
static jmp_buf back;
static int waits;

static void *call(void *name) {
  word *a = sent;
  TRUE(!((function *)dlsym(driver, (char *)name))(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]));
  return NULL;
}

// It counts only if the thread is in no call.
static void wait() { waits++, call((void *)"cuCtxSynchronize"); }

static void *call_then_wait(void *name) {
  struct last {
    ~last() { wait(); }
  } last;
  return call(name);
}

static void enter_and_leave(const char *symbol, size_t words) {
  void *name = (void *)symbol;
  auto &meanwhile = *(void (**)())dlsym(driver, "meanwhile");
  call_then_wait(name);
  TRUE(!memcmp(dlsym(driver, "got"), sent, words * sizeof(word)));

  meanwhile = [] { throw 1; };
  try { call_then_wait(name); } catch (int) {}

  meanwhile = [] { longjmp(back, 1); };
  if (!setjmp(back)) call(name);
  wait();

  meanwhile = [] { pthread_cancel(pthread_self()), pthread_testcancel(); };
  pthread_t thread;
  TRUE(!pthread_create(&thread, NULL, call_then_wait, name) && !pthread_join(thread, NULL));
  meanwhile = NULL;
}

// Calls f with nothing readable above its return address. On arm64 a question has nothing on the stack.
static void call_at_end_of_stack([[maybe_unused]] void *f) {
#ifdef __x86_64__
  char *stack = (char *)mmap(NULL, 2 << 16, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  TRUE(!mprotect(stack, 1 << 16, PROT_READ | PROT_WRITE));
  stack += 1 << 16;
  asm volatile("xchg %%rsp, %%rbx; call *%%rax; xchg %%rsp, %%rbx"
               : "+a"(f), "+b"(stack)::"rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11", "memory");
#endif
}

static bool is_hooked(const char *symbol) {
  Dl_info found;
  return dladdr(dlsym(driver, symbol), &found) && !strstr(found.dli_fname, "libcuda");
}

int main(int, char **paths) {
  void *drivers[3] = {};
  for (int i = 0; i < 60; i++) {
    if (drivers[i % 3]) TRUE(!dlclose(drivers[i % 3]) && !dlopen(paths[1 + i % 3], RTLD_NOW | RTLD_NOLOAD));
    TRUE(driver = drivers[i % 3] = dlopen(paths[1 + i % 3], RTLD_NOW));
#define X(name) TRUE(is_hooked(#name));
    NAMES(X)
  }
  enter_and_leave("cuLaunchKernel", 11);
  enter_and_leave("cuLaunchKernelEx", 4);
  enter_and_leave("cuStreamGetCaptureInfo_v2", 6);
  enter_and_leave("cuStreamGetCaptureInfo_v3", 7);
  enter_and_leave("cuStreamGetCaptureInfo_v3_ptsz", 7);
  call_at_end_of_stack(dlsym(driver, "cuStreamGetCaptureInfo"));
  printf("%d", waits);
}
#endif
