// Prints the mean lateness and CPU time, in microseconds, of waits whose points
// are inherited: for work that is new at every step, and for one new kind of work.
#include <stdio.h>

#include "rule.h"

static struct rule_waiter waiter;
static int64_t now = 1000000000, late, cpu;

static void wait_for(struct rule_point *point, int64_t length) {
    struct rule_wait wait;
    int64_t end = now + length;
    for (rule_begin(&wait, &waiter, point, now, now); now < end; now += 500) {
        int64_t ns = rule_pending(&wait, &waiter, now, 0);
        if (ns > 0) {
            rule_slept(&waiter, ns, ns + 4000, -1);
            now += ns + 4000;
        }
    }
    late += now - end;
    cpu += rule_done(&wait, &waiter, point, now).cpu;
}

int main(void) {
    static struct rule_point points[2];
    rule_waiter_init(&waiter, 0, 0);
    for (int i = 0; i < 200; i++) {
        points[i % 2] = (struct rule_point){0};
        rule_point_inherit(&points[i % 2], &points[(i + 1) % 2]);
        wait_for(&points[i % 2], 2000000 + i * 3000);
    }
    printf("%d %d\n", (int)(late / 200000), (int)(cpu / 200000));

    rule_point_inherit(&points[0], &points[1]);
    for (int i = 0; i < 15; i++) {
        if (i == 5) late = cpu = 0;
        wait_for(&points[0], 900000);
    }
    printf("%d %d\n", (int)(late / 10000), (int)(cpu / 10000));
    return 0;
}
