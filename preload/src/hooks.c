#include "hooks.h"

#include "sleep.h"
#include "table.h"

// Hooks are in groups, each with its own way in. Those that programs call most come first, and so share a page.
#define CONFIGURED_FROM 16
#define QUESTIONS_FROM 24
#define WATCHED_FROM 64
#define SELDOM_FROM 768
#define HOOKS 3072
struct driver drivers[DRIVERS];
static uint16_t by_address[DRIVERS][HOOKS + 1]; // numbers plus 1, by hash; some place stays free
static const char *symbols[HOOKS];
struct hook hooks[HOOKS];
HOT_DATA bool launches_block;

// Hook n is a few instructions that put n into the fifth floating-point argument, and jump to its group's function in calls.c.
// UCX hooks a function by moving its first instructions, and knows how to move these.
#ifdef __x86_64__
#define THUNK "mov $number, %eax; jmp"
#define WAY_IN "movd %eax, %xmm4; jmp"
#else
#define THUNK "hint 34; mov w16, number; b" // that hint is bti c
#define WAY_IN "fmov s4, w16; b"
#endif
#define TEXT_OF(number) #number
#define THUNKS(until, label) ".rept " TEXT_OF(until) " - number\n" THUNK " " label "\n.p2align 4\n.set number, number + 1\n.endr\n"
enum { THUNK_BYTES = 16 };
HIDDEN extern char hooks_thunks[];
__asm__(".pushsection .text.sorted.thunks, \"ax\"\n"
        ".globl hooks_thunks\n"
        ".hidden hooks_thunks\n"
        ".cfi_startproc\n"
        "1: " WAY_IN " calls_launch\n"
        "2: " WAY_IN " calls_launch_configured\n"
        "3: " WAY_IN " calls_question\n"
        "4: " WAY_IN " calls_enter\n"
        ".p2align 4\n"
        "hooks_thunks:\n"
        ".set number, 0\n" THUNKS(CONFIGURED_FROM, "1b") THUNKS(QUESTIONS_FROM, "2b") THUNKS(WATCHED_FROM, "3b") THUNKS(HOOKS, "4b")
        ".cfi_endproc\n"
        ".popsection\n");

static bool fits(const char *pattern, const char *symbol) {
  while (*pattern && *pattern == *symbol) pattern++, symbol++;
  return *pattern == '*' || (!*pattern && (!*symbol || !strcmp(symbol, "_ptsz") || !strcmp(symbol, "_ptds")));
}

static const struct row *row_of(const char *symbol) {
  const struct row *row = rows;
  while (!fits(row->symbol, symbol)) row++;
  return row;
}

void hooks_forget(int driver) {
  const char *blocking = getenv("CUDA_LAUNCH_BLOCKING");
  launches_block = blocking && *blocking == '1';
  memset(&drivers[driver], 0, sizeof *drivers);
  memset(by_address[driver], 0, sizeof *by_address);
  for (struct hook *h = hooks; h < hooks + HOOKS; h++) {
    if (h->real && h->driver == driver) h->real = NULL;
  }
}

static uint16_t *entry_of(int driver, const void *real) {
  for (uint64_t probe = (uint32_t)mix(0, (word)real);; probe++) {
    uint16_t *entry = &by_address[driver][probe % LENGTH(*by_address)];
    if (!*entry || (void *)hooks[*entry - 1].real == real) return entry;
  }
}

void *hooks_find(int driver, const void *real) {
  size_t entry = *entry_of(driver, real);
  return entry ? hooks_thunks + (entry - 1) * THUNK_BYTES : NULL;
}

// What a wait in such a call is, or NO_CALL if the call needs no context.
static enum waiting_in waiting_in(enum kind kind) {
  if (among(kind, LAUNCH, RECORD)) return IN_QUEUING;
  if (among(kind, COPY, COPY_SHAPE)) return IN_COPY;
  if (among(kind, SYNC_STREAM, SYNC)) return IN_SYNC;
  return among(kind, FILL, QUERY_STREAM) ? IN_CALL : NO_CALL;
}

void *hooks_add(int driver, const char *symbol, void *real) {
#define X(name, ...) \
  if (!strcmp(symbol, #name)) drivers[driver].name = real;
  OWN_CALLS(X)
#undef X
  const struct row *row = row_of(symbol);
  enum kind kind = row->kind == FILL && strstr(symbol, "Async") ? QUEUE : row->kind;
  void *known = hooks_find(driver, real); // under another name
  if (known || kind == NO_HOOK) return known;
  size_t n = kind == PLAIN || kind == COMPILE ? SELDOM_FROM : WATCHED_FROM, end = HOOKS;
  if (kind == LAUNCH) n = 0, end = CONFIGURED_FROM;
  if (kind == LAUNCH_CONFIG) n = CONFIGURED_FROM, end = QUESTIONS_FROM;
  if (among(kind, STATUS, GET_ADDRESS)) n = QUESTIONS_FROM, end = WATCHED_FROM;
  while (n < end && hooks[n].real) n++;
  if (n == end) return NULL;
  symbols[n] = symbol;
  hooks[n] = (struct hook){real, 0, (uint8_t)driver, kind, waiting_in(kind), (int8_t)row->argument};
  *entry_of(driver, real) = (uint16_t)(n + 1);
  return hooks_find(driver, real);
}

void hooks_name(struct hook *h) {
  const char *symbol = symbols[h - hooks];
  bool may_compile = h->kind >= COMPILE || among(h->kind, LAUNCH, LAUNCH_CONFIG);
  record_seen(SEEN_HOOK);
  STORE(h->call, CALL_ANY | record_name(NAME_CALL, symbol, strcspn(symbol, "_")) | (may_compile ? CALL_MAY_COMPILE : 0));
}

flags_call *hooks_flags(const struct hook *h) { return row_of(symbols[h - hooks])->flags; }
