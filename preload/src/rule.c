// The twin of internal/predict, whose files give the reason for each constant and
// step. A change to one needs the same change to the other.
#include "rule.h"

#include <string.h>

#define US INT64_C(1000)
#define MS (1000 * US)
#define MILLION INT64_C(1000000)

// track.go
#define CERTAIN (INT64_C(1) << 24)
#define NEGLIGIBLE (CERTAIN / 256)
#define HISTORY 64
#define MAX_DEPTH 12
#define LEAST_REACH (10 * US)
#define MODE_REACH 16
#define CORE_SPREADS 2
#define TAIL_SPREADS 5
#define MISS_SPREADS 3
#define TAIL_SHARE 5
#define NEW_SPREAD 256
#define LEAST_SPREAD (US / 2)
#define LEAST_SURPRISE (CERTAIN / 256)
#define NEAR_MISS 4
#define LENGTH_GAIN 2
#define SPREAD_GAIN 8
#define TREND_DECAY 64
#define SCORE_GAIN 16

// estimate.go
#define FIRST_SCALE (300 * US)
#define MOST_SCALE (60000 * MS)
#define STALE_SCALE 8
#define RECENT_WAITS (HISTORY / 2)

// host.go
#define SHALLOW (180 * US)
#define DEEP_FROM (700 * US)
#define COLD_NAPS 4
#define FIRST_NAP_LATE (10 * US)
#define FIRST_NAP_COST (5 * US)
#define DEEP_IN_NAPS 3
#define COST_GAIN 16
#define LOOK_COST US
#define COST_EVERY 7

// objective.go
#define PRICE_UNIT 4096
#define PLAIN_PRICE (10 * PRICE_UNIT)
#define PLAIN_LATE (300 * US)
#define USUAL_LATE (50 * US)
#define CAUTIOUS_WAITS 400
#define PLAIN_CAUTIOUS 200
#define CAUTION_FADES (8 * MS)
#define SETTLED_AFTER 8
#define THRIFT_SPAN (16 * MS)
#define THRIFT_UNIT 256
#define MOST_THRIFT (14 * THRIFT_UNIT)
#define MOST_HASTE (4 * THRIFT_UNIT)
#define REVIEW_WAITS 1000
#define REVIEW_MISSES 20
#define REVIEW_THRIFTY 250

// rule.go
#define LEAST_NAP (5 * US)
#define NEWTON_STEPS 24
#define LONGEST (2600 * US)
#define LONGEST_BLIND (850 * US)
#define BACKSTOP (80 * MS)
#define FORETOLD_SHARE 32
#define BLIND_AGE_SHARE 4096
#define TOLERATED_SHARE 128
#define MOST_SLEEP (10 * MS)
#define MOST_WARY 3
#define COLD_START 40
#define MOST_OVERSHOOT (200 * US)
#define MOST_HOST_WORK MS
#define COLD_SLOWDOWN 8
#define NAPS_FROM 16
#define FED_DISCOUNT 32
#define MANY_DISCOUNT 4
#define SHORT_STEP (600 * US)
#define MOST_RAISE 16

static int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
static int64_t clamp(int64_t x, int64_t least, int64_t most) { return min(max(x, least), most); }
static int64_t magnitude(int64_t x) { return max(x, -x); }
static int64_t ones(uint64_t x) { return __builtin_popcountll(x); }
static int64_t bit_length(int64_t x) { return x ? 64 - __builtin_clzll((uint64_t)x) : 0; }

// What is learnt of a point.

static void add_mode(struct rule_track *t, int64_t length, int64_t spread) {
    struct rule_mode m = {.seen = 1, .length = length, .spread = spread};
    int64_t change = length - t->last;
    if (magnitude(change - t->change) < magnitude(change) / 2) {
        m.trend = (change + t->change) / 2;
        m.length += m.trend;
        m.spread += magnitude(change - t->change) / 2;
    }
    int at = t->count;
    if (at < RULE_MODES) {
        t->count++;
    } else {
        at = 0;
        for (int i = 0; i < RULE_MODES; i++)
            if (__builtin_ctzll(t->modes[i].seen) > __builtin_ctzll(t->modes[at].seen)) at = i;
    }
    t->modes[at] = m;
}

