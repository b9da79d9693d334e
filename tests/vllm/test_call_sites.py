"""What the installed vLLM's source asks of FlashInfer's MoE, against what the stand-in offers.

MOEBIT_ENGINE_SOURCE names the package folder of another engine to read instead.
"""

import ast
import inspect
import os
import re
import sys
from pathlib import Path

import pytest
import vllm

ROOT = Path(os.environ.get("MOEBIT_ENGINE_SOURCE") or Path(vllm.__file__).parent)
# Why a name that matches is absent.
ABSENT = {
    "b12x|B12x|[Ss]m120|grouped_mm": "for compute capability 12",
    "cute_dsl_fused_moe_bf16|sm90_mixed_gemm_humming": "for Hopper",
    r"\.jit\.|cubin_loader|sm100_module": "compiles or loads kernels",
    r"MoERunner|MoeRunnerInputs|DABody|\.core\.(_|de)": "the private runner of TRT-LLM-gen",
    r"_run_grouped_gemm|moe_w4a16_kernel|blackwell\.utils|moe_sort|moe_permute": "CuTe DSL's parts",
}
# Keywords that the stand-in takes only at their defaults, on a B200 or anywhere.
REFUSED = {"is_combine_fusion", "is_swap_ab", "min_latency_mode", "use_packed_weights"}


def called(node):
    return getattr(node.func, "id", None) if isinstance(node, ast.Call) else None


def names_in(tree):
    """The file's names for things of FlashInfer."""
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and not node.level:
            names |= {n.asname or n.name: f"{node.module}.{n.name}" for n in node.names}
        elif isinstance(node, ast.Import):
            names |= {n.asname or n.name: n.name for n in node.names}
        elif isinstance(node, ast.Assign) and called(node.value) == "_lazy_import_wrapper":
            names[node.targets[0].id] = ".".join(part.value for part in node.value.args[:2])
    return names


def keywords_of(call, function):
    """With the keys of dictionaries that the enclosing function builds and unpacks into it."""
    found = {keyword.arg for keyword in call.keywords if keyword.arg}
    sources = [keyword.value for keyword in call.keywords if not keyword.arg]
    unpacked = {ast.unparse(source) for source in sources}
    earlier = [
        node
        for node in (ast.walk(function) if unpacked else ())
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.lineno < call.lineno
    ]
    for node in sorted(earlier, key=lambda node: -node.lineno):
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        if ast.unparse(target) in unpacked:  # the last that gives the name its dictionary
            unpacked.remove(ast.unparse(target))
            sources.append(node.value)
        elif isinstance(target, ast.Subscript) and ast.unparse(target.value) in unpacked:
            found |= {target.slice.value} if isinstance(target.slice, ast.Constant) else set()
    for source in sources:
        if isinstance(source, ast.IfExp):
            sources += [source.body, source.orelse]
        elif isinstance(source, ast.Dict):
            found |= {key.value for key in source.keys if isinstance(key, ast.Constant)}
        elif called(source) == "dict":
            found |= {keyword.arg for keyword in source.keywords if keyword.arg}
    return found


@pytest.fixture(scope="module")
def uses():
    """Each full name that the engine imports or calls, with the keywords that it passes."""
    texts = (path.read_text("utf-8") for path in ROOT.rglob("*.py"))
    trees = [ast.parse(text) for text in texts if re.search(r"(from|import) \S*flashinfer", text)]
    wrappers = ROOT / "utils/flashinfer.py"
    lazy = names_in(ast.parse(wrappers.read_text("utf-8"))) if wrappers.exists() else {}
    found = {}
    for tree in trees:
        names = {
            key: lazy.get(name.removeprefix("vllm.utils.flashinfer."), name)
            if "." in name
            else name
            for key, name in names_in(tree).items()
        }
        names = {key: name for key, name in names.items() if name.split(".")[0] == "flashinfer"}
        found |= {name: set() for name in names.values() if name not in found}
        for function in ast.walk(tree) if names else ():
            for call in ast.walk(function) if isinstance(function, ast.FunctionDef) else ():
                if isinstance(call, ast.Call) and isinstance(call.func, ast.Name | ast.Attribute):
                    head, dot, rest = ast.unparse(call.func).partition(".")
                    if head in names:
                        keywords = found.setdefault(names[head] + dot + rest, set())
                        keywords |= keywords_of(call, function)
    return found


def resolved(name):
    thing = None
    for end, part in enumerate(parts := name.split("."), 1):
        module = sys.modules.get(".".join(parts[:end]))
        thing = (
            getattr(thing, part, module)
            if end == len(parts)
            else module or getattr(thing, part, None)
        )
    return thing


def test_each_absent_moe_name_has_its_reason(uses):
    absent = {name for name in uses if re.search("(?i)moe", name) and resolved(name) is None}
    assert not {name for name in absent if not re.search("|".join(ABSENT), name)}


def test_each_keyword_is_taken(uses):
    passed, unknown = set(), {}
    for name, keywords in uses.items():
        if keywords and callable(thing := resolved(name)):
            parameters = inspect.signature(thing).parameters
            passed |= keywords
            if all(p.kind != p.VAR_KEYWORD for p in parameters.values()):
                unknown |= {(name, keyword): None for keyword in keywords - parameters.keys()}
    assert not list(unknown)
    assert not passed & REFUSED
    assert len(passed) > 100 and "gemm1_clamp_limit" in passed
