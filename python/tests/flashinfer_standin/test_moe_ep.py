"""flashinfer.moe_ep, with all ranks in this process."""

import pytest
from flashinfer_engine import (
    c_results,
    checkpoint,
    fi,
    one_scale_for_gate_and_up,
    random,
    routes_of,
    share,
    torch,
    with_routes,
)
from support import assert_same_bits

ep = fi.moe_ep
SIZES = {"intermediate_size": 128, "top_k": 2}
MATRICES = ("w13", "w2", "w13_scale", "w2_scale")
TOKENS = [slice(0, 3), slice(3, 3), slice(3, 4), slice(4, 5)]
NVFP4, W4A16 = ep.Nvfp4CutedslMegaMoeConfig, ep.Sm100_Bf16_Nvfp4_Bf16_Cutedsl_MegaMoeConfig


def routed(**keys):
    case = checkpoint("256,128,8,2", **keys)
    case = one_scale_for_gate_and_up(case) if "w13_global_scale" in case else case
    ids, weights = routes_of(case)
    ids[1, 0] = -1
    return with_routes(case, ids, weights)


def layers_of(case, config, ranks=4, **settings):
    layers = []
    for rank in range(ranks):
        experts, scales = share(case, rank, ranks), {}
        if config in (NVFP4, W4A16):
            a1, a2 = (
                case[f"{name}_input_scale"].max() if config is NVFP4 else 1 for name in MATRICES[:2]
            )
            scales["fc1_alpha"] = a1 * case["w13_global_scale"][experts]
            scales["fc2_alpha"] = a2 * case["w2_global_scale"][experts]
        if config is NVFP4:
            scales |= {
                "input_norm_const": float(1 / a1),
                "fc1_norm_const": (1 / a2).repeat(8 // ranks),
            }
        pack = ep.MoEWeightPack(*(case[name][experts].clone() for name in MATRICES))
        backend = ep.MegaConfig(config(**SIZES, **scales, **settings))
        place = ep.BootstrapConfig(ranks, rank), ep.FleetParams(8, 5, 256)
        layers.append(ep.MoEEpMegaLayer(*place, pack, backend))
    return layers


def run(layers, case):
    names = ("x", "topk_ids", "topk_weights")
    batches = [ep.MoEEpTensors(*(case[name][rows] for name in names)) for rows in TOKENS]
    return torch.cat([layer(batch) for layer, batch in zip(layers, batches, strict=True)])


@pytest.mark.parametrize(
    ("config", "settings", "keys", "numerics"),
    [
        (NVFP4, {"gate_up_clamp": 0.5}, {"swiglu_limit": 0.5}, "cutedsl_wire"),
        (NVFP4, {"apply_topk_in_fc1": False}, {}, "cutedsl_wire router_weight_at=sum"),
        (NVFP4, {"combine_dtype": "mxfp8"}, {}, "cutedsl_wire combine_dtype=mxfp8"),
        (NVFP4, {"enable_in_kernel_fc2_reduce": True}, {}, "cutedsl_wire combine=atomic"),
        (W4A16, {}, {"act_format": "bf16"}, "cutedsl combine=ordered"),
        (ep.Mxfp8CutedslMegaMoeConfig, {}, {"format": "mxfp8"}, "cutedsl_wire"),
        (
            ep.DeepGemmMegaMoeConfig,
            {"activation_clamp": 0.5},
            {"format": "mxfp4", "act_format": "mxfp8", "swiglu_limit": 0.5},
            "deepgemm",
        ),
    ],
)
def test_four_ranks_have_the_bits_of_one(config, settings, keys, numerics):
    case = routed(**keys)
    y = run(layers_of(case, config, **settings), case)
    assert_same_bits(y, c_results(case, numerics=numerics)["y"])
    (alone,) = layers_of(case, config, 1, **settings)
    assert_same_bits(alone(ep.MoEEpTensors(case["x"], case["topk_ids"], case["topk_weights"])), y)


def test_the_transformed_weights_are_the_layers_own():
    case = routed(format="mxfp8")
    layers = layers_of(case, ep.Mxfp8CutedslMegaMoeConfig)
    assert run(layers, case).any()
    for layer in layers:
        layer.get_transformed_weights()[1][0].view(torch.uint8).zero_()
    assert not run(layers, case).any()


def test_what_a_layer_cannot_take_is_refused():
    place, pack = (
        (ep.BootstrapConfig(1, 0), ep.FleetParams(2, 1, 256)),
        ep.MoEWeightPack(random(2, 256, 256), random(2, 256, 128)),
    )
    with pytest.raises(RuntimeError, match="does not run on a B200"):
        ep.MoEEpMegaLayer(*place, pack, ep.MegaConfig(ep.Sm90PullFp8MegaMoeConfig(128, 2)))
    with pytest.raises(ValueError, match="multiple of 64"):
        ep.MoEEpMegaLayer(*place, pack, ep.MegaConfig(NVFP4(96, 2)))
    layer = ep.MoEEpMegaLayer(*place, pack, ep.MegaConfig(NVFP4(128, 2)))
    with pytest.raises(ValueError, match="2 tokens exceed"):
        layer(ep.MoEEpTensors(random(2, 256), torch.zeros(2, 2).int(), torch.ones(2, 2)))


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        (NVFP4, {"situ_beta": 4.0}, "situ_beta does not go with"),
        (NVFP4, {"swiglu_alpha": 1.5}, "together"),
        (W4A16, {"activation": "situ"}, "needs situ_beta"),
        (NVFP4, {"activation": "situ", "situ_beta": 4.0, "gate_up_clamp": 1.0}, "no clamp"),
        (ep.Mxfp8CutedslMegaMoeConfig, {"apply_routing_weights_before_fc2": False}, "before fc2"),
    ],
)
def test_settings_that_flashinfer_refuses(config, settings, message):
    with pytest.raises(ValueError, match=message):
        layers_of(routed(), config, 1, **settings)


