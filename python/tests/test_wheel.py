"""A wheel, built and then used away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import moebit

pytest.importorskip("scikit_build_core")

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
USER_S_TEST = """
import moebit, moebit.testing

def test_wrong():
    print(moebit.__file__, open("/proc/self/maps").read())
    case = moebit.Case.load("case")
    moebit.testing.assert_matches(-case.run().results["y"], case)
"""


def build_wheel(folder, *definitions):
    command = [*PIP, "wheel", "--no-deps", "--no-build-isolation", "-w", folder, ROOT]
    command += [f"--config-settings=cmake.define.{definition}" for definition in definitions]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def reusing_the_finished_build():
    """With its objects, and so with the CUDA backend if it has one."""
    if not (build := os.environ.get("MOEBIT_BUILD_DIR")):
        return ["MOEBIT_CUDA=OFF"]
    launcher = ROOT / "tests/package/reuse_object.sh"
    cache = Path(build, "CMakeCache.txt").read_text()
    kept = re.findall(r"^(MOEBIT_(?:CUDA\w*|OPENMP)|CMAKE_C_COMPILER):[A-Z]+(=.*)", cache, re.M)
    launchers = [f"CMAKE_{language}_COMPILER_LAUNCHER={launcher}" for language in ("C", "CUDA")]
    return [*map("".join, kept), *launchers]


def test_the_wheel_stands_alone(tmp_path):
    built = build_wheel(tmp_path, *reusing_the_finished_build())
    assert built.returncode == 0, built.stdout
    [wheel] = tmp_path.glob(f"moebit-{moebit.__version__}-py3-none-linux_*.whl")
    site = tmp_path / "site"
    subprocess.run([*PIP, "install", "-q", "--no-deps", "--target", site, wheel], check=True)
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("MOEBIT", "PYTEST"))}
    away = {"cwd": tmp_path, "env": environment | {"PYTHONPATH": str(site)}, "text": True}

    subprocess.run([site / "bin/moebit", "gen", "moe", "-o", "case"], check=True, **away)
    (tmp_path / "test_user.py").write_text(USER_S_TEST)
    command = [sys.executable, "-m", "pytest", "--tb=short", "--rootdir=.", "test_user.py"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, **away).stdout
    assert "moe is wrong" in printed
    for name in ("__init__.py", "lib/libmoebit.so", "lib/libjansson.so"):
        assert f"{site}/moebit/{name}" in printed
    assert all(str(site) in line for line in printed.splitlines() if "omp.so" in line)
    if shutil.which("dpkg-query"):
        assert "Permission is" in (site / "moebit/lib/libjansson.so.4.LICENSE").read_text()
    check = [site / "bin/moebit", "check", "moebit-failures"]
    assert subprocess.run(check, **away).returncode == 1


def test_a_missing_package_is_named(tmp_path):
    hidden = [f"CMAKE_FIND_ROOT_PATH={tmp_path}", "CMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY"]
    built = build_wheel(tmp_path, "MOEBIT_CUDA=OFF", *hidden)
    assert built.returncode != 0
    assert "Jansson was not found" in built.stdout
    assert "dnf install gcc gcc-c++ jansson-devel" in built.stdout
