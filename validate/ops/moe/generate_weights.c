#include "validate/ops/moe/moe.h"

#include "common/options/activations.h"
#include "common/options/scale_terms.h"

#include <math.h>

#define FP8_TILE 128
#define INTERMEDIATE_REACH 24.0f /* of silu(g) * u for standard normal g and u */

/* A layer's decode scales in checkpoint terms, each 1 where the format has none. */
typedef struct layer_scales {
    float w13;
    float w2;
    float x;
    float h;
    int64_t experts;
    bool global; /* the weights have a global scale */
    bool input;  /* the activations have a static one */
} layer_scales;

/* One entry for each expert and half, or a single one if `experts` is 0. */
static void make_scale(moebit_generator *generator, const char *name, int64_t experts,
                       int64_t halves, float value)
{
    moebit_tensor like = moebit_tensor_1d(NULL, MOEBIT_DTYPE_F32, experts ? experts : 1);
    if (experts && halves == 2)
        like = moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, experts, 2);
    if (moebit_draw_one_in(generator, 10, false))
        like.dtype = MOEBIT_DTYPE_BF16;
    bool varied = generator->randomized || (generator->realistic && experts);
    moebit_make_around(generator, name, like, value, varied ? value / 4 : 0);
    moebit_tensor made = moebit_made_tensor(generator, name);
    for (int64_t i = 0; generator->one_scale && made.rank == 2 && i < made.shape[0]; i++)
        moebit_element_put(&made, 2 * i + 1, moebit_element_bits(&made, 2 * i));
}

static void make_checkpoint_scales(moebit_generator *generator, const moebit_weights_args *weights,
                                   layer_scales scales)
{
    if (weights->scale_terms == MOEBIT_SCALE_TERMS_COMPRESSED_TENSORS) {
        scales.w13 = 1 / scales.w13;
        scales.w2 = 1 / scales.w2;
        scales.x = 1 / scales.x;
        scales.h = 1 / scales.h;
    }
    int64_t halves = moebit_is_gated(weights->activation) ? moebit_draw(generator, 1, 2, 2) : 1;
    bool by_expert = moebit_file_get(generator->file, MOEBIT_PARALLEL_KEY) ||
                     moebit_key_given(generator, "input_scales") ||
                     moebit_numerics_in_force(&generator->settings.numerics, "input_scales") ==
                         MOEBIT_INPUT_SCALES_PER_EXPERT;
    int64_t calibrated = moebit_draw_one_in(generator, 2, by_expert) ? scales.experts : 0;
    if (scales.global) {
        make_scale(generator, "w13_global_scale", scales.experts, halves, scales.w13);
        make_scale(generator, "w2_global_scale", scales.experts, 1, scales.w2);
    }
    if (scales.input) {
        make_scale(generator, "w13_input_scale", calibrated, halves, scales.x);
        make_scale(generator, "w2_input_scale", calibrated, 1, scales.h);
    }
}

static void make_folded_scales(moebit_generator *generator, const moebit_weights_args *weights,
                               layer_scales scales)
{
    float gemm1 = scales.x * scales.w13;
    float gemm2 = scales.h * scales.w2;
    if (scales.input)
        make_scale(generator, "fc1_input_scale", 0, 1, 1 / scales.x);
    if (weights->scale_terms == MOEBIT_SCALE_TERMS_TRTLLM) {
        bool up_is_scaled = !moebit_activation_has(weights->activation, MOEBIT_UP_IS_LINEAR);
        make_scale(generator, "output1_scale_gate_scalar", scales.experts, 1, gemm1);
        make_scale(generator, "output1_scale_scalar", scales.experts, 1,
                   (up_is_scaled ? 1 : gemm1) / scales.h);
        make_scale(generator, "output2_scale_scalar", scales.experts, 1, gemm2);
        return;
    }
    make_scale(generator, "w1_alpha", scales.experts, moebit_draw(generator, 1, 2, 1), gemm1);
    make_scale(generator, "w2_alpha", scales.experts, 1, gemm2);
    if (scales.input)
        make_scale(generator, "fc2_input_scale", scales.experts, 1, 1 / scales.h);
}

/* `unit` is what the constant is divided by in the case's terms. */
static void make_constant(moebit_generator *generator, const char *name, moebit_parameter *constant,
                          bool applies, float absent, float unit, int64_t experts)
{
    if (!generator->randomized || constant->value == absent)
        return;
    constant->value = applies ? constant->value / unit : absent;
    if (applies && moebit_draw_one_in(generator, 2, false))
        make_scale(generator, name, experts, 1, constant->value);
}

static void make_constants(moebit_generator *generator, moebit_weights_args *weights, float unit,
                           int64_t experts)
{
    bool oai = moebit_activation_has(weights->activation, MOEBIT_READS_ALPHA_BETA);
    bool situ = moebit_activation_has(weights->activation, MOEBIT_READS_CAPS);
    bool clamps = moebit_activation_has(weights->activation, MOEBIT_READS_LIMIT);
    make_constant(generator, "swiglu_alpha", &weights->swiglu_alpha, oai, 1, 1, experts);
    make_constant(generator, "swiglu_beta", &weights->swiglu_beta, oai, 0, unit, experts);
    make_constant(generator, "swiglu_limit", &weights->swiglu_limit, clamps, INFINITY, unit,
                  experts);
    make_constant(generator, "situ_beta", &weights->situ_beta, situ, 0, 1, experts);
    make_constant(generator, "situ_linear_beta", &weights->situ_linear_beta, situ, 0, 1, experts);
}

