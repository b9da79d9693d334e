#include "cuda/blackwell/first_use.h"

#include "moebit/moebit.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* One whole tile of the widest kernel. Each K ends within a chunk and within a slab, and the longer
 * one takes any ring of stages round. */
#define ROWS 128
#define SHORT_DEPTH 288
#define LONG_DEPTH 1568
#define MOST_TENSORS 8
#define MOST_BYTES (1 << 19) /* in a tensor */

/* A trial runs once on each side, which makes the same inputs. After a failure it does nothing. */
typedef struct side {
    moebit_context *context;
    moebit_format weights, tokens;
    moebit_numerics numerics;
    uint8_t *host; /* the tensor being made, and in the end the result */
    void *held[MOST_TENSORS];
    int held_count;
    uint32_t random;
    moebit_status status;
} side;

#define ATTEMPT(on, call) ((on)->status = (on)->status == MOEBIT_OK ? (call) : (on)->status)

typedef struct trial {
    const char *name;
    moebit_tensor (*run)(side *);
    moebit_format only; /* or none, for all */
} trial;

static uint32_t draw(side *on, uint32_t limit)
{
    on->random = on->random * 1664525u + 1013904223u;
    return (on->random >> 8) % limit;
}

static size_t bytes_of(const moebit_tensor *tensor)
{
    return (size_t)(moebit_tensor_rows(tensor) * moebit_tensor_cols(tensor)) *
           moebit_dtype_size(tensor->dtype);
}

/* With the bytes that `host` holds. */
static moebit_tensor upload(side *on, moebit_dtype dtype, int64_t rows, int64_t cols)
{
    moebit_tensor tensor = moebit_tensor_2d(NULL, dtype, rows, cols);
    ATTEMPT(on, moebit_alloc(on->context, bytes_of(&tensor), &tensor.data));
    on->held[on->held_count++] = tensor.data;
    ATTEMPT(on, moebit_copy(on->context, tensor.data, on->host, bytes_of(&tensor)));
    return tensor;
}

static moebit_tensor make_output(side *on, moebit_dtype dtype, int64_t rows, int64_t cols)
{
    memset(on->host, 0xA5, MOST_BYTES);
    return upload(on, dtype, rows, cols);
}

/* From so many binades, of which the lowest starts at `least`. */
static void draw_bf16(side *on, int count, uint32_t least, uint32_t binades)
{
    for (int i = 0; i < count; i++) {
        const uint32_t magnitude = least + draw(on, binades << 7);
        ((uint16_t *)on->host)[i] = (uint16_t)(draw(on, 2) << 15 | magnitude);
    }
}

static moebit_tensor make_bf16(side *on, int rows, int cols, uint32_t least)
{
    draw_bf16(on, rows * cols, least, 4);
    return upload(on, MOEBIT_DTYPE_BF16, rows, cols);
}

/* One-hot rows have a 1.5 at k = 7 row mod K, which meets every block and every place in one. */
static moebit_tensor make_codes(side *on, moebit_format format, int rows, int cols, bool one_hot)
{
    const moebit_format_traits *traits = moebit_format_describe(format);
    const int width = cols / traits->packing;
    /* No NaN. Without block scales, only the elements can spread a sum's terms past the grid. */
    const uint32_t fp8_mask =
        format == MOEBIT_FORMAT_FP8_BLOCK || format == MOEBIT_FORMAT_E4M3 ? 0xF7 : 0xBF;
    if (one_hot)
        memset(on->host, 0, MOST_BYTES);
    else if (format == MOEBIT_FORMAT_BF16)
        draw_bf16(on, rows * cols, 0x3A00, 14);
    else
        for (int i = 0; i < rows * width; i++)
            on->host[i] = (uint8_t)(draw(on, 256) & (traits->packing == 1 ? fp8_mask : 0xFF));
    for (int row = 0; one_hot && row < rows; row++) {
        const int k = 7 * row % cols, at = row * width + k / traits->packing;
        if (format == MOEBIT_FORMAT_BF16)
            ((uint16_t *)on->host)[at] = 0x3FC0;
        else
            on->host[at] = (uint8_t)(traits->packing == 1 ? 0x3C : 3 << 4 * (k % 2));
    }
    return upload(on, traits->dtype, rows, width);
}

