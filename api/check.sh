#!/bin/sh
# Fails if a public package, or a Go name that a release's manual shows, has changed
# since that release in a way that could break a program.
# Usage: api/check.sh APIDIFF COMMIT
set -eu

apidiff=$1
cd "$(dirname "$0")/.."
module=$(go list -m)
old=$(mktemp -d)
trap 'rm -rf "$old"' EXIT
git archive -o "$old/tree.tar" "$2"
tar -C "$old" -xf "$old/tree.tar"

# apidiff exits with 0 whatever it finds. So the release is given a name that the manual
# shows and that the tree lacks, to prove that a finding gets through.
echo 'func Wait() {}' >>"$old/errors.go"
planted='- Wait: removed'

(cd "$old" && "$apidiff" -m -w api.export "$module")
"$apidiff" -m -incompatible "$old/api.export" "$module" >"$old/changes" 2>"$old/log" || { cat "$old/log" >&2; exit 1; }

# The manual shows a name if it stands in a block or a span of code.
awk '/^```/ { block = !block } block || /^    / { print; next } { n = split($0, part, "`"); for (i = 2; i <= n; i += 2) print part[i] }' \
	"$old/README.md" "$old"/docs/*.md | tr -cs 'A-Za-z0-9_' '\n' >"$old/shown"

# A change reads "- ./gpu.(*Stream).Sync: removed", or "- package PATH: removed".
broken=$(grep -Ev "^- (\./|package $module/)(bench|capi|cmd|examples|preload)[./:]" "$old/changes" | awk -F '[:,]' '
	NR == FNR { shown[$0]; next }
	{ name = $1; sub(/.*[. ]/, "", name) }
	name in shown || /^- package /' "$old/shown" -)

if [ "$broken" != "$planted" ]; then
	printf 'api: expected only "%s", which is planted, and found:\n%s\n' "$planted" "$broken" >&2
	exit 1
fi
echo "api: compatible with $2"
