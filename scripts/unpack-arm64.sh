#!/bin/sh
# Unpacks Debian's arm64 packages into a folder. The system's own package lists stay as they are.
# Usage: unpack-arm64.sh FOLDER PACKAGE...
set -eu

mkdir -p "$1"
cd "$1"
shift
[ "$(cat packages 2>/dev/null)" != "$*" ] || exit 0

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/partial"
apt_arm64() {
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Acquire::Languages=none \
        -o Dir::State::Lists="$work" -o Dir::State::status=/dev/null -o Dir::Cache="$work" \
        -o APT::Sandbox::User="$(id -un)" "$@"
}
apt_arm64 update || echo "apt-get update failed; trying the package lists that came" >&2
(cd "$work" && apt_arm64 download "$@")
for package in "$work"/*.deb; do
    dpkg-deb --extract "$package" .
done
echo "$*" >packages
