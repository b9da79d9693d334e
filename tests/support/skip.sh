#!/bin/sh
# Runs a command that needs a GPU. Its status becomes 77, a skip, under the rule of skip.h.
# Usage: skip.sh COMMAND [ARGUMENT...]
output=$("$@" 2>&1)
status=$?
printf '%s\n' "$output"
if [ $status -ne 0 ] && [ -z "${MOEBIT_REQUIRE_GPU:-}" ] && printf '%s\n' "$output" |
    grep -Eq '^moebit: .*: (no CUDA device: |this build has no (cuda backend|CUDA)$)'; then
    exit 77
fi
exit $status
