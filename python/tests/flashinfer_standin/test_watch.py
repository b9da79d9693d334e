"""watch_flashinfer and moebit.validate, with the stand-in and with faulty copies as FlashInfer."""

import json
import sys
import types

import pytest
from flashinfer_engine import (
    checkpoint,
    fi,
    one_scale_for_gate_and_up,
    random,
    torch,
    trtllm_nvfp4_call,
)
from support import assert_same_bits

import moebit
from moebit import validate
from moebit.flashinfer._engine import invocations
from moebit.testing import Mismatch, SkippedCallWarning, suite, watch_flashinfer


@pytest.fixture(autouse=True)
def installed():
    fi.install()
    yield
    fi.uninstall()


def with_gelu(monkeypatch, name):
    correct = getattr(fi, name)
    monkeypatch.setattr(fi, name, lambda *args, **kw: correct(*args, **kw | {"activation_type": 4}))


def test_recorded_calls_are_cases_that_give_the_same_bits(tmp_path):
    arguments, weight = trtllm_nvfp4_call(checkpoint()), random(256)
    x, residual = random(5, 256, seed=1), random(5, 256, seed=2)
    with watch_flashinfer(tmp_path / "calls") as calls:
        fi.trtllm_fp4_block_scale_moe(**arguments)
        half = {
            name: t[2:]
            for name, t in arguments.items()
            if name[:4] in ("gemm", "outp") and t is not None
        }
        rank = {"local_expert_offset": 2, "local_num_experts": 2, "do_finalize": False}
        fi.trtllm_fp4_block_scale_moe(**arguments | half | rank)
        fi.fused_add_rmsnorm(x, residual, weight)
        fi.add_rmsnorm_fp4quant(x, residual, weight, is_sf_swizzled_layout=True)
        fi.nvfp4_quantize(x, 1 / 2688, per_token_activation=True)
        fi.fp4_quantize(x.t(), torch.ones(1))
        fi.mxfp8_quantize(x)
    assert sorted(call.path for call in calls) == sorted((tmp_path / "calls").iterdir())
    assert len(calls) == 7
    for call in calls:
        assert call.judgement is None
        assert moebit.Case.load(call.path).judge(exact=True).verdict == "identical", call


def test_a_wrong_call_raises_with_its_cause(monkeypatch):
    with_gelu(monkeypatch, "trtllm_fp4_block_scale_moe")
    arguments = trtllm_nvfp4_call(checkpoint())
    with watch_flashinfer(), pytest.raises(Mismatch, match=r"(?s)block_scale_moe is wrong.*A4"):
        fi.trtllm_fp4_block_scale_moe(**arguments)
    with watch_flashinfer(raises=False, limit=1) as calls:
        results = [fi.trtllm_fp4_block_scale_moe(**arguments)[0] for _ in range(2)]
    assert [call.judgement.verdict for call in calls] == ["wrong"]
    assert_same_bits(*results)


def test_names_imported_earlier_are_watched_and_restored(monkeypatch):
    engine, original = types.ModuleType("engine"), fi.rmsnorm
    engine.norm = original
    monkeypatch.setitem(sys.modules, "engine", engine)
    with watch_flashinfer(functions=["rmsnorm"]) as calls:
        engine.norm(random(2, 64), random(64))
        fi.gemma_rmsnorm(random(2, 64), random(64))
    assert [(call.function, call.judgement.verdict) for call in calls] == [("rmsnorm", "identical")]
    assert engine.norm is fi.rmsnorm is original
    with pytest.raises(ValueError, match="cannot watch 'rms'"), watch_flashinfer(functions=["rms"]):
        pass


def test_a_call_that_fits_no_case_still_runs():
    with (
        watch_flashinfer(raises=False) as calls,
        pytest.warns(SkippedCallWarning, match="shuffled"),
    ):
        data, _ = fi.nvfp4_quantize(random(128, 64), torch.ones(1), do_shuffle=True)
    assert data.shape == (128, 32) and calls[0].judgement is None


def test_the_validators_glue_keeps_each_layer_of_the_suite():
    """Padding and folding are right if the result is also one of the case before them."""
    compared = 0
    for title, _, case in suite("moe"):
        if case.metadata.get("apply_routed_scale_to_output"):
            continue  # that factor is the engine's business
        if "w13_global_scale" in case:  # a clamp, SiTU and CuteDSL cannot have two
            case = one_scale_for_gate_and_up(case.to_torch())
        for name, arguments in invocations(case):
            y = getattr(fi, name)(**arguments)
            y = (y if torch.is_tensor(y) else y[0])[:, : case["w2"].shape[1]]
            verdict = case.with_results({"y": y}).replace(partial=True).judge(causes=False).verdict
            assert verdict in ("identical", "consistent"), (title, name)
            compared += 1
    assert compared >= 40


def test_validate_passes_a_correct_library(tmp_path, capsys):
    assert validate.main(["flashinfer", "--stand-in", "--json", "-o", str(tmp_path)]) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert [json.loads(line) for line in capsys.readouterr().out.splitlines()] == report["results"]
    assert report["counts"].keys() == {"identical", "skipped"}
    assert len({row["function"] for row in report["results"]}) >= 15
    assert "strict-nvfp4: cute_dsl_fused_moe_nvfp4" in (tmp_path / "report.html").read_text()


@pytest.fixture
def one_case(monkeypatch):
    monkeypatch.setattr(validate, "suite", lambda seed: [next(suite("moe", seed=seed))])


def test_validate_names_a_fault_and_saves_its_case(tmp_path, capsys, monkeypatch, one_case):
    with_gelu(monkeypatch, "trtllm_fp4_block_scale_routed_moe")
    assert validate.main(["flashinfer", "-o", str(tmp_path)]) == 1
    assert "cause A4" in capsys.readouterr().out
    (saved,) = tmp_path.glob("*.safetensors")
    assert moebit.Case.load(saved).judge(causes=False).verdict == "wrong"


def test_validate_keeps_cases_that_pass_if_asked(tmp_path, one_case):
    assert validate.main(["flashinfer", "--keep", "-o", str(tmp_path)]) == 0
    verdicts = {moebit.Case.load(path).judge().verdict for path in tmp_path.glob("*.safetensors")}
    assert verdicts == {"identical"}


def test_validate_does_not_pass_what_did_not_run(tmp_path, capsys, monkeypatch, one_case):
    arguments = ["flashinfer", "-o", str(tmp_path)]
    monkeypatch.setattr(fi, "cute_dsl_fused_moe_nvfp4", lambda **_: 1 / 0)
    assert validate.main(arguments) == 3
    assert "ZeroDivisionError" in capsys.readouterr().out
    monkeypatch.setattr(fi.utils, "get_compute_capability", lambda device: (9, 0))
    assert validate.main(arguments) == 3
    assert "needs compute capability 10.x" in capsys.readouterr().out
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    assert validate.main(arguments) == 3
    assert "flashinfer-python" in capsys.readouterr().err
