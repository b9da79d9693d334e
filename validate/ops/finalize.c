#include "validate/ops/ops.h"
#include "validate/ops/unread.h"

#include "common/jobs/finalize.h"
#include "validate/generate/data_kinds.h"

#include <inttypes.h>

typedef struct arguments {
    moebit_finalize_args call; /* first, for the sake of the shared table */
    int32_t hidden_size;
    moebit_dtype out_dtype;
} arguments;

const moebit_field moebit_finalizer_fields[] = {
    {MOEBIT_CHOICE("norm_variant", call.norm_variant, "norm_variant"),
     .only = ~MOEBIT_BIT(MOEBIT_NORM_WEIGHT_FIRST)},
    {MOEBIT_CHOICE("residual_rounding", call.residual_rounding, "order"), .only = MOEBIT_ORDERS},
    {MOEBIT_REAL("routed_scale", call.routed_scale), .samples = "2.5 0.137"},
    {MOEBIT_REAL("eps", call.eps), .samples = "1e-5 0"},
    {MOEBIT_REAL("gain_center", call.gain_center), .samples = "1 0.25"},
    {MOEBIT_REAL("post_eps", call.post_eps), .samples = "1e-5 0"},
    {MOEBIT_REAL("next_eps", call.next_eps), .samples = "1e-6"},
    {MOEBIT_REAL("branch_scale", call.branch_scale), .samples = "0.173"},
    {MOEBIT_REAL("residual_scale", call.residual_scale), .samples = "0.937"},
    {MOEBIT_FLAG("weight_before_norm", call.weight_before_norm)},
    {MOEBIT_INPUT("arrival", call.arrival), .flags = MOEBIT_AS_I32},
    {MOEBIT_INPUT("shared_output", call.shared_output)},
    {MOEBIT_INPUT("residual", call.residual), .flags = MOEBIT_PER_TOKEN},
    {MOEBIT_INPUT("norm_weight", call.norm_weight)},
    {MOEBIT_INPUT("post_weight", call.post_weight)},
    {MOEBIT_INPUT("next_weight", call.next_weight)},
    {MOEBIT_OUTPUT("y")},
    {MOEBIT_OUTPUT("residual")},
    {MOEBIT_OUTPUT("norm")},
    {0},
};

static const moebit_field fields[] = {
    {MOEBIT_CHOICE("variant", call.variant, "finalize_variant"), .flags = MOEBIT_REQUIRED},
    {MOEBIT_INTEGER("hidden_size", hidden_size), .flags = MOEBIT_STATED},
    {MOEBIT_OUT_DTYPE(out_dtype)},
    {MOEBIT_INPUT("gemm2_permuted", call.rows), .flags = MOEBIT_REQUIRED},
    {MOEBIT_INPUT("expanded_idx_to_permuted_idx", call.row_map),
     .flags = MOEBIT_REQUIRED | MOEBIT_AS_I32},
    {MOEBIT_INPUT("expert_weights", call.weights)},
    {0},
};

static void defaults(void *given)
{
    arguments *args = given;
    moebit_finalize_defaults(&args->call, sizeof args->call);
}

static bool is_allreduce(moebit_finalize_variant variant)
{
    return variant == MOEBIT_FINALIZE_TRTLLM_ALLREDUCE ||
           variant == MOEBIT_FINALIZE_CUTEDSL_ALLREDUCE;
}

static bool has_last_norm(const moebit_finalize_args *finalize)
{
    if (finalize->variant == MOEBIT_FINALIZE_BOUNDARY)
        return finalize->next_eps >= 0 && moebit_present(&finalize->residual);
    return is_allreduce(finalize->variant) || (moebit_finalize_is_plain_sum(finalize->variant) &&
                                               finalize->norm_variant != MOEBIT_NORM_NONE);
}

