#!/bin/sh
# Compares each public package with its baseline in this folder, and fails on a
# change that could break a program. With -write it renews the baselines.
# Usage: api/check.sh APIDIFF [-write]
set -eu

apidiff=$1
cd "$(dirname "$0")/.."
module=$(go list -m)
export GOFLAGS=-trimpath

baseline() { echo "api/$(echo "gpuring${1#"$module"}" | tr / .).export"; }

public=$(go list -f '{{if and (ne .Name "main") (or .GoFiles .CgoFiles)}}{{.ImportPath}}{{end}}' ./... |
	grep -v -e /internal/ -e "^$module/bench" -e "^$module/examples/" -e "^$module/preload")

if [ "${2-}" = -write ]; then
	for package in $public; do
		"$apidiff" -w "$(baseline "$package")" "$package"
	done
	exit
fi

# apidiff exits with 0 whatever it finds, so prove that its findings are seen.
if [ -z "$("$apidiff" -incompatible "$(baseline "$module/plan")" "$module/timerwheel")" ]; then
	echo "api: apidiff finds no difference between two unrelated packages" >&2
	exit 1
fi

status=0
for package in $public; do
	if [ ! -f "$(baseline "$package")" ]; then
		echo "api: $package has no baseline: run api/check.sh $apidiff -write" >&2
		status=1
	fi
done
for file in api/*.export; do
	package=$module$(basename "$file" .export | sed 's/^gpuring//' | tr . /)
	if ! changes=$("$apidiff" -incompatible "$file" "$package") || [ -n "$changes" ]; then
		printf 'api: %s has changed incompatibly:\n%s\n' "$package" "$changes" >&2
		status=1
	fi
done
[ $status = 0 ] && echo "api: compatible with the baseline"
exit $status
