#include "common/ops/quantize.h"

#include "common/layout/arrange.h"
#include "common/ops/global_scale.h"
#include "common/options/overrides.h"
#include "common/options/presets.h"
#include "common/runtime/shapes.h"
#include "moebit/quantize.h"

#define MAX_ALIGNMENT (1 << 20)

typedef struct quantize_plan {
    moebit_quantize_args args;
    moebit_numerics numerics;
    moebit_quantized out;
    float fitted; /* the encode multiplier in place of the default of 1, or 0 */
} quantize_plan;

bool moebit_recipe_applies(moebit_recipe recipe, moebit_format format)
{
    const bool nvfp4 = format == MOEBIT_FORMAT_NVFP4;
    const bool fp8_block = format == MOEBIT_FORMAT_FP8_BLOCK;
    switch (recipe) {
    case MOEBIT_RECIPE_FLASHINFER:
        return nvfp4 || moebit_is_mx(format) || fp8_block || moebit_is_int4(format);
    case MOEBIT_RECIPE_DEEPGEMM:
        return nvfp4 || moebit_is_mx(format) || fp8_block;
    case MOEBIT_RECIPE_FLASHINFER_IEEE:
    case MOEBIT_RECIPE_FLASHINFER_4OVER6:
    case MOEBIT_RECIPE_FLASHINFER_IEEE_4OVER6:
    case MOEBIT_RECIPE_VLLM_REF:
    case MOEBIT_RECIPE_CUTEDSL:
    case MOEBIT_RECIPE_VLLM_NORM:
    case MOEBIT_RECIPE_MEGAMOE:
    case MOEBIT_RECIPE_CUTEDSL_WIRE:
        return nvfp4;
    case MOEBIT_RECIPE_TORCHAO:
    case MOEBIT_RECIPE_VLLM:
        return nvfp4 || moebit_format_describe(format)->scale_dtype == MOEBIT_DTYPE_F32;
    case MOEBIT_RECIPE_MODELOPT:
    case MOEBIT_RECIPE_FLASHINFER_NORM:
        return moebit_is_fp4(format);
    case MOEBIT_RECIPE_COMPRESSED_TENSORS:
        return nvfp4 || moebit_is_mx(format) || moebit_is_int4(format);
    case MOEBIT_RECIPE_RCEIL:
    case MOEBIT_RECIPE_OCP:
    case MOEBIT_RECIPE_CEIL:
    case MOEBIT_RECIPE_EVEN:
        return moebit_is_mx(format);
    case MOEBIT_RECIPE_TRTLLM:
        return nvfp4 || fp8_block;
    case MOEBIT_FP8_BLOCK_ONLY_RECIPES:
        return fp8_block;
    }
    return false;
}

bool moebit_expect_recipe(moebit_context *context, moebit_recipe recipe, moebit_format format)
{
    return moebit_format_describe(format)->scale_dtype == MOEBIT_DTYPE_NONE ||
           moebit_recipe_applies(recipe, format) ||
           moebit_invalid(context, "there is no recipe %s for %s",
                          moebit_choice_name("recipe", (int)recipe), moebit_format_name(format));
}

moebit_quantize_job moebit_quantize_job_for(const moebit_numerics *numerics, moebit_recipe recipe,
                                            const moebit_tensor *x, const moebit_quantized *out)
{
    const float scale_max = numerics->scale_max == MOEBIT_SCALE_MAX_256 ? 256.0f : MOEBIT_E4M3_MAX;
    const int64_t unit = moebit_most(moebit_quantize_unit(out->format), 1);
    return (moebit_quantize_job){
        .rows = out->rows,
        /* An empty row still has a unit, to write its scale. */
        .cols = moebit_most(moebit_ceil_div(out->cols, unit), 1),
        .width = out->cols,
        .source = {.x = moebit_view_of(x), .cols = out->cols, .routes_per_row = 1},
        .out = moebit_operand_of(out),
        .recipe = recipe,
        .four_over_six = {numerics->error_metric, numerics->error_domain, numerics->error_sum,
                          scale_max},
        .scale_type = numerics->scale_type,
        .amax_limit = INFINITY,
    };
}

static float *find_maxima(moebit_context *context, moebit_source source, int64_t rows,
                          int64_t width)
{
    moebit_amax_job job = {.rows = rows, .width = moebit_most(width, 1), .source = source};
    job.cols = moebit_most(moebit_ceil_div(source.cols, job.width), 1);
    job.amax = moebit_take(context, job.rows * job.cols, sizeof *job.amax);
    MOEBIT_RUN(context, amax, &job);
    return job.amax;
}

static bool derives_global(const moebit_quantize_job *job)
{
    return !job->encode && !job->decode &&
           (moebit_scaling_of(job->out.format) == MOEBIT_SCALING_TENSOR ||
            (job->out.format == MOEBIT_FORMAT_NVFP4 && moebit_nvfp4_derives_global(job->recipe)));
}

