#include "tests/support/layer.h"

#include "tests/support/samples.h"

const format_pair format_pairs[FORMAT_PAIRS] = {
    {MOEBIT_FORMAT_NVFP4, MOEBIT_FORMAT_NVFP4, false},
    {MOEBIT_FORMAT_NVFP4, MOEBIT_FORMAT_NVFP4, true},
    {MOEBIT_FORMAT_MXFP4, MOEBIT_FORMAT_MXFP8, false},
    {MOEBIT_FORMAT_MXFP4, MOEBIT_FORMAT_BF16, false},
    {MOEBIT_FORMAT_NVFP4, MOEBIT_FORMAT_BF16, false},
    {MOEBIT_FORMAT_MXFP8, MOEBIT_FORMAT_MXFP8, false},
    {MOEBIT_FORMAT_FP8_TENSOR, MOEBIT_FORMAT_FP8_TENSOR, false},
    {MOEBIT_FORMAT_FP8_BLOCK, MOEBIT_FORMAT_FP8_BLOCK, false},
    {MOEBIT_FORMAT_BF16, MOEBIT_FORMAT_BF16, false},
    {MOEBIT_FORMAT_FP8_TOKEN, MOEBIT_FORMAT_FP8_TOKEN, false},
    {MOEBIT_FORMAT_INT4, MOEBIT_FORMAT_BF16, false},
    {MOEBIT_FORMAT_INT4_G128_FP16, MOEBIT_FORMAT_MXFP8, false},
};

/* Sums of about 1 before any global scale, with block scales a few binades apart. */
static void add_weights(moebit_format format, int64_t rows, int64_t cols, moebit_tensor *data,
                        moebit_tensor *scale)
{
    const moebit_format_traits *traits = moebit_format_describe(format);
    *data = new_stack(traits->dtype, LAYER_EXPERTS, rows, cols / traits->packing);
    if (traits->packing == 2)
        random_codes(*data);
    else
        normal(*data, traits->block ? 3 : 0.125f);
    if (format == MOEBIT_FORMAT_FP8_BLOCK)
        *scale = uniform(new_stack(MOEBIT_DTYPE_F32, LAYER_EXPERTS, rows / 128, cols / 128), 0.01f,
                         0.06f);
    else if (format == MOEBIT_FORMAT_FP8_TOKEN)
        *scale = uniform(new_stack(MOEBIT_DTYPE_BF16, LAYER_EXPERTS, rows, 1), 0.5f, 2);
    else if (traits->block && is_int4(format))
        *scale = uniform(new_stack(traits->scale_dtype, LAYER_EXPERTS, rows, cols / traits->block),
                         -0.01f, 0.04f);
    else if (traits->block)
        *scale = uniform(new_stack(MOEBIT_DTYPE_U8, LAYER_EXPERTS, rows, cols / traits->block),
                         format == MOEBIT_FORMAT_NVFP4 ? 1 : 114,
                         format == MOEBIT_FORMAT_NVFP4 ? 0x20 : 125);
}

static bool has_global_scale(moebit_format format)
{
    return format == MOEBIT_FORMAT_NVFP4 || format == MOEBIT_FORMAT_FP8_TENSOR;
}

layer new_layer(format_pair pair, moebit_activation activation)
{
    bool wide = pair.weights == MOEBIT_FORMAT_FP8_BLOCK || pair.weights == MOEBIT_FORMAT_FP8_TENSOR;
    return new_sized_layer(pair, activation, wide ? 256 : 128, 128);
}

layer new_sized_layer(format_pair pair, moebit_activation activation, int64_t hidden, int64_t width)
{
    int64_t rows = !has_gate(activation) ? width : 2 * width;
    layer l;
    moebit_weights_args *w = &l.weights;
    moebit_weights_defaults(w, sizeof *w);
    w->format = pair.weights, w->act_format = pair.activations;
    w->per_token_scale = pair.per_token_scale;
    w->activation = activation;
    add_weights(pair.weights, rows, hidden, &w->w13, &w->w13_scale);
    add_weights(pair.weights, hidden, width, &w->w2, &w->w2_scale);
    w->w13_bias = normal(new_matrix(MOEBIT_DTYPE_F32, LAYER_EXPERTS, rows), 0.5f);
    w->w2_bias = normal(new_matrix(MOEBIT_DTYPE_F32, LAYER_EXPERTS, hidden), 0.5f);
    if (has_global_scale(pair.weights)) {
        w->w13_global_scale = uniform(new_matrix(MOEBIT_DTYPE_F32, LAYER_EXPERTS, 2), 0.5f, 2);
        for (int e = 0; !has_gate(activation) && e < LAYER_EXPERTS; e++)
            set(w->w13_global_scale, e, 1, get(w->w13_global_scale, e, 0));
        w->w2_global_scale = uniform(new_vector(MOEBIT_DTYPE_F32, LAYER_EXPERTS), 0.5f, 2);
    }
    if (has_global_scale(pair.activations) && !pair.per_token_scale) {
        w->w13_input_scale = scalar_of(0.011f);
        w->w2_input_scale = scalar_of(0.07f);
    }
    if (activation == MOEBIT_ACTIVATION_SWIGLU_OAI)
        w->swiglu_alpha.value = 1.702f, w->swiglu_beta.value = 1;
    if (activation == MOEBIT_ACTIVATION_SITU)
        w->situ_beta.value = 3, w->situ_linear_beta.value = 5;
    if (IS_ONE_OF(activation, MOEBIT_ACTIVATION_SWIGLU_OAI, MOEBIT_ACTIVATION_SWIGLU_STEP,
                  MOEBIT_ACTIVATION_CLAMPED_RELU2))
        w->swiglu_limit.value = 1.3f;
    moebit_moe_defaults(&l.moe, sizeof l.moe);
    l.moe.num_experts = LAYER_EXPERTS + 2;
    return with_tokens(l, LAYER_TOKENS);
}

