#include "tests/comm/finalize_args.h"

#include "tests/support/samples.h"

static moebit_tensor gains(int64_t hidden)
{
    return uniform(new_vector(MOEBIT_DTYPE_BF16, hidden), 0.5f, 1.5f);
}

moebit_finalize_args new_finalize_args(moebit_finalize_variant variant, bool plain, int64_t tokens,
                                       int64_t hidden)
{
    moebit_finalize_args args;
    moebit_finalize_defaults(&args, sizeof args);
    args.variant = variant;
    args.y = new_matrix(MOEBIT_DTYPE_BF16, tokens, hidden);
    if (variant == MOEBIT_FINALIZE_EXPERT_NORM) {
        args.norm_weight = gains(hidden);
        args.gain_center = 0.25f;
        args.weight_before_norm = true;
    }
    if (plain)
        return args;
    args.routed_scale = 1.37f;
    args.residual = normal(new_like(args.y), 1);
    args.residual_out = new_like(args.y);
    if (variant == MOEBIT_FINALIZE_EXPERT_NORM)
        return args;
    args.norm_out = new_like(args.y);
    if (variant != MOEBIT_FINALIZE_BOUNDARY) {
        args.norm_variant = MOEBIT_NORM_SINGLE_ROUNDING;
        args.norm_weight = gains(hidden);
        return args;
    }
    args.post_eps = 1e-5f, args.next_eps = 1e-6f;
    args.branch_scale = 0.173f, args.residual_scale = 0.937f;
    args.post_weight = gains(hidden);
    args.next_weight = gains(hidden);
    return args;
}

moebit_finalize_args with_fresh_outputs(moebit_finalize_args args, int64_t tokens)
{
    const int64_t hidden = cols_of(args.y);
    args.y = strided(new_matrix(args.y.dtype, tokens, hidden));
    args.residual_out = new_matrix(args.residual_out.dtype, tokens, hidden);
    args.norm_out = new_matrix(args.norm_out.dtype, tokens, hidden);
    return args;
}

void stage_finalize(moebit_finalize_args *args)
{
    moebit_tensor *const tensors[] = {&args->rows,        &args->row_map,       &args->weights,
                                      &args->residual,    &args->shared_output, &args->norm_weight,
                                      &args->post_weight, &args->next_weight,   &args->y,
                                      &args->norm_out,    &args->residual_out,  &args->arrival};
    for (int i = 0; i < COUNT(tensors); i++)
        stage(tensors[i]);
}

void finish_by_norms(moebit_finalize_args args, moebit_tensor sum)
{
    args.rows = sum;
    args.row_map = new_matrix(MOEBIT_DTYPE_I32, rows_of(sum), 1);
    for (int token = 0; token < rows_of(sum); token++)
        set(args.row_map, token, 0, (float)token);
    args.weights = args.shared_output = ABSENT;
    args.routed_scale = 1;
    if (args.variant == MOEBIT_FINALIZE_EXPERT_NORM) {
        args.norm_weight = ABSENT;
        args.gain_center = 0;
        args.weight_before_norm = false;
    }
    if (args.variant != MOEBIT_FINALIZE_BOUNDARY)
        args.variant = MOEBIT_FINALIZE_CUTEDSL_TWO_STAGE;
    assert_ok(moebit_finalize(context, &args));
}

void assert_same_outputs(moebit_finalize_args got, moebit_finalize_args want, moebit_range rows)
{
    assert_same("y", got.y, rows_in(want.y, rows));
    assert_same("residual_out", got.residual_out, rows_in(want.residual_out, rows));
    assert_same("norm_out", got.norm_out, rows_in(want.norm_out, rows));
}
