/* The layer against the oracle, stage by stage: formats, activations, options and presets. */
#include "tests/oracle/oracle.h"
#include "tests/support/layer.h"
#include "tests/support/samples.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

/* The library gets `numerics`, and the oracle the same choices spelt out. */
static void assert_preset(layer l, const char *numerics, const char *spelt_out)
{
    const moebit_weights_args *w = &l.weights;
    describe("%s x %s%s, %s, %s terms, %s", moebit_choice_name("format", (int)w->format),
             moebit_choice_name("format", (int)w->act_format),
             w->per_token_scale ? " per token" : "",
             moebit_choice_name("activation", (int)w->activation),
             moebit_choice_name("scale_terms", (int)w->scale_terms), numerics);
    layer want = with_layer_outputs(l, spelt_out);
    oracle_moe(&want.weights, &want.moe);
    assert_same_layer(run_layer(l, numerics), want);

    /* A backend may take another path when no intermediate is asked for. */
    l.moe.numerics = numerics_of(numerics);
    l.moe.y = new_like(want.moe.y);
    run_in_place(&l);
    assert_same("y alone", l.moe.y, want.moe.y);
}

static void assert_matches_oracle(layer l, const char *numerics)
{
    assert_preset(l, numerics, numerics);
}

static layer nvfp4_layer(moebit_activation activation)
{
    return with_tokens(new_layer(format_pairs[0], activation), 3);
}

TEST(every_format_pair_matches_the_oracle)
{
    for (int pair = 0; pair < FORMAT_PAIRS; pair++) {
        layer l = new_layer(format_pairs[pair], NTH_CHOICE(activation, pair));
        assert_matches_oracle(l, "");
        l.weights.w13_bias = l.weights.w2_bias = ABSENT;
        l.moe.x = sample(new_like(l.moe.x), SAMPLE_SPREAD);
        assert_matches_oracle(l, "accumulate=sm89 split_k=2");
    }
}

TEST(every_activation_matches_the_oracle_in_every_form)
{
    static const char *const forms[] = {
        "",
        "activation_form=cutedsl sigmoid=ex2_rcp tanh=sigmoid",
        "activation_form=cutlass sigmoid=ex2_rcp tanh=sigmoid",
        "sigmoid=ex2_div tanh=approx",
        "sigmoid=tanh_approx tanh=approx",
        "activation_form=deepgemm",
        "activation_form=deepgemm sigmoid=ex2_rcp",
        "activation_form=cutedsl_wire sigmoid=ex2_rcp tanh=sigmoid",
    };
    EACH_CHOICE (activation, activation) {
        layer l = nvfp4_layer(activation);
        set(l.weights.w13_bias, 1, 5, NAN);
        set(l.weights.w13_bias, 1, cols_of(l.weights.w13_bias) - 1, NAN);
        set(l.moe.topk_ids, 0, 0, 1);
        for (int i = 0; i < COUNT(forms); i++) {
            char numerics[128];
            snprintf(numerics, sizeof numerics, "recipe=flashinfer %s", forms[i]);
            assert_matches_oracle(l, numerics);
        }
    }
}

static moebit_tensor one_per_expert(float least, float most)
{
    return uniform(new_vector(MOEBIT_DTYPE_F32, LAYER_EXPERTS), least, most);
}

TEST(activation_constants_may_differ_by_expert)
{
    layer l = nvfp4_layer(MOEBIT_ACTIVATION_SWIGLU_OAI);
    l.weights.swiglu_alpha = (moebit_parameter){1, one_per_expert(1, 2)};
    l.weights.swiglu_beta = (moebit_parameter){0, one_per_expert(-1, 1)};
    l.weights.swiglu_limit = (moebit_parameter){INFINITY, one_per_expert(0.5f, 2)};
    assert_matches_oracle(l, "");

    l = nvfp4_layer(MOEBIT_ACTIVATION_SITU);
    l.weights.situ_beta = (moebit_parameter){0, one_per_expert(1, 4)};
    l.weights.situ_linear_beta = (moebit_parameter){0, one_per_expert(1, 25)};
    l.weights.swiglu_limit.value = 1;
    assert_matches_oracle(l, "");
    l.weights.situ_linear_beta = (moebit_parameter){0};
    assert_matches_oracle(l, "");

    l = nvfp4_layer(MOEBIT_ACTIVATION_SILU);
    l.weights.swiglu_limit.value = 1;
    assert_matches_oracle(l, "");
}