static int64_t follow(struct rule_mode *m, int64_t pending, int64_t done) {
    pending -= m->length;
    done -= m->length;
    int64_t lo = max(pending, min(done, 0) - MISS_SPREADS * m->spread), hi = min(done, max(pending, 0) + MISS_SPREADS * m->spread);
    int64_t off = (lo + hi) / 2, miss = magnitude(off), length = m->length + off;
    if (lo < 0 && hi > 0) miss = (hi - lo) / 4 + miss / 2;
    m->seen |= 1;
    m->spread = max(m->spread + (miss - m->spread) / min(ones(m->seen), SPREAD_GAIN), LEAST_SPREAD);
    m->trend += off / SPREAD_GAIN - m->trend / TREND_DECAY;
    m->length += off / LENGTH_GAIN + m->trend;
    return length;
}

static void learn_track(struct rule_track *t, int64_t lo, int64_t hi, int64_t n) {
    struct rule_mode *match = NULL;
    int64_t size = hi, reach = LEAST_REACH + size / MODE_REACH, least = 0, distance = 0;
    int kept = 0;
    for (int i = 0; i < t->count; i++) {
        if (!(t->modes[i].seen <<= 1)) continue;
        struct rule_mode *m = &t->modes[kept];
        if (kept++ != i) *m = t->modes[i];
        int64_t d = max(max(lo - m->length, m->length - hi), 0);
        if (d > reach) continue;
        int64_t misfit = (2 * d + m->spread) * HISTORY / (HISTORY / 8 + ones(m->seen));
        if (!match || misfit < least) match = m, least = misfit, distance = d;
    }
    t->count = kept;

    int64_t length = (lo + hi) / 2, doubt = size, surprise = CERTAIN;
    if (!match) {
        add_mode(t, length, (hi - lo) / 4 + size / NEW_SPREAD + LEAST_SPREAD);
    } else {
        doubt = (distance + match->spread) * min(n, HISTORY) / (ones(match->seen) + 1);
        surprise = 0;
        length = follow(match, lo, hi);
    }
    t->change = length - t->last;
    t->last = length;
    t->surprise += (surprise - t->surprise) / min(n, SPREAD_GAIN);
    t->score += (256 * bit_length(doubt + US) - t->score) / min(n, SCORE_GAIN);
}

static int64_t longest_of_late(const struct rule_track *t) {
    int64_t longest = LEAST_REACH;
    for (int i = 0; i < t->count; i++)
        if (__builtin_ctzll(t->modes[i].seen) < RECENT_WAITS) longest = max(longest, t->modes[i].length);
    return longest;
}

static void learn(struct rule_point *p) {
    struct rule_lesson *l = &p->lesson;
    if (!l->done) return;
    p->waits++;
    p->scale += (min(l->end - l->origins[0], MOST_SCALE) - p->scale) / min(p->waits, SCORE_GAIN);
    for (int i = 0; i < RULE_ORIGINS; i++)
        learn_track(&p->tracks[i], l->pending - l->origins[i], l->done - l->origins[i], p->waits);
    int64_t recent = longest_of_late(&p->tracks[0]);
    if (p->scale > STALE_SCALE * recent) p->scale = recent;
    l->done = 0;
}

static void give_odds(const struct rule_track *t, int64_t *odds) {
    const struct rule_mode *modes = t->modes;
    if (t->count == 1) {
        odds[0] = CERTAIN;
        return;
    }
    int64_t total = 0;
    for (int i = 0; i < t->count; i++) total += ones(modes[i].seen);
    for (int i = 0; i < t->count; i++) odds[i] = ones(modes[i].seen) * (CERTAIN / total);
    uint64_t alike = ~UINT64_C(0);
    for (int depth = 0; depth < MAX_DEPTH; depth++) {
        uint64_t then = 0;
        for (int i = 0; i < t->count; i++)
            if (modes[i].seen >> depth & 1) then = modes[i].seen;
        int64_t before = ones(alike), kinds = 0, n = 0;
        alike &= then >> (depth + 1);
        if (ones(alike) < 2) return;
        if (depth > 0 && ones(alike) >= before - 1) continue;
        for (int i = 0; i < t->count; i++) {
            kinds += min(ones(modes[i].seen & alike), 1);
            n += ones(modes[i].seen & alike);
        }
        int64_t doubt = max(kinds * kinds, 1), unit = CERTAIN / (n + doubt);
        for (int i = 0; i < t->count; i++)
            odds[i] = (ones(modes[i].seen & alike) * CERTAIN + doubt * odds[i]) * unit / CERTAIN;
        if (kinds <= 1) return;
    }
}