/* Around 1, from so many binades. */
static moebit_tensor make_scales(side *on, moebit_format format, int rows, int cols, int binades)
{
    const int block = moebit_format_describe(format)->block;
    if (block == 0)
        return (moebit_tensor){0};
    const int blocks = cols / block;
    if (format == MOEBIT_FORMAT_FP8_BLOCK) {
        for (int i = 0; i < rows * blocks; i++)
            ((uint32_t *)on->host)[i] = (uint32_t)(127 - binades / 2) * (1u << 23) +
                                        draw(on, 1u << 24) * (uint32_t)(binades / 2);
        return upload(on, MOEBIT_DTYPE_F32, rows, blocks);
    }
    const int steps = format == MOEBIT_FORMAT_NVFP4 ? 8 : 1;
    const int one = format == MOEBIT_FORMAT_NVFP4 ? 0x38 : 127;
    for (int i = 0; i < rows * blocks; i++)
        on->host[i] =
            (uint8_t)(one - steps * binades / 2 + (int)draw(on, (uint32_t)(steps * binades)));
    return upload(on, MOEBIT_DTYPE_U8, rows, blocks);
}

static moebit_tensor make_weight_scales(side *on, int rows, int cols, int binades)
{
    const bool tiled = on->weights == MOEBIT_FORMAT_FP8_BLOCK;
    return make_scales(on, on->weights,
                       tiled ? rows / moebit_format_describe(on->weights)->block : rows, cols,
                       binades);
}

static int in_whole_blocks(const side *on, int count)
{
    const int block = moebit_format_describe(on->weights)->block;
    return block == 0 ? count : (count + block - 1) / block * block;
}

static moebit_tensor run_dot(side *on, int tokens, int depth, bool hot_tokens, bool hot_weights)
{
    depth = in_whole_blocks(on, depth);
    moebit_dot_args dot;
    moebit_dot_defaults(&dot, sizeof dot);
    dot.numerics = &on->numerics;
    dot.a_format = on->tokens;
    dot.b_format = on->weights;
    dot.a = make_codes(on, on->tokens, tokens, depth, hot_tokens);
    dot.a_scale = make_scales(on, on->tokens, tokens, depth, 14);
    dot.b = make_codes(on, on->weights, ROWS, depth, hot_weights);
    dot.b_scale = make_weight_scales(on, ROWS, depth, 14);
    dot.d = make_output(on, MOEBIT_DTYPE_F32, tokens, ROWS);
    ATTEMPT(on, moebit_dot(on->context, &dot));
    return dot.d;
}

static moebit_tensor one_hot_weights(side *on)
{
    return run_dot(on, 5, SHORT_DEPTH, false, true);
}

static moebit_tensor one_hot_tokens(side *on)
{
    return run_dot(on, ROWS, SHORT_DEPTH, true, false);
}

/* With layouts known to be right, this one is about the arithmetic. */
static moebit_tensor dense_sums(side *on)
{
    return run_dot(on, 12, LONG_DEPTH, false, false);
}

static moebit_tensor promoted_sums(side *on)
{
    on->numerics.promotion = MOEBIT_PROMOTION_128;
    return dense_sums(on);
}

static moebit_tensor stack(moebit_tensor rows, int count)
{
    if (rows.dtype == MOEBIT_DTYPE_NONE)
        return rows;
    return moebit_tensor_3d(rows.data, rows.dtype, count, rows.shape[0] / count, rows.shape[1]);
}

