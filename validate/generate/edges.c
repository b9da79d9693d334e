/* Blocks on which quantizers go wrong, and rows on which routers and norms do. */
#include "validate/generate/data_kinds.h"
#include "validate/generate/matrix.h"
#include "validate/ops/moe/moe.h"

#include "common/numerics/recipe.h"

/* Those from FIRST_EXTREME on would swamp a layer, and so are for a quantizer alone. */
typedef enum edge {
    ELEMENT_TIES,
    SCALE_TIE,
    ZEROS,
    LONE_ELEMENT,
    SCALE_UNDERFLOW,
    SATURATION,
    SMALL_CODES,
    FOUR_OR_SIX,
    FLOOR,
    FIRST_EXTREME,
    SUBNORMALS = FIRST_EXTREME,
    LARGEST,
    EDGE_COUNT,
} edge;

typedef struct grid {
    moebit_random random;
    moebit_format format;
    bool fp4;
    float top;     /* the largest element */
    float decode;  /* the global scale, or 1 */
    float largest; /* of the tensor's type */
    float least_normal;
} grid;

static float decode_element(const grid *at, int64_t code)
{
    return at->fp4 ? moebit_e2m1_decode((uint8_t)code) : moebit_e4m3_decode((uint8_t)code);
}

static int64_t draw(grid *at, int64_t low, int64_t high)
{
    return moebit_random_between(&at->random, low, high);
}

static float pick(grid *at, const float *values, size_t bytes)
{
    return values[draw(at, 0, (int64_t)(bytes / sizeof *values) - 1)];
}

/* An ordinary block's scale, times the global one. */
static float draw_step(grid *at)
{
    if (at->format == MOEBIT_FORMAT_FP8_TENSOR)
        return at->decode;
    if (at->format != MOEBIT_FORMAT_NVFP4)
        return ldexpf(at->fp4 ? 1 : 0x1p-6f, (int)draw(at, -3, 0));
    int64_t byte = draw(at, 0x60, 0x7e);
    return at->decode * moebit_e4m3_decode((uint8_t)(draw(at, 0, 1) ? byte : byte & ~7));
}

static float draw_amax(grid *at, edge kind, float step)
{
    static const float significands[] = {1, 1.5f, 1.75f};
    static const float floors[] = {1e-4f, 1e-10f, 448e-12f, 0x1p-9f};
    bool nvfp4 = at->format == MOEBIT_FORMAT_NVFP4;
    float unit = at->top * at->decode;
    uint8_t byte = (uint8_t)(kind == SCALE_TIE ? draw(at, 0x60, 0x7d) : draw(at, 0, 8));
    float midpoint = (moebit_e4m3_decode(byte) + moebit_e4m3_decode(byte + 1)) / 2;
    switch (kind) {
    case SCALE_TIE:
        return nvfp4 ? unit * midpoint : pick(at, significands, sizeof significands);
    case SCALE_UNDERFLOW:
        return nvfp4 ? unit * midpoint : ldexpf(at->least_normal, (int)draw(at, 0, 10));
    case SATURATION:
        return (nvfp4 ? unit * MOEBIT_E4M3_MAX : at->top * step) * (float)draw(at, 17, 26) / 16;
    case FLOOR:
        return pick(at, floors, sizeof floors);
    case SUBNORMALS:
        return ldexpf(at->least_normal, (int)draw(at, -7, 1));
    case LARGEST:
        return at->largest;
    case ZEROS:
        return 0;
    case ELEMENT_TIES:
    case LONE_ELEMENT:
    case SMALL_CODES:
    case FOUR_OR_SIX:
    case EDGE_COUNT:
        break;
    }
    return at->top * step;
}

static float draw_element(grid *at, edge kind, float amax, float step)
{
    /* Under a scale that maps the maximum to 4 and under one that maps it to 6, these err alike. */
    static const float balanced[] = {0, 3, 4.25f, 6, 1.5f, 2.125f};
    int64_t code = draw(at, 0, at->fp4 ? 6 : 0x7d);
    switch (kind) {
    case ELEMENT_TIES:
        return step * (decode_element(at, code) + decode_element(at, code + 1)) / 2;
    case SMALL_CODES: /* the subnormal ones, and what rounds to zero */
        return step * decode_element(at, 1) * (float)draw(at, 0, at->fp4 ? 5 : 31) / 4;
    case FOUR_OR_SIX:
        return amax / 6 * pick(at, balanced, sizeof balanced);
    case LONE_ELEMENT:
        return 0;
    case SCALE_TIE:
    case ZEROS:
    case SCALE_UNDERFLOW:
    case SATURATION:
    case FLOOR:
    case SUBNORMALS:
    case LARGEST:
    case EDGE_COUNT:
        break;
    }
    return code % 4 == 0 ? 0 : amax * moebit_random_uniform(&at->random);
}

/* Stores a magnitude with either sign; if `nudged`, perhaps one step of the type away. */
static void put(grid *at, const moebit_tensor *x, int64_t index, float value, bool nudged)
{
    moebit_float_put(x, index, fminf(value, at->largest));
    uint64_t bits = moebit_element_bits(x, index);
    if (nudged && bits != 0 && value < at->largest / 2 && draw(at, 0, 1))
        bits = draw(at, 0, 1) ? bits + 1 : bits - 1;
    moebit_element_put(x, index,
                       bits | (uint64_t)draw(at, 0, 1) << (8 * moebit_dtype_size(x->dtype) - 1));
}

