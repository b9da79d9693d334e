#!/bin/sh
# Runs libFuzzer targets one after another, and fails if any of them finds something.
# Usage: run.sh BUILD_DIR SECONDS [TARGET...]. New inputs, findings and logs go to BUILD_DIR/fuzz.
set -eu

source=$(cd "$(dirname "$0")" && pwd)
cd "$1/fuzz"
seconds=$2
shift 2
[ $# -gt 0 ] || set -- $(ls "$source/corpus")

failed=
for name in "$@"; do
    mkdir -p "found/$name"
    case $name in
    case | safetensors) options="-dict=$source/words.dict -max_len=8192" ;;
    *) options="-max_len=512" ;;
    esac
    if "./fuzz_$name" $options -max_total_time="$seconds" -timeout=60 -artifact_prefix="$name-" \
        "found/$name" "$source/corpus/$name" 2>"$name.log"; then
        echo "$name: $(tail -n 1 "$name.log")"
    else
        echo "$name: FAILED; see $PWD/$name.log"
        grep -m 1 -B 2 -A 25 -E "ERROR|runtime error" "$name.log" || tail -n 25 "$name.log"
        failed="$failed $name"
    fi
done
[ -z "$failed" ]
