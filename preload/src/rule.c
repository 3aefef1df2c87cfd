// The twin of internal/predict, whose files give the reason for each constant and
// step. A change to one needs the same change to the other.
#include "rule.h"

#include <string.h>

#define US INT64_C(1000)
#define MS (1000 * US)
#define MILLION INT64_C(1000000)
#define CERTAIN (INT64_C(1) << 24)

// rule.go
#define SHORT_STEP (600 * US)
#define SPIN_FOR (5 * US)
#define PLAIN_LATE (300 * US)
#define OLD_LATE (850 * US)
#define YOUNG_SHARE 128
#define OLD_SHARE 4096
#define LONGEST_AHEAD (2600 * US)
#define BACKSTOP (80 * MS)
#define COLD_SHARE 8
#define WARM_AFTER MS
#define RIVALS 3

// track.go and estimate.go
#define HISTORY 64
#define MAX_DEPTH 8
#define LEAST_REACH (4 * US)
#define MODE_REACH 16
#define CORE_SPREADS 2
#define TAIL_SPREADS 5
#define TAIL_SHARE 5
#define NEW_SPREAD 256
#define LEAST_SPREAD (US / 2)
#define MISS_SPREADS 3
#define LEAST_SURPRISE (CERTAIN / 256)
#define NEAR_MISS 4
#define GAIN 8
#define MOST_SCALE (60000 * MS)
#define SCALE_GAIN 4

// host.go
#define SHALLOW (180 * US)
#define DEEP_IN_NAPS 3
#define DEEP_FROM (DEEP_IN_NAPS * SHALLOW)
#define FIRST_NAP (5 * US)
#define WORTH_A_NAP (8 * FIRST_NAP)
#define LOOK_COST US
#define MEDIAN_GAIN 16
#define MOST_MEDIAN (200 * US)
#define FADE_GAIN 128
#define SPREAD_GAIN 8
#define COST_EVERY 7
#define QUEUED_FROM 4
#define MOST_QUEUED (4 * MS)
#define QUEUE_MEMORY (512 * MS)
#define CROWDED_FROM 100

// objective.go
#define PRICE_UNIT 4096
#define PLAIN_PRICE (10 * PRICE_UNIT)
#define USUAL_LATE (50 * US)
#define MOST_SURPRISE (CERTAIN / 64)
#define CAUTIOUS_WAITS 256
#define THRIFT_SPAN (16 * MS)
#define THRIFT_UNIT 256
#define MOST_THRIFT (14 * THRIFT_UNIT)
#define MOST_HASTE (4 * THRIFT_UNIT)
#define REVIEW_WAITS 1000
#define REVIEW_MISSES 20
#define REVIEW_THRIFTY 250

static int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
static int64_t clamp(int64_t x, int64_t least, int64_t most) { return min(max(x, least), most); }
static int64_t ones(uint64_t x) { return __builtin_popcountll(x); }

// The nth step of a running mean. Most are past GAIN, and need no division.
static int64_t step_of(int64_t error, int64_t n) { return n < GAIN ? error / n : error / GAIN; }

// What is learnt of a point.

static struct rule_mode *room_in(struct rule_track *t) {
    if (t->count < RULE_MODES) return &t->modes[t->count++];
    struct rule_mode *oldest = t->modes;
    for (struct rule_mode *m = t->modes; m < t->modes + RULE_MODES; m++)
        if ((m->seen & -m->seen) > (oldest->seen & -oldest->seen)) oldest = m;
    return oldest;
}

static int64_t follow(struct rule_mode *m, int64_t pending, int64_t done, int64_t times) {
    pending -= m->length;
    done -= m->length;
    int64_t lo = max(pending, min(done, 0) - MISS_SPREADS * m->spread);
    int64_t hi = min(done, max(pending, 0) + MISS_SPREADS * m->spread);
    int64_t off = (lo + hi) / 2, miss = max(off, -off), length = m->length + off;
    if (lo < 0 && hi > 0) miss = (hi - lo) / 4 + miss / 2;
    m->seen |= 1;
    m->spread = max(m->spread + step_of(miss - m->spread, times), LEAST_SPREAD);
    m->trend += off / GAIN;
    m->length += off / 2 + m->trend;
    return length;
}