TEST(every_rounding_option_matches_the_oracle)
{
    static const char *const options[] = {
        "gemm1_out=bf16",
        "gemm1_out=fp8_block",
        "intermediate=bf16",
        "bias2=after",
        "combine=atomic",
        "combine=atomic atomic_order=slot",
        "combine=atomic atomic_order=slot_reversed bias2=after",
        "combine=rounded bias2=after",
        "router_weight_at=activation bias2=after intermediate=bf16",
        "router_weight_at=activation combine=atomic",
        "combine_dtype=mxfp8",
        "recipe=vllm_ref requantize_recipe=flashinfer",
        "recipe=flashinfer_ieee_4over6 scale_max=256",
    };
    for (int per_token = 0; per_token < 2; per_token++) {
        layer l = new_layer(format_pairs[per_token], MOEBIT_ACTIVATION_SILU);
        for (int i = 0; i < COUNT(options); i++)
            assert_matches_oracle(l, options[i]);
    }
}

TEST(the_steps_of_hopper_kernels_match_the_oracle)
{
    static const char *const options[] = {
        "scale_order=input_first router_weight_at=accumulator bias2=after",
        "scale_order=weight_first router_weight_at=accumulator_bf16 combine=sorted",
        "scale_order=weight_first combine=atomic",
        "gemm1_out=bf16 bias1=after router_weight_at=row bias2=after combine=atomic",
        "router_weight_at=row_folded bias2=after",
        "scale_folding=deferred router_weight_at=row_folded",
        "combine=sorted atomic_order=slot_reversed",
        "gemm1_out=bf16 bias1=activation combine=unfused",
        "accumulate=sm90 warp_split=4x32 stream_k2=64",
        "accumulate=sm90 warp_split=2x64 stream_k1=64 stream_k2=64 stream_k_sum=bf16",
    };
    for (int i = 0; i < FORMAT_PAIRS * COUNT(options); i++) {
        layer l = with_tokens(new_layer(format_pairs[i % FORMAT_PAIRS], MOEBIT_ACTIVATION_SILU), 2);
        assert_matches_oracle(l, options[i / FORMAT_PAIRS]);
        l.weights.w2_bias = ABSENT;
        if (strstr(options[i / FORMAT_PAIRS], "row_folded"))
            assert_matches_oracle(l, options[i / FORMAT_PAIRS]);
    }
}

TEST(a_rounded_gate_matches_the_oracle_in_every_activation_and_form)
{
    EACH_CHOICE (activation, activation) {
        const layer l = with_tokens(nvfp4_layer(activation), 1);
        for (int form = 1; moebit_choices("activation_form")[form]; form++) {
            char choices[256];
            snprintf(choices, sizeof choices, "gate_type=bf16 activation_form=%s sigmoid=%s",
                     moebit_choices("activation_form")[form], form % 2 ? "expf" : "ex2_div");
            assert_matches_oracle(l, choices);
        }
    }
}

TEST(saturated_rows_match_the_oracle)
{
    layer l = with_tokens(nvfp4_layer(MOEBIT_ACTIVATION_SILU), 2);
    fill(l.weights.w2_global_scale, 3e38f);
    assert_matches_oracle(l, "overflow=saturate gemm1_out=bf16 intermediate=bf16");
}

TEST(shared_experts_offsets_and_weights_on_the_input_match_the_oracle)
{
    const int pairs[] = {0, 1, 6};
    for (int i = 0; i < 9; i++) {
        layer l = with_tokens(new_layer(format_pairs[pairs[i / 3]], MOEBIT_ACTIVATION_SILU), 3);
        l.weights.num_shared_experts = 1 + i % 2;
        l.moe.local_expert_offset = 1;
        l.moe.router_weight_on_input = NTH_CHOICE(router_weight_on_input, i);
        assert_matches_oracle(l, i % 2 ? "combine=atomic" : "router_weight_at=activation");
    }
}

