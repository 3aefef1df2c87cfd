// A handle stands for other work once more is queued on the stream, or the event is recorded again.
// A thread follows one handle, the first that it found pending, until that is done or given up.
#include "queries.h"

#include "sleep.h"

#define GIVEN_UP (1000 * MS)
#define TIGHT (10 * US) // from one answer to the next, in a loop that does nothing else

HOT_DATA bool queries_pending;

// These count changes. Few handles are followed at once, so they get a slot each, of two by hash.
// The default streams' queries cover other streams too.
static uint64_t every_stream, unknown_stream, unknown_event;
static struct followed {
  word handle;
  uint64_t changes;
  int64_t asked_at;
} slots[256];

enum { LAST_DEFAULT_STREAM = 2 };

static THREAD_LOCAL struct {
  uint64_t version; // of the work that the thread follows
  word last;        // what its last query found pending, or 0
  int64_t at, tight;
} own;

static struct followed *slot_of(word handle) {
  struct followed *pair = &slots[mix(0, handle) % (LENGTH(slots) / 2) * 2];
  return pair + (LOAD(pair[0].handle) != handle && (LOAD(pair[1].handle) == handle || LOAD(pair[1].asked_at) < LOAD(pair[0].asked_at)));
}

// An odd count has been read by nobody, so it need not change, and busy threads do not fight over it.
static void change(uint64_t *count) {
  if (!(LOAD(*count) & 1)) __atomic_fetch_or(count, 1, __ATOMIC_RELAXED);
}

static uint64_t read_changes(uint64_t *count) {
  uint64_t n = LOAD(*count);
  if (n & 1) __atomic_compare_exchange_n(count, &(uint64_t){n}, n + 1, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return n + (n & 1);
}

static void note_change(word handle, uint64_t *unknown) {
  if (handle == ANY) change(unknown);
  else if (LOAD(slot_of(handle)->handle) == handle) change(&slot_of(handle)->changes);
}

void queries_note_work(word stream) {
  change(&every_stream);
  note_change(stream, &unknown_stream);
}

void queries_note_record(word event) { note_change(event, &unknown_event); }

static uint64_t version_of(word on, bool is_event, int64_t at) {
  struct followed *slot = slot_of(on);
  if (!LOAD(queries_pending)) STORE(queries_pending, true);
  if (!is_event && on <= LAST_DEFAULT_STREAM) return read_changes(&every_stream);
  if (at - LOAD(slot->asked_at) > MS) STORE(slot->asked_at, at);
  if (LOAD(slot->handle) != on) {
    STORE(slot->handle, on);
    change(&slot->changes);
  }
  return read_changes(&slot->changes) + read_changes(is_event ? &unknown_event : &unknown_stream);
}

void queries_before(uint32_t call, word on) {
  if (settings.polls && own.last == ~on && waiter.call == call) sleep_before_query(call, on);
  else if (waiter.since) sleep_end(false);
}

void queries_after(uint32_t call, word on, bool is_event, int status) {
  bool follows = LOAD(thread->poll_since_ns), same = follows && LOAD(thread->poll_on) == on && LOAD(thread->poll_call) == call;
  if (status != NOT_READY) {
    if (same) STORE(thread->poll_since_ns, 0);
    if (waiter.since) sleep_end(false);
    own.last = 0;
    return;
  }

  int64_t at = now();
  if (own.last == ~on && at - own.at < TIGHT && (own.tight += at - own.at) > MS) {
    ADD(process->totals.polled_ns, own.tight);
    own.tight = 0;
  }
  own.last = ~on; // a stream may be 0
  own.at = waiter.left = at;
  waiter.queried = true;
  if (follows && !same && at - (int64_t)LOAD(thread->poll_seen_ns) < GIVEN_UP) return;

  uint64_t version = version_of(on, is_event, at);
  STORE(thread->poll_seen_ns, at);
  if (same && version == own.version) return;
  own.version = version;
  STORE(thread->poll_on, on);
  STORE(thread->poll_call, call);
  STORE(thread->poll_since_ns, at);
}
