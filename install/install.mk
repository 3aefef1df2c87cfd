# The command, and the ways to install it with the libraries. Paths are relative to the repository root.

PREFIX  ?= /usr/local
BIN_OUT ?= build/bin
VERSION  = $(shell sed -n 's/^__version__ = "\(.*\)"/\1/p' python/gpuring/__init__.py)

# Packages are built against conda-forge's glibc 2.28, and so load wherever PyTorch's do.
# SYSROOT may name another root to build against; / is this machine's own.
CONDA_SYSROOT := $(CURDIR)/build/sysroot/$(shell uname -m)-conda-linux-gnu/sysroot
SYSROOT       ?= $(if $(wildcard $(CONDA_SYSROOT))$(shell command -v micromamba),$(CONDA_SYSROOT))
# Without -B, a compiler may still take its own system's start files and libraries.
PACKAGE_CC     = $(CC)$(if $(filter-out /,$(SYSROOT)), --sysroot=$(SYSROOT) -B$(SYSROOT)/usr/lib64 -B$(SYSROOT)/lib64)
PACKAGE_DIRS  := LIB_OUT=build/package/lib BIN_OUT=build/package/bin
TARBALL        = gpuring-$(VERSION)-linux-$(shell uname -m)

# Python's tools come from conda-forge too. With no micromamba, pip fetches hatchling by itself.
PYENV       := $(if $(shell command -v micromamba),build/pyenv/bin/hatchling)
BUILD_WHEEL  = $(if $(PYENV),$(PYENV) build -t wheel -d,$(PYTHON) -m pip wheel --no-deps . -w)

.PHONY: all command install install-built wheel dist test-install

all: command lib

# The command finds the preload library in ../lib.
command: preload
	CGO_ENABLED=1 $(GO) build -trimpath -buildvcs=false -ldflags '-s -w' -o "$(BIN_OUT)/gpuring" ./cmd/gpuring

install: all
	$(MAKE) install-built

# Needs no Go, so root can install what a user has built. After `make lib` alone, that is the C library.
install-built:
	install -d "$(DESTDIR)$(PREFIX)/include" "$(DESTDIR)$(PREFIX)/lib/pkgconfig" "$(DESTDIR)$(PREFIX)/lib/cmake/gpuring"
	install -m 644 capi/gpuring.h "$(DESTDIR)$(PREFIX)/include"
	install -m 644 capi/gpuring.pc "$(DESTDIR)$(PREFIX)/lib/pkgconfig"
	install -m 644 install/*.cmake "$(DESTDIR)$(PREFIX)/lib/cmake/gpuring"
	install -m 644 "$(LIB_OUT)/libgpuring.a" "$(DESTDIR)$(PREFIX)/lib"
	install -m 755 "$(LIB_OUT)/$(CAPI_FILE)" "$(DESTDIR)$(PREFIX)/lib"
	ln -sf $(CAPI_FILE) "$(DESTDIR)$(PREFIX)/lib/$(CAPI_SONAME)"
	ln -sf $(CAPI_SONAME) "$(DESTDIR)$(PREFIX)/lib/libgpuring.so"
	if [ -e "$(BIN_OUT)/gpuring" ]; then \
		install -m 755 "$(LIB_OUT)/libgpuring-preload.so" "$(DESTDIR)$(PREFIX)/lib" && \
		install -D -m 755 "$(BIN_OUT)/gpuring" "$(DESTDIR)$(PREFIX)/bin/gpuring"; \
	else echo "The command is not built, so only the C library is installed: make all builds both."; fi

$(CONDA_SYSROOT):
	micromamba create --yes --quiet --prefix "$(CURDIR)/build/sysroot" --override-channels --channel conda-forge \
		'sysroot_linux-$(subst x86_,,$(shell uname -m))=2.28'

build/pyenv/bin/hatchling:
	micromamba create --yes --quiet --prefix "$(CURDIR)/build/pyenv" --override-channels --channel conda-forge \
		'python>=3.10' 'pytest>=9' pip hatchling ruff mypy

wheel: | $(SYSROOT) $(PYENV)
	$(if $(SYSROOT),,@echo "There is no micromamba to fetch glibc 2.28, so the wheel needs a glibc as new as this machine's.")
	rm -f build/wheel/gpuring-*.whl
	CC="$(PACKAGE_CC)" MAKEFLAGS= $(BUILD_WHEEL) build/wheel

dist: wheel
	$(if $(SYSROOT),,$(error make dist needs micromamba, or a glibc to build against in SYSROOT; SYSROOT=/ takes this machine's))
	$(MAKE) all $(PACKAGE_DIRS) CC="$(PACKAGE_CC)"
	rm -rf build/dist
	$(MAKE) install-built $(PACKAGE_DIRS) DESTDIR= PREFIX=build/dist/$(TARBALL)
	tar -C build/dist --owner=0 --group=0 --sort=name --remove-files -czf build/dist/$(TARBALL).tar.gz $(TARBALL)
	cp build/wheel/gpuring-*.whl build/dist

# Each way to install, outside the checkout. pip and go fetch its last commit.
test-install: dist
	$(GO) run ./internal/testing/standin/build build/standin
	PYTHON="$(CURDIR)/build/pyenv/bin/python3" SYSROOT="$(SYSROOT)" install/test.sh