layer with_tokens(layer l, int64_t tokens)
{
    l.moe.x = normal(new_matrix(MOEBIT_DTYPE_BF16, tokens, hidden_size(&l)), 1);
    l.moe.topk_ids =
        uniform(new_matrix(MOEBIT_DTYPE_I32, tokens, LAYER_TOP_K), -1.5f, LAYER_EXPERTS + 0.5f);
    l.moe.topk_weights = uniform(new_matrix(MOEBIT_DTYPE_F32, tokens, LAYER_TOP_K), 0.1f, 1);
    return l;
}

int64_t hidden_size(const layer *l)
{
    return l->weights.w2.shape[1];
}

int64_t intermediate_size(const layer *l)
{
    return l->weights.w2.shape[2] * moebit_format_describe(l->weights.format)->packing;
}

static void add_quantized(const moebit_weights_args *w, int64_t rows, int64_t cols,
                          moebit_tensor *data, moebit_tensor *scale, moebit_tensor *token_scale)
{
    const moebit_format_traits *traits = moebit_format_describe(w->act_format);
    *data = new_matrix(traits->dtype, rows, cols / traits->packing);
    *scale = traits->block ? new_matrix(traits->scale_dtype, rows, cols / traits->block) : ABSENT;
    *token_scale = w->per_token_scale || w->act_format == MOEBIT_FORMAT_FP8_TOKEN
                       ? new_vector(MOEBIT_DTYPE_F32, rows)
                       : ABSENT;
}

layer with_layer_outputs(layer l, const char *numerics)
{
    moebit_moe_args *m = &l.moe;
    int64_t tokens = rows_of(m->x), hidden = hidden_size(&l), width = intermediate_size(&l);
    int64_t slots = l.weights.num_shared_experts + (m->route ? m->route->top_k : LAYER_TOP_K),
            routes = tokens * slots;
    m->numerics = numerics_of(numerics);
    m->topk_ids_out = new_matrix(MOEBIT_DTYPE_I32, tokens, slots);
    m->topk_weights_out = new_matrix(MOEBIT_DTYPE_F32, tokens, slots);
    add_quantized(&l.weights,
                  m->router_weight_on_input == MOEBIT_WEIGHT_ON_INPUT_X ? routes : tokens, hidden,
                  &m->x_data, &m->x_scale, &m->x_token_scale);
    m->gemm1 = new_matrix(MOEBIT_DTYPE_F32, routes, l.weights.w13.shape[1]);
    m->activation = new_matrix(MOEBIT_DTYPE_F32, routes, width);
    add_quantized(&l.weights, routes, width, &m->h, &m->h_scale, &m->h_token_scale);
    m->gemm2 = new_matrix(MOEBIT_DTYPE_BF16, routes, hidden);
    m->y = new_matrix(MOEBIT_DTYPE_BF16, tokens, hidden);
    return l;
}

void run_in_place(const layer *l)
{
    moebit_weights *weights = NULL;
    assert_ok(moebit_weights_create(context, &l->weights, &weights));
    moebit_moe_args args = l->moe;
    args.weights = weights;
    assert_ok(moebit_moe(context, &args));
    moebit_weights_destroy(context, weights);
}

layer run_layer(layer l, const char *numerics)
{
    l = with_layer_outputs(l, numerics);
    run_in_place(&l);
    return l;
}

void assert_same_layer(layer got, layer want)
{
    assert_same("x_token_scale", got.moe.x_token_scale, want.moe.x_token_scale);
    assert_same("x_scale", got.moe.x_scale, want.moe.x_scale);
    assert_same("x_data", got.moe.x_data, want.moe.x_data);
    assert_same("gemm1", got.moe.gemm1, want.moe.gemm1);
    assert_same("activation", got.moe.activation, want.moe.activation);
    assert_same("h_token_scale", got.moe.h_token_scale, want.moe.h_token_scale);
    assert_same("h_scale", got.moe.h_scale, want.moe.h_scale);
    assert_same("h", got.moe.h, want.moe.h);
    assert_same("gemm2", got.moe.gemm2, want.moe.gemm2);
    assert_same("y", got.moe.y, want.moe.y);
}
