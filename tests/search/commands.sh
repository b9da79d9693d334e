#!/bin/sh
# gen --suite, shrink and fuzz as a user runs them. The kernel under test is moebit itself, with or
# without a wrong key. Usage: commands.sh PATH_OF_MOEBIT
set -eu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
ln -s "$1" "$work/moebit"
cd "$work"
mkdir temporary
export TMPDIR="$work/temporary" OMP_NUM_THREADS=1

# expect STATUS WORDS ARGUMENT...
expect() {
    wanted=$1 words=$2 status=0
    shift 2
    ./moebit "$@" >output 2>&1 || status=$?
    if [ "$status" != "$wanted" ] || ! grep -qF -- "$words" output; then
        echo "moebit $*: status $status, not $wanted with \"$words\"" >&2
        cat output >&2
        exit 1
    fi
}

cat >kernel <<'KERNEL'
#!/bin/sh
exec ./moebit run "$2" --results-only --set "$1" -o "$3"
KERNEL
chmod +x kernel

expect 0 strict-nvfp4 gen --suite suite
expect 2 "takes no --tokens" gen --suite suite --tokens 3
expect 2 "exclude each other" gen moe --strict --data edges -o case

case=suite/01-strict-factor.safetensors
expect 0 "w13 [2, 32, 8]" shrink $case --command "./kernel activation=gelu" -o small
expect 1 "cause    A4" check small
expect 2 "nothing to shrink" shrink $case --command "./kernel numerics=cutlass" -o none
expect 0 "status 7" shrink $case --command "exit 7;" --trials 2 -o small
expect 0 "timed out" shrink $case --command "sleep 30;" --timeout 1 --trials 0 -o small
expect 0 "the command's output" shrink $case --command true --trials 0 -o small
expect 2 "cannot be run" shrink $case --command ./missing -o none
expect 3 "does not take" shrink $case --command "exit 3;" -o none

expect 0 "no failure" fuzz quantize --rounds 40 -o none
expect 0 "no failure" fuzz moe --rounds 6 --command "./kernel numerics=cutlass" -o none
expect 1 "x [1, 32]" fuzz quantize --format mxfp4 --against recipe=ocp -o small
expect 1 '"outcome": "wrong"' fuzz norm --set eps=1e-5 --command "./kernel eps=1e-6" --json
expect 1 wrong check failing.safetensors
cat >moody <<'KERNEL'
#!/bin/sh
[ $(($(wc -c <"$1") % 3)) = 0 ] && exit 7
exec ./kernel eps=1e-6 "$@"
KERNEL
chmod +x moody
expect 1 "kinds of failure" fuzz norm --set eps=1e-5 --command ./moody --rounds 20 --trials 0 -o found.case
test "$(grep -c "fails (N1)" output) $(grep -c "fails (.*status 7" output)" = "1 1"
test -e found-2.case
expect 1 "1 kind of failure, met 0" fuzz norm --command "sleep 30;" --timeout 1 --trials 0 -o small
expect 2 "--against" fuzz quantize --against recipe=none
expect 2 "no case could be tried" fuzz norm --data strict

test ! -e none
rmdir temporary
