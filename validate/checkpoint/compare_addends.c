/* What is added to a sum or clamps it: the biases and the constants of the activation. */
#include "validate/checkpoint/compare.h"

#include "common/options/activations.h"

#include <inttypes.h>

#define UNDIVIDED "; the division by the scale of the sums is left out"

static void expect_constant(moebit_comparison *c, int32_t slot, const char *name,
                            const moebit_parameter *parameter, double stored, double unit)
{
    double got = moebit_present(&parameter->per_expert)
                     ? moebit_slot_value(c, &parameter->per_expert, slot, 0)
                     : parameter->value;
    bool undivided = moebit_near(got, stored);
    if (!moebit_near(got, stored / unit))
        moebit_defect_add(&c->defects, undivided ? "S4" : "", name, c->experts[slot],
                          "it is %.9g, not %.9g%s", got, stored / unit, undivided ? UNDIVIDED : "");
}

/* Counts the entries that are not the stored bias over `units`. Without data they are zeros. */
static int64_t count_others(const moebit_stored_expert *expert, moebit_gemm_parts parts,
                            const moebit_tensor *bias, const double *units)
{
    int64_t band = moebit_count_elements(bias) / parts.count, count = 0;
    for (int part = parts.first, i = 0; i < parts.count; part++, i++) {
        const moebit_linear *linear = &expert->parts[part];
        int64_t stored_rows = moebit_linear_has(linear, MOEBIT_ROLE_BIAS) ? linear->rows : 0;
        for (int64_t row = 0; row < (bias->data ? band : stored_rows); row++) {
            double got = bias->data ? moebit_element_value(bias, i * band + row) : 0;
            double stored =
                row < stored_rows ? moebit_linear_value(linear, MOEBIT_ROLE_BIAS, row, 0) : 0;
            count += stored == 0 ? got != 0 : !moebit_near(got, stored / units[part]);
        }
    }
    return count;
}

static moebit_status compare_bias(moebit_comparison *c, int32_t slot, int gemm, const double *units,
                                  moebit_error *error)
{
    static const double ones[] = {1, 1, 1};
    const moebit_tensor *stack = gemm ? &c->given->weights.w2_bias : &c->given->weights.w13_bias;
    const moebit_stored_expert *expert = &c->layer.experts[c->experts[slot]];
    moebit_gemm_parts parts = moebit_parts_of_gemm(&c->layer, gemm);
    moebit_arrange_args args = moebit_claimed_layout(c, gemm);
    args.block_bytes = 0;
    args.bias =
        moebit_tensor_2d(NULL, stack->dtype, 1, gemm ? c->hidden : parts.count * c->intermediate);
    if (moebit_present(stack)) {
        args.arranged_bias = moebit_slot_of(c, stack, slot);
        MOEBIT_PROPAGATE(moebit_file_add(c->buffers, "bias", &args.bias, error));
        MOEBIT_PROPAGATE(
            moebit_context_status(c->context, moebit_arrange(c->context, &args), error));
    }
    int64_t count = count_others(expert, parts, &args.bias, units);
    if (count == 0)
        return MOEBIT_OK;
    const char *id = "", *cause = "";
    if (!moebit_present(stack)) {
        cause = "; the case has no bias";
    } else if (count_others(expert, parts, &args.bias, ones) == 0) {
        id = "S4";
        cause = UNDIVIDED;
    } else if (count_others(expert, parts, &args.arranged_bias, units) == 0) {
        id = "L2";
        cause = "; they have not moved with their rows";
    }
    moebit_defect_add(&c->defects, id, gemm ? "w2_bias" : "w13_bias", c->experts[slot],
                      "%" PRId64 " entries differ%s", count, cause);
    return MOEBIT_OK;
}

moebit_status moebit_compare_addends(moebit_comparison *c, int32_t slot, const double *units,
                                     moebit_error *error)
{
    const moebit_weights_args *w = &c->given->weights;
    const moebit_nonlinearity *own = &c->layer.model.activation;
    const moebit_activation kind = own->kind;
    if (w->activation == kind && moebit_activation_has(kind, MOEBIT_READS_ALPHA_BETA)) {
        expect_constant(c, slot, "swiglu_alpha", &w->swiglu_alpha, own->swiglu_alpha, 1);
        expect_constant(c, slot, "swiglu_beta", &w->swiglu_beta, own->swiglu_beta,
                        units[MOEBIT_PART_UP]);
    }
    if (w->activation == kind && moebit_activation_has(kind, MOEBIT_READS_LIMIT))
        expect_constant(c, slot, "swiglu_limit", &w->swiglu_limit, own->swiglu_limit,
                        units[MOEBIT_PART_GATE]);
    if (w->activation == kind && moebit_activation_has(kind, MOEBIT_READS_CAPS)) {
        expect_constant(c, slot, "situ_beta", &w->situ_beta, own->situ_beta, 1);
        expect_constant(c, slot, "situ_linear_beta", &w->situ_linear_beta, own->situ_linear_beta,
                        1);
    }
    MOEBIT_PROPAGATE(compare_bias(c, slot, 0, units, error));
    return compare_bias(c, slot, 1, units, error);
}
