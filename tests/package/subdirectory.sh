#!/bin/sh
# A C++ project builds moebit with add_subdirectory, from the objects of a finished build.
# Usage: subdirectory.sh SOURCE_DIR BUILD_DIR THAT_BUILD'S_OPTION...
. "$(dirname "$0")/common.sh"

source=$1
export MOEBIT_BUILD_DIR="$2"
export CMAKE_C_COMPILER_LAUNCHER="$source/tests/package/reuse_object.sh"
export CMAKE_CUDA_COMPILER_LAUNCHER="$CMAKE_C_COMPILER_LAUNCHER"
shift 2

quietly "$CMAKE" -S consumer -B build -DLANGUAGE=CXX -DMOEBIT_SOURCE="$source" "$@"
quietly "$CMAKE" --build build
for suffix in "" _static; do
    expect_output "$rounded" build/core$suffix
    expect_output identical build/tools$suffix "$source/tests/vectors/route/topk_e16_k2.safetensors"
done

grep -qx "CMAKE_BUILD_TYPE:STRING=" build/CMakeCache.txt || fail "moebit chose the parent's build type"
grep -qx "MOEBIT_TESTS:BOOL=OFF" build/CMakeCache.txt || fail "moebit added its tests"
grep -qx "MOEBIT_INSTALL:BOOL=OFF" build/CMakeCache.txt || fail "moebit added its install rules"

# The core alone.
rm build/core build/core_static build/tools
quietly "$CMAKE" build -DMOEBIT_TOOLS=OFF
quietly "$CMAKE" --build build
expect_output "$rounded" build/core_static
[ ! -e build/tools ] || fail "the tools were built though they are switched off"
