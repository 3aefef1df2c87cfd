// Loads a vendor's library and answers questions from the tables in symbols.h.
#include <dlfcn.h>
#include <stdio.h>

#include "native.h"

static const struct {
  int needed;
  const char *symbol[2]; // CUDA's and HIP's
  size_t offset;
} rows[GN_CALLS] = {
#define BOTH(name, needed, cuda, hip, ...) {needed, {#cuda, #hip}, offsetof(gn_api, name)},
#define CUDA(name, needed, cuda, ...) {needed, {#cuda, NULL}, offsetof(gn_api, name)},
#define HIP(name, needed, hip, ...) {needed, {NULL, #hip}, offsetof(gn_api, name)},
    GN_SYMBOLS(BOTH, CUDA, HIP)
#undef BOTH
#undef CUDA
#undef HIP
};

static void **slot(const gn_api *api, int call) { return (void **)((char *)api + rows[call].offset); }

// dlerror's message belongs to the thread, so it is copied in the same call.
void *gn_dlopen(const char *path, char *why, size_t why_size) {
  void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!handle) {
    const char *message = dlerror();
    snprintf(why, why_size, "%s", message ? message : path);
  }
  return handle;
}

// Exact names, since cuGetProcAddress changes signatures with the version asked for.
void gn_bind(gn_api *api, void *handle, int hip) {
  api->hip = hip;
  for (int call = 0; call < GN_CALLS; call++) {
    const char *symbol = rows[call].symbol[hip];
    *slot(api, call) = symbol ? dlsym(handle, symbol) : NULL;
  }
  dlerror(); // an optional symbol's absence is not for the thread's next caller
}

int gn_first_missing(const gn_api *api) {
  for (int call = 0; call < GN_CALLS; call++) {
    if (rows[call].needed && rows[call].symbol[api->hip] && !*slot(api, call)) return call;
  }
  return -1;
}

const char *gn_call_name(int hip, int call) { return rows[call].symbol[hip]; }

const char *gn_status_name(const gn_api *api, gn_status status) {
  if (api->hip) return api->hip_error_name(status);
  if (status == GN_STUB_LIBRARY) return "CUDA_ERROR_STUB_LIBRARY"; // a stub cannot say so itself
  const char *name = NULL;
  return api->cu_error_name(status, &name) == GN_OK ? name : NULL;
}

int gn_is_fatal(int hip, gn_status status) {
  switch (status) {
#define BOTH(name, ...) case name: return 1;
#define CUDA(name, ...) case name: return !hip;
#define HIP(name, ...) case name: return hip;
    GN_FATAL(BOTH, CUDA, HIP)
  }
  return 0;
}
