#include "validate/ops/ops.h"

#include <math.h>

typedef moebit_quantize_args arguments;

static const moebit_field fields[] = {
    {MOEBIT_CHOICE("format", format, "format"), .flags = MOEBIT_REQUIRED,
     .only = ~MOEBIT_FORMAT_BIT(NONE)},
    {MOEBIT_CHOICE("scale_layout", scale_layout, "scale_layout")},
    {MOEBIT_INTEGER("block_rows", block_rows), .samples = "128"},
    {MOEBIT_INTEGER("alignment", alignment), .samples = "64 96 128"},
    {MOEBIT_REAL("per_token_base", per_token_base), .samples = "0.00037202382 0.0006510417"},
    {MOEBIT_REAL("amax_limit", amax_limit), .samples = "0.001 3.5"},
    {MOEBIT_INPUT("x", x), .flags = MOEBIT_REQUIRED | MOEBIT_PER_TOKEN},
    {MOEBIT_INPUT("global_scale", global_scale), .flags = MOEBIT_AS_F32},
    {MOEBIT_INPUT("global_decode_scale", global_decode_scale), .flags = MOEBIT_AS_F32},
    {MOEBIT_OUTPUT("x")},
    {MOEBIT_OUTPUT("x_scale")},
    {MOEBIT_OUTPUT("token_scale")},
    {MOEBIT_OUTPUT("global_scale")},
    {MOEBIT_OUTPUT("global_decode_scale")},
    {0},
};

static void defaults(void *args)
{
    moebit_quantize_defaults(args, sizeof(arguments));
}

static bool derives_global_scale(const moebit_file *file, const arguments *args,
                                 const moebit_numerics *numerics)
{
    if (moebit_file_find(file, "global_scale") || moebit_file_find(file, "global_decode_scale"))
        return false;
    return args->format == MOEBIT_FORMAT_FP8_TENSOR ||
           (args->format == MOEBIT_FORMAT_NVFP4 && args->per_token_base == 0 &&
            (numerics->recipe == MOEBIT_RECIPE_MODELOPT ||
             numerics->recipe == MOEBIT_RECIPE_COMPRESSED_TENSORS));
}

static bool reads_whole_batch(const moebit_file *file, const void *given,
                              const moebit_numerics *numerics)
{
    const arguments *args = given;
    return derives_global_scale(file, args, numerics) || args->block_rows > 1;
}

/* A recipe that derives its global scale always gives it, in the direction that it works in. */
static moebit_tensor global_output(moebit_runner *runner, const arguments *args, const char *name,
                                   moebit_recipe owner)
{
    bool derived = runner->numerics->recipe == owner &&
                   derives_global_scale(runner->file, args, runner->numerics);
    return moebit_runner_output(runner, name, moebit_tensor_1d(NULL, MOEBIT_DTYPE_F32, 1),
                                derived ? 0 : MOEBIT_OPTIONAL);
}

/* The core would choose another scale than 1 for a call that asks which it took. */
static void settle_default_scale(moebit_runner *runner, arguments *args)
{
    if (moebit_present(&args->global_scale) || moebit_present(&args->global_decode_scale) ||
        derives_global_scale(runner->file, args, runner->numerics))
        return;
    if (runner->options->checks_default_scales)
        MOEBIT_RUNNER_CALL(runner, moebit_quantize, args);
    args->global_scale = moebit_unit_scale();
    moebit_runner_stage(runner, "global_scale", &args->global_scale, 0);
}

static void run(moebit_runner *runner, void *given)
{
    arguments *args = given;
    args->numerics = runner->numerics;
    moebit_tensor plain = moebit_matrix_like(&args->x, MOEBIT_DTYPE_F32);
    if (args->format == MOEBIT_FORMAT_MXFP8 && args->alignment > 0)
        plain.shape[1] = moebit_whole_parts(plain.shape[1], args->alignment);
    moebit_tensor scale = moebit_scale_shape(args->format, plain, args->block_rows);

    args->data = moebit_runner_output(runner, "out.x", moebit_data_shape(args->format, plain), 0);
    args->scale = moebit_runner_output(runner, "out.x_scale",
                                       moebit_stored_scale_shape(args->scale_layout, scale),
                                       moebit_layout_flags(args->scale_layout));
    if (args->per_token_base != 0) {
        args->token_scale = moebit_runner_output(
            runner, "out.token_scale", moebit_tensor_1d(NULL, MOEBIT_DTYPE_F32, plain.shape[0]), 0);
    } else if (args->format == MOEBIT_FORMAT_NVFP4) {
        settle_default_scale(runner, args);
        args->global_scale_out =
            global_output(runner, args, "out.global_scale", MOEBIT_RECIPE_COMPRESSED_TENSORS);
        args->global_decode_scale_out =
            global_output(runner, args, "out.global_decode_scale", MOEBIT_RECIPE_MODELOPT);
    }
    MOEBIT_RUNNER_CALL(runner, moebit_quantize, args);
}

