#!/bin/sh
# Runs all Python tests on a finished CMake build, in an environment that it makes there.
# Usage: run.sh BUILD_DIR [PYTEST_ARGUMENT...]
set -eu

build=$(cd "$1" && pwd)
shift
cd "$(dirname "$0")/../.."
sh python/tests/environment.sh "$build"

export MOEBIT_BUILD_DIR="$build" MOEBIT_COMMAND="$build/moebit" PYTHONPATH="$PWD/python"
export MOEBIT_SKIP_ONLY_GPU=1 OMP_NUM_THREADS=1
exec "$build/python-env/bin/python" -m pytest --quiet --timeout=600 "$@"