void moebit_finalizer_outputs(moebit_runner *runner, moebit_finalize_args *finalize,
                              moebit_tensor rows)
{
    if (moebit_finalize_is_plain_sum(finalize->variant) && moebit_present(&finalize->norm_weight) &&
        !moebit_file_get(runner->file, "norm_variant"))
        finalize->norm_variant = MOEBIT_NORM_SINGLE_ROUNDING;
    if (moebit_present(&finalize->residual))
        finalize->residual_out = moebit_runner_output(runner, "out.residual", rows, 0);
    if (has_last_norm(finalize))
        finalize->norm_out = moebit_runner_output(runner, "out.norm", rows, 0);
}

static void run(moebit_runner *runner, void *given)
{
    arguments *args = given;
    moebit_finalize_args *call = &args->call;
    call->numerics = runner->numerics;
    moebit_drop_unread(runner);
    if (!moebit_runner_has_rank(runner, "expanded_idx_to_permuted_idx", &call->row_map, 2, 3))
        return;
    int64_t width = moebit_tensor_cols(&call->rows);
    int64_t hidden = moebit_file_get(runner->file, "hidden_size") ? args->hidden_size : width;
    if (hidden > width)
        moebit_runner_refuse(
            runner, "hidden_size (%" PRId64 ") exceeds the %" PRId64 " columns of gemm2_permuted",
            hidden, width);
    moebit_dtype dtype =
        call->rows.dtype == MOEBIT_DTYPE_F16 ? MOEBIT_DTYPE_F16 : MOEBIT_DTYPE_BF16;
    moebit_tensor rows = moebit_tensor_2d(NULL, args->out_dtype ? args->out_dtype : dtype,
                                          call->row_map.shape[call->row_map.rank - 2], hidden);
    bool inner = !moebit_finalize_is_plain_sum(call->variant) && moebit_present(&call->residual);
    call->y = moebit_runner_output(runner, "out.y", rows, inner ? MOEBIT_OPTIONAL : 0);
    moebit_finalizer_outputs(runner, call, rows);
    MOEBIT_RUNNER_CALL(runner, moebit_finalize, call);
}

/* Resets the drawn options that the variant does not have. */
static void fit(moebit_finalize_args *call, bool with_residual)
{
    moebit_finalize_args plain;
    moebit_finalize_defaults(&plain, sizeof plain);
    bool boundary = call->variant == MOEBIT_FINALIZE_BOUNDARY;
    bool expert_norm = call->variant == MOEBIT_FINALIZE_EXPERT_NORM;
    if (!boundary)
        call->post_eps = plain.post_eps;
    if (!boundary || !with_residual) {
        call->next_eps = plain.next_eps;
        call->branch_scale = call->residual_scale = 1;
    }
    if (boundary || expert_norm)
        call->norm_variant = MOEBIT_NORM_NONE;
    if (expert_norm)
        call->routed_scale = 1;
    if (boundary || call->norm_variant == MOEBIT_NORM_ROUND_THEN_WEIGHT) {
        call->gain_center = 0;
        call->weight_before_norm = false;
    }
}

static void make_norm_weight(moebit_generator *generator, const char *name, float center)
{
    moebit_dtype dtype = moebit_draw_float_type(generator, MOEBIT_DTYPE_BF16);
    if (!moebit_draw_one_in(generator, 5, false))
        moebit_make_around(generator, name, moebit_tensor_1d(NULL, dtype, generator->shape.hidden),
                           center, 0.3f);
}

