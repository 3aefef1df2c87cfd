#!/bin/sh
# Installs gpuring in each way, outside the checkout, and uses it on the stand-in driver.
# `make test-install` first builds the packages and the stand-in. With arguments, it runs only those ways.
set -eu

root=$(cd "$(dirname "$0")/.." && pwd)
module=$(cd "$root" && go list -m)
version=$(sed -n 's/^__version__ = "\(.*\)"/\1/p' "$root/python/gpuring/__init__.py")
work=$(mktemp -d)
trap 'chmod -R u+w "$work"; rm -rf "$work"' EXIT
cd "$work"

GOCACHE=$(go env GOCACHE)
export PIP_ROOT_USER_ACTION=ignore GOCACHE XDG_CACHE_HOME="$work/cache" LD_LIBRARY_PATH="$root/build/standin"
unset GPURING_PRELOAD_LIBRARY GPURING_LIBRARY PYTHONPATH
git init -q --bare -b main origin
git -C origin fetch -q --update-shallow "$root" HEAD:refs/heads/main

# says TEXT COMMAND... fails unless the command succeeds and prints the text.
says() {
	text=$1
	shift
	if ! "$@" >said 2>&1 || ! grep -qF -- "$text" said; then
		echo "install: '$*' failed, or did not say '$text':" >&2
		cat said >&2
		exit 1
	fi
}

# works COMMAND FOLDER tries a command whose preload library must be under that folder.
works() {
	says "gpuring $version" "$1" version
	says "\"run\":{\"available\":true,\"library\":\"$2/" "$1" doctor -json
	says '"method":"wait"' "$1" bench -device cuda -scenario steady-500us -method wait -duration 20ms -rounds 1 -json
	says 'both counted' "$root/internal/testing/runsoak/run.sh" "$1" 4000
}

# No index is asked, so a build takes the hatchling that $PYTHON has.
pip() {
	"$PYTHON" -m pip --quiet --disable-pip-version-check "$@" --no-index --no-build-isolation
}

pip_installs() {
	"$PYTHON" -m venv --without-pip "$1"
	pip --python "$1/bin/python" install "$2"
	works "$1/bin/gpuring" "$work/$1/bin"
	says "$version $version" "$1/bin/python" -c 'import gpuring, importlib.metadata as m; print(gpuring.__version__, m.version("gpuring"))'
	says '200 simulated steps' "$1/bin/python" -m gpuring.example
}

way_wheel() {
	pip_installs wheel "$root"/build/dist/gpuring-"$version"-*.whl
	# All three binaries, with glibc 2.28 itself in place of this machine's.
	old="$SYSROOT/lib64/ld-2.28.so --library-path $SYSROOT/lib64"
	says "gpuring $version" $old wheel/bin/gpuring version
	says "never loaded CUDA's driver" wheel/bin/gpuring run -- $old wheel/bin/python -c \
		'import os, runpy; print(os.confstr("CS_GNU_LIBC_VERSION")); runpy.run_module("gpuring.example", run_name="__main__")'
	grep -qx 'glibc 2.28' said
	grep -q '200 simulated steps' said
	ls "$root/build/dist" | grep -Eq 'manylinux_2_(1[7-9]|2[0-8])_'
}

way_wheel_elsewhere() {
	pip install --target target "$root"/build/dist/*.whl
	pip install --prefix prefix "$root"/build/dist/*.whl
	(export PYTHONUSERBASE="$work/user" && pip install --user "$root"/build/dist/*.whl)
	for scheme in target prefix user; do
		says "$work/$scheme/bin/libgpuring-preload.so" env CC=no-such-compiler "$scheme/bin/gpuring" run -print-env
	done
	says '200 simulated steps' env PYTHONPATH=target "$PYTHON" -m gpuring.example
}

way_pip_git() {
	pip wheel --wheel-dir built "git+file://$work/origin"
	pip_installs git built/*.whl
}

way_go() (
	(cd "$root" && go mod download)
	export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0="url.file://$work/origin.insteadOf" GIT_CONFIG_VALUE_0="https://$module"
	GOPROXY="file://$(go env GOMODCACHE)/cache/download,$(go env GOPROXY)"
	export GOPROXY GOMODCACHE="$work/modules" GOPRIVATE="$module" GONOPROXY="$module" GONOSUMDB='*' GOWORK=off GOBIN="$work/go"
	go install -trimpath "$module/cmd/gpuring@main"
	says 'install a C compiler' env CC=no-such-compiler go/gpuring doctor
	works go/gpuring "$work/cache/gpuring"
)

links() {
	mkdir -p engine
	cat >engine/main.c <<-'END'
		#include <gpuring.h>
		int main(void) { return gpuring_abi_version() >> 16 != GPURING_ABI_MAJOR; }
	END
	cat >engine/CMakeLists.txt <<-'END'
		cmake_minimum_required(VERSION 3.16)
		project(engine C)
		find_package(gpuring 2 QUIET)
		if(gpuring_FOUND)
		  message(FATAL_ERROR "another major version was accepted")
		endif()
		find_package(gpuring 1.0 REQUIRED)
		foreach(kind gpuring static)
		  add_executable(with_${kind} main.c)
		  target_link_libraries(with_${kind} gpuring::${kind})
		  add_custom_command(TARGET with_${kind} POST_BUILD COMMAND gpuring::command run -- $<TARGET_FILE:with_${kind}>)
		endforeach()
	END
	rm -rf engine/build
	says 'Generating done' cmake -S engine -B engine/build -DCMAKE_PREFIX_PATH="$1"
	says 'Built target with_static' cmake --build engine/build
}

way_make() {
	says 'bin/gpuring' make -C "$root" install PREFIX="$work/first"
	mv first 'moved here'
	# LD_PRELOAD cannot hold a space, so the library is copied, with no compiler.
	rm -rf cache
	says "$work/cache/gpuring/" env CC=no-such-compiler 'moved here/bin/gpuring' run -print-env
	links "$work/moved here"
	mv 'moved here' moved
	ln -s moved/bin/gpuring link
	works ./link "$work/moved/lib"
}

way_tarball() {
	mkdir unpacked
	tar -C unpacked --strip-components=1 -xzf "$root"/build/dist/gpuring-"$version"-linux-*.tar.gz
	works unpacked/bin/gpuring "$work/unpacked/lib"
	links "$work/unpacked"
}

for way in ${*:-wheel wheel_elsewhere tarball make pip_git go}; do
	"way_$way"
	echo "install: $way works"
done
