"""Finds C and CUDA that would take a new value of an enumeration for an old one.

Usage: lint_enumerations.py FILE...
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

HEADERS = Path(__file__).resolve().parent.parent / "include" / "moebit"
ORDERED_BY_NATURE = {"moebit_stage", "moebit_verdict"}

NOT_CODE = re.compile(r"""/\*.*?\*/|//[^\n]*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""", re.S)
ENUMERATION = re.compile(r"\benum\s+(?:class\s+)?(\w+)[^{};()]*\{([^}]*)\}")
ORDER = r"(?:[<>]=|(?<=\s)[<>](?=\s))"  # clang-format puts spaces around a comparison
COMPARISON = re.compile(rf"{ORDER}\s*(?:\(\w+\))?(MOEBIT_\w+)|(MOEBIT_\w+)\s*{ORDER}")
SWITCH_PART = re.compile(r"[{}]|\bcase\s+(?:\w+::)*(\w+)\s*:|\bdefault\s*:")


def code_of(path: Path) -> str:
    return NOT_CODE.sub(lambda found: "\n" * found[0].count("\n"), path.read_text("utf-8"))


def enumerators(code: str) -> Iterator[tuple[str, str]]:
    for kind, body in ENUMERATION.findall(code):
        for name in re.findall(r"(?:^|,)\s*(\w+)", body):
            yield kind, name


def comparisons(code: str, unordered: set[str]) -> Iterator[tuple[int, str]]:
    for found in COMPARISON.finditer(code):
        if (name := found[1] or found[2]) in unordered:
            yield found.start(), f"order comparison with {name}; name the values or ask a trait"


def defaults(code: str, names: set[str]) -> Iterator[tuple[int, str]]:
    blocks: list[list[re.Match[str]]] = [[]]  # the labels of each open block
    for part in SWITCH_PART.finditer(code):
        if part[0] == "{":
            blocks.append([])
        elif part[0] != "}":
            blocks[-1].append(part)
        elif len(blocks) > 1:
            labels = blocks.pop()
            if any(label[1] in names for label in labels):
                for label in labels:
                    if not label[1]:
                        yield label.start(), "default in a switch over an enumeration"


def main() -> int:
    sources = {path: code_of(Path(path)) for path in sys.argv[1:]}
    public = [pair for header in HEADERS.glob("*.h") for pair in enumerators(code_of(header))]
    unordered = {
        name
        for kind, name in public
        if kind not in ORDERED_BY_NATURE and not name.endswith("_COUNT")
    }
    names = {name for _, name in public}
    names |= {name for code in sources.values() for _, name in enumerators(code)}
    count = 0
    for path, code in sources.items():
        for offset, message in sorted([*comparisons(code, unordered), *defaults(code, names)]):
            line = code.count("\n", 0, offset) + 1
            print(f"{path}:{line}: {message}")
            count += 1
    return 1 if count else 0


if __name__ == "__main__":
    sys.exit(main())