void moebit_quantize_compose(moebit_context *context, moebit_quantize_job job)
{
    if (moebit_scaling_of(job.out.format) == MOEBIT_SCALING_TILE) {
        job.amax = find_maxima(context, job.source, job.rows, MOEBIT_FP8_BLOCK);
    } else if (moebit_scales_whole_rows(&job)) {
        job.amax = find_maxima(context, job.source, job.rows, job.source.cols);
    } else if (derives_global(&job)) {
        float *by_row = find_maxima(context, job.source, job.rows, job.source.cols);
        const moebit_source maxima = {.x = {by_row, job.rows, MOEBIT_DTYPE_F32}, .cols = job.rows};
        job.amax = find_maxima(context, maxima, 1, job.rows);
    }
    MOEBIT_RUN(context, quantize, &job);
}

void moebit_quantize_defaults(moebit_quantize_args *args, size_t size)
{
    const moebit_quantize_args defaults = {
        .format = MOEBIT_FORMAT_NVFP4,
        .block_rows = 1,
        .alignment = MOEBIT_MX_BLOCK,
        .amax_limit = INFINITY,
    };
    moebit_sized_write(args, size, &defaults, sizeof defaults);
}

static bool check_global_scales(moebit_context *context, const moebit_quantize_args *args,
                                int64_t rows)
{
    const bool nvfp4 = args->format == MOEBIT_FORMAT_NVFP4;
    const bool per_token = args->per_token_base != 0;
    const int given =
        moebit_present(&args->global_scale) + moebit_present(&args->global_decode_scale);
    const bool wanted =
        moebit_present(&args->global_scale_out) || moebit_present(&args->global_decode_scale_out);
    const char *format = moebit_format_name(args->format);
    if (given + per_token > 1)
        return moebit_invalid(context,
                              "give one of global_scale, global_decode_scale and per_token_base");
    if (!nvfp4 && per_token)
        return moebit_invalid(context, "per_token_base does not apply to %s", format);
    if (per_token && !(args->per_token_base > 0 && isfinite(args->per_token_base)))
        return moebit_invalid(context, "per_token_base (%g) must be positive and finite",
                              args->per_token_base);
    if (!(args->amax_limit > 0))
        return moebit_invalid(context, "amax_limit (%g) must be positive", args->amax_limit);
    if (given && !moebit_has_global_scale(args->format))
        return moebit_invalid(context, "%s has no global scale", format);
    if (wanted && (!nvfp4 || per_token))
        return moebit_invalid(context, "only nvfp4 without per_token_base reports a global scale");
    const unsigned scalar = MOEBIT_F32 | MOEBIT_OPTIONAL;
    return moebit_expect_flat(context, "global_scale", &args->global_scale, scalar, 1) &&
           moebit_expect_flat(context, "global_decode_scale", &args->global_decode_scale, scalar,
                              1) &&
           moebit_expect_global_scale(context, "global_scale", &args->global_scale) &&
           moebit_expect_global_scale(context, "global_decode_scale", &args->global_decode_scale) &&
           moebit_expect_flat(context, "global_scale_out", &args->global_scale_out, scalar, 1) &&
           moebit_expect_flat(context, "global_decode_scale_out", &args->global_decode_scale_out,
                              scalar, 1) &&
           (per_token
                ? moebit_expect_flat(context, "token_scale", &args->token_scale, MOEBIT_F32, rows)
                : moebit_expect_absent(context, "token_scale", &args->token_scale,
                                       "without per_token_base"));
}

static bool check(moebit_context *context, quantize_plan *plan)
{
    const moebit_quantize_args *args = &plan->args;
    if (!moebit_resolve(context, args->numerics, &plan->numerics) ||
        !moebit_expect_format(context, "format", args->format) ||
        !moebit_expect_tensor(context, "x", &args->x, MOEBIT_FLOATS) ||
        !moebit_expect_range(context, "alignment", args->alignment, MOEBIT_MX_BLOCK,
                             MAX_ALIGNMENT) ||
        !moebit_expect_multiple(context, "alignment", args->alignment, MOEBIT_MX_BLOCK, "mxfp8"))
        return false;
    moebit_unread unread = {0};
    moebit_unread_by_quantizer(args, &unread);
    if (!moebit_expect_read(context, &unread) ||
        !moebit_expect_overrides_read(context, args->numerics, &plan->numerics,
                                      moebit_options_of_quantizer(&plan->numerics, args->format)))
        return false;
    if (!plan->numerics.recipe)
        plan->numerics.recipe = moebit_preset_recipe(plan->numerics.preset, args->format);
    if (args->format == MOEBIT_FORMAT_FP8_BLOCK &&
        args->scale_layout == MOEBIT_SCALE_LAYOUT_PACKED &&
        plan->numerics.scale_type != MOEBIT_SCALE_TYPE_UE8M0)
        return moebit_invalid(context, "packed scales of fp8_block need scale_type ue8m0");
    const bool outer = moebit_has_outer_scale(args->format);
    plan->out = (moebit_quantized){
        .format = args->format,
        .scale_layout = args->scale_layout,
        .block_rows = args->block_rows,
        .rows = moebit_tensor_rows(&args->x),
        .cols = moebit_round_up(moebit_tensor_cols(&args->x),
                                args->format == MOEBIT_FORMAT_MXFP8 ? args->alignment : 1),
        .data = args->data,
        .scale = outer ? (moebit_tensor){0} : args->scale,
    };
    const bool linear = args->scale_layout == MOEBIT_SCALE_LAYOUT_LINEAR && args->block_rows == 1;
    const moebit_named_tensor by_row[] = {
        {"x", &args->x}, {"data", &args->data}, {linear ? "scale" : NULL, &plan->out.scale}, {0}};
    return moebit_expect_recipe(context, plan->numerics.recipe, args->format) &&
           moebit_expect_blocks(context, &plan->out, "the width of x") &&
           moebit_expect_quantized(context, &plan->out, "data", "scale", 0) &&
           (!outer ||
            moebit_expect_outer_scale(context, args->format, &args->scale, plan->out.rows)) &&
           moebit_expect_same_rows(context, by_row) &&
           check_global_scales(context, args, plan->out.rows);
}