void moebit_make_finalizer(moebit_generator *generator, moebit_finalize_args *finalize,
                           int64_t ranks, int64_t slots)
{
    moebit_finalize_variant variant = finalize->variant;
    bool boundary = variant == MOEBIT_FINALIZE_BOUNDARY;
    bool expert_norm = variant == MOEBIT_FINALIZE_EXPERT_NORM;
    bool usual = boundary || moebit_key_given(generator, "residual_rounding");
    bool with_residual =
        is_allreduce(variant) || (!expert_norm && moebit_draw_one_in(generator, 2, usual));
    if (generator->randomized)
        fit(finalize, with_residual);

    moebit_dtype dtype = moebit_draw_float_type(generator, MOEBIT_DTYPE_BF16);
    moebit_tensor rows = moebit_tensor_2d(NULL, dtype, generator->tokens, generator->shape.hidden);
    if (with_residual)
        moebit_make_values(generator, "residual", rows, 1);
    if (ranks > 1)
        rows = moebit_tensor_3d(NULL, dtype, ranks, generator->tokens, generator->shape.hidden);
    if (!boundary && !expert_norm && moebit_draw_one_in(generator, 3, false))
        moebit_make_values(generator, "shared_output", rows, 0.5f);
    if (!boundary &&
        (!moebit_finalize_is_plain_sum(variant) || finalize->norm_variant != MOEBIT_NORM_NONE))
        make_norm_weight(generator, "norm_weight", 1 - finalize->gain_center);
    if (finalize->post_eps >= 0)
        make_norm_weight(generator, "post_weight", 1);
    if (finalize->next_eps >= 0)
        make_norm_weight(generator, "next_weight", 1);
    if (variant == MOEBIT_FINALIZE_CUTEDSL_ATOMIC && moebit_draw_one_in(generator, 2, false))
        moebit_make_noise(generator, "arrival",
                          moebit_tensor_2d(NULL, MOEBIT_DTYPE_I32, generator->tokens, slots));
}

static void make(moebit_generator *generator, void *given)
{
    arguments *args = given;
    moebit_shape *shape = &generator->shape;
    int64_t step = moebit_draw_one_in(generator, 2, false) ? 8 : 1;
    int64_t most = moebit_draw_one_in(generator, 20, false) ? 8500 : 300;
    if (args->hidden_size == 0)
        args->hidden_size = (int32_t)moebit_draw_width(generator, step, most, shape->hidden);
    shape->hidden = args->hidden_size;
    bool one_rank = moebit_finalize_is_plain_sum(args->call.variant) ||
                    args->call.variant == MOEBIT_FINALIZE_BOUNDARY;
    int64_t ranks = one_rank ? 1 : moebit_draw(generator, 1, 5, 2);
    int64_t slots = moebit_draw(generator, 1, most > 300 ? 2 : 9, shape->top_k);
    int64_t rows =
        generator->tokens * slots + moebit_draw(generator, 0, 5, generator->poisoned ? 5 : 0);
    int64_t width =
        shape->hidden + (moebit_draw_one_in(generator, 4, generator->poisoned) ? 24 : 0);

    moebit_dtype dtype = moebit_draw_float_type(generator, MOEBIT_DTYPE_BF16);
    moebit_make_values(generator, "gemm2_permuted",
                       moebit_tensor_3d(NULL, dtype, ranks, rows, width), 1);
    moebit_make_row_map(generator, "expanded_idx_to_permuted_idx",
                        moebit_tensor_3d(NULL, MOEBIT_DTYPE_I32, ranks, generator->tokens, slots),
                        rows);
    moebit_poison_rows(generator, shape->hidden);
    dtype = moebit_draw_float_type(generator, MOEBIT_DTYPE_BF16);
    if (!moebit_draw_one_in(generator, 5, false))
        moebit_make_around(generator, "expert_weights",
                           moebit_tensor_2d(NULL, dtype, generator->tokens, slots),
                           1 / (float)slots, 0.8f / (float)slots);
    moebit_make_finalizer(generator, &args->call, ranks, slots);
}

const moebit_operation moebit_finalize_operation = {
    .name = "finalize",
    .arguments_size = sizeof(arguments),
    .groups = {{fields, 0}, {moebit_finalizer_fields, 0}},
    .numerics = MOEBIT_READS_COMBINE | MOEBIT_READS_NORM,
    .rounds = 900,
    .defaults = defaults,
    .run = run,
    .make = make,
};
