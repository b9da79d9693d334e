"""Cases and checkpoints as people write them give the same bits."""

import json
import os
import re

import numpy as np
import pytest
from files import E4M3, E8M0, F4, header_and_data, imported, load, moebit, refusal, save, write_raw
from models import Model


def result(path, *options):
    moebit("run", path, "-o", path.with_name("result"), "--results-only", *options)
    return load(path.with_name("result"))[0]["out.y"].tobytes()


@pytest.fixture(params=["modelopt", "mxfp4"])
def case(request, tmp_path):
    """A layer with given routes, and tokens that every float type holds."""
    tensors, keys = imported(Model(request.param, 64, 32).save(tmp_path))
    tensors["x"][np.abs(tensors["x"]) < 2**-7] = 0
    del tensors["gate_weight"], tensors["out.y"]
    tensors["topk_ids"] = np.arange(32, dtype=np.int32).reshape(16, 2) % 13 - 1
    tensors["topk_weights"] = np.full((16, 2), 0.5, np.float32)
    if "w2_input_scale" in tensors:
        tensors["w2_input_scale"] = tensors["w2_input_scale"][:1]
    keys = {k: v for k, v in keys.items() if k not in ("routing_method", "top_k", "logits_dtype")}
    keys |= {"swiglu_limit": "1.5", "per_token_scale": "false"}
    return tensors, keys, result(save(tmp_path / "usual", tensors, keys))


def test_headers(tmp_path, case):
    tensors, keys, usual = case
    header, data = header_and_data(tensors, keys | {"format_version": "pt", "é": "\U0001f600"})
    header["w2"]["comment"] = {"by": ["someone", 1.5]}
    backwards = {name: dict(reversed(entry.items())) for name, entry in reversed(header.items())}
    texts = [json.dumps(header, separators=(",", ":")) + " " * pad for pad in range(8)]
    texts += [json.dumps(backwards, indent="\t", ensure_ascii=False).replace("\n", "\r\n")]
    texts += [" " + json.dumps(header, sort_keys=True) + "\n\0\0"]
    for text in texts:
        assert result(write_raw(tmp_path / "other", text.encode(), data)) == usual


def test_types_and_letters(tmp_path, case):
    tensors, keys, usual = case
    changes = [{"x": tensors["x"].astype(dtype)} for dtype in (np.float32, np.float16)]
    changes += [{name: tensors[name].view(F4) for name in ("w13", "w2")}]
    changes += [{n: tensors[n].view(t) for n in ("w13_scale", "w2_scale")} for t in (E4M3, E8M0)]
    changes += [
        {"topk_ids": tensors["topk_ids"].astype(np.int64), "user.extra": np.ones(3, np.int8)}
    ]
    changes += [{name: t.reshape(()) for name, t in tensors.items() if t.size == 1}]
    for change in changes:
        assert result(save(tmp_path / "other", tensors | change, keys)) == usual, list(change)
    for style in (str.upper, str.title, " {} ".format):
        assert (
            result(save(tmp_path / "other", tensors, {k: style(v) for k, v in keys.items()}))
            == usual
        )


@pytest.mark.parametrize("text", ["1,5", "1.5.0", "1 500", "1.5f", ""])
def test_an_ambiguous_number_is_refused_by_name(tmp_path, text):
    tensors, keys = imported(Model("mxfp4", 32, 32).save(tmp_path))
    path = save(tmp_path / "other", tensors, keys | {"swiglu_limit": text})
    message = moebit("run", path, "-o", tmp_path / "refused", status=2).stderr
    assert "swiglu_limit" in message
    assert ("comma" in message) == ("," in text)


def test_paths_links_and_configurations(tmp_path):
    model = Model("modelopt", 64, 32)
    usual = imported(model.save(tmp_path / "plain"))
    folder = model.save(
        tmp_path / os.fsdecode("mod\u00e8le n\u00b0 1 ".encode() + b"\xff"), shards=2
    )
    (folder / "part-0.safetensors").rename(tmp_path / "blob")
    (folder / "part-0.safetensors").symlink_to("../blob")
    model.config |= {
        "limit": [float("inf"), float("-inf"), float("nan")],
        "model_type": "Qwen3_MoE",
    }
    model.config["quantization_config"] = {"quant_method": "ModelOpt", "quant_algo": "nvfp4"}
    for name, text in (
        ("config.json", json.dumps(model.config, indent=2)),
        ("model.safetensors.index.json", (folder / "model.safetensors.index.json").read_text()),
    ):
        (folder / name).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    tensors, keys = imported(folder)
    assert (tensors["out.y"].tobytes(), keys) == (usual[0]["out.y"].tobytes(), usual[1])
    assert json.loads(moebit("import", f"{folder}/", "-o", folder / "case", "--json").stdout)[
        "file"
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b'{"model_type": "gpt_oss",\n "swiglu_limit": 7,5}', "bad JSON at line 2"),
        (b'{"model_type": "gpt_oss", "swiglu_limit": "7,5"}', "swiglu_limit is not"),
        (b'{"model_type": "gpt_oss", "swiglu_limit": NaN}', "swiglu_limit is not"),
        ('{"model_type": "mixtral"}'.encode("utf-16"), "UTF-16"),
        (b'{"model_type": "mixtral"', "ends before"),
        (b"{}, {}", "not an object"),
        (b"{}]", "closes nothing"),
        (b"", "ends before"),
    ],
)
def test_an_ambiguous_configuration_is_refused_by_name(tmp_path, text, words):
    (Model("bf16", 32, 32).save(tmp_path) / "config.json").write_bytes(text)
    assert re.search(f"config.json: .*{words}", refusal(tmp_path, status=2))
