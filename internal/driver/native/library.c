// Loads a vendor's library and answers questions from the tables in symbols.h.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <string.h>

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

static void *loaded(const char *path) {
  void *handle = dlopen(path, RTLD_LAZY | RTLD_LOCAL | RTLD_NOLOAD);
  dlerror();
  return handle;
}

int gn_is_loaded(const char *path) {
  void *handle = loaded(path);
  if (handle) dlclose(handle);
  return handle != NULL;
}

static int read_loads(struct dl_phdr_info *object, size_t size, void *loads) {
  (void)size;
  *(unsigned long long *)loads = object->dlpi_adds;
  return 1;
}

// How many libraries the process has ever loaded.
unsigned long long gn_loads(void) {
  unsigned long long loads = 0;
  dl_iterate_phdr(read_loads, &loads);
  return loads;
}

typedef struct {
  char *text;
  size_t room, used;
} path_list;

static int add_path(struct dl_phdr_info *object, size_t size, void *data) {
  path_list *list = data;
  size = strlen(object->dlpi_name) + 1;
  if (list->used + size <= list->room) memcpy(list->text + list->used, object->dlpi_name, size);
  list->used += size;
  return 0;
}

// Lists the loaded libraries, each ended by NUL, and returns the room that takes.
size_t gn_loaded_paths(char *paths, size_t room) {
  path_list list = {paths, room, 0};
  dl_iterate_phdr(add_path, &list);
  return list.used;
}

// Whether the library itself has the symbol, and not one that it depends on.
static int defines(void *handle, const char *path, const char *symbol) {
  void *address = dlsym(handle, symbol);
  Dl_info info;
  return address && dladdr(address, &info) && strcmp(info.dli_fname, path) == 0;
}

// Returns a loaded library if it is the vendor's. One that merely stands in front
// of that has few of its calls, or else replaces dlsym to be found.
void *gn_open_if_driver(const char *path, int hip) {
  void *handle = loaded(path);
  int whole = handle != NULL;
  for (int call = 0; whole && call < GN_CALLS; call++) {
    if (rows[call].needed && rows[call].symbol[hip]) whole = defines(handle, path, rows[call].symbol[hip]);
  }
  if (handle && (!whole || defines(handle, path, "dlsym"))) {
    dlclose(handle);
    handle = NULL;
  }
  dlerror();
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
