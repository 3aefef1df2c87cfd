// A program under sharer.c with a quota of 64 MiB, on the stand-in or a GPU. It links the driver, or
// built with -DBY_ADDRESS finds it as the runtime does. It prints what it was allowed, and what the sharer saw.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>

typedef uintptr_t word;
typedef int function(word, word, word, word, word, word, word, word, word, word, word);

#ifdef BY_ADDRESS
static function *find(const char *name) {
  function *found = NULL;
  int (*get)(const char *, function **, int, uint64_t, int *) = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuGetProcAddress_v2");
  get(name, &found, 12000, 0, NULL);
  return found;
}
#define FIND(name, suffix) find(#name)
#else
#define FIND(name, suffix) ({ extern function name##suffix; name##suffix; })
#endif
#define CU(name, suffix, ...) \
  ({ word a[11] = {__VA_ARGS__}; FIND(name, suffix)(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]); })

int main(int count, char **arguments) {
  static char ptx[1 << 16];
  FILE *file = count == 2 ? fopen(arguments[1], "r") : NULL;
  if (!file || !fread(ptx, 1, sizeof ptx - 1, file)) return 2;
  word context, module, busy, memory, values[3] = {20000000}, parameters[] = {(word)values, (word)&values[1], (word)&values[2]};
  unsigned flags = 99;
  int failed = CU(cuInit, , 0) || CU(cuDevicePrimaryCtxRetain, , (word)&context) || CU(cuCtxSetCurrent, , context) ||
               CU(cuModuleLoadData, , (word)&module, (word)ptx) || CU(cuModuleGetFunction, , (word)&busy, module, (word) "busy") ||
               CU(cuCtxGetFlags, , (word)&flags);
  for (int i = 0; i < 5 && !failed; i++) failed = CU(cuLaunchKernel, , busy, 1, 1, 1, 1, 1, 1, 0, 0, (word)parameters) || CU(cuStreamSynchronize, , 0);
  int within = CU(cuMemAlloc, _v2, (word)&memory, 48 << 20), beyond = CU(cuMemAlloc, _v2, (word)&memory, 48 << 20);
  int *launches = dlsym(RTLD_DEFAULT, "sharer_launches") ?: dlsym(dlopen("libcuda.so.1", RTLD_NOW), "sharer_launches");
  printf("schedule %u, within the quota %d, beyond it %d, launches seen %d\n", flags & 7, within, beyond, launches ? *launches : -1);
  return failed;
}
