# The long tests. The root Makefile includes this file.

GO ?= go
SOAK_WAITS ?= 10000000
SOAK_RACES ?= 1000000
RUN_WAITS ?= 50000

.PHONY: soak soak-short soak-run planted

soak: ## 10 million simulated waits, and a million real-time races under -race
	$(GO) test ./internal/testing/soak -count=1 -timeout=60m -v -run=Simulation -waits=$(SOAK_WAITS)
	$(GO) test ./internal/testing/soak -count=1 -timeout=60m -v -run=Races -race -races=$(SOAK_RACES)

soak-short: ## the same in seconds
	$(MAKE) soak SOAK_WAITS=300000 SOAK_RACES=20000

soak-run: command ## a program's waits under gpuring run, on the stand-in unless GPURING_TEST_DEVICE is cuda
	$(GO) run ./internal/testing/standin/build build/standin
	$(if $(filter cuda,$(GPURING_TEST_DEVICE)),,LD_LIBRARY_PATH="$(CURDIR)/build/standin") internal/testing/runsoak/run.sh "$(BIN_OUT)/gpuring" $(RUN_WAITS)

planted: ## plant bugs in turn, outside the tree, and see each caught
	$(GO) run ./internal/testing/soak/planted