static void learn_track(struct rule_track *t, int64_t lo, int64_t hi, int64_t n) {
    struct rule_mode *match = NULL;
    int64_t size = hi, reach = LEAST_REACH + size / MODE_REACH, distance = 0;
    for (struct rule_mode *m = t->modes; m < t->modes + t->count;) {
        if (!(m->seen <<= 1)) {
            *m = t->modes[--t->count];
            continue;
        }
        int64_t d = max(max(lo - m->length, m->length - hi), 0);
        if (d <= reach && (!match || 2 * d + m->spread < 2 * distance + match->spread)) match = m, distance = d;
        m++;
    }

    int64_t doubt = size, surprise = CERTAIN;
    if (!match) {
        t->last = (lo + hi) / 2;
        *room_in(t) = (struct rule_mode){1, t->last, (hi - lo) / 4 + size / NEW_SPREAD + LEAST_SPREAD, 0};
    } else {
        int64_t times = ones(match->seen) + 1;
        doubt = (distance + match->spread) * min(n, HISTORY) / times;
        surprise = 0;
        t->last = follow(match, lo, hi, times);
    }
    t->surprise += step_of(surprise - t->surprise, n);
    t->score += step_of(256 * (64 - __builtin_clzll((uint64_t)(doubt + US))) - t->score, n);
}

static void learn(struct rule_point *p) {
    struct rule_lesson *l = &p->lesson;
    p->waits++;
    p->scale += (min((l->pending + l->done) / 2 - l->origins[0], MOST_SCALE) - p->scale) / min(p->waits, SCALE_GAIN);
    for (int i = 0; i < RULE_ORIGINS; i++)
        learn_track(&p->tracks[i], l->pending - l->origins[i], l->done - l->origins[i], p->waits);
    l->done = 0;
}

static void give_odds(const struct rule_track *t, int64_t *odds) {
    odds[0] = CERTAIN;
    if (t->count == 1) return;
    uint64_t alike = ~UINT64_C(0);
    for (int depth = 0; depth <= MAX_DEPTH; depth++) {
        uint64_t then = 0;
        int64_t counts[RULE_MODES], kinds = 0, n = 0;
        for (int i = 0; i < t->count; i++) {
            uint64_t seen = t->modes[i].seen;
            if (seen >> depth & 1) then = seen;
            counts[i] = 0;
            if (seen & alike) kinds++, n += counts[i] = ones(seen & alike);
        }
        int64_t doubt = depth ? max(kinds * kinds, 1) : 0, unit = CERTAIN / max(n + doubt, 1);
        for (int i = 0; i < t->count; i++) odds[i] = (counts[i] * CERTAIN + (depth ? doubt * odds[i] : 0)) * unit >> 24;
        alike &= then >> (depth + 1);
        if (kinds <= 1 || !(alike & (alike - 1))) return;
    }
}

static struct rule_span span_of(int64_t middle, int64_t radius, int64_t probability) {
    return (struct rule_span){middle - radius, middle + radius, (probability << 31) / radius};
}

// Returns the earliest end of the likeliest mode's core.
static int64_t foretell(struct rule_wait *w, const struct rule_track *t, int64_t origin) {
    int64_t odds[RULE_MODES], best = -1, likely = 0;
    give_odds(t, odds);
    w->surprise = t->surprise / 2 + LEAST_SURPRISE;
    w->count = 1 + 2 * t->count;
    w->spans[0] = span_of(origin + t->last, LEAST_REACH + max(t->last, 0) / NEAR_MISS, w->surprise);
    for (int i = 0; i < t->count; i++) {
        const struct rule_mode *m = &t->modes[i];
        struct rule_span *s = &w->spans[1 + 2 * i];
        int64_t p = odds[i] * (CERTAIN - t->surprise / 2) >> 24;
        s[0] = span_of(origin + m->length, m->spread * CORE_SPREADS, p - p / TAIL_SHARE);
        s[1] = span_of(origin + m->length, m->spread * TAIL_SPREADS, p / TAIL_SHARE);
        if (p > best) best = p, likely = s->from;
    }
    return likely;
}

