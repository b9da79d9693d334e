#!/bin/sh
# A compiler launcher for projects that add moebit as the subdirectory `moebit`. It takes an object
# from the finished build in MOEBIT_BUILD_DIR if that has it.
for word in "$@"; do
    [ "${last-}" = -o ] && object=$word
    last=$word
done
finished=$MOEBIT_BUILD_DIR/${object#moebit/}
[ -f "$finished" ] || exec "$@"
cp "$finished" "$object"
