#!/bin/sh
# Every scheme through the command: under mpirun on 2, 3 and 4 ranks, and emulated on those and 8.
# Usage: command.sh MOEBIT MPIRUN [FLAG...], where the flags are for the runs under mpirun.
set -eu
moebit=$1
mpirun=$2
shift 2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

tokens=5
y_bytes=$((tokens * 256 * 2))
"$moebit" gen moe --shape 256,128,11,4 --tokens $tokens --set num_shared_experts=1 -o case
"$moebit" run case --results-only -o unsplit
tail -c $y_bytes unsplit >unsplit.y

# Runs a command that must end with status 2, say $1 and write nothing.
refused() {
    words=$1
    shift
    status=0
    "$@" -o never 2>said || status=$?
    if [ $status != 2 ] || [ -e never ] || ! grep -q -- "$words" said; then
        echo "$*: status $status, and not \"$words\" but: $(cat said)" >&2
        exit 1
    fi
}

for scheme in ep tep tp sp ep_per_route sp_per_route hybrid "tp --set tp_size=2"; do
    for ranks in 2 3 4 8; do
        [ "$scheme $ranks" = "tp --set tp_size=2 3" ] && continue
        echo "$scheme on $ranks ranks"
        # shellcheck disable=SC2086
        "$moebit" run case --results-only --parallel $scheme --ranks $ranks -o emulated
        if [ $ranks != 8 ]; then
            # shellcheck disable=SC2086
            "$mpirun" -n $ranks "$moebit" run case --results-only --parallel $scheme "$@" -o real
            cmp emulated real
            rm real
        fi
        case $scheme in
        *_per_route) tail -c $y_bytes emulated | cmp - unsplit.y ;;
        *) if tail -c $y_bytes emulated | cmp -s - unsplit.y; then exit 1; fi ;;
        esac
    done
done

# Replicas compute the same rows, wherever they are and whichever of them a token takes.
"$moebit" run case --results-only --parallel sp_per_route --ranks 4 --set num_redundant_experts=5 \
    --set shards=2 -o redundant
tail -c $y_bytes redundant | cmp - unsplit.y

# The output names its scheme, so it runs again to the same bits.
"$moebit" run case --parallel ep --ranks 8 --stages -o split
"$moebit" run split --stages -o again
cmp split again
"$moebit" check split --json | grep -q '"verdict": *"identical"'

refused "needs --ranks" "$moebit" run case --parallel ep
refused "need a scheme" "$moebit" run case --ranks 2
refused "too few for 12 ranks" "$moebit" run case --parallel ep --ranks 12
refused "too small for 9 slices" "$moebit" run case --parallel tp --ranks 9
refused "stages needs" "$moebit" run case --parallel tp --ranks 2 --stages
refused "does not apply" "$moebit" run case --parallel ep --ranks 2 --set token_threshold=4
refused "need a scheme" "$moebit" run case --set token_threshold=4
refused "but 2 processes" "$mpirun" -n 2 "$moebit" run case --parallel ep --ranks 3 "$@"
refused "disagree about the preset" "$mpirun" -n 1 "$moebit" run case --parallel ep "$@" -o never \
    : -n 1 "$moebit" run case --parallel ep --numerics hopper "$@"
refused "rank 1 failed" "$mpirun" -n 1 "$moebit" run case --parallel ep "$@" -o never \
    : -n 1 "$moebit" run case --parallel ep --set no_such_key=1 "$@"
"$moebit" gen moe --shape 256,256,11,4 --tokens $tokens --set num_shared_experts=1 -o wider
refused "whole layer's intermediate size" "$mpirun" -n 1 "$moebit" run case --parallel tp "$@" \
    -o never : -n 1 "$moebit" run wider --parallel tp "$@"
# The second process never joins.
refused "did not start within" "$mpirun" -n 1 "$moebit" run case --parallel ep --timeout 1 "$@" \
    -o never : -n 1 sh -c 'exec sleep 600'

"$mpirun" -n 3 "$moebit" bench --op exchange --shape tiny --tokens 4 --rounds 2 --json "$@" >timed
[ "$(grep -c '"identical": *true' timed)" = 1 ]