def test_only_nvfp4_weights_read_the_alphas():
    case = routed(format="mxfp8")
    (layer,) = layers_of(case, ep.Mxfp8CutedslMegaMoeConfig, 1)
    batch = (case["x"], case["topk_ids"], case["topk_weights"])
    y = layer(ep.MoEEpTensors(*batch, fc2_alpha=torch.zeros(3)))
    assert_same_bits(y, layer(ep.MoEEpTensors(*batch)))


def test_the_one_sided_exchange_sends_a_token_once_to_each_owner():
    params = ep.MoEEpCommParams(4, 2, 8, 64, dispatch_format=fi.fused_moe.QuantFormat.MXFP8)
    assert params.dispatch_bytes_per_token == 66
    ranks = [
        ep.create_communication(ep.BootstrapConfig(2, rank), params, ep.NVLinkOneSidedConfig())
        for rank in range(2)
    ]
    ids = torch.tensor([[[0, 1], [1, 2]], [[3, 2], [0, 3]]])
    codes, scales = torch.arange(256).byte().view(2, 2, 64), torch.arange(8).byte().view(2, 2, 2)
    with pytest.raises(RuntimeError, match="a token has 136 bytes"):
        ranks[0].dispatch(random(2, 64), ids[0])
    received = [
        rank.dispatch(
            codes[r], ids[r], hidden_states_scale=scales[r], runtime_max_tokens_per_rank=2
        )
        for r, rank in enumerate(ranks)
    ]
    assert received[0].topk_ids.tolist() == [[0, 1], [1, 2], [0, 3], [-1, -1]]
    assert received[1].hidden_states_scale[[0, 2, 3], 0].tolist() == [2, 4, 6]
    answers = [
        rank.combine(rank.get_combine_input_buffer(torch.bfloat16).copy_(got.hidden_states))
        for rank, got in zip(ranks, received, strict=True)
    ]
    assert_same_bits(torch.stack(answers), (codes * torch.tensor([[1.0], [2]])).bfloat16())


def test_the_two_sided_exchange_leaves_no_gaps_and_sends_a_padded_row_nowhere():
    params = ep.MoEEpCommParams(4, 2, 8, 64, invalid_expert_id=7)
    ranks = [
        ep.create_communication(ep.BootstrapConfig(2, rank), params, ep.NVLinkTwoSidedConfig())
        for rank in range(2)
    ]
    ids = torch.tensor([[[0, 1], [4, 4], [1, 2]], [[3, 2], [0, 3], [2, 3]]])
    x, weights, counts = random(2, 3, 64), random(2, 3, 2), torch.arange(8).int().view(2, 4)
    received = [
        rank.dispatch(
            x[r], ids[r], weights[r], runtime_max_tokens_per_rank=3, eplb_local_stats=counts[r]
        )
        for r, rank in enumerate(ranks)
    ]
    assert received[0].topk_ids.tolist() == [[0, 1], [1, 2], [0, 3], *[[7, 7]] * 3]
    assert_same_bits(received[1].hidden_states[:4], x.flatten(0, 1)[2:])
    assert_same_bits(received[1].topk_weights[:4], weights.flatten(0, 1)[2:].float())
    assert_same_bits(received[1].eplb_gathered_stats, counts)
    with pytest.raises(RuntimeError, match="twice"):
        ranks[0].dispatch(x[0], ids[0])
    answers = [rank.combine(received[r].hidden_states * (r + 1)) for r, rank in enumerate(ranks)]
    factors = torch.tensor([[1.0, 0, 3], [2, 3, 2]])[..., None]
    assert torch.equal(torch.stack(answers), (x * factors).bfloat16())
