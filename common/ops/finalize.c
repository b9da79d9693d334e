#include "common/ops/finalize.h"

#include "common/ops/norm.h"
#include "common/options/overrides.h"
#include "common/options/presets.h"

void moebit_finalize_defaults(moebit_finalize_args *args, size_t size)
{
    const moebit_finalize_args defaults = {
        .residual_rounding = MOEBIT_ORDER_AFTER,
        .routed_scale = 1,
        .eps = 1e-6f,
        .post_eps = MOEBIT_NO_NORM,
        .next_eps = MOEBIT_NO_NORM,
        .branch_scale = 1,
        .residual_scale = 1,
    };
    moebit_sized_write(args, size, &defaults, sizeof defaults);
}

static moebit_finalize_job describe_sum(const moebit_finalize_plan *plan, const moebit_tensor *y)
{
    const moebit_finalize_args *args = &plan->args;
    const bool shared_apart =
        plan->numerics.shared_sum == MOEBIT_SHARED_SUM_SEPARATE || args->routed_scale != 1;
    const bool narrowed = plan->numerics.combine_dtype != MOEBIT_COMBINE_DTYPE_BF16 &&
                          args->variant != MOEBIT_FINALIZE_EXPERT_NORM;
    return (moebit_finalize_job){
        .rows = plan->tokens,
        .cols = plan->hidden,
        .ranks = plan->ranks,
        .slots = plan->slots,
        .routed_slots = plan->slots - (shared_apart ? plan->shared_slots : 0),
        .variant = args->variant,
        .atomic_order = plan->numerics.atomic_order,
        .rank_sum = plan->numerics.rank_sum,
        .rounding = plan->rounding,
        .routed_scale = args->routed_scale,
        .flush = plan->numerics.subnormals == MOEBIT_SUBNORMALS_FLUSH,
        .unfused = plan->numerics.combine == MOEBIT_COMBINE_UNFUSED,
        .rounds_products = plan->numerics.combine == MOEBIT_COMBINE_ROUNDED ||
                           plan->numerics.combine == MOEBIT_COMBINE_UNFUSED,
        .sorted = moebit_adds_by_arrival(plan),
        .wire = narrowed ? plan->numerics.combine_dtype : 0,
        .expert_rows = moebit_view_of(&args->rows),
        .rank_rows = moebit_tensor_rows(&args->rows) / plan->ranks,
        .row_map = moebit_view_of(&args->row_map),
        .weights = moebit_view_of(&args->weights),
        .arrival = moebit_view_of(&args->arrival),
        .shared = moebit_view_of(&args->shared_output),
        .bias = plan->bias,
        .routes = plan->routes,
        .y = moebit_view_of(y),
    };
}

static moebit_norm_job weighted_norm(const moebit_finalize_plan *plan, moebit_norm_tree tree,
                                     const moebit_tensor *x)
{
    const moebit_finalize_args *args = &plan->args;
    moebit_norm_job job = moebit_norm_job_for(&plan->numerics, tree, x, plan->rounding, args->eps);
    if (moebit_norm_rounds_once(args->norm_variant))
        job.gain_center = args->gain_center;
    job.weight_before_norm = args->weight_before_norm;
    job.weight = moebit_view_of(&args->norm_weight);
    return job;
}

static void measure_expert_rows(moebit_context *context, const moebit_finalize_plan *plan,
                                moebit_finalize_job *sum)
{
    const int64_t routes = plan->tokens * plan->slots;
    float *rstd = moebit_take(context, plan->ranks * routes, sizeof *rstd);
    for (int32_t rank = 0; rank < plan->ranks; rank++) {
        moebit_tensor rows = moebit_slice(&plan->args.rows, rank * sum->rank_rows, sum->rank_rows);
        const moebit_tensor map =
            moebit_slice(&plan->args.row_map, rank * plan->tokens, plan->tokens);
        rows.shape[1] = plan->hidden;
        sum->norm = weighted_norm(plan, MOEBIT_NORM_TREE_EXPERT_NORM, &rows);
        sum->norm.rows = routes;
        sum->norm.row_map = moebit_view_of(&map);
        sum->norm.map_slots = plan->slots;
        sum->norm.mapped_rows = sum->rank_rows;
        sum->norm.rstd = rstd + rank * routes;
        MOEBIT_RUN(context, norm, &sum->norm);
    }
    sum->rstd = rstd;
    if (plan->expert_norm_weight) {
        sum->norm.weight = (moebit_view){plan->expert_norm_weight, 0, MOEBIT_DTYPE_F32};
        sum->gain_stride = plan->hidden;
    }
}