static void add_span(struct rule_wait *w, int64_t middle, int64_t radius, int64_t probability) {
    w->spans[w->count++] = (struct rule_span){middle - radius, middle + radius, (probability << 31) / radius};
}

// Returns false if no mode may still end after now.
static bool foretell(struct rule_wait *w, const struct rule_track *t, int64_t origin, int64_t now) {
    int64_t odds[RULE_MODES], best = 0;
    give_odds(t, odds);
    for (int i = 0; i < t->count; i++) {
        const struct rule_mode *m = &t->modes[i];
        int64_t p = odds[i] * (CERTAIN - t->surprise / 2) / CERTAIN;
        int64_t middle = origin + m->length, tail = m->spread * TAIL_SPREADS;
        if (p < NEGLIGIBLE || middle + tail <= now) continue;
        if (p > best) best = p, w->likely = w->count;
        add_span(w, middle, m->spread * CORE_SPREADS, p - p / TAIL_SHARE);
        add_span(w, middle, tail, p / TAIL_SHARE);
    }
    if (!w->count) return false;
    w->surprise = t->surprise / 2 + LEAST_SURPRISE;
    add_span(w, origin + t->last, LEAST_REACH + max(t->last, 0) / NEAR_MISS, w->surprise);
    return true;
}

void rule_point_inherit(struct rule_point *point, const struct rule_point *previous) {
    if (point != previous) *point = *previous;
    learn(point);
    for (int i = 0; i < RULE_ORIGINS; i++) {
        // Each mode is kept as if seen once, so that the new work's own soon outweigh it.
        struct rule_track *t = &point->tracks[i];
        for (int j = 0; j < t->count; j++) t->modes[j].seen &= -t->modes[j].seen;
        t->surprise = max(t->surprise, CERTAIN / 2);
    }
    point->waits = min(point->waits, 1);
}

// What sleeping costs on this host.

enum { WARM_NAP, COLD_NAP, DEEP_SLEEP };

static int kind_of(const struct rule_waiter *h, int64_t sleep) {
    return sleep > SHALLOW ? DEEP_SLEEP : h->cold > 0 ? COLD_NAP : WARM_NAP;
}

static int class_of(const struct rule_waiter *h, int64_t sleep) {
    return kind_of(h, sleep) + (int)min(bit_length(max(sleep, 0) / MS), 3);
}

static int64_t overshoot_of(const struct rule_waiter *h, int64_t sleep) {
    int64_t bound = h->overshoot[class_of(h, sleep)];
    return bound ? bound : sleep <= SHALLOW ? FIRST_NAP_LATE : min(FIRST_NAP_LATE + sleep / 16, 150 * US);
}

static int64_t cost_of(const struct rule_waiter *h, int kind) {
    if (h->cost[kind]) return h->cost[kind] + LOOK_COST;
    int64_t nap = h->cost[WARM_NAP] ? h->cost[WARM_NAP] : FIRST_NAP_COST;
    return (kind == DEEP_SLEEP ? DEEP_IN_NAPS * nap : nap) + LOOK_COST;
}

static int64_t spent_on(const struct rule_waiter *h, int kind) {
    int64_t cost = cost_of(h, kind);
    return kind == DEEP_SLEEP ? cost + max(cost - cost_of(h, WARM_NAP), 0) : cost;
}

static void forgive(struct rule_waiter *h) {
    int kind = kind_of(h, SHALLOW);
    if (h->overshoot[kind] > FIRST_NAP_LATE) h->overshoot[kind] -= h->overshoot[kind] / 128;
    if (!h->cost[kind]) kind = WARM_NAP;
    if (h->cost[kind] > FIRST_NAP_COST) h->cost[kind] -= h->cost[kind] / 128;
}