#define GPU "sigmoid=ex2_rcp tanh=sigmoid activation_form=cutedsl "

static const char *quantizers_of(const format_pair *pair, bool cutedsl)
{
    if (pair->activations == MOEBIT_FORMAT_MXFP8)
        return cutedsl ? "recipe=flashinfer requantize_recipe=rceil" : "recipe=flashinfer";
    if (pair->activations != MOEBIT_FORMAT_NVFP4 || (cutedsl && pair->per_token_scale))
        return "recipe=vllm";
    return cutedsl ? "recipe=flashinfer requantize_recipe=cutedsl" : "recipe=flashinfer";
}

TEST(presets_make_the_documented_choices)
{
    static const struct {
        const char *name, *choices;
    } presets[] = {
        {"hopper", GPU "accumulate=sm90 promotion=128"},
        {"blackwell", GPU "accumulate=sm100"},
        {"cutedsl", GPU "accumulate=sm100 combine=atomic"},
        {"cutlass", GPU
         "accumulate=sm100 activation_form=cutlass gemm1_out=bf16 bias1=activation bias2=after"},
    };
    for (int i = 0; i < COUNT(presets) * FORMAT_PAIRS; i++) {
        const format_pair *pair = &format_pairs[i / 4];
        moebit_activation activation = NTH_CHOICE(activation, i);
        bool cutlass = i % 4 == 3;
        char choices[256];
        snprintf(choices, sizeof choices, "%s %s %s %s", presets[i % 4].choices,
                 quantizers_of(pair, i % 4 == 2),
                 cutlass && pair->activations != MOEBIT_FORMAT_FP8_TENSOR ? "intermediate=bf16"
                                                                          : "",
                 cutlass && activation == MOEBIT_ACTIVATION_GELU_TANH ? "tanh=approx" : "");
        layer l = with_tokens(new_layer(*pair, activation), 3);
        l.moe.x = sample(l.moe.x, i % 3 ? SAMPLE_TIES : SAMPLE_SPREAD);
        assert_preset(l, presets[i % 4].name, choices);
    }
}

#define TRTLLM "accumulate=sm100 sigmoid=ex2_div activation_form=trtllm overflow=saturate "

static void assert_trtllm_nvfp4(layer l)
{
    char choices[256];
    snprintf(choices, sizeof choices, TRTLLM "recipe=flashinfer scale_folding=deferred %s %s",
             l.weights.per_token_scale ? "" : "requantize_recipe=trtllm",
             l.weights.activation == MOEBIT_ACTIVATION_GELU_TANH ? "tanh=approx" : "tanh=sigmoid");
    assert_preset(l, "trtllm", choices);
}

/* No scale of these layers is a power of two, so a wrong order of folding shows. */
TEST(trtllm_folds_nvfp4_scales_as_the_oracle_does)
{
    EACH_CHOICE (activation, activation) {
        for (int per_token = 0; per_token < 2; per_token++) {
            layer l = with_tokens(new_layer(format_pairs[per_token], activation), 3);
            if (activation == MOEBIT_ACTIVATION_SITU)
                l.weights.swiglu_limit.value = 1.3f;
            assert_trtllm_nvfp4(l);
        }
    }
}

TEST(raw_folding_matches_the_oracle_with_other_formats_and_options)
{
    static const char *const options[] = {
        "scale_folding=raw bias2=after",
        "scale_folding=raw combine=atomic",
        "scale_folding=raw gemm1_out=bf16 intermediate=bf16",
        "scale_folding=raw router_weight_at=activation",
    };
    for (int i = 0; i < COUNT(options); i++)
        assert_matches_oracle(nvfp4_layer(MOEBIT_ACTIVATION_SWIGLU_OAI), options[i]);
    for (int i = 0; i < FORMAT_PAIRS; i++) {
        layer l = with_tokens(new_layer(format_pairs[i], MOEBIT_ACTIVATION_SWIGLU_OAI), 3);
        l.moe.router_weight_on_input = NTH_CHOICE(router_weight_on_input, i);
        assert_matches_oracle(l, "scale_folding=raw");
    }
}

