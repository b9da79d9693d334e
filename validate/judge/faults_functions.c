/* Faults of the activation and of the norms. */
#include "validate/judge/faults.h"

#define OAI_ALPHA 1.702f

/* A constant of the activation is a key, or a tensor of the same name. */
static bool drop_constant(moebit_trial *trial, const char *name)
{
    bool changed = moebit_file_find(trial->inputs, name) != NULL;
    moebit_file_remove(trial->inputs, name);
    changed |= moebit_change_key(trial, name, NULL);
    trial->reweighted |= changed;
    return changed;
}

static bool drop_limit(moebit_trial *trial)
{
    return drop_constant(trial, "swiglu_limit");
}

static bool drop_offset(moebit_trial *trial)
{
    return drop_constant(trial, "swiglu_beta");
}

static bool exchange_betas(moebit_trial *trial)
{
    static const char *const names[] = {"situ_beta", "situ_linear_beta"};
    const moebit_file *right = trial->claim->inputs;
    if (moebit_choice_key(right, "activation", "activation", 0) != MOEBIT_ACTIVATION_SITU)
        return false;
    for (int i = 0; i < 2; i++) {
        moebit_change_key(trial, names[i], moebit_file_get(right, names[!i]));
        moebit_put_tensor(trial->inquiry, trial->inputs, names[i],
                          moebit_tensor_named(trial->inquiry, right, names[!i]));
    }
    return trial->reweighted = true;
}

static bool replace_function(moebit_trial *trial)
{
    const char *name = moebit_choice_name("activation", (int)moebit_parameter_of(trial));
    return trial->reweighted = moebit_change_key(trial, "activation", name);
}

static bool replace_alpha(moebit_trial *trial)
{
    int kind = moebit_choice_key(trial->inputs, "activation", "activation", 0);
    float alpha = moebit_parameter_of(trial);
    if (kind > MOEBIT_ACTIVATION_SWIGLU_OAI ||
        moebit_number_key(trial->inputs, "swiglu_alpha", 1) == alpha)
        return false;
    drop_constant(trial, "swiglu_alpha");
    moebit_change_key(trial, "activation", "swiglu_oai");
    moebit_put_number(trial->inquiry, trial->inputs, "swiglu_alpha", alpha);
    return trial->reweighted = true;
}

static bool judges_a_norm(const moebit_trial *trial)
{
    return trial->step == MOEBIT_STEP_NORM || strcmp(trial->claim->name, "out.norm") == 0;
}

static bool replace_eps(moebit_trial *trial)
{
    float right = moebit_number_key(trial->inputs, "eps", 1e-6f);
    moebit_put_number(trial->inquiry, trial->inputs, "eps", moebit_parameter_of(trial));
    return judges_a_norm(trial) && right != moebit_parameter_of(trial);
}

static bool add_eps_outside(moebit_trial *trial)
{
    if (trial->step != MOEBIT_STEP_NORM || strcmp(trial->claim->name, "out.y") != 0 ||
        moebit_result_format(trial->claim) != MOEBIT_FORMAT_NONE ||
        moebit_number_key(trial->inputs, "column_shards", 1) > 1)
        return false;
    const char *normalised =
        moebit_file_find(trial->results, "out.residual") ? "out.residual" : NULL;
    moebit_tensor x =
        normalised ? moebit_edit_result(trial, normalised) : moebit_edit_wide(trial, "x");
    moebit_tensor y = moebit_edit_result(trial, "out.y");
    double eps = moebit_number_key(trial->inputs, "eps", 0);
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

static bool shift_gain(moebit_trial *trial)
{
    moebit_tensor weight =
        moebit_edit_wide(trial, trial->step == MOEBIT_STEP_NORM ? "weight" : "norm_weight");
    float center = moebit_number_key(trial->inputs, "gain_center", 0);
    for (int64_t i = 0; weight.data && i < moebit_count_elements(&weight); i++)
        ((float *)weight.data)[i] += center != 0 ? -center : 1;
    return weight.data && judges_a_norm(trial);
}

static bool move_gain(moebit_trial *trial)
{
    bool before = moebit_flag_key(trial->inputs, "weight_before_norm", false);
    moebit_change_key(trial, trial->step == MOEBIT_STEP_NORM ? "variant" : "norm_variant",
                      "single_rounding");
    moebit_change_key(trial, "weight_before_norm", before ? "0" : "1");
    return judges_a_norm(trial);
}

#define NORMS (MOEBIT_AT(FINALIZE) | MOEBIT_AT(NORM))
#define ACTIVATION(id, change, parameter, text)                         \
    {                                                                   \
        id, MOEBIT_AT(ACTIVATION), change, NULL, parameter, text, false \
    }
#define EPS(value)                                                                       \
    {                                                                                    \
        "N1", NORMS, replace_eps, NULL, value##f, "the norm's epsilon is " #value, false \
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
    {"N1", NORMS, NULL, add_eps_outside, 0, "the norm's epsilon is added outside the root", false},
    {"N2", NORMS, shift_gain, NULL, 0, "the gain is w where 1 + w is meant, or the reverse", false},
    {"N3", NORMS, move_gain, NULL, 0, "the gain is applied on the wrong side of the statistic",
     false},
    {0},
};