static moebit_tensor make_ones(side *on, int count)
{
    for (int i = 0; i < count; i++)
        ((float *)on->host)[i] = 1;
    return moebit_tensor_1d(upload(on, MOEBIT_DTYPE_F32, 1, count).data, MOEBIT_DTYPE_F32, count);
}

static moebit_tensor small_layer(side *on)
{
    const int experts = 3, hidden = in_whole_blocks(on, 160),
              intermediate = in_whole_blocks(on, 96), tokens = 20;
    moebit_weights_args given;
    moebit_weights_defaults(&given, sizeof given);
    if (on->weights == MOEBIT_FORMAT_E4M3) {
        on->weights = on->tokens = MOEBIT_FORMAT_FP8_TENSOR;
        given.w13_input_scale = given.w2_input_scale = make_ones(on, experts);
    }
    given.format = on->weights;
    given.act_format = on->tokens;
    const int w13_rows = experts * 2 * intermediate, w2_rows = experts * hidden;
    given.w13 = stack(make_codes(on, on->weights, w13_rows, hidden, false), experts);
    given.w13_scale = stack(make_weight_scales(on, w13_rows, hidden, 4), experts);
    given.w2 = stack(make_codes(on, on->weights, w2_rows, intermediate, false), experts);
    given.w2_scale = stack(make_weight_scales(on, w2_rows, intermediate, 4), experts);

    moebit_route_args route;
    moebit_route_defaults(&route, sizeof route);
    route.top_k = 2;
    route.logits = make_bf16(on, tokens, experts, 0x3E00);
    moebit_moe_args layer;
    moebit_moe_defaults(&layer, sizeof layer);
    layer.numerics = &on->numerics;
    layer.route = &route;
    layer.x = make_bf16(on, tokens, hidden, 0x3C80);
    layer.y = make_output(on, MOEBIT_DTYPE_BF16, tokens, hidden);

    moebit_weights *weights = NULL;
    ATTEMPT(on, moebit_weights_create(on->context, &given, &weights));
    layer.weights = weights;
    ATTEMPT(on, moebit_moe(on->context, &layer));
    ATTEMPT(on, moebit_synchronize(on->context));
    moebit_weights_destroy(on->context, weights);
    return layer.y;
}

/* Every other element is 6, so that the scale is 1 wherever rounding has a choice. */
static moebit_tensor every_bf16(side *on)
{
    const int rows = 256, cols = 512;
    uint16_t *codes = (uint16_t *)on->host;
    for (int i = 0; i < rows * cols; i++)
        codes[i] = (uint16_t)(i % 2 == i / 2 % 2 ? i / 2 : 0x40C0);
    moebit_quantize_args quantize;
    moebit_quantize_defaults(&quantize, sizeof quantize);
    quantize.numerics = &on->numerics;
    quantize.format = on->tokens;
    quantize.x = upload(on, MOEBIT_DTYPE_BF16, rows, cols);
    if (quantize.format == MOEBIT_FORMAT_NVFP4) {
        *(float *)on->host = 1;
        quantize.global_scale = upload(on, MOEBIT_DTYPE_F32, 1, 1);
    }
    quantize.data = make_output(on, MOEBIT_DTYPE_U8, rows, cols / 2);
    quantize.scale =
        make_output(on, MOEBIT_DTYPE_U8, rows, cols / moebit_format_describe(on->tokens)->block);
    ATTEMPT(on, moebit_quantize(on->context, &quantize));
    return quantize.data;
}

static moebit_tensor run_side(side *on, const trial *which, char *cause)
{
    const moebit_tensor result = which->run(on);
    ATTEMPT(on, moebit_copy(on->context, on->host, result.data, bytes_of(&result)));
    if (on->status != MOEBIT_OK)
        (void)snprintf(cause, MOEBIT_FIRST_USE_CAUSE_BYTES, "%s: %s", which->name,
                       moebit_last_error(on->context));
    while (on->held_count > 0)
        moebit_free(on->context, on->held[--on->held_count]);
    return result;
}

