#!/bin/sh
# Runs soak.c under a gpuring command, on the libcuda.so.1 that the loader finds. It fails
# on an early wait, on a hang, if nothing slept, or if the two count differently. It needs no Go.
# Usage: run.sh GPURING WAITS
set -eu

here=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

cc -O2 -Wall -Wextra -Werror -o "$work/soak" "$here/soak.c" -pthread -ldl
# The stall limit names a call that hangs, and timeout catches a hang anywhere else.
timeout -k 10 $((60 + $2 / 1000)) "$1" run -stall-limit 30s -json "$work/json" -- \
	"$work/soak" "$here/../../driver/kernels/kernels.ptx" "$2" >"$work/counts"

fail() {
	echo "soak: $1: the program counted $(tr '\n' ';' <"$work/counts") the launcher $(cat "$work/json")" >&2
	exit 1
}
total=0
while read -r pid waits; do
	grep -q "{\"pid\":$pid,\"waits\":$waits," "$work/json" || fail "process $pid differs"
	total=$((total + waits))
done <"$work/counts"
[ "$total" -ge "$2" ] || fail "too few waits"
grep -q "^{\"waits\":$total," "$work/json" || fail "the totals differ"
if grep -q '"slept_s":0,"processes"' "$work/json"; then fail "no wait slept"; fi
echo "soak: the program and the launcher both counted $total waits"