static void fit(moebit_generator *generator, arguments *args)
{
    /* NVFP4 has most of the recipes and options. */
    if (moebit_draw_one_in(generator, 3, false))
        args->format = MOEBIT_FORMAT_NVFP4;
    moebit_fit_recipe(generator, &generator->settings.numerics.recipe, args->format);
    if (!moebit_scale_layout_applies(args->scale_layout, args->format))
        args->scale_layout = MOEBIT_SCALE_LAYOUT_LINEAR;
    if (args->scale_layout == MOEBIT_SCALE_LAYOUT_PACKED)
        generator->settings.numerics.scale_type = MOEBIT_SCALE_TYPE_UE8M0;
    if (args->format != MOEBIT_FORMAT_FP8_BLOCK)
        args->block_rows = 1;
    if (args->format != MOEBIT_FORMAT_MXFP8)
        args->alignment = 32;
    if (args->format != MOEBIT_FORMAT_NVFP4)
        args->per_token_base = 0;
    if (!moebit_has_row_scales(args->format))
        args->amax_limit = INFINITY;
    if (moebit_draw_one_in(generator, 12, false))
        generator->tokens = moebit_draw(generator, 120, 140, 0);
}

static void make_global_scale(moebit_generator *generator, const arguments *args)
{
    bool nvfp4 = args->format == MOEBIT_FORMAT_NVFP4 && args->per_token_base == 0;
    if (!nvfp4 && args->format != MOEBIT_FORMAT_FP8_TENSOR)
        return;
    if (moebit_draw_one_in(
            generator, 3,
            derives_global_scale(generator->file, args, &generator->settings.numerics)))
        return;
    /* A range over a short amax, as calibration gives, puts many elements on rounding ties. */
    float amax = moebit_data_reach(generator) * (float)moebit_draw(generator, 1, 16, 8) / 8;
    float encode = (nvfp4 ? 2688.0f : 448.0f) / amax;
    bool decode = moebit_draw_one_in(generator, 2, false);
    const char *name = decode ? "global_decode_scale" : "global_scale";
    moebit_tensor one = moebit_tensor_1d(NULL, MOEBIT_DTYPE_F32, 1);
    if (moebit_describe_data(generator->data).has_specials &&
        moebit_draw_one_in(generator, 4, false)) {
        moebit_make_values(generator, name, one, 1);
        float *scale = moebit_made_tensor(generator, name).data;
        if (scale && !(*scale > 0))
            *scale = *scale < 0 ? -*scale : INFINITY;
    } else {
        moebit_make_around(generator, name, one, decode ? 1 / encode : encode, 0);
    }
}

static void make(moebit_generator *generator, void *given)
{
    arguments *args = given;
    if (generator->randomized)
        fit(generator, args);
    bool ragged = args->format == MOEBIT_FORMAT_MXFP8 || args->format == MOEBIT_FORMAT_FP8_BLOCK;
    int64_t step = moebit_format_describe(args->format)->block;
    if (ragged && moebit_draw_one_in(generator, 2, true))
        step = 1;
    int64_t cols = moebit_draw_width(generator, step, 400, generator->shape.hidden);
    moebit_dtype dtype = moebit_draw_float_type(
        generator, generator->input_type ? generator->input_type : MOEBIT_DTYPE_BF16);
    moebit_make_values(generator, "x", moebit_tensor_2d(NULL, dtype, generator->tokens, cols), 1);
    make_global_scale(generator, args);
}

const moebit_operation moebit_quantize_operation = {
    .name = "quantize",
    .arguments_size = sizeof(arguments),
    .groups = {{fields, 0}},
    .numerics = MOEBIT_READS_QUANTIZER | MOEBIT_READS_BLOCK_SCALES,
    .recipe_key = "format",
    .rounds = 1200,
    .defaults = defaults,
    .run = run,
    .make = make,
    .reads_whole_batch = reads_whole_batch,
};