void rule_point_inherit(struct rule_point *point, const struct rule_point *previous) {
    if (point != previous) *point = *previous;
    if (point->lesson.done) learn(point);
    for (int i = 0; i < RULE_ORIGINS; i++) {
        // Each mode is kept as if seen once, so that the new work's own soon outweigh it.
        struct rule_track *t = &point->tracks[i];
        for (int j = 0; j < t->count; j++) t->modes[j].seen &= -t->modes[j].seen;
        t->surprise = max(t->surprise, CERTAIN / 2);
    }
    point->waits = min(point->waits, 1);
}

// What sleeping costs on this host.

enum { NAP, DEEP };

static int kind_of(int64_t sleep) { return sleep > SHALLOW ? DEEP : NAP; }

static int64_t reading(const int64_t *medians, int kind) {
    int64_t usual = medians[NAP] ? medians[NAP] : FIRST_NAP;
    return kind == NAP ? usual : medians[DEEP] ? medians[DEEP] : DEEP_IN_NAPS * usual;
}

static int64_t towards(int64_t median, int64_t reading) {
    int64_t step = median / MEDIAN_GAIN;
    return clamp(median + clamp(reading - median, -step, step), US, MOST_MEDIAN);
}

static int64_t late_of(const struct rule_waiter *h, int kind) { return reading(h->overshoot, kind); }
static int64_t cost_of(const struct rule_waiter *h, int kind) { return reading(h->cpu, kind) + LOOK_COST; }
static int64_t spent_on(const struct rule_waiter *h, int kind) { return cost_of(h, kind) + max(cost_of(h, kind) - cost_of(h, NAP), 0); }
static int64_t least_nap(const struct rule_waiter *h) { return 2 * cost_of(h, NAP); }
static int64_t queueing(const struct rule_waiter *h, int64_t of) { return h->queued * min(of, QUEUE_MEMORY) / QUEUE_MEMORY; }

static int64_t spread_of(const struct rule_waiter *h, int kind) {
    int64_t half = late_of(h, kind) / 2;
    return kind == NAP && h->spread ? min(h->spread, half) : half;
}

static int64_t margin_of(const struct rule_waiter *h, int kind, int64_t price) {
    int64_t usual = late_of(h, kind), plain = min(price, PLAIN_PRICE), rarer = usual / 2 * (min(price, 6 * PLAIN_PRICE) - plain);
    return min(usual + (spread_of(h, kind) * plain + rarer) / PLAIN_PRICE, MOST_MEDIAN);
}

static int64_t if_cold(const struct rule_waiter *h, int64_t loss) {
    int64_t full = (DEEP_IN_NAPS - 1) * late_of(h, NAP);
    return loss * clamp(late_of(h, DEEP) - late_of(h, NAP), 0, full) / full;
}

static int64_t crowded(const struct rule_waiter *h, int64_t price) {
    enum { UNIT = 16 };
    int64_t least = min(price, PRICE_UNIT), q = queueing(h, UNIT * CROWDED_FROM);
    return least + (price - least) * UNIT * UNIT / (UNIT * UNIT + q * q);
}

static void forgive(struct rule_waiter *h) {
    if (h->overshoot[NAP] > FIRST_NAP) h->overshoot[NAP] -= h->overshoot[NAP] / FADE_GAIN;
    if (h->cpu[NAP] > FIRST_NAP) h->cpu[NAP] -= h->cpu[NAP] / FADE_GAIN;
}

bool rule_wants_cpu(const struct rule_waiter *waiter) { return waiter->sleeps % COST_EVERY == 0; }

