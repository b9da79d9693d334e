"""Holds the exported functions, the types and the constants against the stored list of them."""

import argparse
import difflib
import re
import subprocess
import sys
import tempfile
from pathlib import Path

INCLUDE = Path(__file__).resolve().parents[2] / "include"
STORED = Path(__file__).with_name("interface.txt")
HEADERS = "".join(f"#include <moebit/{h.name}>\n" for h in sorted(INCLUDE.glob("moebit/*.h")))
VISIBLE = '__attribute__((visibility("default"))) '


def output(*command, text=None):
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def own_lines(compiler):
    """The public headers after preprocessing, without the system's."""
    own = False
    for line in output(compiler, "-E", "-dD", f"-I{INCLUDE}", "-xc", "-", text=HEADERS).split("\n"):
        if marker := re.match(r'# \d+ "(.*)"', line):
            own = marker[1].startswith(str(INCLUDE))
        elif own:
            yield line


def say(template, *values):
    """A C statement that prints one line, so that the numbers are the compiler's own."""
    return f'printf("{template}\\n"' + "".join(f", (long long)({v})" for v in values) + ");"


def describe_struct(name, body):
    yield say(f"{name}: struct of %lld bytes", f"sizeof({name})")
    for member in filter(None, map(str.strip, body.split(";"))):
        if pointer := re.search(r"\(\*(\w+)\)", member):
            fields = [pointer[1]]
        else:
            fields = re.findall(r"(\w+)(?:\[[^]]*\])*(?:,|$)", member)
        for field in fields:
            yield say(f"{name}.{field} at %lld: {member}", f"offsetof({name}, {field})")


def describe_enum(name, body):
    for value in re.findall(r"(?:^|,) ?(\w+)", body):
        yield say(f"{name}: {value} = %lld", value)


def describe(declaration, libraries):
    if kind := re.fullmatch(r"typedef (struct|enum) (\w+) \{(.*)\} \2", declaration):
        yield from (describe_struct if kind[1] == "struct" else describe_enum)(kind[2], kind[3])
    elif declaration.startswith(VISIBLE):
        prototype = declaration.removeprefix(VISIBLE)
        name = re.search(r"(\w+)\(", prototype)[1]
        yield say(f"{name} in {libraries.pop(name, 'no library')}: {prototype}")
    elif re.fullmatch(r"(typedef|struct) [^{]*", declaration):
        yield say(declaration)
    else:
        sys.exit(f"{__file__} cannot read: {declaration}")


def exported(paths):
    """The soname of the library that exports each symbol."""
    libraries = {}
    for path in paths:
        soname = re.search(r"SONAME +(\S+)", output("objdump", "-p", path))[1]
        for line in output("nm", "--dynamic", "--defined-only", path).splitlines():
            libraries[line.split()[-1]] = soname
    return libraries


def interface(compiler, paths):
    lines = list(own_lines(compiler))
    code = " ".join(" ".join(line for line in lines if not line.startswith("#")).split())
    code = re.sub(r"\b_Bool\b", "bool", code).replace("( ", "(").replace(" ,", ",")
    libraries = exported(paths)
    statements = [
        statement
        for declaration in re.findall(r" ?((?:[^;{]|\{[^}]*\})+);", code)
        for statement in describe(declaration, libraries)
    ]
    with tempfile.TemporaryDirectory() as folder:
        source = f"{HEADERS}#include <stdio.h>\nint main(void) {{ {' '.join(statements)} }}"
        output(compiler, f"-I{INCLUDE}", "-xc", "-", "-o", f"{folder}/describe", text=source)
        found = output(f"{folder}/describe").splitlines()
    found += [f"{name} in {soname}: in no header" for name, soname in libraries.items()]
    constant = re.compile(r"#define MOEBIT_(?!API|LINKAGE|VERSION)\w+\S* +\S")
    found += [" ".join(line.split()) for line in lines if constant.match(line)]
    # By name, so that moving a declaration changes nothing. Members keep their order.
    return sorted(found, key=lambda line: re.search(r"(?i)moebit\w+|$", line)[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["check", "record"])
    parser.add_argument("compiler")
    parser.add_argument("libraries", nargs="+")
    args = parser.parse_args()
    found = interface(args.compiler, args.libraries)
    if strays := [line for line in found if re.search("in no (header|library)", line)]:
        sys.exit("\n".join(strays))
    if args.action == "record":
        STORED.write_text("\n".join(found) + "\n")
    stored = STORED.read_text().splitlines()
    if changes := list(difflib.unified_diff(stored, found, "stored", "built", n=0, lineterm="")):
        sys.exit("\n".join([*changes, "If that is meant, `make record` stores the new interface."]))


if __name__ == "__main__":
    main()
