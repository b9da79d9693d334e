#!/bin/sh
# Checks the format of all C, CUDA and Python, and the use of enumerations, and runs clang-tidy,
# ruff and mypy.
# Usage: lint.sh BUILD_DIR [JOBS], where BUILD_DIR has been configured by CMake.
set -eu

build=$(cd "$1" && pwd)
jobs=${2:-1}
cd "$(dirname "$0")/.."

# Other versions format and warn differently, so take 14 where it is installed.
llvm_tool() {
    command -v "$1-14" || echo "$1"
}

sources() {
    for suffix in "$@"; do
        find . \( -name '.?*' -o -path './build*' -o -path "./${build#"$PWD"/}" \) -prune \
            -o -name "*.$suffix" -print
    done | sed 's|^\./||' | sort
}

# For a file that is not in the build, clang-tidy borrows the flags of a neighbour. That fails only
# for the files that include CUDA's headers, in a build without them.
tidy_sources() {
    if grep -qF '.cu"' "$build/compile_commands.json"; then
        sources c
        return
    fi
    sources c | while read -r file; do
        if grep -qF "/$file\"" "$build/compile_commands.json"; then
            echo "$file"
        else
            echo "lint: $file is not in this build without CUDA, so clang-tidy skips it" >&2
        fi
    done
}

failed=
echo "lint: clang-format"
sources c h inc cu cuh | xargs "$(llvm_tool clang-format)" --dry-run --Werror ||
    failed="$failed clang-format"

echo "lint: enumerations"
sources c h inc cu cuh | xargs python3 scripts/lint_enumerations.py || failed="$failed enumerations"

# clang-tidy 14 cannot parse CUDA 13; nvcc checks those files, with warnings as errors.
echo "lint: clang-tidy"
tidy_sources | xargs -n 1 -P "$jobs" "$(llvm_tool clang-tidy)" -p "$build" --quiet \
    --extra-arg=-fno-caret-diagnostics --extra-arg=-Wno-unknown-warning-option ||
    failed="$failed clang-tidy"

echo "lint: ruff, mypy"
sources py | xargs -r ruff check || failed="$failed ruff"
sources py | xargs -r ruff format --check || failed="$failed ruff-format"
sources py | grep -Ev '(^|/)tests/' | xargs -r mypy || failed="$failed mypy"

if [ -n "$failed" ]; then
    echo "lint: failed:$failed" >&2
    exit 1
fi
echo "lint: clean"
