# The C library and the Python package. Paths are relative to the repository root.

GO      ?= go
PYTHON  ?= python3
OBJCOPY ?= objcopy
LIB_OUT ?= build/lib
# Where pytest, ruff and mypy are, with a final slash. Empty means the PATH.
PYTOOLS ?= $(if $(wildcard build/pyenv/bin/pytest),$(CURDIR)/build/pyenv/bin/)

capi_abi    = $(shell sed -n 's/^.define GPURING_ABI_$(1) //p' capi/gpuring.h)
CAPI_SONAME := libgpuring.so.$(call capi_abi,MAJOR)
CAPI_FILE   := $(CAPI_SONAME).$(call capi_abi,MINOR)
CAPI_PARTS   = $(LIB_OUT)/parts
CAPI_BUILD  := CGO_ENABLED=1 $(GO) build -trimpath -buildvcs=false

.PHONY: lib lib-object lib-shared lib-static test-python lint-python

lib: lib-shared lib-static

# Both libraries are this one object, in which only the public symbols are global.
# start.c gets the runtime's table of signals, and its constructor, which the loader
# then does not run. Our own constructor has a priority, and so another section.
# Go's cache decides what is out of date.
lib-object:
	mkdir -p "$(CAPI_PARTS)"
	$(CAPI_BUILD) -buildmode=c-archive -ldflags -w -o "$(CAPI_PARTS)/parts.a" ./capi
	$(OBJCOPY) --globalize-symbol=runtime.sigtable \
		--rename-section .init_array=.runtime_constructors,alloc,load,data,contents "$(CAPI_PARTS)/parts.a"
	$(LD) -r -d -T capi/archive.ld --whole-archive "$(CAPI_PARTS)/parts.a" -o "$(CAPI_PARTS)/gpuring.o"
	$(OBJCOPY) --keep-global-symbols=capi/symbols.txt "$(CAPI_PARTS)/gpuring.o"

# The file is moved into place, since writing over a library crashes the processes
# that have it loaded. The runtime cannot be unloaded, hence nodelete.
lib-shared: lib-object
	$(CC) -shared $(LDFLAGS) -Wl,-soname,$(CAPI_SONAME),--version-script=capi/exports.map,-z,nodelete,-z,relro,-z,now,-z,defs \
		"$(CAPI_PARTS)/gpuring.o" -pthread -ldl -o "$(CAPI_PARTS)/libgpuring.so"
	mv -f "$(CAPI_PARTS)/libgpuring.so" "$(LIB_OUT)/$(CAPI_FILE)"
	ln -sf $(CAPI_FILE) "$(LIB_OUT)/$(CAPI_SONAME)"
	ln -sf $(CAPI_SONAME) "$(LIB_OUT)/libgpuring.so"

lib-static: lib-object
	rm -f "$(LIB_OUT)/libgpuring.a"
	$(AR) rcs "$(LIB_OUT)/libgpuring.a" "$(CAPI_PARTS)/gpuring.o"

# `make -f capi/capi.mk install` installs the C library alone.
ifeq ($(firstword $(MAKEFILE_LIST)),capi/capi.mk)
.PHONY: install
install: lib
	$(MAKE) install-built BIN_OUT="$(LIB_OUT)/no-command"
endif

test-python: lib-shared wheel
	$(GO) run ./internal/testing/standin/build build/standin
	cd python && GPURING_LIBRARY="$(abspath $(LIB_OUT))/$(CAPI_FILE)" $(PYTOOLS)pytest -q

lint-python:
	cd python && $(PYTOOLS)ruff check --config pyproject.toml . ../examples/pytorch ../internal/testing/manual
	cd python && $(PYTOOLS)ruff format --config pyproject.toml --check . ../examples/pytorch ../internal/testing/manual
	cd python && $(PYTOOLS)mypy
