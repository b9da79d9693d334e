/* Which options and tensors each variant of finalize takes. */
#include "common/ops/finalize.h"
#include "common/ops/norm.h"
#include "common/options/unread.h"
#include "common/runtime/shapes.h"

static const char *variant_name(const moebit_finalize_args *args)
{
    return moebit_choice_name("finalize_variant", (int)args->variant);
}

static bool check_tensors(moebit_context *context, moebit_finalize_plan *plan)
{
    const moebit_finalize_args *args = &plan->args;
    const int64_t tokens = plan->tokens, hidden = plan->hidden;
    const moebit_tensor *output = moebit_finalize_output(args);
    if (!moebit_present(output))
        return moebit_invalid(context, "y is missing");
    if (!moebit_expect_tensor(context, "the output", output, MOEBIT_FLOATS))
        return false;
    plan->rounding = output->dtype;
    const unsigned outputs = MOEBIT_ONLY(output->dtype) | MOEBIT_OPTIONAL;
    const unsigned floats = MOEBIT_FLOATS | MOEBIT_OPTIONAL;
    return moebit_expect_matrix(context, "y", &args->y, outputs, tokens, hidden) &&
           moebit_expect_matrix(context, "residual_out", &args->residual_out, outputs, tokens,
                                hidden) &&
           moebit_expect_matrix(context, "norm_out", &args->norm_out, outputs, tokens, hidden) &&
           moebit_expect_matrix(context, "arrival", &args->arrival, MOEBIT_I32 | MOEBIT_OPTIONAL,
                                tokens, plan->slots) &&
           moebit_expect_matrix(context, "shared_output", &args->shared_output, floats,
                                plan->ranks * tokens, hidden) &&
           moebit_expect_matrix(context, "residual", &args->residual, floats, tokens, hidden) &&
           moebit_expect_flat(context, "norm_weight", &args->norm_weight, floats, hidden) &&
           moebit_expect_flat(context, "post_weight", &args->post_weight, floats, hidden) &&
           moebit_expect_flat(context, "next_weight", &args->next_weight, floats, hidden) &&
           (moebit_present(&args->residual) ||
            moebit_expect_absent(context, "residual_out", &args->residual_out,
                                 "without a residual"));
}

static bool check_switched_norm(moebit_context *context, const char *eps_name, float eps,
                                const char *weight_name, const moebit_tensor *weight)
{
    if (eps != MOEBIT_NO_NORM)
        return moebit_expect_eps(context, eps_name, eps);
    return !moebit_present(weight) || moebit_invalid(context, "%s needs %s", weight_name, eps_name);
}

static bool check_boundary(moebit_context *context, const moebit_finalize_args *args)
{
    if (!moebit_norm_rounds_once(args->norm_variant) || args->gain_center != 0 ||
        args->weight_before_norm)
        return moebit_invalid(context, "boundary has only plain single_rounding norms");
    if (args->next_eps != MOEBIT_NO_NORM && !moebit_present(&args->residual))
        return moebit_invalid(context, "next_eps needs a residual");
    return check_switched_norm(context, "post_eps", args->post_eps, "post_weight",
                               &args->post_weight) &&
           check_switched_norm(context, "next_eps", args->next_eps, "next_weight",
                               &args->next_weight) &&
           moebit_expect_absent(context, "norm_weight", &args->norm_weight, "to boundary") &&
           (args->next_eps != MOEBIT_NO_NORM ||
            moebit_expect_absent(context, "norm_out", &args->norm_out, "without next_eps"));
}

static bool check_norm(moebit_context *context, moebit_finalize_args *args)
{
    const char *unread = args->post_eps != MOEBIT_NO_NORM     ? "post_eps"
                         : args->next_eps != MOEBIT_NO_NORM   ? "next_eps"
                         : args->branch_scale != 1            ? "branch_scale"
                         : args->residual_scale != 1          ? "residual_scale"
                         : moebit_present(&args->post_weight) ? "post_weight"
                         : moebit_present(&args->next_weight) ? "next_weight"
                                                              : NULL;
    if (unread)
        return moebit_invalid(context, "%s belongs to the variant boundary, not to %s", unread,
                              variant_name(args));
    if (!moebit_expect_eps(context, "eps", args->eps))
        return false;
    if (args->variant == MOEBIT_FINALIZE_EXPERT_NORM) {
        if (!moebit_norm_rounds_once(args->norm_variant))
            return moebit_invalid(context, "expert_norm has only the single_rounding norm");
        args->norm_variant = MOEBIT_NORM_NONE;
        return moebit_expect_absent(context, "norm_out", &args->norm_out,
                                    "to expert_norm, which normalises before the sum");
    }
    if (moebit_finalize_has_ranks(args->variant)) {
        args->norm_variant = args->norm_variant ? args->norm_variant : MOEBIT_NORM_SINGLE_ROUNDING;
        args->residual_rounding = MOEBIT_ORDER_BEFORE;
        return moebit_present(&args->residual) ||
               moebit_invalid(context, "%s needs a residual", variant_name(args));
    }
    return args->norm_variant != MOEBIT_NORM_NONE ||
           (moebit_expect_absent(context, "norm_out", &args->norm_out, "without a norm_variant") &&
            moebit_expect_absent(context, "norm_weight", &args->norm_weight,
                                 "without a norm_variant"));
}

bool moebit_finalize_check(moebit_context *context, moebit_finalize_plan *plan)
{
    moebit_finalize_args *args = &plan->args;
    if (!moebit_expect_choice(context, "finalize_variant", (int)args->variant) ||
        !moebit_expect_choice(context, "order", (int)args->residual_rounding) ||
        !moebit_expect_gain(context, args->norm_variant, args->gain_center,
                            args->weight_before_norm) ||
        !check_tensors(context, plan))
        return false;
    if (plan->ranks != 1 && !moebit_finalize_has_ranks(args->variant))
        return moebit_invalid(context, "%s is for one rank, not %d", variant_name(args),
                              plan->ranks);
    const struct {
        const char *name;
        float value;
    } factors[] = {{"routed_scale", args->routed_scale},
                   {"branch_scale", args->branch_scale},
                   {"residual_scale", args->residual_scale}};
    for (size_t i = 0; i < sizeof factors / sizeof *factors; i++)
        if (!isfinite(factors[i].value))
            return moebit_invalid(context, "%s (%g) must be finite", factors[i].name,
                                  factors[i].value);
    moebit_unread unread = {0};
    moebit_unread_by_finalizer(args, plan->numerics.combine, &unread);
    if (!moebit_expect_read(context, &unread) ||
        !moebit_expect_vector(context, "norm_weight", &args->norm_weight) ||
        !moebit_expect_vector(context, "post_weight", &args->post_weight) ||
        !moebit_expect_vector(context, "next_weight", &args->next_weight))
        return false;
    if (!(args->variant == MOEBIT_FINALIZE_BOUNDARY ? check_boundary(context, args)
                                                    : check_norm(context, args)))
        return false;
    plan->numerics.combine = moebit_combine_of(args->variant, plan->numerics.combine);
    if (plan->numerics.combine == MOEBIT_COMBINE_ATOMIC)
        args->variant = MOEBIT_FINALIZE_CUTEDSL_ATOMIC;
    else if (args->variant == MOEBIT_FINALIZE_CUTEDSL_TWO_STAGE)
        args->variant = MOEBIT_FINALIZE_TRTLLM;
    return true;
}
