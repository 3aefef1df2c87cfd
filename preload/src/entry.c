// Getting the hooks in front of the driver, and behind everybody else.
//
// The library exports none of the driver's names. When the driver is loaded, it changes the driver's
// own table of symbols to give the hooks, and the driver's import of sched_yield to give ours. So
// whoever finds one of the driver's functions, in any way, finds its hook, and nothing else is touched.
// docs/architecture.md has the other ways in, and why they were not taken.
#include "hooks.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "objects.h"
#include "sleep.h"

#define EXPORT __attribute__((visibility("default")))

static bool started, debug;
static const Elf64_Dyn *loaded[DRIVERS]; // tells which object each driver is

// With GPURING_DEBUG set, says what was found and hooked.
static __attribute__((format(printf, 1, 2))) void say(const char *format, ...) {
  char text[1024];
  va_list arguments;
  if (!debug) return;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  dprintf(2, "gpuring: debug: %s: %s\n", program_invocation_short_name, text);
}

static void start(void) {
  if (started) return;
  started = true;
  const char *level = getenv("GPURING_DEBUG");
  debug = level && *level && strcmp(level, "0");
  sleep_read_settings();
  bool found = record_open();
  say("the library is loaded, and %s", found ? "reports to the launcher" : "has no launcher to report to");
  if (!settings.polls) return;
  record_prepare();
  sleep_prepare();
}

static bool begins(const char *text, const char *prefix) { return !strncmp(text, prefix, strlen(prefix)); }

struct search {
  const Elf64_Dyn *dynamic;
  struct object object;
  bool in_use[DRIVERS];
  bool yields, looks_up;
  int driver, bound;
};

static void find_object(const struct object *o, void *context) {
  struct search *s = context;
  if (o->dynamic == s->dynamic) s->object = *o;
  for (int i = 0; i < DRIVERS; i++) s->in_use[i] |= o->dynamic == loaded[i] && o->dynamic != s->dynamic;
}

static void note_import(const struct object *o, const char *symbol, void **place, void *context) {
  (void)o, (void)place;
  struct search *s = context;
  s->yields |= !strcmp(symbol, "sched_yield");
  s->looks_up |= !strcmp(symbol, "dlsym") || !strcmp(symbol, "dlvsym");
}

static void replace_yield(const struct object *o, const char *symbol, void **place, void *ours) {
  if (!strcmp(symbol, "sched_yield") && !objects_store(o, place, ours)) say("cannot change the sched_yield of %s", o->path);
}

static void rebind_import(const struct object *o, const char *symbol, void **place, void *context) {
  struct search *s = context;
  void *hook = symbol[0] == 'c' && symbol[1] == 'u' ? hooks_find(s->driver, LOAD(*place)) : NULL;
  if (hook) s->bound += objects_store(o, place, hook);
}

static void rebind_object(const struct object *o, void *context) { objects_each_import(o, rebind_import, context); }

static bool is_function(const Elf64_Sym *s) { return s->st_shndx != SHN_UNDEF && ELF64_ST_TYPE(s->st_info) == STT_FUNC; }

// Returns how many functions have a hook now, or -1.
static int replace_exports(const struct object *o, int driver) {
  size_t count = objects_count_symbols(o);
  int hooked = 0;
  if (!objects_unprotect(o, o->symbols, count * sizeof *o->symbols, true)) return -1;
  for (Elf64_Sym *s = o->symbols; s < o->symbols + count; s++) {
    const char *name = o->names + s->st_name;
    if (!is_function(s) || !begins(name, "cu") || name[2] < 'A' || name[2] > 'Z') continue;
    void *hook = hooks_add(driver, name, (void *)(o->base + s->st_value));
    if (hook) STORE(s->st_value, (uintptr_t)hook - o->base);
    hooked += hook != NULL;
  }
  objects_unprotect(o, o->symbols, count * sizeof *o->symbols, false);
  return hooked;
}

static void hook_driver(const Elf64_Dyn *dynamic) {
  struct search s = {.dynamic = dynamic};
  const struct object *o = &s.object;
  objects_each(find_object, &s);
  objects_each_import(o, note_import, &s);
  record_seen(SEEN_DRIVER);
  if (s.looks_up && !s.yields) {
    say("%s looks functions up and never yields, so it forwards to the driver, and is left alone", o->path);
    return;
  }
  while (s.driver < DRIVERS && s.in_use[s.driver]) s.driver++;
  int hooked = -1;
  if (s.driver < DRIVERS) {
    record_prepare();
    sleep_prepare();
    hooks_forget(s.driver);
    loaded[s.driver] = dynamic;
    hooked = replace_exports(o, s.driver);
  }
  if (hooked < 0) {
    record_seen(SEEN_UNHOOKED);
    say("cannot hook %s: %s", o->path, s.driver < DRIVERS ? strerror(errno) : "too many libraries have the driver's name");
    return;
  }
  objects_each_import(o, replace_yield, sleep_driver_yields);
  objects_each(rebind_object, &s); // those that were loaded with it may be bound to it already
  say("%s is the driver: %d functions are hooked, %d bindings to them were made already, and it %s sched_yield", o->path, hooked,
      s.bound, s.yields ? "imports" : "does not import");
}

// Its name is like libcuda.so.1 or libcuda_real.so, but not libcudart.so, and it has cuInit.
static bool is_the_driver(const struct object *o) {
  if (!begins(o->soname, "libcuda") || !strchr("._-", o->soname[strlen("libcuda")])) return false;
  for (const Elf64_Sym *s = o->symbols, *end = s + objects_count_symbols(o); s < end; s++) {
    if (is_function(s) && !strcmp(o->names + s->st_name, "cuInit")) return true;
  }
  return false;
}

// The _init of every library calls __gmon_start__ if that exists, for gprof's sake: once the library is relocated, and
// before its constructors. It is the one way to learn of a load that does not stand in front of dlopen.
static void object_loaded(void) {
  KEEP_ERRNO;
  struct object o;
  if ((!started && !environ) || !objects_find(__builtin_return_address(0), &o)) return;
  start();
  if (begins(o.soname, "libamdhip64")) record_seen(SEEN_HIP);
  if (is_the_driver(&o)) {
    hook_driver(o.dynamic);
  } else if (settings.polls && o.dynamic != _DYNAMIC) {
    struct search s = {.dynamic = o.dynamic};
    objects_each(find_object, &s);
    objects_each_import(&s.object, replace_yield, sleep_program_yields);
  }
}

EXPORT void __gmon_start__(void) __attribute__((alias("object_loaded")));

__attribute__((constructor)) static void check_entry(void) {
  KEEP_ERRNO;
  void (*volatile first)(void) = __gmon_start__;
  start();
  if (first == object_loaded) return;
  record_seen(SEEN_UNHOOKED);
  say("no library is seen to load, since __gmon_start__ is another's, as in a program built with -pg");
}

// AddressSanitizer refuses to start behind a preloaded library, in case that hides its functions. This hides none.
EXPORT const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }
