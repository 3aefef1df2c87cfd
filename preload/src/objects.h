// Reads and changes the dynamic linker's tables in a loaded program or library.
#ifndef GPURING_OBJECTS_H
#define GPURING_OBJECTS_H

#include "base.h"

#include <link.h>

#pragma GCC visibility push(hidden)

struct object {
  const char *path, *soname; // that is the file's own name if it has none
  uintptr_t base;
  const Elf64_Dyn *dynamic;
  Elf64_Sym *symbols;
  const char *names;
  const uint32_t *hash, *gnu_hash;
  struct relocations {
    const Elf64_Rela *first, *end;
  } relocations[2]; // of data, without the relative ones; of calls

  const Elf64_Phdr *segments; // NULL unless it came from objects_each
  size_t segment_count;
};

// Finds the object whose code is at an address, with no lock. The caller must be that code, being loaded.
bool objects_find(const void *code, struct object *found);

// Calls visit for every object, under the lock that loading one also takes.
void objects_each(void (*visit)(const struct object *o, void *context), void *context);

size_t objects_count_symbols(const struct object *o);

// Calls visit for each place in which o keeps the address of a symbol.
typedef void import_visitor(const struct object *o, const char *symbol, void **place, void *context);
void objects_each_import(const struct object *o, import_visitor *visit, void *context);

// Makes some bytes of o writable as well, or puts their protection back. It fails where policy forbids that.
bool objects_unprotect(const struct object *o, const void *start, size_t bytes, bool writable);
bool objects_store(const struct object *o, void **place, void *value);

#pragma GCC visibility pop

#endif