/* The residual and the norm that follow the sum `x`. */
static moebit_norm_job describe_last_norm(const moebit_finalize_plan *plan, const moebit_tensor *x)
{
    const moebit_finalize_args *args = &plan->args;
    moebit_norm_job job;
    if (args->variant == MOEBIT_FINALIZE_BOUNDARY) {
        job = moebit_norm_job_for(&plan->numerics, MOEBIT_NORM_TREE_BOUNDARY, x, plan->rounding,
                                  args->next_eps);
        job.weight = moebit_view_of(&args->next_weight);
        job.branch_scale = args->branch_scale;
        job.residual_scale = args->residual_scale;
        job.round_residual = true;
    } else {
        job = weighted_norm(plan, MOEBIT_NORM_TREE_FLASHINFER_CUTE, x);
        job.variant = args->norm_variant;
        job.round_residual = args->residual_rounding == MOEBIT_ORDER_BEFORE;
    }
    if (!moebit_present(&args->norm_out))
        job.variant = MOEBIT_NORM_NONE;
    job.residual = moebit_view_of(&args->residual);
    job.residual_out = moebit_view_of(&args->residual_out);
    job.y = moebit_view_of(&args->norm_out);
    return job;
}

void moebit_finalize_compose(moebit_context *context, const void *opaque)
{
    const moebit_finalize_plan *plan = opaque;
    const moebit_finalize_args *args = &plan->args;
    const moebit_tensor y =
        moebit_or_scratch(context, args->y, plan->rounding, plan->tokens, plan->hidden);
    moebit_finalize_job sum = describe_sum(plan, &y);
    moebit_norm_job last = describe_last_norm(plan, &y);
    if (args->variant == MOEBIT_FINALIZE_EXPERT_NORM)
        measure_expert_rows(context, plan, &sum);
    if (args->variant == MOEBIT_FINALIZE_CUTEDSL_ALLREDUCE &&
        sum.rank_sum != MOEBIT_RANK_SUM_SWITCH) {
        const moebit_tensor wide = moebit_or_scratch(context, (moebit_tensor){0}, MOEBIT_DTYPE_F32,
                                                     plan->tokens, plan->hidden);
        last.x = sum.wide = moebit_view_of(&wide);
    }

    const bool has_post_norm = args->post_eps != MOEBIT_NO_NORM;
    const bool has_last = moebit_norm_writes_rows(&last);
    if (has_last && !has_post_norm && !moebit_has(sum.wide) &&
        context->backend.fused_finalize_norm &&
        context->backend.fused_finalize_norm(context, &sum, &last, moebit_present(&args->y)))
        return;
    MOEBIT_RUN(context, finalize, &sum);
    if (has_post_norm) {
        moebit_norm_job post = moebit_norm_job_for(&plan->numerics, MOEBIT_NORM_TREE_BOUNDARY, &y,
                                                   plan->rounding, args->post_eps);
        post.weight = moebit_view_of(&args->post_weight);
        post.y = post.x;
        MOEBIT_RUN(context, norm, &post);
    }
    if (has_last)
        MOEBIT_RUN(context, norm, &last);
}

static bool check(moebit_context *context, moebit_finalize_plan *plan)
{
    const moebit_finalize_args *args = &plan->args;
    if (!moebit_resolve(context, args->numerics, &plan->numerics) ||
        !moebit_expect_overrides_read(context, args->numerics, &plan->numerics,
                                      moebit_options_of_finalizer(&plan->numerics, args)) ||
        !moebit_expect_tensor(context, "rows", &args->rows, MOEBIT_FLOATS) ||
        !moebit_expect_tensor(context, "row_map", &args->row_map, MOEBIT_I32))
        return false;
    const int64_t ranks = args->row_map.rank == 3 ? args->row_map.shape[0] : 1;
    const int64_t row_ranks = args->rows.rank == 3 ? args->rows.shape[0] : 1;
    const int64_t slots = moebit_tensor_cols(&args->row_map);
    if (!moebit_expect_range(context, "the number of ranks", ranks, 1, MOEBIT_MAX_FINALIZE_RANKS) ||
        !moebit_expect_range(context, "the number of ranks in rows", row_ranks, ranks, ranks) ||
        !moebit_expect_range(context, "the number of slots", slots, 1, MOEBIT_MAX_SLOTS))
        return false;
    plan->ranks = (int32_t)ranks;
    plan->slots = (int32_t)slots;
    plan->tokens = moebit_tensor_rows(&args->row_map) / ranks;
    plan->hidden = moebit_tensor_cols(moebit_finalize_output(args));
    return moebit_finalize_check(context, plan) &&
           moebit_expect_range(context, "the hidden size", plan->hidden, 0,
                               moebit_tensor_cols(&args->rows)) &&
           moebit_expect_matrix(context, "weights", &args->weights, MOEBIT_FLOATS | MOEBIT_OPTIONAL,
                                plan->tokens, slots);
}

moebit_status moebit_finalize(moebit_context *context, const moebit_finalize_args *args)
{
    moebit_finalize_plan plan = {0};
    moebit_finalize_defaults(&plan.args, sizeof plan.args);
    if (moebit_begin(context, "finalize") &&
        moebit_adopt(context, &plan.args, sizeof plan.args, args) && check(context, &plan))
        moebit_execute(context, moebit_finalize_compose, &plan);
    return moebit_end(context);
}
