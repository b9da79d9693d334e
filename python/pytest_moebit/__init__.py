"""moebit's pytest plugin, which saves the case of each failing comparison.

It stands outside the package, so that runs which never import moebit do not load it.
"""

from __future__ import annotations

import hashlib
import re
import shlex
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

_LONGEST_NAME = 120


def pytest_addoption(parser: pytest.Parser) -> None:
    text = "the folder for moebit's failing cases, or an empty one to save none"
    parser.getgroup("moebit").addoption("--moebit-failures", metavar="DIR", help=text)
    parser.addini("moebit_failures", text, default="moebit-failures")


def _folder(config: pytest.Config) -> Path | None:
    if (given := config.getoption("moebit_failures")) is not None:
        return config.invocation_params.dir / given if given else None
    return config.rootpath / named if (named := config.getini("moebit_failures")) else None


def _mismatches(error: BaseException | None, seen: set[int]) -> Iterator[Any]:
    """Those that caused `error` or are grouped in it, as well as itself."""
    testing = sys.modules.get("moebit.testing")
    if testing is None or error is None or id(error) in seen:
        return
    seen.add(id(error))
    if isinstance(error, testing.Mismatch):
        yield error
    members = getattr(error, "exceptions", ()) if "ExceptionGroup" in type(error).__name__ else ()
    for inner in (*members, error.__cause__ or error.__context__):
        yield from _mismatches(inner, seen)


def _file_name(test: str) -> str:
    """The digest keeps apart the tests whose names differ only in what is replaced or cut."""
    digest = hashlib.sha256(test.encode(errors="replace")).hexdigest()[:8]
    name = re.sub(r"[^\w.]+", "-", test.rpartition("::")[2], flags=re.ASCII).strip("-.")
    return f"{name[:_LONGEST_NAME]}-{digest}"


def _save(mismatch: Any, folder: Path, name: str, title: str) -> str:
    case, page = folder / f"{name}.safetensors", folder / f"{name}.html"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        mismatch.case.save(case)
        if mismatch.judgement is None:
            return f"the inputs are in {case}"
        sys.modules["moebit"].save_html({title: mismatch.judgement}, page)
    except OSError as error:
        return f"the case could not be saved: {error}"
    return f"moebit check {shlex.quote(str(case))}\nthe errors are drawn in {page}"


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if not (report.failed and call.excinfo and (folder := _folder(item.config))):
        return
    for index, mismatch in enumerate(_mismatches(call.excinfo.value, set())):
        name = _file_name(item.nodeid) + (f"-{index + 1}" if index else "")
        report.sections.append(("moebit", _save(mismatch, folder, name, item.nodeid)))
