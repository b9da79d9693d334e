#include "common/ops/norm.h"

#include "common/layout/arrange.h"
#include "common/numerics/recipe_nvfp4.h"
#include "common/ops/global_scale.h"
#include "common/ops/quantize.h"
#include "common/options/overrides.h"
#include "common/options/presets.h"
#include "common/runtime/shapes.h"

#define WIDEST_VECTOR 8

typedef struct norm_plan {
    moebit_norm_args args;
    moebit_numerics numerics;
    moebit_quantized out;
} norm_plan;

static int32_t whole_warps(int64_t threads)
{
    return (int32_t)moebit_least(moebit_round_up(moebit_most(threads, 1), MOEBIT_WARP),
                                 MOEBIT_MAX_NORM_THREADS);
}

static int32_t cute_threads(int64_t cols)
{
    static const int64_t widest[] = {64, 128, 3072, 6144, 16384};
    int32_t threads = 8;
    for (size_t i = 0; i < sizeof widest / sizeof *widest && cols > widest[i]; i++)
        threads *= 2;
    return threads;
}

static moebit_square_tree boundary_tree(int64_t cols, int64_t thread_vectors)
{
    return (moebit_square_tree){
        .vector = WIDEST_VECTOR,
        .threads = whole_warps(moebit_ceil_div(cols, WIDEST_VECTOR * thread_vectors))};
}

static moebit_square_tree describe_tree(moebit_norm_tree name, int64_t cols)
{
    int32_t dividing_vector = WIDEST_VECTOR;
    while (cols % dividing_vector != 0)
        dividing_vector /= 2;
    switch (name) {
    case MOEBIT_NORM_TREE_BLOCK256:
        return (moebit_square_tree){.vector = WIDEST_VECTOR, .threads = 256};
    case MOEBIT_NORM_TREE_FLASHINFER_CUTE:
        return (moebit_square_tree){
            .vector = dividing_vector, .threads = cute_threads(cols), .near_first = true};
    case MOEBIT_NORM_TREE_FLASHINFER_CUDA:
        return (moebit_square_tree){.vector = dividing_vector,
                                    .threads = whole_warps(cols / dividing_vector),
                                    .mean = MOEBIT_MEAN_DIVIDE_APPROX};
    case MOEBIT_NORM_TREE_EXPERT_NORM:
        return (moebit_square_tree){.vector = WIDEST_VECTOR,
                                    .threads = 128,
                                    .warps_in_order = true,
                                    .mean = MOEBIT_MEAN_MULTIPLY};
    case MOEBIT_NORM_TREE_BOUNDARY:
        return boundary_tree(cols, 1);
    case MOEBIT_NORM_TREE_BOUNDARY_2:
        return boundary_tree(cols, 2);
    case MOEBIT_NORM_TREE_BOUNDARY_4:
        return boundary_tree(cols, 4);
    }
    return (moebit_square_tree){0};
}

static moebit_square_tree choose_tree(const moebit_numerics *numerics, moebit_norm_tree kernel_tree,
                                      int64_t cols)
{
    static const moebit_mean means[] = {[MOEBIT_NORM_MEAN_DIVIDE] = MOEBIT_MEAN_DIVIDE,
                                        [MOEBIT_NORM_MEAN_MULTIPLY] = MOEBIT_MEAN_MULTIPLY,
                                        [MOEBIT_NORM_MEAN_RCP] = MOEBIT_MEAN_DIVIDE_APPROX};
    moebit_square_tree tree = describe_tree(moebit_choose_tree(numerics, kernel_tree), cols);
    if (numerics->norm_mean)
        tree.mean = means[numerics->norm_mean];
    return tree;
}

