#include "validate/ops/ops.h"

#define BLOCK_BYTES 128
#define FP8_TILE 128

/* One GEMM's data, scales and bias. */
enum {
    DATA,
    SCALE,
    BIAS,
    PARTS
};
enum {
    W13,
    W2,
    GEMMS
};

typedef struct arguments {
    moebit_arrange_args call;
    moebit_tensor inputs[GEMMS][PARTS];
} arguments;

#define WEIGHT (MOEBIT_ON_HOST)
#define SCALES (MOEBIT_ON_HOST | MOEBIT_BYTES)

static const moebit_field fields[] = {
    {MOEBIT_CHOICE("weight_layout", call.layout, "weight_layout"), .flags = MOEBIT_REQUIRED},
    {MOEBIT_CHOICE("format", call.format, "format"), .flags = MOEBIT_REQUIRED,
     .only = MOEBIT_WEIGHT_FORMATS},
    {MOEBIT_FLAG("gated", call.gated), .flags = MOEBIT_REQUIRED},
    {MOEBIT_INTEGER("epilogue_tile_m", call.epilogue_tile_m), .flags = MOEBIT_STATED,
     .samples = "0 64 128"},
    {MOEBIT_INTEGER("block_bytes", call.block_bytes), .flags = MOEBIT_STATED, .samples = "0 128"},
    {MOEBIT_INPUT("w13", inputs[W13][DATA]), .flags = WEIGHT},
    {MOEBIT_INPUT("w13_scale", inputs[W13][SCALE]), .flags = SCALES},
    {MOEBIT_INPUT("w13_bias", inputs[W13][BIAS]), .flags = WEIGHT},
    {MOEBIT_INPUT("w2", inputs[W2][DATA]), .flags = WEIGHT},
    {MOEBIT_INPUT("w2_scale", inputs[W2][SCALE]), .flags = SCALES},
    {MOEBIT_INPUT("w2_bias", inputs[W2][BIAS]), .flags = WEIGHT},
    {MOEBIT_OUTPUT("w13")},
    {MOEBIT_OUTPUT("w13_scale")},
    {MOEBIT_OUTPUT("w13_bias")},
    {MOEBIT_OUTPUT("w2")},
    {MOEBIT_OUTPUT("w2_scale")},
    {MOEBIT_OUTPUT("w2_bias")},
    {0},
};

static const char *const output_names[GEMMS][PARTS] = {
    {"out.w13", "out.w13_scale", "out.w13_bias"},
    {"out.w2", "out.w2_scale", "out.w2_bias"},
};

static const char *input_name(int gemm, int part)
{
    return output_names[gemm][part] + sizeof MOEBIT_OUTPUT_PREFIX - 1;
}

static void defaults(void *given)
{
    arguments *args = given;
    moebit_arrange_defaults(&args->call, sizeof args->call);
    args->call.gated = true;
}

void moebit_unblock_shape(moebit_tensor *data)
{
    if (data->rank == 4)
        *data = moebit_tensor_3d(data->data, data->dtype, data->shape[0], data->shape[2],
                                 data->shape[1] * data->shape[3]);
}

static moebit_tensor arranged_shape(const moebit_arrange_args *call, int part, moebit_tensor plain)
{
    if (part == SCALE && plain.dtype == MOEBIT_DTYPE_U8)
        return moebit_swizzled_shape(moebit_weight_scale_layout(call->layout), plain);
    if (part == DATA && call->block_bytes && moebit_present(&plain)) {
        int64_t piece = BLOCK_BYTES / (int64_t)moebit_dtype_size(plain.dtype);
        plain = (moebit_tensor){
            .dtype = plain.dtype,
            .rank = 4,
            .shape = {plain.shape[0], moebit_parts(plain.shape[2], piece), plain.shape[1], piece}};
    }
    return plain;
}

/* The arranged data tells the plain shape of all three. */
static moebit_tensor plain_shape(const moebit_arrange_args *call, int part,
                                 const moebit_tensor arranged[PARTS])
{
    moebit_tensor plain = arranged[DATA];
    moebit_unblock_shape(&plain);
    if (part == DATA || !moebit_present(&arranged[part]))
        return part == DATA ? plain : arranged[part];
    if (part == BIAS)
        return moebit_tensor_2d(NULL, arranged[BIAS].dtype, plain.shape[0], plain.shape[1]);
    plain.shape[2] *= moebit_format_describe(call->format)->packing;
    return moebit_scale_shape(call->format, plain, FP8_TILE);
}

