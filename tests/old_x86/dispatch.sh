#!/bin/sh
# Each processor gets the best kernels that it can run, is refused better ones, and computes a layer.
# Usage: dispatch.sh QEMU MOEBIT
set -eu
qemu=$1
moebit=$2
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
cd "$work"

"$moebit" gen moe --shape 256,128,2,1 --tokens 40 -o case
"$moebit" run case --backend ref -o case

# expect STATUS ARGUMENT...
expect() {
    wanted=$1
    shift
    "$qemu" -cpu "$processor" "$moebit" "$@" --threads 1 >log 2>&1 && status=0 || status=$?
    [ $status -eq "$wanted" ] && return
    echo "$processor: moebit $* gave status $status, not $wanted: $(cat log)" >&2
    exit 1
}

# No AVX; AVX alone; AVX2 without FMA; AVX2 whose registers the system does not save.
for processor in Opteron_G1 SandyBridge Haswell,-fma Haswell,-xsave; do
    expect 3 check case --isa avx2
    expect 0 check case
done
processor=Haswell
expect 3 check case --isa avx512
expect 0 check case --isa avx2
