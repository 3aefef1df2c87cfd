// The driver's functions that we call ourselves.
#define _GNU_SOURCE
#include <errno.h>

#include "preload.h"

struct driver cu;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// The handle is never closed, so a library that we call stays loaded.
static void *loaded(const char *path) { return dlopen(path, RTLD_LAZY | RTLD_NOLOAD); }

// Drops the message of a look-up that failed, which is not the program's.
static void tidy(int program_errno) {
  dlerror();
  errno = program_errno;
}

void *driver_symbol(const char *symbol) {
  int program_errno = errno;
  find_next_dlsym();
  void *found = next_dlsym(RTLD_NEXT, symbol);
  if (is_variable(found)) found = NULL;
  void *library = found ? NULL : loaded("libcuda.so.1"); // opened by a library that keeps it to itself
  if (library) found = next_dlsym(library, symbol);
  tidy(program_errno);
  return found;
}

static bool load(struct driver *d, void *library) {
  bool whole = true;
#define X(name, optional, symbol, ...)         \
  *(void **)&d->name = next_dlsym(library, #symbol); \
  whole &= optional || d->name;
  DRIVER_CALLS(X)
#undef X
  return whole;
}

static bool load_around(struct driver *d, void *real) {
  Dl_info info;
  void *library = dladdr(real, &info) ? loaded(info.dli_fname) : NULL;
  if (library && load(d, library)) return true;
  library = loaded("libcuda.so.1"); // real is another library's wrapper
  return library && load(d, library);
}

bool driver_serves(void *real) {
  int program_errno = errno;
  struct driver found;
  bool whole = load_around(&found, real);
  tidy(program_errno);
  if (!whole) return false;

  pthread_mutex_lock(&lock);
  if (!cu.event_query) cu = found;
  bool same = cu.event_query == found.event_query;
  pthread_mutex_unlock(&lock);
  return same;
}

void driver_after_fork(void) { lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER; }

// The statuses after which a context is of no more use.
bool driver_broken(int status) {
  switch (status) {
  case 214: case 220: case 226: case 700: case 702: case 710: case 714: case 715:
  case 716: case 717: case 718: case 719: case 721: case 810: case 911:
    return true;
  }
  return false;
}

bool scope_open(struct scope *scope) {
  *scope = (struct scope){.mode = CAPTURE_RELAXED};
  return cu.capture_mode(&scope->mode) == OK;
}

bool scope_enter(struct scope *scope, handle context) {
  if (cu.current(&scope->previous) != OK) return false;
  if (scope->previous == context) return true;
  return scope->switched = cu.set_current(context) == OK;
}

void scope_leave(struct scope *scope) {
  if (scope->switched) cu.set_current(scope->previous);
  scope->switched = false;
}

void scope_close(struct scope *scope) {
  int mode = scope->mode;
  scope_leave(scope);
  cu.capture_mode(&mode);
}
