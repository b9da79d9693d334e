"""The judge behind a norm, beside a shared expert that is kept apart, and in a latent space."""

import pytest

import moebit

PASSES = ("identical", "consistent")
KINDS = [
    ("norm", "nvfp4", "routed"),
    ("shared", "nvfp4", "routed"),
    ("shared", "fp8_block", "shared"),
    ("latent", "nvfp4", "routed"),
    ("latent norms", "fp8_block", "routed"),
    ("all", "mxfp4", "routed"),
]


def generated(kind, form, **options):
    from torch_block import Block

    return Block.generate(kind, form, tokens=6, data="realistic", seed=11, **options)


@pytest.mark.parametrize(("kind", "form", "faulty"), KINDS)
def test_correct_references_pass_and_small_faults_do_not(torch, kind, form, faulty):
    from torch_block import Block
    from torch_layer import STYLES, noisy

    case = generated(kind, form)
    block = Block(case, faulty)
    for style in ("bfloat16", "bfloat16 scales", "bfloat16 sums"):
        judgement = case.with_results({block.result: block(STYLES[style])}).judge()
        assert judgement.verdict in PASSES, f"{style}: {judgement}"
    size = block.size_of(("rows", lambda rows: noisy(rows, 0.1)))
    y = block(STYLES["bfloat16"], ("rows", lambda rows: noisy(rows, 0.1 * 0.03 / size)))
    assert case.with_results({block.result: y}).judge(causes=False).verdict == "wrong"


def test_a_shared_expert_that_inherits_its_format_has_flips_too(torch):
    from torch_block import Block
    from torch_layer import STYLES

    case = generated("shared", "nvfp4")
    y = Block(case)(STYLES["bfloat16 scales"])
    unsaid = case.replace(shared_format=None, shared_act_format=None)
    assert unsaid.with_results({"y": y}).judge().verdict == "consistent"


@pytest.mark.parametrize("form", ["nvfp4", "fp8_block"])
def test_a_correct_reference_with_quantized_projections_is_never_wrong(torch, form):
    from torch_block import Block
    from torch_layer import STYLES

    case = generated("quantized latent", form)
    for style in ("bfloat16", "float32"):
        y = Block(case)(STYLES[style])
        assert case.with_results({"y": y}).judge().verdict != "wrong"


@pytest.mark.parametrize(
    "keys", [{"latent_format": "bf16"}, {"latent_format": "fp8_block"}, {"shared_format": "bf16"}]
)
def test_a_router_that_chooses_other_experts_is_found_from_the_output(keys):
    case = moebit.Case.generate("moe", **keys)
    kernel = case.replace(logits=case["logits"][:, [3, 0, 6, 1, 7, 2, 4, 5]].copy())
    judgement = case.with_results(kernel.run().results).judge()
    assert [cause.id for cause in judgement.causes][:1] == ["R8"], str(judgement)
