#!/bin/sh
# Installs moebit with its extra [vllm] in an environment of its own, and runs this folder's tests.
# Usage: run.sh BUILD_DIR [PYTEST_ARGUMENT...].
set -eu

mkdir -p "$1"
build=$(cd "$1" && pwd)
shift
cd "$(dirname "$0")/../.."
sh scripts/install-packages.sh python3-venv

bin=$build/vllm-env/bin
[ -x "$bin/pip" ] || python3 -m venv "$build/vllm-env"
[ -x "$bin/uv" ] || "$bin/pip" install --quiet --disable-pip-version-check uv
# The tests name bugs of this release of vLLM.
"$bin/uv" pip install --quiet --python "$bin/python" --reinstall-package moebit \
    --config-settings-package moebit:cmake.define.MOEBIT_CUDA=OFF \
    '.[vllm]' vllm==0.36.0 pytest pytest-timeout

export HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1
exec "$bin/python" -m pytest -p moebit.vllm --quiet --timeout=900 tests/vllm "$@"