void rule_slept(struct rule_waiter *h, int64_t asked, int64_t took, int64_t cpu) {
    h->sleeps++;
    if (took < asked) return; // a signal cut it short
    int kind = kind_of(asked);
    int64_t usual = late_of(h, kind), spread = spread_of(h, NAP);
    if (kind == NAP) h->spread = took - asked > usual + spread ? spread + spread / SPREAD_GAIN : max(spread - spread / FADE_GAIN, US);
    h->queued += clamp(took - asked - QUEUED_FROM * usual, 0, MOST_QUEUED) - queueing(h, took);
    h->overshoot[kind] = towards(usual, took - asked);
    if (took - asked > max(QUEUED_FROM * usual, MOST_MEDIAN)) h->overshoot[DEEP] = towards(late_of(h, DEEP), late_of(h, NAP));
    if (cpu >= 0) h->cpu[kind] = towards(reading(h->cpu, kind), cpu);
}

// How late a look would be.

struct outlook {
    const struct rule_wait *wait;
    int64_t now, left, ahead;
    struct rule_span any;
};

struct lateness {
    int64_t probability, sum;
};

static struct outlook outlook_at(const struct rule_wait *w, int64_t now, int64_t age) {
    int64_t horizon = w->scale + age, p = max(w->surprise * w->scale / horizon, 1);
    struct outlook o = {.wait = w, .now = now, .left = p, .ahead = -1, .any = {now, now + horizon, (p << 32) / horizon}};
    for (const struct rule_span *s = w->spans; s < w->spans + w->count; s++) {
        if (s->to <= now) continue;
        int64_t from = max(s->from, now);
        o.left += s->density * (s->to - from) >> 32;
        if (s > w->spans && (o.ahead < 0 || from - now < o.ahead)) o.ahead = from - now;
    }
    return o;
}

static inline void add_late(struct lateness *l, const struct rule_span *s, int64_t now, int64_t then) {
    if (s->from >= then || s->to <= now) return;
    int64_t from = max(s->from, now), to = min(s->to, then), q = s->density * (to - from) >> 32;
    l->probability += q;
    l->sum += q * (then - (from + to) / 2);
}

static struct lateness late_after(const struct outlook *o, int64_t after) {
    struct lateness l = {0, 0};
    add_late(&l, &o->any, o->now, o->now + after);
    const struct rule_span *s = o->wait->spans, *end = s + o->wait->count;
    for (; s < end; s++) add_late(&l, s, o->now, o->now + after);
    return l;
}

static int64_t reach_of(const struct outlook *o, int64_t most, int64_t allowed) {
    for (;;) {
        struct lateness l = late_after(o, most);
        if (l.sum <= allowed * o->left) return most;
        int64_t step = min((l.sum - allowed * o->left) / l.probability, most);
        most -= step;
        if (step < US + most / 32) return most;
    }
}

// The rule.

static int64_t deep_sleep(struct rule_wait *w, const struct outlook *o, const struct rule_waiter *host, int64_t most,
                          int64_t price) {
    int64_t cost = max(cost_of(host, DEEP), cost_of(host, NAP)), margin = margin_of(host, DEEP, price);
    int64_t sleep = reach_of(o, most + margin, cost * PRICE_UNIT / price) - margin;
    if (sleep < DEEP_FROM) return 0;
    if (!w->cold) {
        int64_t left = min(max(w->scale, o->now - w->origins[0]), MOST_SCALE);
        if (o->ahead >= 0) left = min(left, max(o->ahead, sleep));
        int64_t saved = left / SHALLOW * cost_of(host, NAP) - left * cost / sleep;
        if (saved <= if_cold(host, cost * 2 / 5 + w->host_work / COLD_SHARE) * price / PRICE_UNIT) return 0;
    }
    w->cold = true;
    return sleep;
}