static void arrange_gemm(moebit_runner *runner, const arguments *args, int gemm, bool inverse)
{
    const moebit_tensor *inputs = args->inputs[gemm];
    moebit_arrange_args call = args->call;
    call.gated &= gemm == W13;
    call.inverse = inverse;
    moebit_tensor *plain[PARTS] = {&call.data, &call.scale, &call.bias};
    moebit_tensor *arranged[PARTS] = {&call.arranged_data, &call.arranged_scale,
                                      &call.arranged_bias};
    if ((inverse || moebit_present(&inputs[DATA])) &&
        !moebit_runner_has_rank(runner, input_name(gemm, DATA), &inputs[DATA], 3,
                                inverse && call.block_bytes ? 4 : 3))
        return;
    for (int part = 0; part < PARTS; part++) {
        moebit_tensor *from = inverse ? arranged[part] : plain[part];
        moebit_tensor *to = inverse ? plain[part] : arranged[part];
        moebit_tensor like =
            inverse ? plain_shape(&call, part, inputs) : arranged_shape(&call, part, inputs[part]);
        unsigned plain_flags = part == BIAS ? MOEBIT_DENSE : 0;
        *to = moebit_runner_output(runner, output_names[gemm][part], like,
                                   inverse ? plain_flags : MOEBIT_DENSE);
        *from = inputs[part];
        moebit_runner_stage(runner, input_name(gemm, part), from,
                            inverse ? MOEBIT_DENSE : plain_flags);
    }
    MOEBIT_RUNNER_CALL(runner, moebit_arrange, &call);
}

static void arrange(moebit_runner *runner, const arguments *args, bool inverse)
{
    bool found = false;
    for (int gemm = 0; gemm < GEMMS; gemm++) {
        const moebit_tensor *inputs = args->inputs[gemm];
        if (moebit_present(&inputs[DATA]) || moebit_present(&inputs[SCALE]) ||
            moebit_present(&inputs[BIAS])) {
            arrange_gemm(runner, args, gemm, inverse);
            found = true;
        }
    }
    if (!found)
        moebit_runner_refuse(runner, "the tensor w13 is missing");
}

static void run(moebit_runner *runner, void *args)
{
    arrange(runner, args, false);
}

static void run_inverse(moebit_runner *runner, void *args)
{
    arrange(runner, args, true);
}

int64_t moebit_fit_weight_layout(const moebit_generator *generator, moebit_weight_layout layout,
                                 moebit_format format, int32_t *epilogue_tile_m,
                                 int32_t *block_bytes)
{
    const moebit_format_traits *traits = moebit_format_describe(format);
    if (generator->randomized && layout != MOEBIT_WEIGHT_LAYOUT_TRTLLM) {
        *epilogue_tile_m = 128;
        *block_bytes = 0;
    }
    int64_t step = traits->block > 16 ? traits->block : 16;
    if (!traits->block && !generator->randomized && layout == MOEBIT_WEIGHT_LAYOUT_GATE_UP)
        step = 1;
    int64_t need = layout == MOEBIT_WEIGHT_LAYOUT_CUTEDSL ? 64 : 1;
    if (layout == MOEBIT_WEIGHT_LAYOUT_TRTLLM || layout == MOEBIT_WEIGHT_LAYOUT_MEGAMOE)
        need = 32;
    if (*block_bytes)
        need = BLOCK_BYTES * traits->packing / (int64_t)moebit_dtype_size(traits->dtype);
    return need > step ? need : step;
}

static void make_weights(moebit_generator *generator, moebit_arrange_args *call, bool inverse)
{
    int64_t step = moebit_fit_weight_layout(generator, call->layout, call->format,
                                            &call->epilogue_tile_m, &call->block_bytes);
    int64_t hidden = moebit_draw_width(generator, step, 160, generator->shape.hidden);
    int64_t intermediate = moebit_draw_width(generator, step, 160, generator->shape.intermediate);
    int64_t experts = moebit_draw(generator, 1, 3, generator->shape.experts);
    for (int gemm = 0; gemm < GEMMS; gemm++) {
        int64_t rows = gemm == W2 ? hidden : intermediate * (1 + call->gated);
        moebit_tensor plain = moebit_tensor_3d(NULL, MOEBIT_DTYPE_F32, experts, rows,
                                               gemm == W2 ? intermediate : hidden);
        moebit_tensor parts[PARTS] = {moebit_data_shape(call->format, plain)};
        if (moebit_has_weight_scales(call->format))
            parts[SCALE] = moebit_scale_shape(call->format, plain, FP8_TILE);
        moebit_dtype dtype = moebit_draw_float_type(generator, MOEBIT_DTYPE_F32);
        if (moebit_draw_one_in(generator, 2, false))
            parts[BIAS] = moebit_tensor_2d(NULL, dtype, experts, rows);
        for (int part = 0; part < PARTS; part++)
            moebit_make_noise(generator, input_name(gemm, part),
                              inverse ? arranged_shape(call, part, parts[part]) : parts[part]);
    }
}

static void make(moebit_generator *generator, void *args)
{
    make_weights(generator, &((arguments *)args)->call, false);
}

static void make_inverse(moebit_generator *generator, void *args)
{
    make_weights(generator, &((arguments *)args)->call, true);
}

const moebit_operation moebit_weights_operation = {
    .name = "layout",
    .kind = "weights",
    .arguments_size = sizeof(arguments),
    .groups = {{fields, 0}},
    .rounds = 100,
    .defaults = defaults,
    .run = run,
    .make = make,
};

const moebit_operation moebit_restore_weights_operation = {
    .name = "layout",
    .kind = "restore_weights",
    .arguments_size = sizeof(arguments),
    .groups = {{fields, 0}},
    .rounds = 100,
    .defaults = defaults,
    .run = run_inverse,
    .make = make_inverse,
};
