// Expands the tables of symbols.h beside one vendor's header, and prints a line
// for each row: "ok" or "wrong", the kind of row, and the name. A name that the
// header lacks does not compile.
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#ifdef CHECK_HIP
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#define PICK(cuda, hip) hip
#define ROWS(TABLE, TWO, ONE) TABLE(TWO, SKIP, ONE)
#else
// With this, cuda.h declares each exported symbol under its own name, where it
// would otherwise point a bare name at the newest version.
#define __CUDA_API_VERSION_INTERNAL
#include <cuda.h>
#define PICK(cuda, hip) cuda
#define ROWS(TABLE, TWO, ONE) TABLE(TWO, ONE, SKIP)
#endif

#include "symbols.h"

#define SKIP(...)

// Our type names stand for the vendor's types here, so that signatures can be
// compared exactly, and an event in the place of a stream is caught.
#define ALIAS(name, ours, theirs) typedef theirs name;
#define ALIAS2(name, ours, cuda, hip) ALIAS(name, ours, PICK(cuda, hip))
ROWS(GN_TYPES, ALIAS2, ALIAS)

static void report(int ok, const char *kind, const char *name) { printf("%s %s %s\n", ok ? "ok" : "wrong", kind, name); }

// Integers, enumerations and pointers of one size are passed alike.
#define CLASS(type) __builtin_classify_type(*(type *)0)
#define SCALAR(type) (CLASS(type) == CLASS(int) || CLASS(type) == CLASS(void *))
#define TYPE(name, ours, ...) \
  report(sizeof(ours) == sizeof(name) && _Alignof(ours) == _Alignof(name) && \
             (SCALAR(ours) ? SCALAR(name) : CLASS(ours) == CLASS(name)), \
         "type", #name);

#define CONSTANT(name, value, theirs) report((uintptr_t)(theirs) == (uintptr_t)(value), "constant", #name);
#define CONSTANT2(name, value, cuda, hip) CONSTANT(name, value, PICK(cuda, hip))

// text is the name as dlsym gets it; symbol is what the header made of it.
#define COMPARE(needed, text, symbol, result, params) \
  report(!strcmp(text, #symbol) && __builtin_types_compatible_p(__typeof__(symbol), result params), \
         needed ? "needed" : "optional", text);
#define EXPANDED(...) COMPARE(__VA_ARGS__)
#define SYMBOL(name, needed, symbol, result, params) EXPANDED(needed, #symbol, symbol, result, params)
#define SYMBOL2(name, needed, cuda, hip, result, params) EXPANDED(needed, PICK(#cuda, #hip), PICK(cuda, hip), result, params)

int main(void) {
  ROWS(GN_TYPES, TYPE, TYPE)
  ROWS(GN_CONSTANTS, CONSTANT2, CONSTANT)
  ROWS(GN_FATAL, CONSTANT2, CONSTANT)
  ROWS(GN_SYMBOLS, SYMBOL2, SYMBOL)
  return 0;
}