bool rule_wants_cpu(const struct rule_waiter *waiter) { return waiter->sleeps % COST_EVERY == 0; }

void rule_slept(struct rule_waiter *waiter, int64_t asked, int64_t took, int64_t cpu) {
    waiter->sleeps++;
    if (took < asked) return; // a signal cut it short
    int64_t bound = overshoot_of(waiter, asked);
    bound += took - asked > bound ? bound / 8 : -(bound / 128);
    waiter->overshoot[class_of(waiter, asked)] = clamp(bound, US, 2 * MS);
    int kind = kind_of(waiter, asked);
    waiter->cold = kind == DEEP_SLEEP ? COLD_NAPS : max(waiter->cold - 1, 0);
    if (cpu < 0) return;
    int64_t median = cost_of(waiter, kind) - LOOK_COST;
    median += clamp(cpu - median, -median / COST_GAIN, median / COST_GAIN);
    waiter->cost[kind] = clamp(median, 2 * US, 200 * US);
}

// When to look.

struct outlook {
    const struct rule_wait *wait;
    int64_t now, left;
    struct rule_span any;
    bool blind;
};

static int64_t mass(const struct rule_span *s, int64_t from, int64_t to) { return s->density * (to - from) >> 32; }

static struct outlook outlook_at(const struct rule_wait *w, int64_t now) {
    int64_t horizon = w->scale + now - w->origins[0], p = max(w->surprise * w->scale / horizon, 1);
    struct outlook o = {.wait = w, .now = now, .left = p, .any = {now, now + horizon, (p << 32) / horizon}};
    for (const struct rule_span *s = w->spans; s < w->spans + w->count; s++)
        if (s->to > now) o.left += mass(s, max(s->from, now), s->to);
    o.blind = o.left < 2 * p;
    return o;
}

static int64_t late_by(const struct outlook *o, int64_t then, int64_t *probability) {
    int64_t p = mass(&o->any, o->now, min(then, o->any.to));
    int64_t late = p * (then - (o->now + min(then, o->any.to)) / 2);
    for (const struct rule_span *s = o->wait->spans; s < o->wait->spans + o->wait->count; s++) {
        int64_t from = max(s->from, o->now), to = min(s->to, then);
        if (from >= to) continue;
        p += mass(s, from, to);
        late += mass(s, from, to) * (then - (from + to) / 2);
    }
    *probability = p;
    return late;
}

static int64_t reach_of(const struct outlook *o, int64_t most, int64_t allowed) {
    for (int i = 0; i < NEWTON_STEPS; i++) {
        int64_t p, late = late_by(o, o->now + most, &p);
        if (late <= allowed * o->left || p <= 0) break;
        int64_t step = min((late - allowed * o->left) / p, most);
        most -= step;
        if (step < US + most / 32) break;
    }
    return most;
}

static int64_t remaining(const struct outlook *o) {
    int64_t sum = mass(&o->any, o->now, o->any.to) * ((o->any.to - o->now) / US);
    for (const struct rule_span *s = o->wait->spans; s < o->wait->spans + o->wait->count; s++) {
        int64_t from = max(s->from, o->now);
        if (s->to > o->now) sum += mass(s, from, s->to) * (((from + s->to) / 2 - o->now) / US);
    }
    return sum / o->left * US;
}

static int64_t deep_sleep(struct rule_wait *w, const struct outlook *o, const struct rule_waiter *host, int64_t most,
                          int64_t price) {
    int64_t nap_cost = cost_of(host, WARM_NAP);
    int64_t cost = (max(cost_of(host, DEEP_SLEEP), nap_cost) + DEEP_IN_NAPS * nap_cost) / 2;
    int64_t margin = o->blind ? 0 : 2 * min(overshoot_of(host, most), MOST_OVERSHOOT);
    int64_t sleep = reach_of(o, most + margin, cost * PRICE_UNIT / price) - margin;
    if (sleep < DEEP_FROM) return 0;
    if (!w->cold) {
        int64_t slower = cost * COLD_START / 100 + w->host_work / COLD_SLOWDOWN * (cost - nap_cost) / cost;
        int64_t left = min(remaining(o), max(w->scale, o->now - w->origins[0]));
        int64_t saved = left / SHALLOW * nap_cost - (left / sleep + 1) * cost;
        if (saved <= slower * price / PRICE_UNIT && price > PLAIN_PRICE / NAPS_FROM) return 0;
    }
    w->cold = true;
    return sleep;
}

