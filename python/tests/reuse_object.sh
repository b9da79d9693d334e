#!/bin/sh
# A compiler launcher for test_wheel.py: takes the object from the finished build if that has it.
for word in "$@"; do
    [ "${last-}" = -o ] && object=$word
    last=$word
done
finished=$MOEBIT_BUILD_DIR/${object#moebit/}
[ -f "$finished" ] || exec "$@"
cp "$finished" "$object"