moebit_norm_job moebit_norm_job_for(const moebit_numerics *numerics, moebit_norm_tree kernel_tree,
                                    const moebit_tensor *x, moebit_dtype rounding, float eps)
{
    return (moebit_norm_job){
        .rows = moebit_tensor_rows(x),
        .cols = moebit_tensor_cols(x),
        .variant = MOEBIT_NORM_SINGLE_ROUNDING,
        .tree = choose_tree(numerics, kernel_tree, moebit_tensor_cols(x)),
        .rounding = rounding,
        .eps = eps,
        .gain_center = -0.0f, /* adds nothing, even to a weight of -0 */
        .branch_scale = 1,
        .residual_scale = 1,
        .approx_rsqrt = numerics->rsqrt == MOEBIT_ACCURACY_APPROX,
        .flush = numerics->subnormals == MOEBIT_SUBNORMALS_FLUSH,
        .x = moebit_view_of(x),
    };
}

bool moebit_expect_eps(moebit_context *context, const char *name, float eps)
{
    return (eps >= 0 && eps <= FLT_MAX) ||
           moebit_invalid(context, "%s (%g) must be finite and not negative", name, eps);
}

bool moebit_norm_rounds_once(moebit_norm_variant variant)
{
    switch (variant) {
    case MOEBIT_NORM_NONE:
    case MOEBIT_NORM_SINGLE_ROUNDING:
        return true;
    case MOEBIT_NORM_ROUND_THEN_WEIGHT:
    case MOEBIT_NORM_WEIGHT_FIRST:
        break;
    }
    return false;
}

bool moebit_expect_gain(moebit_context *context, moebit_norm_variant variant, float gain_center,
                        bool weight_before_norm)
{
    if (!moebit_expect_choice(context, "norm_variant", (int)variant))
        return false;
    return moebit_norm_rounds_once(variant) || (gain_center == 0 && !weight_before_norm) ||
           moebit_invalid(context, "gain_center and weight_before_norm do not apply to %s",
                          moebit_choice_name("norm_variant", (int)variant));
}

void moebit_norm_defaults(moebit_norm_args *args, size_t size)
{
    const moebit_norm_args defaults = {
        .variant = MOEBIT_NORM_SINGLE_ROUNDING,
        .eps = 1e-6f,
        .residual_rounding = MOEBIT_ORDER_AFTER,
        .column_shards = 1,
    };
    moebit_sized_write(args, size, &defaults, sizeof defaults);
}

static moebit_recipe fused_recipe(const norm_plan *plan)
{
    const moebit_format format = plan->args.format;
    if (plan->args.variant == MOEBIT_NORM_WEIGHT_FIRST && moebit_is_fp4(format))
        return MOEBIT_RECIPE_FLASHINFER_NORM;
    return format == MOEBIT_FORMAT_NVFP4 ? MOEBIT_RECIPE_VLLM_NORM
                                         : moebit_preset_recipe(plan->numerics.preset, format);
}

static bool check_quantizer(moebit_context *context, norm_plan *plan)
{
    const moebit_norm_args *args = &plan->args;
    if (args->format != MOEBIT_FORMAT_NVFP4 && !moebit_is_mx(args->format))
        return moebit_invalid(context, "format is %s; it must be none, nvfp4, mxfp4 or mxfp8",
                              moebit_format_name(args->format));
    if (!plan->numerics.recipe)
        plan->numerics.recipe = fused_recipe(plan);
    if (!plan->numerics.norm_mean && !plan->numerics.norm_tree &&
        moebit_models_a_kernel(plan->numerics.preset) &&
        plan->numerics.recipe == MOEBIT_RECIPE_VLLM_NORM)
        plan->numerics.norm_mean = MOEBIT_NORM_MEAN_MULTIPLY;
    return moebit_expect_recipe(context, plan->numerics.recipe, args->format) &&
           moebit_expect_global_scale(context, "global_scale", &args->global_scale) &&
           moebit_expect_blocks(context, &plan->out, "the width of x") &&
           moebit_expect_quantized(context, &plan->out, "y", "y_scale", 0);
}

