#!/bin/sh
# Makes BUILD_DIR/python-env, with all that the Python tests import. It needs no finished build.
# Usage: environment.sh BUILD_DIR
set -eu

here=$(dirname "$0")
sh "$here/../../scripts/install-packages.sh" python3-venv openmpi-bin

# uv unpacks PyTorch's gigabytes several times faster than pip does.
bin=$1/python-env/bin
[ -x "$bin/pip" ] || python3 -m venv "$1/python-env"
[ -x "$bin/uv" ] || "$bin/pip" install --quiet --disable-pip-version-check uv
"$bin/uv" pip install --quiet --python "$bin/python" -r "$here/requirements.txt"
