#!/bin/sh
# Fetches the vendors' headers and libraries into build/abi, then checks our
# declarations against them. Needs x86-64 Debian 12, gcc and micromamba; no GPU.
# Arguments go to go test.
set -eu

cd "$(dirname "$0")/../../.."
dir=$PWD/build/abi
mkdir -p "$dir"

for tool in gcc micromamba apt-get dpkg-deb; do
	if ! command -v "$tool" >/dev/null; then
		echo "abi: $tool is needed and is not on PATH" >&2
		exit 1
	fi
done

# fetch NAME METHOD PACKAGES...: fills build/abi/NAME once. A fetch that was cut short starts again.
fetch() {
	prefix=$dir/$1
	method=$2
	shift 2
	if [ "$(cat "$prefix/.fetched" 2>/dev/null)" != "$*" ]; then
		echo "abi: fetching $*"
		rm -rf "$prefix"
		"$method" "$@"
		echo "$*" >"$prefix/.fetched"
	fi
}

from_conda() {
	micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@"
}

# The package lists are private too, so this needs no root and installs nothing.
from_debian() (
	mkdir -p "$prefix/lists/partial"
	cd "$prefix"
	apt="apt-get -qq -o Dir::State::Lists=$prefix/lists -o Dir::Cache=$prefix/lists -o APT::Sandbox::User=$(id -un)"
	$apt update
	$apt download "$@"
	for deb in ./*.deb; do
		dpkg-deb --extract "$deb" .
	done
	rm -rf lists ./*.deb
)

fetch cuda13 from_conda --no-deps cuda-cudart-dev_linux-64=13.2 cuda-driver-dev_linux-64=13.2 cuda-nvcc-tools=13.2
fetch cuda12 from_conda --no-deps cuda-driver-dev_linux-64=12.0 cuda-nvcc-tools=12.0
fetch driver575 from_conda --no-deps cuda-compat-impl=575.57.08
fetch driver590 from_conda --no-deps cuda-compat-impl=590.48.01
fetch hip6 from_conda hip-runtime-amd=6.3
fetch hip5 from_debian libamdhip64-dev libamdhip64-5

exec go test -tags abi -count=1 -timeout 5m "$@" ./internal/testing/abi
