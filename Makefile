GO ?= go
LINT_VERSION := v2.15.0
APIDIFF_VERSION := v0.0.0-20261121134650-e1094eeca1b5
RELEASE := 973aa6844d87
NEXT_GO := go1.27.5
KERNELS ?= 6.12 6.1 5.10
TOOLS := $(CURDIR)/build/tools

# The packages that need no cgo.
PURE = $(shell CGO_ENABLED=0 $(GO) list -e ./... | grep -v -e /api$$ -e /capi -e /internal/testing/abi -e /internal/testing/manual)

.PHONY: run test test-epoll test-arm64 test-kernels test-next-go test-outside lint abi api clean

# A comparison of the ways of waiting: on the GPU if there is one, else simulated.
run:
	$(GO) build -o build/gpuring ./cmd/gpuring
	build/gpuring bench

# Most of a first run is compiling. These flags go by GOFLAGS, so that the programs which tests
# build share the compiled packages. The last two take a quarter off the compiler's time.
TEST_GOFLAGS := -race -gcflags=all=-dwarf=false '-toolexec=env GOGC=400'

# Left alone, the race detector sleeps for a second as each program ends. `make lint` vets.
# Many tests sit out a time limit, so more of them run at once than there are cores.
test:
	GOFLAGS="$$($(GO) env GOFLAGS) $(TEST_GOFLAGS)" GORACE=atexit_sleep_ms=0 \
		$(GO) test -vet=off -count=1 -p $$(($$(nproc) + 1)) -parallel 8 -timeout 20m ./...

# The suite in a process to which the kernel refuses io_uring.
test-epoll:
	$(GO) build -o build/nouring ./internal/testing/nouring/run
	$(GO) test -count=1 -timeout 20m -exec $(CURDIR)/build/nouring ./...

# Needs qemu-user, whose forks can hang in GLib's own allocator. An emulated program
# cannot start itself, so the packages that run children throughout are left out.
# It is kept to one core: on x86, qemu-user 7.2 lets an atomic load pass an earlier atomic
# store, which arm64 forbids, and that loses about one wake-up in 100,000.
test-arm64: CORE = $(shell cut -d' ' -f39 /proc/self/stat)
test-arm64:
	GPURING_TEST_EMULATED=1 G_SLICE=always-malloc CGO_ENABLED=0 GOARCH=arm64 GOMAXPROCS=2 \
		$(GO) test -timeout 10m -exec 'taskset -c $(CORE) qemu-aarch64' \
		$(filter-out %/bench %/cmd/gpuring %/server/load,$(PURE))

# Debian's kernels, booted under QEMU. Needs qemu-system-x86, cpio and apt.
test-kernels:
	GO=$(GO) internal/testing/kernels/run.sh $(KERNELS)

# What rests on the runtime, with the other supported release of Go, which the go command fetches.
test-next-go:
	GOTOOLCHAIN=$(NEXT_GO) $(GO) test -count=1 -timeout 20m ./internal/sys/... ./internal/loop/... ./ring ./reactor ./fill ./gpu/... ./capi

# The README's first program, in a module of its own.
test-outside:
	api/outside.sh

lint: $(TOOLS)/golangci-lint
	$(GO) vet -tags abi ./...
	CGO_ENABLED=0 GOARCH=arm64 $(GO) vet $(PURE)
	$(TOOLS)/golangci-lint run --build-tags abi ./...

# Our declarations against the vendors' headers and libraries.
abi:
	internal/testing/abi/run.sh

# Fails if the Go API has changed in a way that breaks a program that follows the release's manual.
api: $(TOOLS)/apidiff
	api/check.sh $(TOOLS)/apidiff $(RELEASE)

$(TOOLS)/golangci-lint:
	GOBIN=$(TOOLS) $(GO) install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION)

$(TOOLS)/apidiff:
	GOBIN=$(TOOLS) $(GO) install golang.org/x/exp/cmd/apidiff@$(APIDIFF_VERSION)

clean:
	rm -rf build

include capi/capi.mk preload/preload.mk install/install.mk internal/testing/soak/soak.mk