static int64_t next_sleep(struct rule_wait *w, const struct outlook *o, struct rule_waiter *host, unsigned flags,
                          int64_t most, int64_t price) {
    int64_t nap_cost = cost_of(host, kind_of(host, SHALLOW));
    int64_t wary = min(bit_length(max(price / PLAIN_PRICE, 1)), MOST_WARY);
    int64_t overshoot = min(overshoot_of(host, SHALLOW) * wary, MOST_OVERSHOOT);
    int64_t full = min(SHALLOW, most) + overshoot, reach = reach_of(o, full, nap_cost * PRICE_UNIT / price);
    if (reach == full && most >= DEEP_FROM) {
        int64_t deep = deep_sleep(w, o, host, most, price);
        if (deep > 0) return deep;
    }
    int64_t nap = max(reach - overshoot, LEAST_NAP);
    if (nap >= 2 * nap_cost || (flags & RULE_NO_SPIN) || ((flags & RULE_FED) && most > 2 * nap_cost))
        return max(nap, min(2 * nap_cost, most));
    int64_t p, late = late_by(o, o->now + nap + overshoot, &p);
    if (nap <= most && nap_cost + late / o->left * price / PRICE_UNIT < nap + overshoot / 2) return nap;
    if (w->looks == 1 && reach > 4 * FIRST_NAP_LATE) forgive(host);
    return 0;
}

static int64_t earliest(const struct rule_wait *w) {
    int64_t at = w->count ? w->spans[0].from : 0;
    for (int i = 1; i < w->count; i++) at = min(at, w->spans[i].from);
    return at;
}

static int64_t tolerated(int64_t age) { return max(PLAIN_LATE, age / TOLERATED_SHARE); }

int64_t rule_pending(struct rule_wait *w, struct rule_waiter *waiter, int64_t now, unsigned flags) {
    now = max(now, w->seen);
    if (w->looks++ > 0 && w->due <= w->seen) w->cpu += min(now - w->seen, LEAST_NAP);
    int64_t age = now - w->origins[0], price = w->price;
    w->alone = !(flags & RULE_FED);
    if (flags & RULE_FED) {
        price = max(price / FED_DISCOUNT, 1);
    } else if ((flags & RULE_NO_SPIN) && !waiter->late_ns) {
        price = max(price / MANY_DISCOUNT, 1);
    } else {
        price = price * SHORT_STEP / clamp(max(w->size, age), SHORT_STEP / MOST_RAISE, SHORT_STEP);
    }
    struct outlook o = outlook_at(w, now);

    int64_t deep_cost = spent_on(waiter, DEEP_SLEEP);
    int64_t most = o.blind ? max(LONGEST_BLIND, age / BLIND_AGE_SHARE) : max(LONGEST, age / FORETOLD_SHARE);
    most = max(min(most, MOST_SLEEP), waiter->late_ns / 2);
    if (waiter->cpu_ppm > 0)
        most = min(max(most, 2 * deep_cost * MILLION / waiter->cpu_ppm), max(max(w->size, age), 4 * FIRST_NAP_LATE));
    int64_t limit = BACKSTOP;
    if (waiter->late_ns > 0) {
        limit = waiter->late_ns - waiter->late_ns / 8;
        limit -= min(overshoot_of(waiter, limit) / 2, MOST_OVERSHOOT);
        if (!w->cautious) limit += max(earliest(w) - now, 0);
        limit = min(limit, BACKSTOP);
    } else if (w->cautious && w->alone) {
        limit = min(limit, tolerated(age));
    }

    int64_t sleep = next_sleep(w, &o, waiter, flags, min(most, limit), price);
    if (sleep > 0) w->cpu += spent_on(waiter, kind_of(waiter, sleep));
    w->seen = now;
    w->due = now + sleep;
    return sleep;
}

// The start and end of a wait, and the objectives.

