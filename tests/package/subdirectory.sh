#!/bin/sh
# A C++ project builds moebit with add_subdirectory. Usage: subdirectory.sh SOURCE_DIR
. "$(dirname "$0")/common.sh"

quietly "$CMAKE" -S consumer -B build -DLANGUAGE=CXX -DMOEBIT_SOURCE="$1" \
    -DMOEBIT_CUDA=OFF -DMOEBIT_TOOLS=OFF
quietly "$CMAKE" --build build
expect_output "$rounded" build/core
expect_output "$rounded" build/core_static

grep -qx "CMAKE_BUILD_TYPE:STRING=" build/CMakeCache.txt || fail "moebit chose the parent's build type"
grep -qx "MOEBIT_TESTS:BOOL=OFF" build/CMakeCache.txt || fail "moebit added its tests"
grep -qx "MOEBIT_INSTALL:BOOL=OFF" build/CMakeCache.txt || fail "moebit added its install rules"
