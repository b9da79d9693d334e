/* The weights of a strict layer before the search, and their scales after it. */
#include "validate/generate/strict/strict.h"

#include "common/numerics/recipe.h"
#include "common/options/activations.h"
#include "common/options/scale_terms.h"
#include "io/safetensors.h"

#define UNIT 0.125f /* a weight's least scale, which makes gate and up a few units large */
#define NVFP4_BLOCK_SCALE 64.0f

enum {
    GATE,
    UP,
    DOWN
};

static float least_block_scale(const moebit_strict *strict)
{
    moebit_format format = strict->layer->weights.format;
    if (!moebit_scale_span(format, strict->hidden))
        return 1;
    return format == MOEBIT_FORMAT_NVFP4 ? NVFP4_BLOCK_SCALE : UNIT / strict->element_gain;
}

/* From 1 to 2 times the least, with up to `fraction_bits` bits if the format has any. */
static float draw_block_scale(const moebit_strict *strict, int fraction_bits)
{
    int64_t steps = strict->w13.format == MOEBIT_FORMAT_NVFP4 ? 1 << fraction_bits : 1;
    return least_block_scale(strict) *
           (float)moebit_random_between(&strict->generator->random, steps, 2 * steps) /
           (float)steps;
}

static void draw_block_scales(const moebit_strict *strict, const moebit_matrix *matrix,
                              int fraction_bits)
{
    int64_t block = moebit_scale_span(matrix->format, matrix->cols);
    int64_t step = matrix->format == MOEBIT_FORMAT_FP8_BLOCK ? block : 1;
    for (int64_t row = 0; block && row < strict->experts * matrix->rows; row += step)
        for (int64_t col = 0; col < matrix->cols; col += block)
            moebit_matrix_put_scale(matrix, row, col, draw_block_scale(strict, fraction_bits));
}

/* Gate and up differ, unless they are to have one scale for both. A weight times all its scales
 * still fits BF16, for kernels that decode the weights first. */
static void draw_globals(moebit_strict *strict)
{
    moebit_random *random = &strict->generator->random;
    bool global = moebit_has_global_scale(strict->w13.format);
    bool paired = !moebit_scales_are_folded(strict->layer->weights.scale_terms) &&
                  !strict->generator->one_scale;
    float unit = UNIT / strict->element_gain / least_block_scale(strict);
    for (int64_t expert = 0; expert < strict->experts; expert++) {
        float *scales = strict->globals[expert];
        for (int half = GATE; half <= UP; half++) {
            float spread = strict->fine ? 1 : (float)moebit_random_between(random, 4, 6) / 4;
            scales[half] = global ? unit * spread * ((expert + half) % 2 ? 1 : 0.5f) : 1;
        }
        scales[UP] = paired ? scales[UP] : scales[GATE];
        scales[DOWN] = global ? ldexpf(unit, (int)moebit_random_between(random, -1, 1)) : 1;
    }
}

static void add_ballast(const moebit_strict *strict)
{
    const moebit_matrix *w13 = &strict->w13;
    int64_t last = strict->hidden - MOEBIT_RUN;
    for (int64_t row = 0; row < strict->experts * w13->rows; row++) {
        uint64_t codes = moebit_random_bits(&strict->generator->random);
        for (int i = 0; i < MOEBIT_RUN; i++) {
            float value = strict->element_gain * moebit_e2m1_decode(codes >> 4 * i & 15);
            moebit_matrix_put(w13, row, i, value);
            moebit_matrix_put(w13, row, last + i, -value);
        }
        moebit_matrix_put_scale(w13, row, last, moebit_matrix_scale(w13, row, 0));
    }
}

/* A token's experts are of different classes, and each class has its own columns of the output.
 * Together an expert's columns read h evenly, from its first element to its last. */
