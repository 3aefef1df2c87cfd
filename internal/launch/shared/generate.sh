#!/bin/sh
# Prints Go's view of preload/src/layout.h, with the names of fields in camel case.
set -eu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
go tool cgo -objdir "$work" -godefs source.go >"$work/out"
sed -E -e '/^\/\/ cgo /d' -e 's/_([a-z])/\U\1/g' "$work/out" | gofmt
