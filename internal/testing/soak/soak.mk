# The long tests. The root Makefile includes this file.

GO ?= go
SOAK_WAITS ?= 10000000
SOAK_RACES ?= 1000000

.PHONY: soak soak-short planted

soak: ## 10 million simulated waits, and a million real-time races under -race
	$(GO) test ./internal/testing/soak -count=1 -timeout=60m -v -run=Simulation -waits=$(SOAK_WAITS)
	$(GO) test ./internal/testing/soak -count=1 -timeout=60m -v -run=Races -race -races=$(SOAK_RACES)

soak-short: ## the same in seconds
	$(MAKE) soak SOAK_WAITS=300000 SOAK_RACES=20000

planted: ## plant bugs in turn, outside the tree, and see each caught
	$(GO) run ./internal/testing/soak/planted
