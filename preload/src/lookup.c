// The three ways in which a program gets one of the driver's functions: by
// linking, by dlsym and by cuGetProcAddress. Each gives it a hook instead.
#define _GNU_SOURCE
#include <string.h>

#include "forms.h"
#include "inline.h"

enum {
#define X(name, since, until, suffix, ...) FORM_##name##suffix,
  FORMS_ON_STREAMS(X) OTHER_FORMS(X)
#undef X
  FORMS
};

static const struct form forms[FORMS] = {
#define X(name, since, until, suffix, per_thread, ...) \
  {#name, since, until, #name #suffix, #name #suffix #per_thread, __VA_ARGS__},
    FORMS_ON_STREAMS(X)
#undef X
#define X(name, since, until, suffix, hook, call) {#name, since, until, #name #suffix, NULL, hook, call, -1, -1},
        OTHER_FORMS(X)
#undef X
};

// A real function behind one of ours. A form can have several: another preloaded
// library's wrapper, say, and the driver's own function, which that wrapper calls.
struct binding {
  _Atomic uintptr_t real;
  atomic_int verdict;
};

enum { UNCHECKED, SERVED, FOREIGN };
enum { COPIES = 3 }; // the exported function, and two that are handed out

static struct binding bindings[FORMS][2][COPIES];

static THREAD_LOCAL bool inside;

static INLINE int call_hooked(struct call *call) {
  struct thread *t = call->thread;
  call->program_errno = *t->errno_place;
  int status = call->form->hook(call);
  report_return(call, status);
  SET(t->returns, t->returns + 1);
  *t->errno_place = call->program_errno;
  return status;
}

static HOT __attribute__((noinline)) int enter(unsigned index, PARAMETERS) {
  unsigned copy = index % COPIES, per_thread = index / COPIES % 2;
  const struct form *form = &forms[index / COPIES / 2];
  struct binding *b = &bindings[index / COPIES / 2][per_thread][copy];
  if (!b->real) b->real = (uintptr_t)driver_symbol(per_thread ? form->per_thread_symbol : form->symbol);
  const uintptr_t arg[] = {ARGUMENTS};
  struct call call = {.form = form, .real = (function *)b->real, .per_thread = per_thread, .arg = arg};
  if (!call.real) return NOT_INITIALIZED;
  if (form->hook == hook_get_proc_address) return form->hook(&call);
  if (inside) return call.real(ARGUMENTS);

  inside = true;
  if (b->verdict == UNCHECKED) b->verdict = driver_serves((void *)call.real) ? SERVED : FOREIGN;
  if (b->verdict == SERVED) call.thread = self ? self : thread_begin();
  int status = call.thread ? call_hooked(&call) : call.real(ARGUMENTS);
  inside = false;
  return status;
}

#define ENTRY(function, form, per_thread, copy) \
  int function(PARAMETERS) { return enter((form * 2 + per_thread) * COPIES + copy, ARGUMENTS); }
#define ENTRIES(symbol, form, per_thread)                                                   \
  static ENTRY(symbol##_0, form, per_thread, 0)                                             \
  static ENTRY(symbol##_1, form, per_thread, 1)                                             \
  static ENTRY(symbol##_2, form, per_thread, 2)                                             \
  __attribute__((visibility("default"), alias(#symbol "_0"))) int symbol(PARAMETERS);

#define X(name, since, until, suffix, per_thread, ...) \
  ENTRIES(name##suffix, FORM_##name##suffix, 0) ENTRIES(name##suffix##per_thread, FORM_##name##suffix, 1)
FORMS_ON_STREAMS(X)
#undef X
#define X(name, since, until, suffix, ...) ENTRIES(name##suffix, FORM_##name##suffix, 0)
OTHER_FORMS(X)
#undef X

static function *const entries[FORMS][2][COPIES] = {
#define ALL_COPIES(symbol) {symbol##_0, symbol##_1, symbol##_2}
#define X(name, since, until, suffix, per_thread, ...) {ALL_COPIES(name##suffix), ALL_COPIES(name##suffix##per_thread)},
    FORMS_ON_STREAMS(X)
#undef X
#define X(name, since, until, suffix, ...) {ALL_COPIES(name##suffix)},
        OTHER_FORMS(X)
#undef X
};

// Returns the hook for a real function, or that itself if there is no room.
static void *hook_for(const struct form *form, bool per_thread, void *real) {
  function *const *ours = entries[form - forms][per_thread];
  report_seen(SEEN_DRIVER);
  for (int copy = 0; copy < COPIES; copy++) {
    if (real == (void *)ours[copy]) return real;
  }
  for (int copy = 1; copy < COPIES; copy++) {
    struct binding *b = &bindings[form - forms][per_thread][copy];
    uintptr_t bound = 0;
    // The check takes the loader's lock. At the first call, its holder could be waiting for the caller.
    if (atomic_compare_exchange_strong(&b->real, &bound, (uintptr_t)real) && driver_serves(real)) b->verdict = SERVED;
    if (b->real == (uintptr_t)real) return (void *)ours[copy];
  }
  return real;
}

// cuGetProcAddress(name, &address, version, flags), and from 12.0 a place for why it failed.
int hook_get_proc_address(struct call *call) {
  enum { PER_THREAD_FLAG = 2 };
  int (*real)(const char *, void **, int, uint64_t, uintptr_t) = (void *)call->real;
  const char *name = (const char *)call->arg[0];
  void **address = (void **)call->arg[1];
  int version = (int)call->arg[2];
  uint64_t flags = call->arg[3];

  int status = real(name, address, version, flags, call->arg[4]);
  if (status != OK || !*address) return status;
  for (const struct form *form = forms; form < forms + FORMS; form++) {
    if (version < form->since || (form->until && version >= form->until) || strcmp(name, form->name)) continue;
    void *known = *address; // a later version may have given the name to another function
    if (version > NEWEST_KNOWN_VERSION && real(name, &known, NEWEST_KNOWN_VERSION, flags, 0) != OK) break;
    if (known == *address) *address = hook_for(form, flags & PER_THREAD_FLAG && form->per_thread_symbol, known);
    break;
  }
  return status;
}

// Sanitizers and allocators call dlsym before anything is set up, themselves included.
#define EARLY __attribute__((no_sanitize("address", "thread", "undefined")))

EARLY static bool named_like_the_driver(const char *symbol) {
  return symbol[0] == 'c' && symbol[1] == 'u' && symbol[2] >= 'A' && symbol[2] <= 'Z';
}

static const struct form *form_of_symbol(const char *symbol, bool *per_thread) {
  for (const struct form *form = forms; form < forms + FORMS; form++) {
    *per_thread = form->per_thread_symbol && !strcmp(symbol, form->per_thread_symbol);
    if (*per_thread || !strcmp(symbol, form->symbol)) return form;
  }
  return NULL;
}

void *exported_hook(const char *symbol) {
  bool per_thread;
  const struct form *form = named_like_the_driver(symbol) ? form_of_symbol(symbol, &per_thread) : NULL;
  return form ? (void *)entries[form - forms][per_thread][0] : NULL;
}

static void *dlsym_of_form(void *library, const char *symbol) {
  bool per_thread;
  const struct form *form = form_of_symbol(symbol, &per_thread);
  void *found = next_dlsym(library, symbol);
  if (found == (void *)entries[form - forms][per_thread][0]) {
    void *next = next_dlsym(RTLD_NEXT, symbol);
    if (is_variable(next)) return next;
    if (!driver_symbol(symbol)) return next_dlsym(RTLD_NEXT, symbol); // we alone have it: fail, and leave the message
  }
  return found && !is_variable(found) ? hook_for(form, per_thread, found) : found;
}

void *(*_Atomic next_dlsym)(void *, const char *);

// Asking glibc's dlsym for the next one finds that of another preloaded library, if there is one.
EARLY void find_next_dlsym(void) {
  if (next_dlsym) return;
  void *(*of_glibc)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", OLDEST_GLIBC);
  next_dlsym = of_glibc(RTLD_NEXT, "dlsym");
}

// Returns the function that answers a call of dlsym.
EARLY __attribute__((used)) void *choose_dlsym(void *library, const char *symbol) {
  find_next_dlsym();
  bool of_driver = named_like_the_driver(symbol);
  // A library that is opened later may use the variables too, and is looked up in before it runs.
  if (of_driver || variables_found) variables_rebind();
  return of_driver && library != RTLD_NEXT && exported_hook(symbol) ? (void *)dlsym_of_form : (void *)next_dlsym;
}

// dlsym looks at its return address to know who asks, so ours must leave by a
// jump. In C that would be up to the optimiser.
__asm__(".pushsection .text\n"
        ".globl dlsym\n"
        ".type dlsym, %function\n"
        ".p2align 4\n"
        "dlsym:\n"
        ".cfi_startproc\n"
#ifdef __x86_64__
        "  endbr64\n"
        "  sub $24, %rsp\n"
        "  .cfi_adjust_cfa_offset 24\n"
        "  mov %rdi, (%rsp)\n"
        "  mov %rsi, 8(%rsp)\n"
        "  call choose_dlsym\n"
        "  mov (%rsp), %rdi\n"
        "  mov 8(%rsp), %rsi\n"
        "  add $24, %rsp\n"
        "  .cfi_adjust_cfa_offset -24\n"
        "  jmp *%rax\n"
#else
        "  hint 34\n" // bti c
        "  stp x29, x30, [sp, -32]!\n"
        "  .cfi_adjust_cfa_offset 32\n"
        "  .cfi_rel_offset x30, 8\n"
        "  stp x0, x1, [sp, 16]\n"
        "  bl choose_dlsym\n"
        "  mov x16, x0\n"
        "  ldp x0, x1, [sp, 16]\n"
        "  ldp x29, x30, [sp], 32\n"
        "  .cfi_adjust_cfa_offset -32\n"
        "  .cfi_restore x30\n"
        "  br x16\n"
#endif
        ".cfi_endproc\n"
        ".size dlsym, . - dlsym\n"
        ".popsection\n");
