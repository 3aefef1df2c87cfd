// The flag is set only when a context is made or the program sets flags, since those calls block
// beside another thread's free. d->asked has the schedule that the program chose for each context. It
// counts only while the driver says "yield", so nothing need be known of resets or of a context's end.
#include "flags.h"

#include "sleep.h"

enum { AUTO, SPIN, YIELD, SCHEDULE = 7 };

// A primary context has flags before it has a handle. So its entry is under its device's number
// plus one, and the entry under its handle holds that, shifted past the schedule.
enum { PRIMARY_SHIFT = 3 };

static word key_of_device(word device) { return (unsigned)device + (word)1; }

// Handles are addresses, which the driver reuses. If more than the table holds were ever alive, the last entry is shared.
static struct asked *entry(struct driver *d, word key) {
  struct asked *e = d->asked;
  for (; e < d->asked + LENGTH(d->asked) - 1; e++) {
    word found = 0;
    if (__atomic_compare_exchange_n(&e->context, &found, key, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE) || found == key) break;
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

static void show(const struct asked *e, unsigned *flags) {
  if ((*flags & SCHEDULE) == YIELD) *flags = (*flags & ~SCHEDULE) | (LOAD(e->schedule) & SCHEDULE);
}

static word call(function *real, const word *a) { return real(WORDS(a), 0, 0, 0, 0); }

static void unlock(void *lock) { pthread_mutex_unlock(lock); }

// The lock keeps the driver's flags and our entry in step among those who set them.
static word set(struct driver *d, function *real, word *a, int at, bool primary) {
  struct _pthread_cleanup_buffer cleanup;
  word flags = a[at];
  a[at] = with_yield(flags);
  pthread_mutex_lock(&d->flags_lock);
  _pthread_cleanup_push(&cleanup, unlock, &d->flags_lock);
  word status = call(real, a);
  if ((int)status == OK) note(primary ? entry(d, key_of_device(a[0])) : current_entry(d), flags);
  _pthread_cleanup_pop(&cleanup, 1);
  return status;
}

word flags_set(struct driver *d, function *real, word *a, int at) { return set(d, real, a, at, false); }

word flags_set_primary(struct driver *d, function *real, word *a, int at) { return set(d, real, a, at, true); }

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

word flags_get_primary(struct driver *d, function *real, word *a, int at) {
  word status = call(real, a);
  if ((int)status == OK) show(entry(d, key_of_device(a[0])), (unsigned *)a[at]);
  return status;
}

static bool primary_spins(struct driver *d, int device, unsigned *flags) {
  int active;
  return d->cuDevicePrimaryCtxGetState(device, flags, &active) == OK && spins(*flags);
}

// at is which argument holds the device.
word flags_retain(struct driver *d, function *real, word *a, int at) {
  struct _pthread_cleanup_buffer cleanup;
  unsigned flags;
  int device = (int)a[at];
  word status = call(real, a);
  if ((int)status != OK || !d->cuDevicePrimaryCtxGetState || !d->cuDevicePrimaryCtxSetFlags_v2) return status;
  KEEP_ERRNO;
  STORE(entry(d, *(word *)a[0])->schedule, (unsigned)key_of_device(a[at]) << PRIMARY_SHIFT);
  if (!primary_spins(d, device, &flags)) return status;

  pthread_mutex_lock(&d->flags_lock);
  _pthread_cleanup_push(&cleanup, unlock, &d->flags_lock);
  if (primary_spins(d, device, &flags)) {
    note(entry(d, key_of_device(a[at])), flags);
    d->cuDevicePrimaryCtxSetFlags_v2(device, (unsigned)with_yield(flags));
  }
  _pthread_cleanup_pop(&cleanup, 1);
  return status;
}
