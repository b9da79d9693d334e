# Sourced by the package tests. It enters an empty folder that holds a copy of the example.
set -eu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp -R "$1/examples/consumer" "$work"
cd "$work"
export OMP_NUM_THREADS=1 LC_ALL=C

fail() {
    echo "$*" >&2
    exit 1
}

quietly() {
    "$@" >log 2>&1 || fail "$* failed: $(cat log)"
}

# expect_output TEXT COMMAND...
expect_output() {
    wanted=$1
    shift
    quietly "$@"
    [ "$(cat log)" = "$wanted" ] || fail "$* printed \"$(cat log)\", not \"$wanted\""
}

rounded="0.5 2 -6"