static bool check_shards(moebit_context *context, const moebit_norm_args *args)
{
    const int64_t cols = moebit_most(moebit_tensor_cols(&args->x), 1);
    return moebit_expect_range(context, "column_shards", args->column_shards, 1,
                               MOEBIT_MAX_EXTENT / cols) &&
           (args->column_shards == 1 ||
            (moebit_expect_multiple(context, "the number of rows of x",
                                    moebit_tensor_rows(&args->x), args->column_shards,
                                    "column_shards") &&
             moebit_expect_flat(context, "x", &args->x, MOEBIT_FLOATS, moebit_elements(&args->x))));
}

static bool check(moebit_context *context, norm_plan *plan)
{
    const moebit_norm_args *args = &plan->args;
    if (!moebit_resolve(context, args->numerics, &plan->numerics) ||
        !moebit_expect_gain(context, args->variant, args->gain_center, args->weight_before_norm) ||
        !moebit_expect_choice(context, "order", (int)args->residual_rounding) ||
        !moebit_expect_eps(context, "eps", args->eps) ||
        !moebit_expect_tensor(context, "x", &args->x, MOEBIT_FLOATS) ||
        !check_shards(context, args))
        return false;
    if (args->variant == MOEBIT_NORM_NONE)
        return moebit_invalid(context, "the variant none is for finalize only");
    moebit_unread unread = {0};
    moebit_unread_by_norm(args, &unread);
    const moebit_named_tensor by_token[] = {{"x", &args->x}, {"residual", &args->residual}, {0}};
    const moebit_option_mask read =
        moebit_options_of_norm(true) | moebit_options_of_quantizer(&plan->numerics, args->format);
    if (!moebit_expect_read(context, &unread) ||
        !moebit_expect_overrides_read(context, args->numerics, &plan->numerics, read) ||
        !moebit_expect_vector(context, "weight", &args->weight) ||
        (args->column_shards == 1 && !moebit_expect_same_rows(context, by_token)))
        return false;
    const int64_t rows = moebit_tensor_rows(&args->x) / args->column_shards;
    const int64_t cols = moebit_tensor_cols(&args->x) * args->column_shards;
    const unsigned like_x = MOEBIT_ONLY(args->x.dtype), floats = MOEBIT_FLOATS | MOEBIT_OPTIONAL;
    plan->out =
        (moebit_quantized){args->format, args->scale_layout, 1, rows, cols, args->y, args->y_scale};
    return moebit_expect_flat(context, "weight", &args->weight, floats, cols) &&
           moebit_expect_matrix(context, "residual", &args->residual, floats, rows, cols) &&
           moebit_expect_matrix(context, "residual_out", &args->residual_out,
                                like_x | MOEBIT_OPTIONAL, rows, cols) &&
           (moebit_present(&args->residual) ||
            moebit_expect_absent(context, "residual_out", &args->residual_out,
                                 "without a residual")) &&
           (args->format == MOEBIT_FORMAT_NVFP4
                ? moebit_expect_flat(context, "global_scale", &args->global_scale,
                                     MOEBIT_F32 | MOEBIT_OPTIONAL, 1)
                : moebit_expect_absent(context, "global_scale", &args->global_scale,
                                       "without the format nvfp4")) &&
           (args->format != MOEBIT_FORMAT_NONE
                ? check_quantizer(context, plan)
                : moebit_expect_matrix(context, "y", &args->y, like_x, rows, cols) &&
                      moebit_expect_absent(context, "y_scale", &args->y_scale, "without a format"));
}

static moebit_tensor whole_rows(moebit_context *context, const norm_plan *plan)
{
    const moebit_tensor *x = &plan->args.x;
    if (plan->args.column_shards == 1)
        return *x;
    const moebit_tensor whole =
        moebit_or_scratch(context, (moebit_tensor){0}, x->dtype, plan->out.rows, plan->out.cols);
    const moebit_arrange_job job = moebit_arrange_job_for(
        (moebit_arrangement){.tile_cols =
                                 moebit_tensor_cols(x) * (int64_t)moebit_dtype_size(x->dtype)},
        &whole, plan->out.rows, x->data, true);
    MOEBIT_RUN(context, arrange, &job);
    return whole;
}