static void compose(moebit_context *context, const void *opaque)
{
    const quantize_plan *plan = opaque;
    const moebit_quantize_args *args = &plan->args;
    const moebit_quantized out = moebit_open_scales(context, &plan->out);
    moebit_quantize_job job =
        moebit_quantize_job_for(&plan->numerics, plan->numerics.recipe, &args->x, &out);
    job.source.cols = moebit_tensor_cols(&args->x);
    job.per_token_base = args->per_token_base;
    job.amax_limit = args->amax_limit;
    job.encode = moebit_address_of(&args->global_scale);
    job.decode = moebit_address_of(&args->global_decode_scale);
    if (plan->fitted != 0) {
        float *encode = moebit_take(context, 1, sizeof *encode);
        if (moebit_running(context))
            context->backend.copy(context, encode, &plan->fitted, sizeof *encode);
        job.encode = encode;
    }
    job.token_scale = moebit_address_of(&args->token_scale);
    job.encode_out = moebit_address_of(&args->global_scale_out);
    job.decode_out = moebit_address_of(&args->global_decode_scale_out);
    if (moebit_scaling_of(args->format) == MOEBIT_SCALING_TENSOR)
        job.decode_out = args->scale.data;
    if (moebit_has_row_scales(args->format)) {
        job.out.scales = args->scale.data;
        job.out.scale_stride = args->scale.rank >= 2 ? moebit_stride(&args->scale) : 1;
    }
    if (job.rows == 0 && (job.encode_out || job.decode_out)) {
        job.rows = job.cols = 1; /* an empty unit, which writes only those */
        job.width = job.source.cols = 0;
    }
    moebit_quantize_compose(context, job);
    moebit_close_scales(context, &plan->out, &out);
}

static bool has_default_scale(const quantize_plan *plan)
{
    const moebit_quantize_args *args = &plan->args;
    return args->format == MOEBIT_FORMAT_NVFP4 && args->per_token_base == 0 &&
           !moebit_present(&args->global_scale) && !moebit_present(&args->global_decode_scale) &&
           !moebit_nvfp4_derives_global(plan->numerics.recipe);
}

/* Another scale than 1 is of use only to a caller who learns it. Such a call cannot be refused, so
 * it may try 1 first, whose scale bytes mostly spare it the survey. */
static void quantize_to_fit(moebit_context *context, quantize_plan *plan)
{
    const moebit_quantize_args *args = &plan->args;
    const bool reports =
        moebit_present(&args->global_scale_out) || moebit_present(&args->global_decode_scale_out);
    if (reports) {
        moebit_execute(context, compose, plan);
        if (!moebit_ok(context) || moebit_scales_are_in_range(context, &args->scale))
            return;
    }
    const float fitting = moebit_fitting_global_scale(context, &args->x);
    if (!moebit_ok(context) || (fitting == 1 && reports))
        return;
    if (fitting != 1 && !reports) {
        moebit_fail(context, MOEBIT_INVALID,
                    "x is too %s for nvfp4's default global scale of 1; give global_scale (%g fits "
                    "x), or in C ask for global_scale_out",
                    fitting > 1 ? "small" : "large", fitting);
        return;
    }
    plan->fitted = fitting == 1 ? 0 : fitting;
    moebit_execute(context, compose, plan);
}

moebit_status moebit_quantize(moebit_context *context, const moebit_quantize_args *args)
{
    quantize_plan plan;
    plan.fitted = 0;
    moebit_quantize_defaults(&plan.args, sizeof plan.args);
    if (!moebit_begin(context, "quantize") ||
        !moebit_adopt(context, &plan.args, sizeof plan.args, args) || !check(context, &plan))
        return moebit_end(context);
    if (!has_default_scale(&plan))
        moebit_execute(context, compose, &plan);
    else if (moebit_await_values(context))
        quantize_to_fit(context, &plan);
    return moebit_end(context);
}
