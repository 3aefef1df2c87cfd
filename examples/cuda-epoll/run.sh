#!/bin/sh
# Builds main.cu in a temporary directory against an installed gpuring, and runs it.
#
#   run.sh [PREFIX]
#
# It needs nvcc and pkg-config, or what NVCC and PKG_CONFIG name, and no Go.
# NVCCFLAGS replaces -arch=native.
set -eu

dir=$(mktemp -d)
trap 'rm -rf "$dir"' EXIT
cp "$(dirname "$0")/main.cu" "$dir"

pkg_config=${PKG_CONFIG:-pkg-config}
if [ $# -gt 0 ]; then
  prefix=$(cd "$1" && pwd)
  export PKG_CONFIG_PATH="$prefix/lib/pkgconfig"
  command -v "$pkg_config" >/dev/null || pkg_config=$prefix/bin/pkgconf
fi
nvcc=$(command -v "${NVCC:-nvcc}" || echo "${NVCC:-/usr/local/cuda/bin/nvcc}")
flags=$("$pkg_config" --cflags --libs gpuring)
libdir=$("$pkg_config" --variable=libdir gpuring)

cd "$dir"
# shellcheck disable=SC2086 # the flags are several words
"$nvcc" -O2 ${NVCCFLAGS:--arch=native} main.cu -o cuda-epoll $flags -Xlinker -rpath -Xlinker "$libdir"
./cuda-epoll