/* The job, without its outputs. */
static moebit_norm_job prepare_job(moebit_context *context, const norm_plan *plan)
{
    const moebit_norm_args *args = &plan->args;
    const moebit_tensor x = whole_rows(context, plan);
    moebit_norm_job job = moebit_norm_job_for(&plan->numerics, MOEBIT_NORM_TREE_FLASHINFER_CUTE, &x,
                                              x.dtype, args->eps);
    job.variant = args->variant;
    if (args->variant == MOEBIT_NORM_SINGLE_ROUNDING)
        job.gain_center = args->gain_center;
    job.weight_before_norm = args->weight_before_norm;
    job.round_residual = args->residual_rounding == MOEBIT_ORDER_BEFORE;
    job.weight = moebit_view_of(&args->weight);
    job.residual = moebit_view_of(&args->residual);
    return job;
}

/* Room for the rows that the quantizer reads. */
static moebit_tensor unquantized_rows(moebit_context *context, const norm_plan *plan)
{
    const moebit_dtype dtype =
        plan->args.variant == MOEBIT_NORM_WEIGHT_FIRST ? MOEBIT_DTYPE_F32 : plan->args.x.dtype;
    return moebit_or_scratch(context, (moebit_tensor){0}, dtype, plan->out.rows, plan->out.cols);
}

/* A pass of its own, since a refusal leaves the outputs untouched. */
static void check_default_scale(moebit_context *context, const void *opaque)
{
    moebit_norm_job job = prepare_job(context, opaque);
    const moebit_tensor normalised = unquantized_rows(context, opaque);
    job.y = moebit_view_of(&normalised);
    MOEBIT_RUN(context, norm, &job);
    const float fitting = moebit_fitting_global_scale_step(context, &normalised);
    if (moebit_ok(context) && fitting != 1)
        moebit_fail(context, MOEBIT_INVALID,
                    "the normalised rows are too %s for nvfp4's default global scale of 1; give "
                    "global_scale (%g fits them)",
                    fitting > 1 ? "small" : "large", fitting);
}

static void compose(moebit_context *context, const void *opaque)
{
    const norm_plan *plan = opaque;
    const moebit_norm_args *args = &plan->args;
    moebit_norm_job job = prepare_job(context, plan);
    job.residual_out = moebit_view_of(&args->residual_out);
    if (args->format == MOEBIT_FORMAT_NONE) {
        job.y = moebit_view_of(&args->y);
        MOEBIT_RUN(context, norm, &job);
        return;
    }

    const moebit_tensor normalised = unquantized_rows(context, plan);
    job.y = moebit_view_of(&normalised);
    const moebit_quantized out = moebit_open_scales(context, &plan->out);
    moebit_quantize_job quantize =
        moebit_quantize_job_for(&plan->numerics, plan->numerics.recipe, &normalised, &out);
    quantize.encode = moebit_address_of(&args->global_scale);
    if (!context->backend.fused_norm_quantize ||
        !context->backend.fused_norm_quantize(context, &job, &quantize)) {
        MOEBIT_RUN(context, norm, &job);
        moebit_quantize_compose(context, quantize);
    }
    moebit_close_scales(context, &plan->out, &out);
}

moebit_status moebit_norm(moebit_context *context, const moebit_norm_args *args)
{
    norm_plan plan;
    moebit_norm_defaults(&plan.args, sizeof plan.args);
    if (!moebit_begin(context, "norm") ||
        !moebit_adopt(context, &plan.args, sizeof plan.args, args) || !check(context, &plan))
        return moebit_end(context);
    if (plan.args.format == MOEBIT_FORMAT_NVFP4 && !moebit_present(&plan.args.global_scale) &&
        !moebit_nvfp4_derives_global(plan.numerics.recipe) && moebit_await_values(context))
        moebit_execute(context, check_default_scale, &plan);
    if (moebit_ok(context))
        moebit_execute(context, compose, &plan);
    return moebit_end(context);
}
