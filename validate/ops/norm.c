#include "common/numerics/recipe_nvfp4.h"
#include "validate/ops/ops.h"
#include "validate/ops/unread.h"

typedef moebit_norm_args arguments;

static const moebit_field fields[] = {
    {MOEBIT_CHOICE("variant", variant, "norm_variant"), .flags = MOEBIT_REQUIRED,
     .only = ~MOEBIT_BIT(MOEBIT_NORM_NONE)},
    {MOEBIT_REAL("eps", eps), .flags = MOEBIT_REQUIRED, .samples = "1e-6 1e-5 0"},
    {MOEBIT_REAL("gain_center", gain_center), .samples = "1 0.33333334"},
    {MOEBIT_CHOICE("residual_rounding", residual_rounding, "order"), .only = MOEBIT_ORDERS},
    {MOEBIT_CHOICE("format", format, "format"),
     .only = MOEBIT_FORMAT_BIT(NONE) | MOEBIT_FORMAT_BIT(NVFP4) | MOEBIT_FORMAT_BIT(MXFP4) |
             MOEBIT_FORMAT_BIT(MXFP8)},
    {MOEBIT_CHOICE("scale_layout", scale_layout, "scale_layout")},
    {MOEBIT_FLAG("weight_before_norm", weight_before_norm)},
    {MOEBIT_INTEGER("column_shards", column_shards), .flags = MOEBIT_RARE, .samples = "2 4 8"},
    {MOEBIT_INPUT("x", x), .flags = MOEBIT_REQUIRED | MOEBIT_PER_TOKEN | MOEBIT_ON_HOST},
    {MOEBIT_INPUT("weight", weight)},
    {MOEBIT_INPUT("residual", residual), .flags = MOEBIT_PER_TOKEN},
    {MOEBIT_INPUT("global_scale", global_scale), .flags = MOEBIT_AS_F32},
    {MOEBIT_OUTPUT("residual")},
    {MOEBIT_OUTPUT("y")},
    {MOEBIT_OUTPUT("y_scale")},
    {0},
};

static void defaults(void *args)
{
    moebit_norm_defaults(args, sizeof(arguments));
}

static void run(moebit_runner *runner, void *given)
{
    arguments *args = given;
    args->numerics = runner->numerics;
    moebit_drop_unread(runner);
    moebit_tensor plain = moebit_matrix_like(&args->x, args->x.dtype);
    moebit_runner_stage(runner, "x", &args->x, args->column_shards > 1 ? MOEBIT_DENSE : 0);
    if (args->column_shards > 1) {
        plain.shape[0] /= args->column_shards;
        plain.shape[1] *= args->column_shards;
    }
    if (moebit_present(&args->residual))
        args->residual_out = moebit_runner_output(runner, "out.residual", plain, 0);
    if (args->format == MOEBIT_FORMAT_NONE) {
        args->y = moebit_runner_output(runner, "out.y", plain, 0);
    } else {
        moebit_tensor scale = moebit_scale_shape(args->format, plain, 1);
        args->y = moebit_runner_output(runner, "out.y", moebit_data_shape(args->format, plain), 0);
        args->y_scale = moebit_runner_output(runner, "out.y_scale",
                                             moebit_swizzled_shape(args->scale_layout, scale),
                                             moebit_layout_flags(args->scale_layout));
    }
    if (args->format == MOEBIT_FORMAT_NVFP4 && !moebit_present(&args->global_scale) &&
        !moebit_nvfp4_derives_global(runner->numerics->recipe) &&
        !runner->options->checks_default_scales) {
        args->global_scale = moebit_unit_scale();
        moebit_runner_stage(runner, "global_scale", &args->global_scale, 0);
    }
    MOEBIT_RUNNER_CALL(runner, moebit_norm, args);
}

static void fit(moebit_generator *generator, arguments *args)
{
    if (args->variant == MOEBIT_NORM_WEIGHT_FIRST && args->format == MOEBIT_FORMAT_NONE)
        args->format = MOEBIT_FORMAT_NVFP4;
    if (!generator->randomized)
        return;
    if (args->variant != MOEBIT_NORM_SINGLE_ROUNDING) {
        args->gain_center = 0;
        args->weight_before_norm = false;
    }
    if (args->format == MOEBIT_FORMAT_NONE)
        args->scale_layout = MOEBIT_SCALE_LAYOUT_LINEAR;
    moebit_fit_recipe(generator, &generator->settings.numerics.recipe, args->format);
}

static void make(moebit_generator *generator, void *given)
{
    arguments *args = given;
    fit(generator, args);
    /* The trees of the sum of squares change shape with the width, up to 16384. */
    int64_t most = moebit_draw_one_in(generator, 12, false) ? 18000 : 400;
    int64_t step = moebit_format_describe(args->format)->block;
    if (step == 0 && moebit_draw_one_in(generator, 2, false))
        step = 8;
    int64_t shards = args->column_shards > 1 ? args->column_shards : 1;
    step = step == 0 ? shards : step % shards == 0 ? step : step * shards;
    int64_t cols = moebit_draw_width(generator, step, most, generator->shape.hidden);
    moebit_dtype dtype = moebit_draw_float_type(generator, MOEBIT_DTYPE_BF16);
    moebit_tensor plain = moebit_tensor_2d(NULL, dtype, generator->tokens, cols);
    moebit_make_values(generator, "x",
                       moebit_tensor_2d(NULL, dtype, shards * generator->tokens, cols / shards), 1);
    if (moebit_draw_one_in(generator, 2, moebit_key_given(generator, "residual_rounding")))
        moebit_make_values(generator, "residual", plain, 2);
    moebit_tensor weight = moebit_tensor_1d(NULL, moebit_draw_float_type(generator, dtype), cols);
    if (!moebit_draw_one_in(generator, 4, false))
        moebit_make_around(generator, "weight", weight, 1 - args->gain_center, 0.3f);
    if (args->format == MOEBIT_FORMAT_NVFP4 && !moebit_draw_one_in(generator, 4, false))
        moebit_make_around(generator, "global_scale", moebit_tensor_1d(NULL, MOEBIT_DTYPE_F32, 1),
                           2688 / 7.5f, 0);
}

const moebit_operation moebit_norm_operation = {
    .name = "norm",
    .arguments_size = sizeof(arguments),
    .groups = {{fields, 0}},
    .numerics = MOEBIT_READS_NORM | MOEBIT_READS_QUANTIZER,
    .recipe_key = "format",
    .rounds = 700,
    .defaults = defaults,
    .run = run,
    .make = make,
};
