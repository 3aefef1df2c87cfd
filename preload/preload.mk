# The library that `gpuring run` puts into a program. Paths are relative to the repository root.

LIB_OUT ?= build/lib

.PHONY: preload lint-preload

# libpthread is named outright, so that it also loads where that is not yet part of libc.
# It is moved into place, since writing over a library crashes the processes that have it loaded.
preload:
	mkdir -p "$(LIB_OUT)"
	$(CC) -O2 -Wall -Wextra -Werror -shared -fPIC -o "$(LIB_OUT)/preload.new" preload/src/*.c \
		-Wl,--no-as-needed -l:libpthread.so.0
	mv -f "$(LIB_OUT)/preload.new" "$(LIB_OUT)/libgpuring-preload.so"

# The measuring programs import frameworks that only a machine with a GPU has.
lint-python: lint-preload
lint-preload:
	cd python && $(PYTOOLS)ruff check --config pyproject.toml ../preload
	cd python && $(PYTOOLS)ruff format --config pyproject.toml --check ../preload
	cd python && $(PYTOOLS)mypy --ignore-missing-imports ../preload/measure
	$(CC) -Wall -Wextra -Werror -fsyntax-only preload/measure/*.c
	$(GO) run ./bench/internal/chart/readme < docs/figures.md | cmp - docs/run.svg