static uint32_t bits_at(const uint8_t *elements, int64_t index, size_t size)
{
    uint32_t bits = 0;
    memcpy(&bits, elements + (size_t)index * size, size);
    return bits;
}

static moebit_status compare_sides(side *subject, side *reference, const trial *which, char *cause)
{
    const moebit_tensor result = run_side(subject, which, cause);
    if (subject->status != MOEBIT_OK)
        return subject->status;
    run_side(reference, which, cause);
    if (reference->status != MOEBIT_OK)
        return reference->status;
    const size_t size = moebit_dtype_size(result.dtype);
    const int64_t cols = result.shape[1], count = result.shape[0] * cols;
    int64_t differing = 0, first = 0;
    for (int64_t i = 0; i < count; i++)
        if (bits_at(subject->host, i, size) != bits_at(reference->host, i, size) &&
            differing++ == 0)
            first = i;
    if (differing == 0)
        return MOEBIT_OK;
    (void)snprintf(cause, MOEBIT_FIRST_USE_CAUSE_BYTES,
                   "%s: %d of %d results differ; [%d, %d] is 0x%0*" PRIX32 ", not 0x%0*" PRIX32,
                   which->name, (int)differing, (int)count, (int)(first / cols),
                   (int)(first % cols), 2 * (int)size, bits_at(subject->host, first, size),
                   2 * (int)size, bits_at(reference->host, first, size));
    return MOEBIT_DEVICE_ERROR;
}

/* Up to the first that fails. */
static moebit_status run_trials(moebit_context *context, moebit_format weights,
                                moebit_format tokens, const trial *trials, char *cause)
{
    side subject = {
        .context = context,
        .weights = weights,
        .tokens = tokens,
        .host = malloc(2 * MOST_BYTES),
    };
    if (!subject.host) {
        (void)snprintf(cause, MOEBIT_FIRST_USE_CAUSE_BYTES, "out of memory");
        return MOEBIT_OUT_OF_MEMORY;
    }
    moebit_numerics_defaults(&subject.numerics, sizeof subject.numerics);
    subject.numerics.preset = MOEBIT_PRESET_BLACKWELL;
    side reference = subject;
    reference.host += MOST_BYTES;
    moebit_context_config config;
    moebit_context_defaults(&config, sizeof config);
    config.backend = MOEBIT_BACKEND_REF;
    moebit_error error;
    moebit_status status = moebit_context_create(&config, &reference.context, &error);
    if (status != MOEBIT_OK)
        (void)snprintf(cause, MOEBIT_FIRST_USE_CAUSE_BYTES, "%.100s", error.message);
    for (; status == MOEBIT_OK && trials->run; trials++) {
        side sides[] = {subject, reference}; /* which a trial may change */
        if (trials->only == MOEBIT_FORMAT_NONE || trials->only == weights)
            status = compare_sides(&sides[0], &sides[1], trials, cause);
    }
    moebit_context_destroy(reference.context);
    free(subject.host);
    return status;
}

moebit_status moebit_check_conversion(moebit_context *subject, moebit_format weights,
                                      moebit_format tokens,
                                      char cause[MOEBIT_FIRST_USE_CAUSE_BYTES])
{
    static const trial trials[] = {{"conversion to E2M1", .run = every_bf16}, {0}};
    return run_trials(subject, weights, tokens, trials, cause);
}

moebit_status moebit_check_experts(moebit_context *subject, moebit_format weights,
                                   moebit_format tokens, char cause[MOEBIT_FIRST_USE_CAUSE_BYTES])
{
    static const trial trials[] = {{"one-hot weights", .run = one_hot_weights},
                                   {"one-hot tokens", .run = one_hot_tokens},
                                   {"dense sums", .run = dense_sums},
                                   {"promoted sums", promoted_sums, MOEBIT_FORMAT_E4M3},
                                   {"a small layer", .run = small_layer},
                                   {0}};
    return run_trials(subject, weights, tokens, trials, cause);
}
