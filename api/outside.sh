#!/bin/sh
# Builds and runs the README's first program in a module outside the checkout,
# which fetches the last commit of this one from a local git URL.
set -eu

root=$(cd "$(dirname "$0")/.." && pwd)
module=$(cd "$root" && go list -m)
work=$(mktemp -d)
trap 'chmod -R u+w "$work"; rm -rf "$work"' EXIT

git init -q --bare -b main "$work/origin"
git -C "$work/origin" fetch -q --update-shallow "$root" HEAD:refs/heads/main
(cd "$root" && go mod download golang.org/x/sys)

mkdir "$work/user"
cd "$work/user"
awk '/^```go$/ { inside = 1; next } /^```$/ && inside { exit } inside' "$root/README.md" >main.go
export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0="url.file://$work/origin.insteadOf" GIT_CONFIG_VALUE_0="https://$module"
GOPROXY="file://$(go env GOMODCACHE)/cache/download,$(go env GOPROXY)"
export GOPROXY GOMODCACHE="$work/cache" GOPRIVATE="$module" GONOPROXY="$module" GOFLAGS=-mod=mod GONOSUMDB='*' GOWORK=off
go mod init user 2>/dev/null
go get "$module@main"
go run . | tee output
grep -q 'done' output