static void make_readout(moebit_strict *strict)
{
    moebit_generator *generator = strict->generator;
    const moebit_route_args *route = &strict->layer->route;
    int64_t width = strict->intermediate;
    moebit_matrix w2 = moebit_make_matrix(
        generator, "w2", "w2_scale", strict->w13.format,
        moebit_tensor_3d(NULL, MOEBIT_DTYPE_F32, strict->experts, strict->hidden, width));
    if (!moebit_generator_ok(generator))
        return;
    draw_block_scales(strict, &w2, 3);
    int64_t classes = (int64_t)route->top_k + route->num_shared_experts;
    int64_t routed = strict->experts - route->num_shared_experts;
    for (int64_t expert = 0; expert < strict->experts; expert++) {
        int64_t class = expert < routed
                            ? (expert + strict->layer->call.local_expert_offset) % route->top_k
                            : route->top_k + expert - routed;
        int64_t outputs = moebit_parts(strict->hidden - class, classes);
        for (int64_t i = 0; i < outputs; i++) {
            int64_t row = expert * strict->hidden + class + i * classes;
            int64_t col =
                (i * width + moebit_random_between(&generator->random, 0, width - 1)) / outputs;
            float size =
                ldexpf(strict->element_gain, (int)moebit_random_between(&generator->random, -1, 2));
            moebit_matrix_put(&w2, row, col,
                              moebit_random_one_in(&generator->random, 2) ? -size : size);
            moebit_matrix_put_scale(&w2, row, col, draw_block_scale(strict, 0));
        }
    }
}

void moebit_make_strict_weights(moebit_strict *strict)
{
    moebit_generator *generator = strict->generator;
    moebit_format format = strict->layer->weights.format;
    int64_t rows = strict->halves * strict->intermediate;
    strict->element_gain = moebit_format_describe(format)->packing == 2 ? 1
                           : format == MOEBIT_FORMAT_BF16               ? UNIT
                                                                        : 32;
    strict->w13 = moebit_make_matrix(
        generator, "w13", "w13_scale", format,
        moebit_tensor_3d(NULL, MOEBIT_DTYPE_F32, strict->experts, rows, strict->hidden));
    if (strict->layer->weights.activation == MOEBIT_ACTIVATION_SWIGLU_OAI)
        strict->bias = moebit_make_zeros(
            generator, "w13_bias", moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, strict->experts, rows));
    if (!moebit_generator_ok(generator))
        return;
    moebit_matrix_scramble(&strict->w13, &generator->random, strict->element_gain);
    draw_block_scales(strict, &strict->w13, strict->fine ? 1 : 3);
    draw_globals(strict);
    if (strict->ballast)
        add_ballast(strict);
    for (int64_t i = 0; moebit_present(&strict->bias) && i < strict->experts * rows; i++)
        ((float *)strict->bias.data)[i] =
            (float)moebit_random_between(&generator->random, -4, 4) / 4;
    make_readout(strict);
}

/* Each expert's `factor` times its global scales from `first` on, or the reciprocal of that.
 * A `count` of 0 gives the factor alone. */
static void add_scales(const moebit_strict *strict, const char *name, int first, int count,
                       float factor, bool inverted)
{
    moebit_tensor like = moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, strict->experts, count);
    like.rank = count == 2 ? 2 : 1;
    moebit_tensor scales = moebit_make_zeros(strict->generator, name, like);
    for (int64_t i = 0; i < moebit_count_elements(&scales); i++) {
        float value = count ? factor * strict->globals[i / count][first + i % count] : factor;
        ((float *)scales.data)[i] = inverted ? 1 / value : value;
    }
}

/* In these terms the bias and the constants of the activation are in units of the sums. */
static void add_trtllm_scales(const moebit_strict *strict)
{
    const moebit_weights_args *weights = &strict->layer->weights;
    bool up_is_scaled = !moebit_activation_has(weights->activation, MOEBIT_UP_IS_LINEAR);
    float x = strict->x_decode, h = strict->h_decode;
    add_scales(strict, "output1_scale_gate_scalar", GATE, 1, x, false);
    add_scales(strict, "output1_scale_scalar", GATE, !up_is_scaled, (up_is_scaled ? 1 : x) / h,
               false);
    add_scales(strict, "output2_scale_scalar", DOWN, 1, h, false);
    if (isfinite(weights->swiglu_limit.value))
        add_scales(strict, "swiglu_limit", GATE, 1, x / weights->swiglu_limit.value, true);
    if (weights->swiglu_beta.value != 0)
        add_scales(strict, "swiglu_beta", GATE, 1, x / weights->swiglu_beta.value, true);
    for (int64_t i = 0; moebit_present(&strict->bias) && i < moebit_count_elements(&strict->bias);
         i++)
        ((float *)strict->bias.data)[i] /= x * strict->globals[i / strict->w13.rows][GATE];
}