/* Scales drawn afresh, not derived from a checkpoint's, so that each must be used as it is given.
 */
static layer in_terms(layer l, moebit_scale_terms terms)
{
    moebit_weights_args *w = &l.weights;
    w->scale_terms = terms;
    if (terms == MOEBIT_SCALE_TERMS_COMPRESSED_TENSORS)
        w->w13_input_scale = scalar_of(91), w->w2_input_scale = scalar_of(14.3f);
    if (IS_ONE_OF(terms, MOEBIT_SCALE_TERMS_CHECKPOINT, MOEBIT_SCALE_TERMS_COMPRESSED_TENSORS))
        return l;
    w->w13_global_scale = w->w2_global_scale = w->w13_input_scale = w->w2_input_scale = ABSENT;
    w->fc1_input_scale = scalar_of(91);
    if (terms == MOEBIT_SCALE_TERMS_TRTLLM) {
        w->output1_scale_gate_scalar = one_per_expert(0.005f, 0.02f);
        w->output1_scale_scalar = one_per_expert(0.1f, 3);
        w->output2_scale_scalar = one_per_expert(0.03f, 0.14f);
        w->swiglu_limit.value *= 91;
    } else {
        w->w1_alpha =
            uniform(new_matrix(MOEBIT_DTYPE_F32, LAYER_EXPERTS, has_gate(w->activation) ? 2 : 1),
                    0.005f, 0.02f);
        w->w2_alpha = one_per_expert(0.03f, 0.14f);
        w->fc2_input_scale = one_per_expert(7, 28);
    }
    return l;
}

/* Folded scales decide the folding themselves, whatever the option says. */
TEST(scales_in_all_terms_match_the_oracle)
{
    EACH_CHOICE (scale_terms, terms) {
        EACH_CHOICE (activation, activation) {
            layer l = in_terms(nvfp4_layer(activation), terms);
            assert_trtllm_nvfp4(l);
            assert_matches_oracle(l, activation % 2 ? "bias2=after" : "");
        }
    }
}

TEST(shared_experts_summed_apart_match_the_oracle)
{
    static const char *const options[] = {"shared_sum=separate",
                                          "shared_sum=separate combine=atomic",
                                          "shared_sum=separate combine=rounded bias2=after"};
    for (int i = 0; i < 2 * COUNT(options); i++) {
        layer l = new_layer(format_pairs[0], MOEBIT_ACTIVATION_SILU);
        l.weights.num_shared_experts = 1 + i % 2;
        assert_matches_oracle(l, options[i / 2]);
    }
}

TEST(trtllm_rounds_fp8_block_twice)
{
    assert_preset(new_layer(format_pairs[7], MOEBIT_ACTIVATION_SWIGLU_OAI), "trtllm",
                  "accumulate=sm100 gemm1_out=fp8_block sigmoid=ex2_div activation_form=cutlass "
                  "recipe=vllm requantize_recipe=trtllm");
    assert_preset(new_layer(format_pairs[2], MOEBIT_ACTIVATION_SWIGLU_OAI), "trtllm",
                  TRTLLM "recipe=flashinfer requantize_recipe=ocp");
}

#define DEEPGEMM "accumulate=sm100 gemm1_out=bf16 activation_form=deepgemm sigmoid=ex2_rcp "
#define WIRE "accumulate=sm100 sigmoid=ex2_rcp tanh=sigmoid router_weight_at=activation "

