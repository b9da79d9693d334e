#!/bin/sh
# Runs all Python tests on a finished CMake build, in an environment that it makes there.
# Usage: run.sh BUILD_DIR [PYTEST_ARGUMENT...]
set -eu

build=$(cd "$1" && pwd)
shift
cd "$(dirname "$0")/../.."
sh scripts/install-packages.sh python3-venv openmpi-bin

# uv unpacks PyTorch's gigabytes several times faster than pip does.
bin=$build/python-env/bin
[ -x "$bin/pip" ] || python3 -m venv "$build/python-env"
[ -x "$bin/uv" ] || "$bin/pip" install --quiet --disable-pip-version-check uv
"$bin/uv" pip install --quiet --python "$bin/python" -r python/tests/requirements.txt

export MOEBIT_BUILD_DIR="$build" MOEBIT_COMMAND="$build/moebit" PYTHONPATH="$PWD/python"
export OMP_NUM_THREADS=1
exec "$bin/python" -m pytest --quiet --numprocesses auto --maxprocesses 8 --dist loadfile "$@"
