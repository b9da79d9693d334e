"""Where the C libraries, their headers and the command are."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple


class Paths(NamedTuple):
    libraries: Path
    include: Path
    command: Path


def locate() -> Paths:
    """The copies in this package, or those of the CMake build that MOEBIT_BUILD_DIR names."""
    package = Path(__file__).resolve().parent
    if not (named := os.environ.get("MOEBIT_BUILD_DIR")):
        if not (package / "include").is_dir():
            raise ImportError(
                f"{package} is moebit's source, without the C library. Install it with pip, "
                "or set MOEBIT_BUILD_DIR to a CMake build folder."
            )
        return Paths(package / "lib", package / "include", package / "bin" / "moebit")
    build = Path(named).resolve()
    cache = build / "CMakeCache.txt"
    text = cache.read_text("utf-8", "replace") if cache.is_file() else ""
    if not (source := re.search(r"^moebit_SOURCE_DIR:STATIC=(.*)$", text, re.M)):
        raise ImportError(f"MOEBIT_BUILD_DIR ({build}) is not a CMake build folder of moebit")
    return Paths(build, Path(source[1]) / "include", build / "moebit")