TEST(megamoe_presets_make_the_documented_choices)
{
    EACH_CHOICE (activation, activation) {
        layer mx = new_layer(format_pairs[2], activation), nvfp4 = nvfp4_layer(activation);
        if (activation == MOEBIT_ACTIVATION_SILU) /* no BF16 value */
            mx.weights.swiglu_limit.value = nvfp4.weights.swiglu_limit.value = 1.3f;
        mx.moe.x = sample(mx.moe.x, SAMPLE_SPREAD), nvfp4.moe.x = sample(nvfp4.moe.x, SAMPLE_TIES);
        assert_preset(mx, "deepgemm",
                      DEEPGEMM
                      "recipe=deepgemm requantize_recipe=rceil router_weight_at=activation");
        assert_preset(mx, "cutedsl_wire", WIRE "recipe=rceil activation_form=cutlass");
        assert_preset(nvfp4, "cutedsl_wire",
                      WIRE "recipe=cutedsl_wire activation_form=cutedsl_wire");
        nvfp4.weights.w2_input_scale = one_per_expert(0.001f, 0.1f);
        assert_preset(
            nvfp4, "deepgemm_nvfp4",
            DEEPGEMM
            "recipe=megamoe requantize_recipe=deepgemm input_scales=per_expert combine=rounded");
    }
}

/* What a caller needs who runs the last stage elsewhere. */
TEST(finalize_alone_ends_the_layer_if_told_whether_rows_are_weighted)
{
    for (int i = 0; moebit_choices("preset")[i / 2]; i++) {
        describe("%s", moebit_choice_name("preset", i / 2));
        layer l = nvfp4_layer(MOEBIT_ACTIVATION_SILU);
        moebit_finalize_args sum;
        moebit_finalize_defaults(&sum, sizeof sum);
        sum.variant = i % 2 ? MOEBIT_FINALIZE_EXPERT_NORM : MOEBIT_FINALIZE_TRTLLM;
        l.weights.w2_bias = ABSENT, l.moe.finalize = &sum;
        l.moe.row_map = new_matrix(MOEBIT_DTYPE_I32, 3, LAYER_TOP_K);
        l = run_layer(l, moebit_choice_name("preset", i / 2));
        sum.numerics = l.moe.numerics, sum.rows = l.moe.gemm2, sum.row_map = l.moe.row_map;
        if (i % 2 == 0 &&
            moebit_numerics_in_force(sum.numerics, "combine") == MOEBIT_COMBINE_ATOMIC)
            sum.arrival = l.moe.topk_ids;
        sum.y = new_like(l.moe.y);
        sum.weights = moebit_moe_rows_are_weighted(&l.moe) ? ABSENT : l.moe.topk_weights;
        assert_ok(moebit_finalize(context, &sum));
        assert_same("y", sum.y, l.moe.y);
        assert_true(i % 2 == 0 || sum.weights.dtype);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_format_pair_matches_the_oracle),
        cmocka_unit_test(every_activation_matches_the_oracle_in_every_form),
        cmocka_unit_test(activation_constants_may_differ_by_expert),
        cmocka_unit_test(every_rounding_option_matches_the_oracle),
        cmocka_unit_test(the_steps_of_hopper_kernels_match_the_oracle),
        cmocka_unit_test(a_rounded_gate_matches_the_oracle_in_every_activation_and_form),
        cmocka_unit_test(saturated_rows_match_the_oracle),
        cmocka_unit_test(shared_experts_offsets_and_weights_on_the_input_match_the_oracle),
        cmocka_unit_test(presets_make_the_documented_choices),
        cmocka_unit_test(trtllm_folds_nvfp4_scales_as_the_oracle_does),
        cmocka_unit_test(raw_folding_matches_the_oracle_with_other_formats_and_options),
        cmocka_unit_test(scales_in_all_terms_match_the_oracle),
        cmocka_unit_test(shared_experts_summed_apart_match_the_oracle),
        cmocka_unit_test(trtllm_rounds_fp8_block_twice),
        cmocka_unit_test(megamoe_presets_make_the_documented_choices),
        cmocka_unit_test(finalize_alone_ends_the_layer_if_told_whether_rows_are_weighted),
    };
    return RUN_ON_HOST_BACKENDS(tests);
}
