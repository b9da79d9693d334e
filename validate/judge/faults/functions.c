/* Faults of the activation and of the norms. */
#include "validate/judge/faults/faults.h"

#include "common/options/activations.h"

#define OAI_ALPHA 1.702f

/* A constant of the activation is a key, or a tensor of the same name. */
static bool drop_constant(moebit_recomputation *run, const char *name)
{
    bool changed = moebit_file_find(run->inputs, name) != NULL;
    moebit_file_remove(run->inputs, name);
    changed |= moebit_change_key(run, name, NULL);
    run->reweighted |= changed;
    return changed;
}

static bool drop_limit(moebit_recomputation *run)
{
    return drop_constant(run, "swiglu_limit");
}

static bool drop_offset(moebit_recomputation *run)
{
    return drop_constant(run, "swiglu_beta");
}

static bool exchange_betas(moebit_recomputation *run)
{
    static const char *const names[] = {"situ_beta", "situ_linear_beta"};
    const moebit_file *right = run->result->inputs;
    if (!moebit_activation_has(moebit_choice_key(right, "activation", "activation", 0),
                               MOEBIT_READS_CAPS))
        return false;
    for (int i = 0; i < 2; i++) {
        moebit_change_key(run, names[i], moebit_file_get(right, names[!i]));
        moebit_put_tensor(run->judge, run->inputs, names[i],
                          moebit_tensor_named(run->judge, right, names[!i]));
    }
    return run->reweighted = true;
}

static bool replace_function(moebit_recomputation *run)
{
    const char *name = moebit_choice_name("activation", (int)moebit_parameter_of(run));
    return run->reweighted = moebit_change_key(run, "activation", name);
}

static bool replace_alpha(moebit_recomputation *run)
{
    int kind = moebit_choice_key(run->inputs, "activation", "activation", 0);
    float alpha = moebit_parameter_of(run);
    if (!moebit_activation_has(kind, MOEBIT_IS_SWIGLU) ||
        moebit_number_key(run->inputs, "swiglu_alpha", 1) == alpha)
        return false;
    drop_constant(run, "swiglu_alpha");
    moebit_change_key(run, "activation", "swiglu_oai");
    moebit_put_number(run->judge, run->inputs, "swiglu_alpha", alpha);
    return run->reweighted = true;
}

static bool judges_a_norm(const moebit_recomputation *run)
{
    return run->step == MOEBIT_STEP_NORM || strcmp(run->result->name, "out.norm") == 0;
}

static bool replace_eps(moebit_recomputation *run)
{
    float right = moebit_number_key(run->inputs, "eps", 1e-6f);
    moebit_put_number(run->judge, run->inputs, "eps", moebit_parameter_of(run));
    return judges_a_norm(run) && right != moebit_parameter_of(run);
}

static bool add_eps_outside(moebit_recomputation *run)
{
    if (run->step != MOEBIT_STEP_NORM || strcmp(run->result->name, "out.y") != 0 ||
        moebit_result_format(run->result) != MOEBIT_FORMAT_NONE ||
        moebit_number_key(run->inputs, "column_shards", 1) > 1)
        return false;
    const char *normalised = moebit_file_find(run->results, "out.residual") ? "out.residual" : NULL;
    moebit_tensor x = normalised ? moebit_edit_result(run, normalised) : moebit_edit_wide(run, "x");
    moebit_tensor y = moebit_edit_result(run, "out.y");
    double eps = moebit_number_key(run->inputs, "eps", 0);
    int64_t cols = moebit_tensor_cols(&x);
    for (int64_t at = 0; x.data && y.data && at < moebit_count_elements(&x); at += cols) {
        double square = 0;
        for (int64_t col = 0; col < cols; col++)
            square += pow(((float *)x.data)[at + col], 2) / (double)cols;
        for (int64_t col = 0; col < cols; col++)
            ((float *)y.data)[at + col] *= (float)(sqrt(square + eps) / (sqrt(square) + eps));
    }
    return true;
}

static bool shift_gain(moebit_recomputation *run)
{
    moebit_tensor weight =
        moebit_edit_wide(run, run->step == MOEBIT_STEP_NORM ? "weight" : "norm_weight");
    float center = moebit_number_key(run->inputs, "gain_center", 0);
    for (int64_t i = 0; weight.data && i < moebit_count_elements(&weight); i++)
        ((float *)weight.data)[i] += center != 0 ? -center : 1;
    return weight.data && judges_a_norm(run);
}

static bool move_gain(moebit_recomputation *run)
{
    bool before = moebit_flag_key(run->inputs, "weight_before_norm", false);
    moebit_change_key(run, run->step == MOEBIT_STEP_NORM ? "variant" : "norm_variant",
                      "single_rounding");
    moebit_change_key(run, "weight_before_norm", before ? "0" : "1");
    return judges_a_norm(run);
}

#define NORMS (MOEBIT_AT(FINALIZE) | MOEBIT_AT(NORM))
#define ACTIVATION(id, change, parameter, text)                     \
    {                                                               \
        id, MOEBIT_AT(ACTIVATION), change, NULL, parameter, text, 0 \
    }
#define EPS(value)                                                                   \
    {                                                                                \
        "N1", NORMS, replace_eps, NULL, value##f, "the norm's epsilon is " #value, 0 \
    }

const moebit_fault_model moebit_function_faults[] = {
    ACTIVATION("A1", drop_limit, 0, "the clamp limit is ignored"),
    ACTIVATION("A2", exchange_betas, 0, "SiTU's two betas are exchanged"),
    ACTIVATION("A3", drop_offset, 0, "the offset on up is lost"),
    ACTIVATION("A4", replace_function, MOEBIT_ACTIVATION_SILU, "the gate function is SiLU"),
    ACTIVATION("A4", replace_function, MOEBIT_ACTIVATION_GELU, "the gate function is GELU"),
    ACTIVATION("A4", replace_function, MOEBIT_ACTIVATION_GELU_TANH,
               "the gate function is GELU by tanh"),
    ACTIVATION("A4", replace_alpha, 1, "the sigmoid's factor is 1"),
    ACTIVATION("A4", replace_alpha, OAI_ALPHA, "the sigmoid's factor is 1.702"),
    EPS(0.0),
    EPS(1e-8),
    EPS(1e-6),
    EPS(1e-5),
    EPS(1e-4),
    {"N1", NORMS, NULL, add_eps_outside, 0, "the norm's epsilon is added outside the root", 0},
    {"N2", NORMS, shift_gain, NULL, 0, "the gain is w where 1 + w is meant, or the reverse", 0},
    {"N3", NORMS, move_gain, NULL, 0, "the gain is applied on the wrong side of the statistic", 0},
    {0},
};
