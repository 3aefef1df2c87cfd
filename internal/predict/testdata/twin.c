// Runs the C rule on the calls that twin_test.go wrote down, and prints its answers.
#include <inttypes.h>
#include <stdio.h>

#include "rule.h"

int main(void) {
    struct rule_waiter waiter;
    struct rule_point point;
    struct rule_wait wait;
    char call;
    int64_t a, b, c;
    while (scanf(" %c %" SCNd64 " %" SCNd64 " %" SCNd64, &call, &a, &b, &c) == 4) {
        if (call == 'i') {
            rule_waiter_init(&waiter, a, b);
            point = (struct rule_point){0};
        } else if (call == 'b') {
            rule_begin(&wait, &waiter, &point, a, b);
        } else if (call == 'p') {
            printf("sleep %" PRId64 "\n", rule_pending(&wait, &waiter, a, (unsigned)b));
        } else if (call == 's') {
            rule_slept(&waiter, a, b, rule_wants_cpu(&waiter) ? c : -1);
        } else {
            struct rule_result r = rule_done(&wait, &waiter, &point, a);
            struct rule_unmet u;
            rule_review(&waiter, &u);
            printf("done %" PRId64 " %" PRId64 " %d %" PRId64 " %" PRId64 "\n", r.late, r.cpu, r.cause, u.late_ns, u.cpu_ppm);
        }
    }
    return 0;
}
