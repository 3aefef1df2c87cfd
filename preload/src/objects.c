#include "objects.h"

#include <sys/mman.h>
#include <unistd.h>

#pragma weak _r_debug // musl has none

static struct object read_object(const char *path, uintptr_t base, const Elf64_Dyn *dynamic) {
  struct object o = {.path = path, .base = base, .dynamic = dynamic};
  size_t bytes[2] = {0}, relative = 0, soname = 0;
  for (const Elf64_Dyn *d = dynamic; d && d->d_tag != DT_NULL; d++) {
    // The linker has added the base, unless the section is read-only.
    void *address = (void *)(d->d_un.d_ptr + (d->d_un.d_ptr < base ? base : 0));
    switch (d->d_tag) {
    case DT_SYMTAB: o.symbols = address; break;
    case DT_STRTAB: o.names = address; break;
    case DT_HASH: o.hash = address; break;
    case DT_GNU_HASH: o.gnu_hash = address; break;
    case DT_RELA: o.relocations[0].first = address; break;
    case DT_JMPREL: o.relocations[1].first = address; break;
    case DT_RELASZ: bytes[0] = d->d_un.d_val; break;
    case DT_PLTRELSZ: bytes[1] = d->d_un.d_val; break;
    case DT_RELACOUNT: relative = d->d_un.d_val; break;
    case DT_SONAME: soname = d->d_un.d_val;
    }
  }
  for (int i = 0; i < 2; i++) {
    struct relocations *r = &o.relocations[i];
    if (r->first) *r = (struct relocations){r->first + (i ? 0 : relative), r->first + bytes[i] / sizeof *r->first};
  }
  o.soname = soname ? o.names + soname : strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
  return o;
}

// An object's code lies between its base and its dynamic section. While a library is loaded by dlopen,
// nobody else changes the list; at the program's start, the search ends among those that stay for good.
bool objects_find(const void *code, struct object *found) {
  for (const struct link_map *m = &_r_debug ? _r_debug.r_map : NULL; m; m = m->l_next) {
    if (m->l_addr > (uintptr_t)code || (uintptr_t)code >= (uintptr_t)m->l_ld) continue;
    *found = read_object(m->l_name, m->l_addr, m->l_ld);
    return true;
  }
  return false;
}

struct visitor {
  void (*visit)(const struct object *, void *);
  void *context;
};

static int visit_object(struct dl_phdr_info *info, size_t size, void *data) {
  (void)size;
  const struct visitor *v = data;
  for (const Elf64_Phdr *p = info->dlpi_phdr; p < info->dlpi_phdr + info->dlpi_phnum; p++) {
    if (p->p_type != PT_DYNAMIC) continue;
    struct object o = read_object(info->dlpi_name, info->dlpi_addr, (void *)(info->dlpi_addr + p->p_vaddr));
    o.segments = info->dlpi_phdr;
    o.segment_count = info->dlpi_phnum;
    v->visit(&o, v->context);
  }
  return 0;
}

void objects_each(void (*visit)(const struct object *, void *), void *context) {
  dl_iterate_phdr(visit_object, &(struct visitor){visit, context});
}

// Only the hash table tells. In GNU's, the last symbol ends the chain of the last bucket.
size_t objects_count_symbols(const struct object *o) {
  if (!o->gnu_hash) return o->hash ? o->hash[1] : 0;
  uint32_t count = o->gnu_hash[0], first = o->gnu_hash[1], last = 0;
  const uint32_t *buckets = o->gnu_hash + 4 + 2 * o->gnu_hash[2], *chains = buckets + count;
  for (uint32_t i = 0; i < count; i++) last = buckets[i] > last ? buckets[i] : last;
  if (last < first) return first;
  while (!(chains[last - first] & 1)) last++;
  return last + 1;
}

void objects_each_import(const struct object *o, import_visitor *visit, void *context) {
  for (int i = 0; i < 2; i++) {
    for (const Elf64_Rela *r = o->relocations[i].first; r < o->relocations[i].end; r++) {
      const Elf64_Sym *symbol = &o->symbols[ELF64_R_SYM(r->r_info)];
      void **place = (void **)(o->base + r->r_offset);
      bool is_import = symbol->st_name && symbol->st_shndx == SHN_UNDEF && ELF64_ST_TYPE(symbol->st_info) <= STT_FUNC;
      if (is_import && !r->r_addend && (uintptr_t)place % sizeof *place == 0) visit(o, o->names + symbol->st_name, place, context);
    }
  }
}

bool objects_unprotect(const struct object *o, const void *start, size_t bytes, bool writable) {
  uintptr_t at = (uintptr_t)start, page = -(uintptr_t)getpagesize();
  int protection = 0;
  for (const Elf64_Phdr *p = o->segments; p < o->segments + o->segment_count; p++) {
    uintptr_t from = o->base + p->p_vaddr, to = from + p->p_memsz;
    if (p->p_type == PT_GNU_RELRO && at >= (from & page) && at < (to & page)) {
      protection = PROT_READ;
      break;
    }
    if (p->p_type == PT_LOAD && at >= from && at < to) {
      protection = PROT_READ | (p->p_flags & PF_W ? PROT_WRITE : 0) | (p->p_flags & PF_X ? PROT_EXEC : 0);
    }
  }
  if (protection & PROT_WRITE) return true;
  return protection && !mprotect((void *)(at & page), at + bytes - (at & page), protection | (writable ? PROT_WRITE : 0));
}

bool objects_store(const struct object *o, void **place, void *value) {
  if (!objects_unprotect(o, place, sizeof *place, true)) return false;
  STORE(*place, value);
  return objects_unprotect(o, place, sizeof *place, false);
}
