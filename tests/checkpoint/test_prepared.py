"""moebit check --checkpoint, on kernel arguments that NumPy has prepared rightly and wrongly."""

import json

import numpy as np
import pytest
from files import BF16, E4M3, imported, load, moebit, save
from models import EXPERTS, WIDTH, Model, gpt_oss

GROUPS = {"trtllm": 1, "cutedsl": 64, "cutlass": None}


def alternate(stack, group):
    """From gate, then up, to groups of up and gate in turn."""
    shape = stack.shape
    halves = stack.reshape(len(stack), 2, -1, group or shape[1] // 2, *shape[2:])
    return halves[:, ::-1].swapaxes(1, 2).reshape(shape)


def shuffle(stack):
    return stack.reshape(len(stack), -1, 8, 4, *stack.shape[2:]).swapaxes(2, 3).reshape(stack.shape)


def swizzle(scales):
    experts, rows, cols = scales.shape
    tiles = scales.reshape(experts, rows // 128, 4, 32, cols // 4, 4)
    return tiles.transpose(0, 1, 4, 3, 2, 5).reshape(scales.shape)


def arranged(tensors, layout):
    tensors = dict(tensors)
    for name in {"w13", "w13_scale", "w13_bias", "w2", "w2_scale", "w2_bias"} & set(tensors):
        stack = tensors[name]
        stack = alternate(stack, GROUPS[layout]) if name.startswith("w13") else stack
        stack = shuffle(stack) if layout == "trtllm" else stack
        tensors[name] = swizzle(stack) if name.endswith("scale") else stack
    return tensors


class Integration:
    """What an engine does with an NVFP4 checkpoint."""

    def __init__(self, folder, backend, experts=slice(None), model=None):
        self.folder, self.backend = folder, backend
        self.model = model = model or Model("modelopt", unequal=True)
        model.save(folder)
        self.plain = dict(zip(("w13", "w2"), model.fused("weight"), strict=True))
        self.plain |= zip(("w13_scale", "w2_scale"), model.fused("weight_scale"), strict=True)
        self.plain = {name: stack[experts] for name, stack in self.plain.items()}
        self.gate, self.up, self.down = (
            model.stack(part, "weight_scale_2")[experts] for part in ("gate", "up", "down")
        )
        self.a13, self.a2 = (model.stack(part, "input_scale").max() for part in ("up", "down"))
        self.keys = {"moebit": "1", "op": "moe", "format": "nvfp4", "act_format": "nvfp4"}
        self.keys |= {"activation": "silu", "weight_layout": backend, "scale_terms": backend}
        self.keys["local_expert_offset"] = str(experts.start or 0)

    def tensors(self):
        a13, a2 = self.a13, self.a2
        tensors = arranged(self.plain, self.backend) | {"fc1_input_scale": np.array([1 / a13])}
        if self.backend == "trtllm":
            return tensors | {
                "output1_scale_gate_scalar": a13 * self.gate,
                "output1_scale_scalar": a13 * self.up * (1 / a2),
                "output2_scale_scalar": a2 * self.down,
            }
        return tensors | {
            "w1_alpha": 1 / (1 / a13 / np.stack([self.gate, self.up], 1)),
            "w2_alpha": a2 * self.down,
            "fc2_input_scale": np.ones_like(self.down) / a2,
        }

    def check(self, *options, status=1, **changes):
        tensors = {n: t for n, t in (self.tensors() | changes).items() if t is not None}
        return check(self.folder, tensors, self.keys, *options, status=status)


def check(folder, tensors, keys, *options, status=1):
    path = save(folder / "prepared", tensors, keys)
    done = moebit("check", path, "--checkpoint", folder, "--json", *options, status=status)
    return json.loads(done.stdout) if status < 2 else done.stderr


def summary(report):
    assert (report["verdict"], report["stage"]) == ("wrong", "prepare")
    return {(defect["id"], defect["tensor"]) for defect in report["defects"]}


@pytest.mark.parametrize("backend", GROUPS)
@pytest.mark.parametrize("experts", [slice(None), slice(4, 8)])
def test_right_arguments_pass(tmp_path, backend, experts):
    engine = Integration(tmp_path, backend, experts)
    assert engine.check(status=0)["verdict"] == "consistent"
    engine.check(status=0, fc1_input_scale=None)
    own = engine.model.stack("down", "input_scale")[experts]
    for engine.a2 in (own.max(), own):
        engine.check(status=0)


def test_arguments_that_pass_compute_the_checkpoints_layer(tmp_path):
    engine = Integration(tmp_path, "trtllm")
    case, keys = imported(tmp_path)
    tensors = engine.tensors() | {name: case[name] for name in ("x", "gate_weight")}
    moebit("run", save(tmp_path / "a", tensors, keys | engine.keys), "-o", tmp_path / "b")
    y, wanted = load(tmp_path / "b")[0]["out.y"].astype(float), case["out.y"].astype(float)
    assert np.linalg.norm(y - wanted) < 0.02 * np.linalg.norm(wanted)  # the scales fold otherwise
    done = moebit("check", tmp_path / "b", "--checkpoint", tmp_path)
    assert done.stdout.startswith("identical")
    assert "are the checkpoint's" in done.stderr


@pytest.mark.parametrize("backend", GROUPS)
def test_faults_of_layout(tmp_path, backend):
    engine = Integration(tmp_path, backend)
    plain, right = engine.plain, engine.tensors()

    def prepared(name, stack):
        return {name: arranged({name: stack}, backend)[name]}

    exchanged = prepared("w13", np.roll(plain["w13"], WIDTH, 1))
    assert summary(engine.check(**exchanged)) == {("L1", "w13")}
    other = arranged(plain, "trtllm" if backend != "trtllm" else "cutedsl")
    assert summary(engine.check(w13=other["w13"])) == {("L2", "w13")}
    linear = shuffle(plain["w2_scale"]) if backend == "trtllm" else plain["w2_scale"]
    assert summary(engine.check(w2_scale=linear)) == {("L3", "w2_scale")}
    turned = prepared("w2", plain["w2"].swapaxes(1, 2).reshape(plain["w2"].shape))
    assert summary(engine.check(**turned)) == {("L4", "w2")}
    assert summary(engine.check(w2=right["w2"] << 4 | right["w2"] >> 4)) == {("L5", "w2")}

    plain["w2"][5, 77, 9] ^= 1
    (defect,) = engine.check()["defects"]
    assert (defect["id"], defect["expert"]) == (None, 5)
    assert defect["detail"].startswith("1 of 16384 entries differ, the first at row 77, column 9")


def test_the_experts_of_another_rank(tmp_path):
    engine = Integration(tmp_path, "cutlass", slice(0, 4))
    engine.keys["local_expert_offset"] = "4"
    report = engine.check()
    assert report["causes"] == ["D1"]
    assert report["defects"][0]["detail"] == "it holds expert 0"
    engine.keys["local_expert_offset"] = "0"
    engine.check(status=0, expert_map=np.array([0, 1, 2, 3] + [-1] * 8))
    assert "D1" in engine.check(expert_map=np.array([1, 0, 2, 3] + [-1] * 8))["causes"]


def test_replicas_and_a_shared_expert(tmp_path):
    model = Model("mxfp4", 64, 32)
    model.add_shared_expert("mxfp4", 32)
    tensors, keys = imported(model.save(tmp_path))
    slots = [*range(EXPERTS), 5, EXPERTS]
    tensors = {name: stack[slots] for name, stack in tensors.items() if name.startswith("w")}
    table = tensors["logical_to_physical"] = np.c_[np.arange(EXPERTS), np.full(EXPERTS, -1)]
    table[5, 1] = EXPERTS
    assert "of 14 experts" in check(tmp_path, tensors, keys, status=0)["detail"]
    table[[4, 5], 1] = EXPERTS, -1
    report = check(tmp_path, tensors, keys)
    assert {(d["id"], d["expert"]) for d in report["defects"]} == {("D1", 4)}


def test_a_case_that_its_weights_settle_has_a_line_on_the_page(tmp_path):
    Integration(tmp_path, "trtllm").check(status=0)
    page = tmp_path / "page.html"
    moebit("check", tmp_path / "prepared", "--checkpoint", tmp_path, "--html", page)
    assert "Only its weights were compared" in page.read_text()


def test_faults_of_folding(tmp_path):
    engine = Integration(tmp_path, "cutedsl")
    a13, a2, gate, up = engine.a13, engine.a2, engine.gate, engine.up
    assert summary(engine.check(w1_alpha=a13 * gate)) == {("S1", "w1_alpha")}
    assert "S2" in engine.check(w1_alpha=a13 * np.maximum(gate, up))["causes"]
    assert summary(engine.check(w2_alpha=engine.down)) == {("S3", "w2_alpha")}
    assert summary(engine.check(w2_alpha=a2 / engine.down)) == {("S4", "w2_alpha")}
    assert summary(engine.check(w2_alpha=a2 * engine.down * 1.00001)) == {(None, "w2_alpha")}
    assert ("S4", "fc1_input_scale") in summary(engine.check(fc1_input_scale=np.array([a13])))
    engine.a2 = np.full(EXPERTS, a2)
    engine.a2[3] = 0
    with np.errstate(divide="ignore"):
        (defect,) = engine.check()["defects"]
    assert (defect["id"], defect["expert"]) == ("S5", 3)
    engine.a2 = a2 * 1000
    assert summary(engine.check()) == {("S6", "fc2_input_scale")}


def test_faults_in_the_terms_of_trtllm(tmp_path):
    engine = Integration(tmp_path, "trtllm")
    a13, name = engine.a13, "output1_scale_scalar"
    assert summary(engine.check(**{name: a13 * engine.gate / engine.a2})) == {("S1", name)}
    assert summary(engine.check(**{name: a13 * engine.up})) == {("S3", name)}
    engine.a13 = np.float32(1)
    assert ("S3", "output1_scale_gate_scalar") in summary(engine.check(fc1_input_scale=None))


def test_the_two_conventions_are_not_mixed_up(tmp_path):
    tensors, keys = imported(Model("compressed").save(tmp_path))
    del tensors["out.y"]
    check(tmp_path, tensors, keys, status=0)
    del keys["scale_terms"]
    assert check(tmp_path, tensors, keys)["causes"] == ["S4"]
    inverted = {n: 1 / t for n, t in tensors.items() if n.endswith(("global_scale", "input_scale"))}
    check(tmp_path, tensors | inverted, keys, status=0)


def test_a_padded_part_of_the_channels(tmp_path):
    engine = Integration(tmp_path, "trtllm")
    for name, stack in engine.plain.items():
        if name.startswith("w13"):
            halves = stack.reshape(EXPERTS, 2, WIDTH, -1)[:, :, 32:80]
            halves = np.pad(halves, [(0, 0), (0, 0), (0, 16), (0, 0)])
            engine.plain[name] = halves.reshape(EXPERTS, 128, -1)
        else:
            step = WIDTH // stack.shape[2]
            part = stack[:, :, 32 // step : 80 // step]
            engine.plain[name] = np.pad(part, [(0, 0), (0, 0), (0, 16 // step)])
    engine.check("--channels", "32,48", status=0)
    assert "name its channels" in engine.check(status=2)
    assert len(engine.check("--channels", "48,48")["defects"]) == 4 * EXPERTS
    engine.plain["w2"][1, 0, -1] = 1
    engine.plain["w13_scale"][2, 63, 0] = np.nan
    assert summary(engine.check("--channels", "32,48")) == {("P1", "w2"), ("P1", "w13_scale")}


def test_biases_and_the_constants_of_the_activation(tmp_path):
    plain, keys = imported(gpt_oss().save(tmp_path))
    del plain["out.y"]
    keys["weight_layout"] = "trtllm"
    tensors = arranged(plain, "trtllm")
    check(tmp_path, tensors, keys, status=0)
    unmoved = tensors | {"w13_bias": plain["w13_bias"]}
    assert summary(check(tmp_path, unmoved, keys)) == {("L2", "w13_bias")}
    del unmoved["w13_bias"]
    assert summary(check(tmp_path, unmoved, keys)) == {(None, "w13_bias")}
    assert summary(check(tmp_path, tensors, keys | {"swiglu_beta": "0"})) == {(None, "swiglu_beta")}
    assert (None, "activation") in summary(check(tmp_path, tensors, keys | {"activation": "silu"}))


def test_trtllm_takes_biases_in_the_units_of_the_sums(tmp_path):
    model = Model("modelopt")
    for e in range(EXPERTS):
        model.tensors[f"experts.{e}.down_proj.bias"] = model.rng.normal(0, 1, 256).astype(BF16)
    engine = Integration(tmp_path, "trtllm", model=model)
    engine.plain["w2_bias"] = model.stack("down", "bias").astype(np.float32)
    assert summary(engine.check()) == {("S4", "w2_bias")}
    engine.plain["w2_bias"] /= engine.a2 * engine.down[:, None]
    engine.check(status=0)


@pytest.mark.parametrize("form", ["fp8_tensor", "fp8_token", "fp8_block", "bf16"])
def test_fp8_and_bf16(tmp_path, form):
    tensors, keys = imported(Model(form).save(tmp_path), "--format", form)
    del tensors["out.y"]
    keys["weight_layout"] = "cutlass"
    moved = {name for name in ("w13", "w13_scale") if name in tensors}
    assert summary(check(tmp_path, tensors, keys)) == {("L1", name) for name in moved}
    tensors |= {name: alternate(tensors[name], None) for name in moved}
    check(tmp_path, tensors, keys, status=0)
    if form != "bf16":
        tensors["w2"] = (tensors["w2"].astype(np.float32) * 0.7).astype(E4M3)
        assert summary(check(tmp_path, tensors, keys)) == {("S9", "w2")}


def test_what_cannot_be_compared_is_refused(tmp_path):
    engine = Integration(tmp_path, "cutlass")
    right = engine.tensors()
    assert "w2 is missing" in engine.check(status=2, w2=None)
    assert "w2_scale is missing" in engine.check(status=2, w2_scale=None)
    assert "wrong size" in engine.check(status=2, w2_scale=right["w2_scale"][:, 1:])
    assert "as many experts" in engine.check(status=2, w2=right["w2"][1:])
    assert "w2_alpha" in engine.check(status=2, w2_alpha=right["w2_alpha"][1:])
    assert "no weights of its own" in engine.check(status=2, expert_map=np.zeros(EXPERTS, np.int32))
    assert (
        "need --checkpoint" in moebit("check", tmp_path / "prepared", "--layer", 1, status=2).stderr
    )
    engine.keys["local_expert_offset"] = "1"
    assert "not among" in engine.check(status=2)
    engine.keys |= {"local_expert_offset": "0", "format": "mxfp4"}
    assert "converted weights are not compared" in engine.check(status=3)


def test_a_shared_expert_apart_is_compared_too(tmp_path):
    model = Model("mxfp4", 64, 32)
    model.config["quantization_config"] = None
    model.add_shared_expert("modelopt", 48)
    tensors, keys = imported(model.save(tmp_path))
    del tensors["out.y"]
    assert "of 13 experts" in check(tmp_path, tensors, keys, status=0)["detail"]
    tensors["shared_w13"] = np.roll(tensors["shared_w13"], 48, 1)
    tensors["shared_w2_global_scale"] *= 2
    found = {tensor for _, tensor in summary(check(tmp_path, tensors, keys))}
    assert found == {"shared_w13", "shared_w2_global_scale"}