static void add_all_scales(const moebit_strict *strict)
{
    const moebit_weights_args *weights = &strict->layer->weights;
    bool global = moebit_has_global_scale(weights->format), input = strict->h_decode != 1;
    bool inverted = weights->scale_terms == MOEBIT_SCALE_TERMS_COMPRESSED_TENSORS;
    if (!moebit_scales_are_folded(weights->scale_terms)) {
        if (global) {
            add_scales(strict, "w13_global_scale", GATE, (int)strict->halves, 1, inverted);
            add_scales(strict, "w2_global_scale", DOWN, 1, 1, inverted);
        }
        if (input) {
            add_scales(strict, "w13_input_scale", 0, 0, strict->x_decode, inverted);
            add_scales(strict, "w2_input_scale", 0, 0, strict->h_decode, inverted);
        }
        return;
    }
    if (input)
        moebit_make_around(strict->generator, "fc1_input_scale",
                           moebit_tensor_1d(NULL, MOEBIT_DTYPE_F32, 1), 1 / strict->x_decode, 0);
    if (weights->scale_terms == MOEBIT_SCALE_TERMS_TRTLLM) {
        add_trtllm_scales(strict);
        return;
    }
    add_scales(strict, "w1_alpha", GATE, 1, strict->x_decode, false);
    add_scales(strict, "w2_alpha", DOWN, 1, strict->h_decode, false);
    if (input)
        add_scales(strict, "fc2_input_scale", 0, 0, strict->h_decode, true);
}

/* The layer's keys and tensors are those of a `weights` layout case, too. */
static moebit_status arrange(const moebit_strict *strict, moebit_weight_layout layout,
                             moebit_file *request, moebit_file **result)
{
    moebit_generator *generator = strict->generator;
    const char *const keys[][2] = {
        {"op", "layout"},
        {"kind", "weights"},
        {"gated", strict->halves == 2 ? "1" : "0"},
        {"format", moebit_choice_name("format", (int)strict->w13.format)},
        {"weight_layout", moebit_choice_name("weight_layout", (int)layout)}};
    for (size_t i = 0; i < sizeof keys / sizeof *keys; i++)
        MOEBIT_PROPAGATE(moebit_file_set(request, keys[i][0], keys[i][1], generator->error));
    MOEBIT_PROPAGATE(moebit_file_create(result, generator->error));
    MOEBIT_PROPAGATE(moebit_runner_execute(generator->converter, request,
                                           &(moebit_runner_options){0}, *result, generator->error));
    for (const moebit_entry *at = NULL; (at = moebit_file_next(*result, at));) {
        moebit_tensor tensor;
        MOEBIT_PROPAGATE(moebit_file_view(*result, at->name, &tensor, generator->error));
        MOEBIT_PROPAGATE(moebit_file_add(generator->file, moebit_bare_name(at->name), &tensor,
                                         generator->error));
        memcpy(tensor.data, at->data, at->bytes);
    }
    return MOEBIT_OK;
}

void moebit_store_strict_weights(moebit_strict *strict)
{
    moebit_generator *generator = strict->generator;
    const moebit_layer_arguments *layer = strict->layer;
    moebit_weight_layout layout = layer->weights.layout ? layer->weights.layout : layer->w13_layout;
    if (moebit_generator_ok(generator))
        add_all_scales(strict);
    if (moebit_generator_ok(generator) && layout != MOEBIT_WEIGHT_LAYOUT_GATE_UP) {
        moebit_file *request = NULL, *result = NULL;
        generator->status = moebit_file_alias(generator->file, &request, generator->error);
        if (moebit_generator_ok(generator))
            generator->status = arrange(strict, layout, request, &result);
        moebit_file_close(result);
        moebit_file_close(request);
    }
    if (moebit_weight_scale_layout(layout) != MOEBIT_SCALE_LAYOUT_LINEAR)
        return;
    moebit_swizzle_made(generator, "w13_scale", layer->weights.format, layer->scale_layout);
    moebit_swizzle_made(generator, "w2_scale", layer->weights.format, layer->scale_layout);
}
