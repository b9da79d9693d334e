"""Shrunk published checkpoints from the folder in MOEBIT_OUTSIDE_CASES, with what is right."""

import json
import os
from pathlib import Path

from files import distances, load, moebit

OUTSIDE = os.environ.get("MOEBIT_OUTSIDE_CASES")
FOLDERS = sorted(p.parent for p in Path(OUTSIDE).glob("**/expected.txt")) if OUTSIDE else []
FOLDERS = [folder for folder in FOLDERS if (folder / "config.json").exists()]


def pytest_generate_tests(metafunc):
    metafunc.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def result(case, *options):
    moebit("run", case, "-o", case.with_name("result"), *options)
    return load(case.with_name("result"))[0]["out.y"].astype(float)


def check_folder(tmp_path, folder):
    command, right = (folder / "expected.txt").read_text().splitlines()[:2]
    findings = moebit("lint", folder, "--json", status=int("one finding" in right)).stdout
    for finding in map(json.loads, findings.splitlines()):
        assert f"one finding, {finding['id']} in {finding['tensor']}." in right
    if "moebit lint" in command:
        assert len(findings.splitlines()) == ("one finding" in right)
        return
    case, reference = tmp_path / "case", folder / "reference.safetensors"
    words = "import", folder, "--activations", reference, "-o", case
    moebit(*words, *(["--shared-only"] if "--shared-only" in command else []))
    keys, y = load(case)[1], result(case)
    if "--shared-only" in command:
        assert keys["format"] == keys["act_format"] == "bf16"
        moebit(*words, "--routed-only")
        y += result(case, "--set", "act_format=bf16")
    elif "scale_type=ue8m0" in right:
        assert keys["scale_type"] == "ue8m0"
        assert distances(result(case, "--set", "scale_type=f32"), y).max() > 0.02
        return
    else:
        y = result(case, "--set", "act_format=bf16")
    if "there is no y" not in right:
        assert distances(y, load(reference)[0]["y"]).max() < 0.02


if FOLDERS:  # without them there is nothing to skip
    test_a_folder_gives_what_it_expects = check_folder
