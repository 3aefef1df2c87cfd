// Gives a library its variables back.
//
// A loader such as cuew keeps the driver's functions in variables of the same names.
// In a shared library, the dynamic linker binds those names to our hooks, which come
// first, and the library would write into our code. It must call dlsym before it has
// anything to write, so that is when its relocations are put right.
#define _GNU_SOURCE
#include <errno.h>
#include <limits.h>
#include <link.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "preload.h"

atomic_bool variables_found;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; // while a read-only page is writable
static atomic_ullong loads_checked;

// A program or library that is loaded.
struct object {
  uintptr_t base, read_only, read_only_end;
  const Elf64_Rela *next, *end; // its relocations, but for those of calls
  const Elf64_Sym *symbols;
  const char *names;
};

static void read_dynamic(struct object *o, const Elf64_Dyn *d) {
  size_t count = 0, unnamed = 0;
  for (; d->d_tag != DT_NULL; d++) {
    // The linker has added the base, unless the section is read-only.
    const void *address = (void *)(d->d_un.d_ptr + (d->d_un.d_ptr < o->base ? o->base : 0));
    if (d->d_tag == DT_RELA) o->next = address;
    if (d->d_tag == DT_SYMTAB) o->symbols = address;
    if (d->d_tag == DT_STRTAB) o->names = address;
    if (d->d_tag == DT_RELASZ) count = d->d_un.d_val / sizeof *o->next;
    if (d->d_tag == DT_RELACOUNT) unnamed = d->d_un.d_val;
  }
  if (!o->next) return;
  o->end = o->next + count;
  o->next += unnamed;
}

static uintptr_t page_of(uintptr_t address) { return address & -(uintptr_t)getpagesize(); }

static struct object read_object(const struct dl_phdr_info *info) {
  struct object o = {.base = info->dlpi_addr};
  for (const Elf64_Phdr *p = info->dlpi_phdr; p < info->dlpi_phdr + info->dlpi_phnum; p++) {
    uintptr_t start = o.base + p->p_vaddr;
    if (p->p_type == PT_DYNAMIC) read_dynamic(&o, (void *)start);
    if (p->p_type == PT_GNU_RELRO) o.read_only = page_of(start), o.read_only_end = page_of(start + p->p_memsz);
  }
  return o;
}

// Moves on to a relocation that has a hook's name and may mean a variable, and returns the name.
static const char *next_suspect(struct object *o) {
  for (; o->next < o->end; o->next++) {
    const Elf64_Sym *symbol = &o->symbols[ELF64_R_SYM(o->next->r_info)];
    const char *name = o->names + symbol->st_name;
    if (ELF64_ST_TYPE(symbol->st_info) != STT_FUNC && exported_hook(name)) return name;
  }
  return NULL;
}

bool is_variable(const void *address) {
  Dl_info info;
  const Elf64_Sym *symbol = NULL;
  if (address) dladdr1(address, &info, (void **)&symbol, RTLD_DL_SYMENT);
  return symbol && ELF64_ST_TYPE(symbol->st_info) == STT_OBJECT;
}

static void store(const struct object *o, void **place, void *value) {
  uintptr_t page = page_of((uintptr_t)place);
  bool read_only = page >= o->read_only && page < o->read_only_end;
  pthread_mutex_lock(&lock);
  if (!read_only || !mprotect((void *)page, 1, PROT_READ | PROT_WRITE)) __atomic_store_n(place, value, __ATOMIC_RELEASE);
  if (read_only) mprotect((void *)page, 1, PROT_READ);
  pthread_mutex_unlock(&lock);
}

// Opening the object waits until it is wholly loaded, and keeps it so.
static void rebind(struct object *o, const char *path) {
  void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
  if (!library) return;
  for (const char *name; (name = next_suspect(o)); o->next++) {
    void **place = (void **)(o->base + o->next->r_offset);
    if (__atomic_load_n(place, __ATOMIC_ACQUIRE) != exported_hook(name)) continue;
    void *variable = next_dlsym(RTLD_NEXT, name);
    if (!is_variable(variable) && !is_variable(variable = next_dlsym(library, name))) continue;
    store(o, place, variable);
    variables_found = true;
  }
  dlclose(library);
}

struct search {
  unsigned long long loads; // how many there had been at the start
  unsigned passed, skip;
  struct object object;
  char path[PATH_MAX];
};

enum { GO_ON, SUSPECT, NOTHING_NEW };

// It runs under a lock of the linker's, beside which dlopen and dlsym can deadlock.
static int find_suspect(struct dl_phdr_info *info, size_t size, void *data) {
  (void)size;
  struct search *s = data;
  if (!s->loads && (s->loads = info->dlpi_adds) == loads_checked) return NOTHING_NEW;
  if (s->passed++ < s->skip) return GO_ON;
  s->object = read_object(info);
  return next_suspect(&s->object) && memccpy(s->path, info->dlpi_name, 0, sizeof s->path) ? SUSPECT : GO_ON;
}

void variables_rebind(void) {
  static __thread bool inside __attribute__((tls_model("initial-exec"))); // another library's dlopen may call dlsym
  if (inside) return;
  inside = true;
  int program_errno = errno;
  struct search s = {0};
  for (; dl_iterate_phdr(find_suspect, &s) == SUSPECT; s.skip = s.passed, s.passed = 0) rebind(&s.object, s.path);
  loads_checked = s.loads;
  errno = program_errno;
  inside = false;
}

void variables_after_fork(void) { lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER; }
