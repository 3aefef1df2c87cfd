#!/usr/bin/env bash
# Usage: run.sh SERIES...
# Boots each of Debian's kernels under QEMU, and runs there the suites of the ring,
# the pollers and the reactor, and a short benchmark on the simulated device.
# The guests have no network and no disk. The processor is emulated, so KVM is not needed.
set -euo pipefail
cd "$(dirname "$0")/../../.."

kernels=build/kernels
root=$kernels/root
rm -rf "$root"
mkdir -p "$root"
internal/testing/kernels/fetch.sh "$kernels" "$@"

export CGO_ENABLED=0 GOARCH=amd64
"${GO:-go}" build -ldflags=-s -o "$root/" ./internal/testing/kernels/init ./cmd/gpuring
"${GO:-go}" test -c -ldflags=-s -o "$root/" ./ring ./internal/loop/poller ./internal/loop ./reactor

failed=()
for series; do
	# A fallback would pass for the ring, so a kernel that can have one must show it.
	backend=io-uring
	[ "$series" = 5.10 ] && backend=epoll
	{
		echo "/gpuring doctor -strict -backend $backend"
		for suite in ring poller loop reactor; do
			echo "/$suite.test -test.failfast -test.timeout=15m ${TESTFLAGS:-}"
		done
		echo "/gpuring bench -device sim -method wait,ondone -scenario steady-5ms,long-50ms -duration 100ms -rounds 1"
	} >"$root/commands"
	(cd "$root" && find . | cpio --quiet -o -H newc) >"$kernels/initrd"

	# QEMU 7.2 corrupts the flags in CMPXCHG16B, which crashes the kernel, so the guest has none.
	# With two processors, each wake-up in the guest would wait for a busy host to run the other.
	log=$kernels/$series.log
	timeout --foreground 30m qemu-system-x86_64 -accel tcg -cpu Nehalem,-cx16 -smp 1 -m 2G -nodefaults -display none -no-reboot -serial stdio \
		-kernel "$kernels/vmlinuz-$series" -initrd "$kernels/initrd" \
		-append 'console=ttyS0 quiet oops=panic panic=-1 mitigations=off GOMAXPROCS=2' </dev/null | tee "$log" || true
	grep -q '^verdict: pass' "$log" || failed+=("$series")
done
if ((${#failed[@]})); then
	echo "failed on Linux ${failed[*]}" >&2
	exit 1
fi
