"""The manual, held to the product: examples run, links lead somewhere and options are listed.

A page's blocks run in order in an empty folder. Those fenced with `norun` need something that is
not here, and only their flags, syntax and names are checked.
"""

import ast
import os
import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("MOEBIT_BUILD_DIR", ROOT / "build")).resolve()
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
# Their commands and programs depend on each other, and their printed output is checked too.
WALKTHROUGHS = [ROOT / "README.md", DOCS / "tutorial.md"]
ENVIRONMENT = {
    **os.environ,
    "PATH": os.pathsep.join([str(BUILD), str(Path(sys.executable).parent), os.environ["PATH"]]),
    "PYTHONPATH": str(ROOT / "python"),
    "PYTHONDONTWRITEBYTECODE": "1",
    "MOEBIT_BUILD_DIR": str(BUILD),
}
FENCE = re.compile(r"^```(\w*)( norun)?\n(.*?)^```$", re.M | re.S)
COMMAND = re.compile(r"^(mpirun .*? )?(?:build/)?moebit (.*)$", re.M)
UNSUPPORTED = 3


class Block(NamedTuple):
    text: str
    runs: bool


def blocks(page, language):
    found = FENCE.findall(page.read_text("utf-8"))
    return [Block(text, not norun) for kind, norun, text in found if kind == language]


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def pages_with(language):
    chosen = [page for page in PAGES if blocks(page, language) and page not in WALKTHROUGHS]
    return pytest.mark.parametrize("page", chosen, ids=lambda page: str(page.relative_to(ROOT)))


def run(*words, statuses=(0,), **options):
    done = subprocess.run(words, capture_output=True, text=True, check=False, **options)
    assert done.returncode in statuses, f"{words}\n{done.stdout}{done.stderr}"
    return done.stdout


def moebit(*words, **options):
    return run(BUILD / "moebit", *words, **options)


def stated_status(line):
    stated = re.search(r"exits with (\d)", line)
    return int(stated[1]) if stated else 0


@pages_with("sh")
def test_commands(page, tmp_path):
    for block in blocks(page, "sh"):
        for launcher, line in COMMAND.findall(block.text.replace("\\\n", "")):
            small = re.sub(r"--shape [a-z][\w-]*", "--shape tiny", line)
            words = shlex.split(re.split(r" [>|] ", small)[0], comments=True)
            if launcher or not block.runs:
                moebit(*words, "--help")
                continue
            status = stated_status(line)
            needs_gpu = "cuda" in words or words[0] == "probe"
            moebit(*words, statuses=(status, UNSUPPORTED if needs_gpu else status), cwd=tmp_path)


@pages_with("c")
def test_c_programs(page, tmp_path):
    compiler = [*shlex.split(os.environ.get("CC", "cc")), "-std=c11", "-Wall", "-Wextra", "-Werror"]
    libraries = [f"-L{BUILD}", f"-Wl,-rpath,{BUILD}", "-lmoebit_tools", "-lmoebit"]
    for block in blocks(page, "c"):
        whole = "int main(" in block.text
        (tmp_path / "example.c").write_text(block.text, "utf-8")
        ending = libraries if whole else ["-c"]
        run(*compiler, f"-I{ROOT / 'include'}", "example.c", *ending, cwd=tmp_path)
        if whole and block.runs:
            printed = run("./a.out", cwd=tmp_path).splitlines()
            assert printed == re.findall(r"/\* prints: (.*) \*/", block.text)


def imports(code):
    return set(re.findall(r"\b(numpy|ml_dtypes|torch|safetensors)\b", code)) | {"ml_dtypes"}


def names_of_the_package(tree):
    """Code that fails unless each `moebit.name` and each import from moebit exists."""
    for node in ast.walk(tree):
        line = ast.unparse(node) if isinstance(node, ast.Import | ast.ImportFrom) else ""
        if re.match(r"(from|import) moebit\b", line):
            yield line
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and re.fullmatch(r"moebit[.\w]+", ast.unparse(node)):
            yield ast.unparse(node)


@pages_with("python")
def test_python(page, tmp_path):
    parts = ["import moebit"]
    for block in blocks(page, "python"):
        tree = ast.parse(block.text, str(page))
        parts += [block.text] if block.runs else names_of_the_package(tree)
    code = "\n".join(parts)
    if missing := [name for name in imports(code) if not find_spec(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    (tmp_path / "example.py").write_text(code, "utf-8")
    run(sys.executable, "example.py", cwd=tmp_path, env=ENVIRONMENT)


@pytest.mark.parametrize("page", WALKTHROUGHS, ids=lambda page: page.name)
def test_walkthrough(page, tmp_path):
    if not find_spec("torch"):
        pytest.skip("needs torch")
    text, here = page.read_text("utf-8"), {"cwd": tmp_path, "env": ENVIRONMENT}
    printed = ""
    for block in FENCE.finditer(text):
        language, _, body = block.groups()
        if language == "text":
            assert all(line.removesuffix("...") in printed for line in body.splitlines()), printed
        elif language == "sh":
            for line in body.splitlines():
                if not line.startswith(("make ", "python3 -m venv ", "pip ")):
                    printed = run("sh", "-c", line, statuses=(stated_status(line),), **here)
        elif saved := re.search(r"Save this as `(.*?)`.*\n\n$", text[: block.start()]):
            (tmp_path / saved[1]).write_text(body, "utf-8")
        else:
            run(sys.executable, "-c", body, **here)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md", ROOT / "ref/README.md"]:
        text = re.sub(r"`[^`\n]*`", "", prose(page))
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def test_the_index_lists_every_page():
    index = prose(DOCS / "README.md")
    paths = [str(page.relative_to(DOCS)) for page in PAGES[1:]]
    assert [path for path in paths if f"({path})" not in index] == ["README.md"]


def test_pages_that_the_code_names_exist():
    folders = ["cli", "common", "cpu", "cuda", "include", "io", "python", "tests", "validate"]
    suffixes = {".c", ".h", ".cu", ".cuh", ".py"}
    sources = [p for name in folders for p in (ROOT / name).rglob("*") if p.suffix in suffixes]
    named = {
        name for p in sources for name in re.findall(r"docs/[\w/-]+\.md", p.read_text("utf-8"))
    }
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_flags_that_the_reference_names_exist():
    commands = re.findall(r"^  (\w+) ", moebit("--help"), re.M)
    flags = {f for c in commands for f in re.findall(r"--[\w-]+", moebit(c, "--help"))}
    named = set(re.findall(r"--[a-z][\w-]*", prose(DOCS / "reference/cli.md")))
    assert named
    assert named - flags == set()


def test_every_fault_is_described():
    sources = "".join(path.read_text("utf-8") for path in (ROOT / "validate/judge").rglob("*.c"))
    described = re.findall(r"\*\*(\w+)\.\*\*", prose(DOCS / "reference/fault-ids.md"))
    assert set(described) == set(re.findall(r'"([A-Z]\d+)"', sources)) != set()


def test_every_field_of_the_numerics_is_described():
    header = (ROOT / "include" / "moebit" / "numerics.h").read_text("utf-8")
    fields = re.findall(r"^    \w+ (\w+);", header.split("moebit_preset preset;")[1], re.M)
    assert "accumulate" in fields
    text = prose(DOCS / "reference/numerics.md")
    assert [field for field in fields if f"`{field}`" not in text] == []