void rule_waiter_init(struct rule_waiter *waiter, int64_t late_ns, int64_t cpu_ppm) {
    memset(waiter, 0, sizeof *waiter);
    waiter->late_ns = clamp(late_ns, 0, 1000 * MS);
    waiter->cpu_ppm = clamp(cpu_ppm, 0, MILLION);
}

static int64_t price_of(const struct rule_waiter *o) {
    int64_t price = PLAIN_PRICE;
    if (o->late_ns > PLAIN_LATE) price = price * PLAIN_LATE / o->late_ns;
    int64_t halvings = o->thrift - o->haste + MOST_HASTE;
    price <<= MOST_HASTE / THRIFT_UNIT;
    price -= price * (halvings % THRIFT_UNIT) / (2 * THRIFT_UNIT);
    return max(price >> (halvings / THRIFT_UNIT), 1);
}

void rule_begin(struct rule_wait *w, const struct rule_waiter *waiter, struct rule_point *point, int64_t now,
                int64_t launched) {
    learn(point);
    int64_t start = launched ? min(launched, now) : now;
    w->returned = waiter->returned ? min(waiter->returned, now) : now;
    w->origins[0] = w->seen = w->due = now;
    w->origins[1] = launched ? start : w->returned;
    w->count = w->likely = 0;
    w->surprise = CERTAIN;
    if (point->waits > 0) {
        int best = point->tracks[1].score < point->tracks[0].score;
        if (!foretell(w, &point->tracks[best], w->origins[best], now))
            foretell(w, &point->tracks[!best], w->origins[!best], now);
    }
    w->price = price_of(waiter);
    w->cautious = waiter->owed > 0 || (waiter->late_ns > 0 && point->waits < SETTLED_AFTER);
    w->scale = max(point->scale, FIRST_SCALE);
    w->host_work = waiter->returned ? clamp(start - waiter->returned, 0, MOST_HOST_WORK) : 0;
    w->size = point->waits ? point->scale : SHORT_STEP;
    if (w->count) w->size = max(w->size, w->spans[w->likely].from - now);
    w->cpu = w->looks = 0;
    w->cold = w->alone = false;
}

static int64_t likely_end(const struct rule_wait *w, int64_t now) {
    int64_t lo = w->seen;
    if (now - lo <= 2 * LEAST_NAP) return (lo + now) / 2;
    int64_t p = min(w->surprise * min(now - lo, w->scale) / (w->scale + now - w->origins[0]), CERTAIN) + 1;
    int64_t unit = max(64, (now - lo) >> 36), sum = p * ((now - lo) / 2 / unit);
    for (const struct rule_span *s = w->spans; s < w->spans + w->count; s++) {
        int64_t from = max(s->from, lo), to = min(s->to, now);
        if (from >= to) continue;
        p += mass(s, from, to);
        sum += mass(s, from, to) * (((from + to) / 2 - lo) / unit);
    }
    return lo + sum / p * unit;
}

static void settle(struct rule_waiter *o, int64_t late, int64_t cpu, int64_t elapsed, bool hidden) {
    if (o->late_ns > 0) {
        o->owed = hidden ? CAUTIOUS_WAITS : max(o->owed - 1, 0);
    } else if (hidden && !o->cpu_ppm) {
        o->owed = PLAIN_CAUTIOUS;
    } else {
        o->owed = max(o->owed - 1 - elapsed / CAUTION_FADES, 0);
    }
    if (!o->late_ns && !o->cpu_ppm) return;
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
    learn(point); // only if another thread has left a lesson meanwhile
    point->lesson = (struct rule_lesson){{w->origins[0], w->origins[1]}, w->seen, now, likely_end(w, now)};
    struct rule_result r = {.late = now - w->seen, .cpu = w->cpu};
    if (r.late > (waiter->late_ns ? waiter->late_ns : USUAL_LATE))
        r.cause = now - w->due > r.late / 2 ? RULE_LATE_WAKE : RULE_SURPRISE;
    int64_t slept = min(w->due, now) - w->seen;
    bool hidden = waiter->late_ns ? slept > waiter->late_ns
                                  : slept > tolerated(now - w->origins[0]) && w->alone && point->waits >= SETTLED_AFTER;
    settle(waiter, r.late, w->cpu, now - w->returned, hidden);
    waiter->returned = now;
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
