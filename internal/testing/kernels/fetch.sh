#!/usr/bin/env bash
# Usage: fetch.sh FOLDER SERIES...
# Puts Debian's kernel of each series at FOLDER/vmlinuz-SERIES, unless it is there.
# apt keeps its lists in FOLDER meanwhile, so this needs no root and installs nothing.
set -euo pipefail

declare -A suites=([5.10]=bullseye [6.1]=bookworm [6.12]=bookworm-backports)
folder=$(realpath "$1")
shift

for series; do
	[ -s "$folder/vmlinuz-$series" ] && continue
	suite=${suites[$series]:?"there is no kernel $series: use one of ${!suites[*]}"}
	# shellcheck disable=SC2016 # apt expands it
	mirror=${DEBIAN_MIRROR:-$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | sed -n '\|/debian/$|p' | sed -n 1p)}
	: "${mirror:?apt has no Debian mirror here: name one in DEBIAN_MIRROR}"
	work=$folder/apt
	rm -rf "$work"
	mkdir -p "$work/lists/partial"
	echo "deb [arch=amd64 signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]" \
		"$mirror $suite main" >"$work/sources.list"
	apt=(-qq -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts=- -o Dir::State::Lists="$work/lists"
		-o Dir::State::Status=/dev/null -o Dir::Cache="$work" -o APT::Architecture=amd64 -o APT::Sandbox::User="$(id -un)")
	apt-get "${apt[@]}" --error-on=any update
	package=$(apt-cache "${apt[@]}" pkgnames "linux-image-$series." | grep -- '-cloud-amd64$' | sort -V | tail -n 1) ||
		{ echo "$suite has no kernel $series" >&2; exit 1; }
	echo "fetching $package"
	(cd "$work" && apt-get "${apt[@]}" download "$package")
	dpkg-deb --fsys-tarfile "$work"/*.deb | tar -xO --wildcards './boot/vmlinuz-*' >"$work/vmlinuz"
	mv "$work/vmlinuz" "$folder/vmlinuz-$series"
	rm -rf "$work"
done