static void make_bias(moebit_generator *generator, const char *name, const moebit_tensor *plain,
                      bool usual, float unit)
{
    moebit_dtype dtype =
        unit == 1 ? moebit_draw_float_type(generator, MOEBIT_DTYPE_BF16) : MOEBIT_DTYPE_F32;
    if (moebit_draw_one_in(generator, 3, usual))
        moebit_make_around(generator, name,
                           moebit_tensor_2d(NULL, dtype, plain->shape[0], plain->shape[1]), 0,
                           0.5f / unit);
}

void moebit_draw_layer_widths(moebit_generator *generator, moebit_layer_arguments *layer)
{
    moebit_weights_args *weights = &layer->weights;
    moebit_weight_layout layout = weights->layout ? weights->layout : layer->w13_layout;
    int64_t step = moebit_fit_weight_layout(generator, layout, weights->format,
                                            &weights->epilogue_tile_m, &weights->block_bytes);
    int64_t block = moebit_format_describe(weights->act_format)->block;
    step = block > step ? block : step;
    bool fp8_block = weights->format == MOEBIT_FORMAT_FP8_BLOCK;
    if (generator->randomized && fp8_block && weights->shards > 1) {
        weights->shards = 2;
        step = weights->shards * FP8_TILE;
    }
    int64_t most = moebit_draw_one_in(generator, 16, false) ? 288 : 80;
    generator->shape.hidden =
        (int32_t)moebit_draw_width(generator, step, most, generator->shape.hidden);
    generator->shape.intermediate =
        (int32_t)moebit_draw_width(generator, step, most, generator->shape.intermediate);
    if (generator->randomized &&
        generator->shape.hidden * generator->shape.intermediate >= FP8_TILE * FP8_TILE)
        generator->tokens = moebit_parts(generator->tokens, 4); /* to spare the reference */
}

void moebit_make_experts(moebit_generator *generator, moebit_layer_arguments *layer,
                         int64_t experts)
{
    moebit_weights_args *weights = &layer->weights;
    moebit_weight_layout layout = weights->layout ? weights->layout : layer->w13_layout;
    moebit_draw_layer_widths(generator, layer);
    int64_t hidden = generator->shape.hidden;
    int64_t intermediate = generator->shape.intermediate;
    int64_t halves = moebit_is_gated(weights->activation) ? 2 : 1;
    moebit_tensor w13 =
        moebit_tensor_3d(NULL, MOEBIT_DTYPE_F32, experts, halves * intermediate, hidden);
    moebit_tensor w2 = moebit_tensor_3d(NULL, MOEBIT_DTYPE_F32, experts, hidden, intermediate);

    bool blocks = moebit_has_weight_scales(weights->format);
    layer_scales scales = {.x = 1, .h = 1, .experts = experts};
    scales.global = moebit_has_global_scale(weights->format);
    scales.input = moebit_has_global_scale(weights->act_format) && !weights->per_token_scale;
    moebit_quantized_request request = {.name = "w13",
                                        .scale_name = blocks ? "w13_scale" : NULL,
                                        .format = weights->format,
                                        .plain = w13,
                                        .block_rows = FP8_TILE,
                                        .scale_layout = moebit_weight_scale_layout(layout),
                                        .deviation = -1 / sqrtf((float)hidden)};
    if (request.scale_layout == MOEBIT_SCALE_LAYOUT_LINEAR)
        request.scale_layout = layer->scale_layout;
    if (moebit_format_describe(weights->format)->scale_dtype != MOEBIT_DTYPE_U8)
        request.scale_layout = MOEBIT_SCALE_LAYOUT_LINEAR;
    scales.w13 = moebit_make_quantized(generator, &request);
    request.name = "w2";
    request.scale_name = blocks ? "w2_scale" : NULL;
    request.plain = w2;
    request.deviation = 1 / sqrtf((float)intermediate);
    scales.w2 = moebit_make_quantized(generator, &request);

    if (scales.input) {
        float range = weights->act_format == MOEBIT_FORMAT_NVFP4 ? 2688 : 448;
        scales.x = moebit_data_reach(generator) / range;
        /* Outliers meet in GEMM1, and the activation squares them. */
        scales.h =
            INTERMEDIATE_REACH / range * (generator->data == MOEBIT_DATA_OUTLIERS ? 1e6f : 1);
        scales.h *= generator->realistic || generator->edges ? 7 : 1;
    }
    if (!moebit_scales_are_folded(weights->scale_terms))
        make_checkpoint_scales(generator, weights, scales);
    else if (scales.global || scales.input)
        make_folded_scales(generator, weights, scales);

    bool divided = weights->scale_terms == MOEBIT_SCALE_TERMS_TRTLLM;
    bool biased = weights->activation == MOEBIT_ACTIVATION_SWIGLU_OAI;
    make_bias(generator, "w13_bias", &w13, biased || moebit_key_given(generator, "bias1"),
              divided ? scales.x * scales.w13 : 1);
    make_bias(generator, "w2_bias", &w2, biased || moebit_key_given(generator, "bias2"),
              divided ? scales.h * scales.w2 : 1);
    make_constants(generator, weights, divided ? scales.x * scales.w13 : 1, experts);
}