static int64_t next_sleep(struct rule_wait *w, const struct outlook *o, struct rule_waiter *host, unsigned flags,
                          int64_t most, int64_t price, bool first) {
    int64_t cost = cost_of(host, NAP), margin = margin_of(host, NAP, price);
    int64_t full = min(most, SHALLOW) + margin, reach = reach_of(o, full, cost * PRICE_UNIT / price);
    if (reach == full && most >= DEEP_FROM) {
        int64_t sleep = deep_sleep(w, o, host, most, price);
        if (sleep > 0 && first && queueing(host, w->size) * price / PRICE_UNIT > cost)
            return min(sleep, max(RIVALS * (o->now - w->returned), least_nap(host)));
        if (sleep > 0) return sleep;
    }
    if (flags & RULE_NO_SPIN) return max(reach - margin, min(least_nap(host), most));
    if (reach - margin >= least_nap(host)) return reach - margin;
    int64_t sleep = max(reach - margin, cost);
    if (sleep <= most && cost + late_after(o, sleep + margin).sum / o->left * price / PRICE_UNIT < sleep + late_of(host, NAP))
        return sleep;
    if (first && reach > WORTH_A_NAP) forgive(host);
    return 0;
}

// Kept out of rule_pending, so that a look in a spin saves no registers.
__attribute__((noinline)) static int64_t decide(struct rule_wait *w, struct rule_waiter *host, int64_t now, unsigned flags) {
    bool first = !w->tolerated;
    if (!first && !w->sleep) w->cpu += min(now - w->seen, SPIN_FOR);
    w->seen = now;

    int64_t age = now - w->origins[0], size = max(max(w->size, age), US);
    int64_t price = crowded(host, w->price * SHORT_STEP / min(size, SHORT_STEP));
    struct outlook o = outlook_at(w, now, age);

    int64_t most = w->tolerated =
        max(max(PLAIN_LATE * PLAIN_PRICE / min(price, PLAIN_PRICE), min(age / YOUNG_SHARE, OLD_LATE)), age / OLD_SHARE);
    if (host->late_ns > 0) {
        w->tolerated = host->late_ns;
        most = max(host->late_ns - host->late_ns / 8 - late_of(host, kind_of(host->late_ns)) / 2, US);
    }
    w->lead = most / 2 + margin_of(host, DEEP, price);
    if (w->trusting) most = max(most, min(o.ahead - w->lead, LONGEST_AHEAD));
    most = min(min(most, BACKSTOP), max(size, least_nap(host)));

    w->sleep = next_sleep(w, &o, host, flags, most, price, first);
    w->spin_until = w->sleep ? 0 : now + SPIN_FOR;
    if (w->sleep) w->cpu += spent_on(host, kind_of(w->sleep));
    return w->sleep;
}

int64_t rule_pending(struct rule_wait *w, struct rule_waiter *waiter, int64_t now, unsigned flags) {
    now = max(now, w->seen);
    if (now >= w->spin_until || flags) return decide(w, waiter, now, flags);
    w->cpu += now - w->seen;
    w->seen = now;
    return 0;
}

// The start and end of a wait, and the objectives.

void rule_waiter_init(struct rule_waiter *waiter, int64_t late_ns, int64_t cpu_ppm) {
    memset(waiter, 0, sizeof *waiter);
    waiter->late_ns = clamp(late_ns, 0, 1000 * MS);
    waiter->cpu_ppm = clamp(cpu_ppm, 0, MILLION);
}

static int64_t price_of(const struct rule_waiter *o) {
    int64_t price = PLAIN_PRICE;
    if (!o->late_ns && !o->cpu_ppm) return price;
    if (o->late_ns > PLAIN_LATE) price = price * PLAIN_LATE / o->late_ns;
    int64_t halvings = o->thrift - o->haste + MOST_HASTE;
    price <<= MOST_HASTE / THRIFT_UNIT;
    price -= price * (halvings % THRIFT_UNIT) / (2 * THRIFT_UNIT);
    return max(price >> (halvings / THRIFT_UNIT), 1);
}

