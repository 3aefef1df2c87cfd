// A library that keeps the driver's functions in variables of the same names, as
// cuew does. With USER it is another library, which only calls through them.
#include <dlfcn.h>
#include <stddef.h>

typedef int function();

#ifdef USER
extern function *cuStreamSynchronize;
#else
function *cuInit, *cuStreamSynchronize, *cuEventSynchronize;
function **table[] = {&cuEventSynchronize};

int load(void) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW);
  cuInit = dlsym(driver, "cuInit");
  cuStreamSynchronize = dlsym(driver, "cuStreamSynchronize");
  *table[0] = dlsym(driver, "cuEventSynchronize");
  return !cuEventSynchronize;
}
#endif

int synchronize(void *stream) { return cuStreamSynchronize(stream); }
