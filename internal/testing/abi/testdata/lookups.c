// Usage: lookups DRIVER NAME... For each name it prints whose function dlsym gives, and
// cuGetProcAddress for the usual form and the per-thread one.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>

int main(int count, char **arguments) {
  void *driver = dlopen(arguments[1], RTLD_NOW);
  int (*get)(const char *, void **, int, uint64_t, int *) = driver ? dlsym(driver, "cuGetProcAddress_v2") : NULL;
  if (!get || get("cuGetProcAddress", (void **)&get, 12000, 0, NULL)) return 1;
  for (int i = 2; i < count; i++) {
    void *found[3] = {dlsym(driver, arguments[i])};
    for (int way = 0; way < 3; way++) {
      Dl_info info;
      if ((way && get(arguments[i], &found[way], 12080, (uint64_t)way, NULL)) || !dladdr(found[way], &info)) return 1;
      printf("%s %s\n", arguments[i], info.dli_fname);
    }
  }
}