static void put_block(grid *at, const moebit_tensor *x, int64_t first, int64_t count, edge kind)
{
    float step = draw_step(at);
    float amax = draw_amax(at, kind, step);
    int64_t place = draw(at, 0, 2);
    place = place == 2 ? draw(at, 0, count - 1) : place * (count - 1);
    for (int64_t i = 0; i < count; i++) {
        if (i == place)
            put(at, x, first + i, amax,
                kind == SCALE_TIE || kind == SCALE_UNDERFLOW || kind == FLOOR);
        else
            put(at, x, first + i, draw_element(at, kind, amax, step), kind == ELEMENT_TIES);
    }
}

static float find_decode_scale(moebit_generator *generator, bool inverted_inputs)
{
    static const char *const names[] = {"global_decode_scale", "w13_input_scale", "global_scale",
                                        "fc1_input_scale"};
    for (int i = 0; i < 4; i++) {
        moebit_tensor scale = moebit_made_tensor(generator, names[i]);
        if (moebit_count_elements(&scale) == 0)
            continue;
        float value = (float)moebit_element_value(&scale, 0);
        return i >= 2 || inverted_inputs ? 1 / value : value;
    }
    return 1;
}

static void make_token_edges(moebit_generator *generator, moebit_format format, float decode,
                             int kinds)
{
    moebit_tensor x = moebit_made_tensor(generator, "x");
    const moebit_format_traits *traits = moebit_format_describe(format);
    bool half = x.dtype == MOEBIT_DTYPE_F16;
    grid at = {.random = moebit_tensor_stream(generator, "edges"),
               .format = format,
               .fp4 = traits->packing == 2,
               .top = traits->packing == 2 ? MOEBIT_E2M1_MAX : MOEBIT_E4M3_MAX,
               .decode = decode,
               .largest = half                           ? 65504
                          : x.dtype == MOEBIT_DTYPE_BF16 ? 0x1.fep127f
                                                         : FLT_MAX,
               .least_normal = half ? 0x1p-14f : FLT_MIN};
    int64_t cols = moebit_tensor_cols(&x);
    int64_t block = traits->block ? traits->block : MOEBIT_MX_BLOCK;
    for (int64_t row = 0; moebit_is_float(x.dtype) && row < moebit_tensor_rows(&x); row++) {
        /* A row has one kind and some ties, so that a fault in one kind spares other rows. */
        for (int64_t col = 0; col < cols; col += block) {
            edge kind = (edge)(row % (kinds + 1));
            if ((int)kind == kinds)
                kind = ZEROS;
            else if (col > 0 && draw(&at, 0, 1))
                kind = ELEMENT_TIES;
            put_block(&at, &x, row * cols + col, moebit_least(block, cols - col), kind);
        }
    }
}

/* Of four rows, one is all negative and one is far from zero. Alone, a router also gets ties. */
static void make_logit_edges(moebit_generator *generator, bool ties)
{
    moebit_tensor logits = moebit_made_tensor(generator, "logits");
    for (int64_t i = 0; i < moebit_count_elements(&logits); i++) {
        float value = (float)moebit_element_value(&logits, i);
        const float forms[] = {value, -0.25f - fabsf(value), ties ? 100 + value : value - 5,
                               ties ? rintf(value) : 2 * value};
        moebit_float_put(&logits, i, forms[i / moebit_tensor_cols(&logits) % 4]);
    }
}

/* Rows around the size at which epsilon counts, and a row of zeros. */
static void make_quiet_rows(moebit_generator *generator, const char *name)
{
    static const float gains[] = {1, 0x1p-10f, 0x1p-7f, 0x1p-13f, 0x1p6f, 0};
    moebit_tensor x = moebit_made_tensor(generator, name);
    for (int64_t i = 0; i < moebit_count_elements(&x); i++)
        moebit_float_put(
            &x, i, (float)moebit_element_value(&x, i) * gains[i / moebit_tensor_cols(&x) % 6]);
}

void moebit_make_edges(moebit_generator *generator)
{
    const moebit_operation *operation = generator->settings.operation;
    if (operation == &moebit_quantize_operation) {
        const moebit_quantize_args *args = generator->settings.arguments;
        make_token_edges(generator, args->format, find_decode_scale(generator, false), EDGE_COUNT);
    } else if (operation == &moebit_moe_operation) {
        const moebit_weights_args *args =
            &((moebit_layer_arguments *)generator->settings.arguments)->weights;
        bool inverted = args->scale_terms == MOEBIT_SCALE_TERMS_COMPRESSED_TENSORS;
        float decode = find_decode_scale(generator, inverted);
        if (args->per_token_scale)
            decode = 0x1p-9f;
        /* The judge knows only vLLM's floor for a row's scale, and a layer may have another. */
        const int kinds = moebit_has_row_scales(args->act_format) ? FLOOR : FIRST_EXTREME;
        if (!moebit_file_find(generator->file, "x_scale"))
            make_token_edges(generator, args->act_format, decode, kinds);
        make_logit_edges(generator, false);
    } else if (operation == &moebit_norm_operation) {
        make_quiet_rows(generator, "x");
        make_quiet_rows(generator, "residual");
    } else if (operation == &moebit_route_operation) {
        make_logit_edges(generator, true);
    } else if (!generator->randomized) {
        moebit_generator_refuse(generator, "only moe, quantize, route and norm have edge cases; "
                                           "extreme data suits any operation");
    }
}
