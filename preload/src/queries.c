// A handle stands for other work once more is queued on the stream, or the event is recorded again.
// A thread follows one handle, the first that it found pending, until that is done or given up.
#include "queries.h"

#include "sleep.h"

#define GIVEN_UP (1000 * MS)
#define TIGHT (10 * US) // from one answer to the next, in a loop that does nothing else

bool queries_pending;

// These count changes. Few events are followed at once, so they get a slot each, by hash.
static uint64_t any_stream, any_event;
static struct followed {
  word event;
  uint64_t records;
} events[256];

static THREAD_LOCAL struct {
  uint64_t version; // of the work that the thread follows
  word last;        // what its last query found pending, or 0
  int64_t at, tight;
} own;

static struct followed *slot_of(word event) { return &events[mix(0, event) % LENGTH(events)]; }

void queries_note_work(word event) {
  if (event == ANY_EVENT) ADD(any_event, 1);
  if (event > ANY_EVENT && LOAD(slot_of(event)->event) == event) ADD(slot_of(event)->records, 1);
  // An odd count has been read by nobody, so it need not change, and busy threads do not fight over it.
  if (!(LOAD(any_stream) & 1)) __atomic_fetch_or(&any_stream, 1, __ATOMIC_RELAXED);
}

static uint64_t version_of(word on, bool is_event) {
  if (!LOAD(queries_pending)) STORE(queries_pending, true);
  if (!is_event) {
    uint64_t count = LOAD(any_stream);
    if (count & 1) __atomic_compare_exchange_n(&any_stream, &(uint64_t){count}, count + 1, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    return count + (count & 1);
  }
  struct followed *slot = slot_of(on);
  if (LOAD(slot->event) != on) {
    STORE(slot->event, on);
    ADD(slot->records, 1);
  }
  return LOAD(slot->records) + LOAD(any_event);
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

  uint64_t version = version_of(on, is_event);
  STORE(thread->poll_seen_ns, at);
  if (same && version == own.version) return;
  own.version = version;
  STORE(thread->poll_on, on);
  STORE(thread->poll_call, call);
  STORE(thread->poll_since_ns, at);
}
