# The C library and the Python package. Paths are relative to the repository root.

GO      ?= go
PYTHON  ?= python3
OBJCOPY ?= objcopy
PREFIX  ?= /usr/local
LIB_OUT ?= build/lib
# Where pytest, ruff and mypy are, with a final slash. Empty means the PATH.
PYTOOLS ?= $(if $(wildcard build/pyenv/bin/pytest),$(CURDIR)/build/pyenv/bin/)

capi_abi    = $(shell sed -n 's/^.define GPURING_ABI_$(1) //p' capi/gpuring.h)
CAPI_SONAME := libgpuring.so.$(call capi_abi,MAJOR)
CAPI_FILE   := $(CAPI_SONAME).$(call capi_abi,MINOR)
CAPI_BUILD  := CGO_ENABLED=1 $(GO) build -trimpath -buildvcs=false

.PHONY: lib lib-shared lib-static install install-built wheel test-python lint-python

lib: lib-shared lib-static

# Go's cache decides what is out of date. Each file is moved into place, since
# writing over a library crashes the processes that have it loaded.
lib-shared:
	mkdir -p "$(LIB_OUT)/shared"
	$(CAPI_BUILD) -buildmode=c-shared -o "$(LIB_OUT)/shared/libgpuring.so" \
		-ldflags "-w -extldflags '-Wl,-soname,$(CAPI_SONAME) \"-Wl,--version-script=$(CURDIR)/capi/exports.map\"'" ./capi
	cp "$(LIB_OUT)/shared/libgpuring.so" "$(LIB_OUT)/shared/new"
	mv -f "$(LIB_OUT)/shared/new" "$(LIB_OUT)/$(CAPI_FILE)"
	ln -sf $(CAPI_FILE) "$(LIB_OUT)/$(CAPI_SONAME)"
	ln -sf $(CAPI_SONAME) "$(LIB_OUT)/libgpuring.so"

# One object, in which only the public symbols are global.
lib-static:
	mkdir -p "$(LIB_OUT)/static"
	$(CAPI_BUILD) -buildmode=c-archive -ldflags -w -o "$(LIB_OUT)/static/parts.a" ./capi
	$(LD) -r -d -T capi/archive.ld --whole-archive "$(LIB_OUT)/static/parts.a" -o "$(LIB_OUT)/static/gpuring.o"
	$(OBJCOPY) --keep-global-symbols=capi/symbols.txt "$(LIB_OUT)/static/gpuring.o"
	rm -f "$(LIB_OUT)/libgpuring.a"
	$(AR) rcs "$(LIB_OUT)/libgpuring.a" "$(LIB_OUT)/static/gpuring.o"

install: lib
	$(MAKE) -f capi/capi.mk install-built

# Needs no Go, so root can install what a user has built.
install-built:
	install -d "$(DESTDIR)$(PREFIX)/include" "$(DESTDIR)$(PREFIX)/lib/pkgconfig"
	install -m 644 capi/gpuring.h "$(DESTDIR)$(PREFIX)/include"
	install -m 644 capi/gpuring.pc "$(DESTDIR)$(PREFIX)/lib/pkgconfig"
	install -m 644 "$(LIB_OUT)/libgpuring.a" "$(DESTDIR)$(PREFIX)/lib"
	install -m 755 "$(LIB_OUT)/$(CAPI_FILE)" "$(DESTDIR)$(PREFIX)/lib"
	ln -sf $(CAPI_FILE) "$(DESTDIR)$(PREFIX)/lib/$(CAPI_SONAME)"
	ln -sf $(CAPI_SONAME) "$(DESTDIR)$(PREFIX)/lib/libgpuring.so"

wheel: lib-shared
	rm -f build/wheel/gpuring-*.whl
	$(PYTHON) python/backend/wheel_backend.py "$(LIB_OUT)/$(CAPI_FILE)" build/wheel

test-python: wheel
	$(GO) run ./internal/testing/standin/build build/standin
	cd python && GPURING_LIBRARY="$(abspath $(LIB_OUT))/$(CAPI_FILE)" $(PYTOOLS)pytest -q

lint-python:
	cd python && $(PYTOOLS)ruff check --config pyproject.toml . ../examples/pytorch
	cd python && $(PYTOOLS)ruff format --config pyproject.toml --check . ../examples/pytorch
	cd python && $(PYTOOLS)mypy
