// The flag is set only when a context is made or the program sets flags, since those calls block
// beside another thread's free. d->asked has the schedule that the program chose for each context. It
// counts only while the driver says "yield", so nothing need be known of resets or of a context's end.
#include "flags.h"

#include "sleep.h"

enum { AUTO, SPIN, YIELD, SCHEDULE = 7 };

// A device has flags for its primary context before that has a handle. Setting them sets the context's
// too, but not the other way round. So a device has two entries, under small numbers, and the entry
// under the handle holds the second number, shifted past the schedule.
enum { PRIMARY_SHIFT = 3 };

static word key_of_device(word device) { return 2 * (word)(unsigned)device + 1; }

static word key_of_primary(word device) { return key_of_device(device) + 1; }

// Handles are addresses, which the driver reuses. If more than the table holds were ever alive, the last entry is shared.
static struct asked *entry(struct driver *d, word key) {
  struct asked *e = d->asked;
  for (; e < d->asked + LENGTH(d->asked) - 1; e++) {
    word found = LOAD(e->context);
    if ((!found && __atomic_compare_exchange_n(&e->context, &found, key, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) || found == key) break;
  }
  return e;
}

static struct asked *current_entry(struct driver *d) {
  KEEP_ERRNO;
  word context = 0;
  if (d->cuCtxGetCurrent) d->cuCtxGetCurrent(&context);
  struct asked *e = entry(d, context);
  unsigned primary = LOAD(e->schedule) >> PRIMARY_SHIFT;
  return primary ? entry(d, primary) : e;
}

static bool spins(word flags) { return (flags & SCHEDULE) <= SPIN; }

static word with_yield(word flags) { return spins(flags) ? (flags & ~(word)SCHEDULE) | YIELD : flags; }

static void note(struct asked *e, word flags) {
  STORE(e->schedule, (unsigned)(flags & SCHEDULE));
  if ((flags & SCHEDULE) == YIELD) STORE(settings.program_yields, true);
}

static void note_primary(struct driver *d, word device, word flags) {
  note(entry(d, key_of_device(device)), flags);
  note(entry(d, key_of_primary(device)), flags);
}

static void show(const struct asked *e, unsigned *flags) {
  if ((*flags & SCHEDULE) == YIELD) *flags = (*flags & ~SCHEDULE) | (LOAD(e->schedule) & SCHEDULE);
}

static word call(function *real, const word *a) { return real(WORDS(a), 0, 0, 0, 0); }

word flags_set(struct driver *d, function *real, word *a, int at) {
  word flags = a[at];
  a[at] = with_yield(flags);
  word status = call(real, a);
  if ((int)status == OK) note(current_entry(d), flags);
  return status;
}

word flags_set_primary(struct driver *d, function *real, word *a, int at) {
  struct asked *e = entry(d, key_of_device(a[0]));
  word flags = a[at];
  a[at] = with_yield(flags);
  STORE(e->setting, (unsigned)flags);
  __atomic_fetch_add(&e->sets_begun, 1, __ATOMIC_SEQ_CST);
  word status = call(real, a);
  if ((int)status == OK) note_primary(d, a[0], flags);
  __atomic_fetch_add(&e->sets_ended, 1, __ATOMIC_SEQ_CST);
  return status;
}

word flags_create(struct driver *d, function *real, word *a, int at) {
  word flags = a[at];
  a[at] = with_yield(flags);
  word status = call(real, a);
  if ((int)status == OK) note(entry(d, *(word *)a[0]), flags);
  return status;
}

word flags_get(struct driver *d, function *real, word *a, int at) {
  word status = call(real, a);
  if ((int)status == OK) show(current_entry(d), (unsigned *)a[at]);
  return status;
}

HOT void flags_show_primary(struct driver *d, word device, unsigned *flags) { show(entry(d, key_of_device(device)), flags); }

// at is which argument holds the device. A lock would hold one thread back while another's call blocks. So the
// flags are left to a thread that is setting them, and set again as it asked if it began meanwhile.
word flags_retain(struct driver *d, function *real, word *a, int at) {
  word status = call(real, a);
  if ((int)status != OK || !d->cuDevicePrimaryCtxGetState || !d->cuDevicePrimaryCtxSetFlags_v2) return status;
  KEEP_ERRNO;
  STORE(entry(d, *(word *)a[0])->schedule, (unsigned)key_of_primary(a[at]) << PRIMARY_SHIFT);
  struct asked *e = entry(d, key_of_device(a[at]));
  unsigned flags, sets = LOAD(e->sets_ended);
  if (LOAD(e->sets_begun) != sets || d->cuDevicePrimaryCtxGetState((int)a[at], &flags, &(int){0}) != OK || !spins(flags)) return status;
  for (;;) {
    note_primary(d, a[at], flags);
    d->cuDevicePrimaryCtxSetFlags_v2((int)a[at], (unsigned)with_yield(flags));
    if (LOAD(e->sets_begun) == sets) return status;
    sets = LOAD(e->sets_begun);
    flags = LOAD(e->setting);
  }
}