void rule_begin(struct rule_wait *w, const struct rule_waiter *waiter, struct rule_point *point, int64_t now,
                int64_t launched) {
    if (point->lesson.done) learn(point);
    int64_t start = launched ? min(launched, now) : now;
    w->returned = waiter->returned ? min(waiter->returned, now) : now;
    w->origins[0] = w->seen = now;
    w->origins[1] = launched ? start : w->returned;
    w->count = 0;
    w->surprise = CERTAIN;
    w->scale = max(point->scale, SHORT_STEP);
    w->size = SHORT_STEP;
    if (point->waits > 0) {
        int best = point->tracks[1].score < point->tracks[0].score;
        w->size = max(point->scale, foretell(w, &point->tracks[best], w->origins[best]) - now);
    }
    w->price = price_of(waiter);
    w->trusting = !waiter->owed && w->surprise <= MOST_SURPRISE;
    w->host_work = waiter->returned ? clamp(start - waiter->returned, 0, WARM_AFTER) : 0;
    w->cpu = w->sleep = w->spin_until = w->tolerated = 0;
    w->cold = false;
}

static void settle(struct rule_waiter *o, int64_t late, int64_t cpu, int64_t elapsed) {
    o->waits++;
    o->haste = max(o->haste - 1, 0);
    if (o->late_ns > 0 && late > o->late_ns) {
        o->misses++;
        o->haste += THRIFT_UNIT + max(o->thrift - o->haste, 0) / 2;
    }
    o->reached = max(o->reached, o->late_ns);
    o->reached += late > o->reached ? min(late - o->reached, o->reached / 4) : -(o->reached / 444);
    if (o->cpu_ppm > 0) {
        int64_t allowed = elapsed / US * o->cpu_ppm / (MILLION / US);
        int64_t over = (cpu - allowed * 7 / 8) * THRIFT_UNIT / max(max(allowed, THRIFT_SPAN * o->cpu_ppm / MILLION), 1);
        o->thrift = clamp(o->thrift + min(over, 2 * THRIFT_UNIT), 0, MOST_THRIFT);
        if (o->thrifty > 0 || o->thrift == MOST_THRIFT) {
            o->thrifty++;
            o->spent += cpu;
            o->allowed += allowed;
        }
    }
    o->haste = min(o->haste, o->thrift + MOST_HASTE);
}

struct rule_result rule_done(struct rule_wait *w, struct rule_waiter *waiter, struct rule_point *point, int64_t now) {
    now = max(now, w->seen);
    if (point->lesson.done) learn(point); // another thread has left one meanwhile
    point->lesson = (struct rule_lesson){{w->origins[0], w->origins[1]}, w->seen, now};
    struct rule_result r = {.late = now - w->seen, .cpu = w->cpu};
    if (r.late > (waiter->late_ns ? waiter->late_ns : USUAL_LATE))
        r.cause = r.late - w->sleep > r.late / 2 ? RULE_LATE_WAKE : RULE_SURPRISE;
    bool within = min(w->sleep, r.late) <= w->tolerated || r.late - w->sleep > w->lead;
    waiter->owed = within ? max(waiter->owed - 1, 0) : CAUTIOUS_WAITS;
    waiter->returned = now;
    if (waiter->late_ns || waiter->cpu_ppm) settle(waiter, r.late, w->cpu, now - w->returned);
    return r;
}

bool rule_review(struct rule_waiter *o, struct rule_unmet *unmet) {
    *unmet = (struct rule_unmet){0};
    if (o->waits < REVIEW_WAITS && o->misses < REVIEW_MISSES) return false;
    if (o->misses * 100 > o->waits) unmet->late_ns = max(o->reached, o->late_ns + US);
    if (o->thrifty >= REVIEW_THRIFTY) {
        if (o->spent > o->allowed) unmet->cpu_ppm = o->spent * 1000 / max(o->allowed, 1) * o->cpu_ppm / 1000;
        o->thrifty = o->spent = o->allowed = 0;
    }
    o->waits = o->misses = 0;
    return unmet->late_ns || unmet->cpu_ppm;
}
