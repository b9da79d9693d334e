/* Faults of routing, and of how its weights are applied. */
#include "validate/judge/faults/faults.h"

static float routed_factor(const moebit_recomputation *run)
{
    return moebit_number_key(run->result->inputs, "routed_scaling_factor", 1);
}

static int64_t routed_slots(const moebit_recomputation *run, const moebit_tensor *weights)
{
    int64_t shared = moebit_count_key(run->inputs, "num_shared_experts");
    return moebit_tensor_cols(weights) - (run->judge->layer ? 0 : shared);
}

static bool misapply_factor(moebit_recomputation *run)
{
    float factor = powf(routed_factor(run), moebit_parameter_of(run));
    moebit_tensor weights = moebit_edit_result(run, "out.topk_weights");
    int64_t slots = routed_slots(run, &weights);
    for (int64_t i = 0; weights.data && i < moebit_count_elements(&weights); i++)
        if (i % moebit_tensor_cols(&weights) < slots)
            ((float *)weights.data)[i] *= factor;
    return factor != 1;
}

/* The parameter is the power of the factor that is applied. */
static bool misapply_output_scale(moebit_recomputation *run)
{
    float scale = moebit_number_key(run->inputs, "routed_scale", 1);
    float factor = scale;
    if (moebit_flag_key(run->inputs, "apply_routed_scale_to_output", false))
        factor *= routed_factor(run);
    moebit_put_number(run->judge, run->inputs, "routed_scale",
                      scale * powf(factor, moebit_parameter_of(run)));
    return factor != 1;
}

static bool misread_bias(moebit_recomputation *run)
{
    moebit_tensor bias = moebit_input(run, "routing_bias"), read = bias;
    if (!bias.data)
        return false;
    read.dtype = bias.dtype == MOEBIT_DTYPE_F32 ? MOEBIT_DTYPE_BF16 : MOEBIT_DTYPE_F32;
    read = moebit_new_tensor(run->judge, &run->pool, read);
    if (read.data)
        memcpy(read.data, bias.data, (size_t)moebit_count_elements(&bias) * sizeof(uint16_t));
    moebit_put_tensor(run->judge, run->inputs, "routing_bias", read);
    return true;
}

static bool lose_bias(moebit_recomputation *run)
{
    return moebit_edit(run, "routing_bias").data &&
           (moebit_file_remove(run->inputs, "routing_bias"), true);
}

/* Which experts such a token gets depends on the kernel, so any result is allowed. */
static bool fail_without_positive_score(moebit_recomputation *run)
{
    /* Stored weights are judged once the stored experts were found right. */
    if (run->result->first != MOEBIT_STEP_ROUTE ||
        (strcmp(run->result->name, "out.topk_weights") == 0 &&
         moebit_file_find(run->result->file, "out.topk_ids")))
        return false;
    moebit_tensor logits = moebit_logits_of(run->judge, &run->pool, run->result->inputs);
    int64_t experts = moebit_tensor_cols(&logits);
    bool any = false;
    for (int64_t token = 0; logits.data && token < run->result->tokens; token++) {
        bool positive = false;
        for (int64_t expert = 0; expert < experts; expert++)
            positive |= ((float *)logits.data)[token * experts + expert] > 0;
        any |= run->unpredicted[token] = !positive;
    }
    return any;
}

/* In a layer's output it can be checked that those tokens went to other experts. */
static bool check_their_experts(moebit_recomputation *run)
{
    return run->step == MOEBIT_STEP_FINALIZE && moebit_fit_other_experts(run);
}

static bool renormalize(moebit_recomputation *run)
{
    moebit_tensor weights = moebit_edit_result(run, "out.topk_weights");
    int64_t slots = routed_slots(run, &weights);
    float total = moebit_number_key(run->inputs, "routed_scaling_factor", 1);
    bool changed = false;
    for (int64_t token = 0; weights.data && token < run->result->tokens; token++) {
        float *row = (float *)weights.data + token * moebit_tensor_cols(&weights), sum = 0;
        for (int64_t slot = 0; slot < slots; slot++)
            sum += row[slot];
        changed |= fabsf(sum / total - 1) > 0x1p-7f;
        for (int64_t slot = 0; slot < slots; slot++)
            row[slot] *= total / sum;
    }
    return changed;
}

/* Each weight is its expert's score as it was before the chosen ones were normalised. */
static bool skip_renormalizing(moebit_recomputation *run)
{
    moebit_tensor logits = moebit_logits_of(run->judge, &run->pool, run->inputs);
    moebit_tensor weights = moebit_edit_result(run, "out.topk_weights");
    const int32_t *ids = moebit_edit_result(run, "out.topk_ids").data;
    int64_t experts = moebit_tensor_cols(&logits), slots = routed_slots(run, &weights);
    float factor = moebit_number_key(run->inputs, "routed_scaling_factor", 1);
    for (int64_t token = 0; logits.data && ids && token < run->result->tokens; token++) {
        const float *row = (float *)logits.data + token * experts;
        for (int64_t slot = 0; slot < slots; slot++) {
            int64_t at = token * moebit_tensor_cols(&weights) + slot;
            float sum = moebit_parameter_of(run) ? 1 + expf(-row[ids[at]]) : 0;
            for (int64_t other = 0; !moebit_parameter_of(run) && other < experts; other++)
                sum += expf(row[other] - row[ids[at]]);
            ((float *)weights.data)[at] = factor / sum;
        }
    }
    return logits.data != NULL;
}

static bool move_weight(moebit_recomputation *run)
{
    static const char key[] = "router_weight_on_input";
    int place = (int)moebit_parameter_of(run);
    return run->judge->layer && place != moebit_choice_key(run->inputs, key, key, 0) &&
           moebit_change_key(run, key, moebit_choice_name(key, place));
}

static bool drop_last_slot(moebit_recomputation *run)
{
    bool layer = run->judge->layer;
    moebit_tensor slots = layer ? moebit_edit_wide(run, "topk_ids")
                                : moebit_edit_wide(run, "expanded_idx_to_permuted_idx");
    for (int64_t row = 0; slots.data && row < moebit_tensor_rows(&slots); row++)
        ((int32_t *)slots.data)[(row + 1) * moebit_tensor_cols(&slots) - 1] = -1;
    return true;
}

static bool leave_bias_unweighted(moebit_recomputation *run)
{
    moebit_judge_state *judge = run->judge;
    moebit_tensor bias = moebit_input(run, "w2_bias"), ids = moebit_input(run, "topk_ids");
    moebit_tensor weights = moebit_input(run, "topk_weights");
    if (!judge->layer || !bias.data || moebit_file_find(run->inputs, "latent_w2"))
        return false;
    moebit_tensor y = moebit_edit_result(run, "out.y");
    int64_t hidden = moebit_tensor_cols(&y), top_k = moebit_tensor_cols(&ids);
    for (int64_t route = 0; y.data && route < moebit_count_elements(&ids); route++) {
        int64_t expert =
            moebit_place_of(judge, run->inputs, (int64_t)moebit_element_value(&ids, route));
        double excess = 1 - moebit_element_value(&weights, route);
        for (int64_t col = 0; expert >= 0 && col < hidden; col++)
            ((float *)y.data)[route / top_k * hidden + col] +=
                (float)(excess * moebit_element_value(&bias, expert * hidden + col));
    }
    return true;
}

#define ROUTE MOEBIT_AT(ROUTE)
#define FINALIZE MOEBIT_AT(FINALIZE)

const moebit_fault_model moebit_routing_faults[] = {
    {"R1", ROUTE, NULL, misapply_factor, -1, "the routed scaling factor is left out", 0},
    {"R1", ROUTE, NULL, misapply_factor, 1, "the routed scaling factor is applied twice", 0},
    {"R1", FINALIZE, misapply_output_scale, NULL, -1, "the routed sum is not scaled", 0},
    {"R1", FINALIZE, misapply_output_scale, NULL, 1, "the routed sum is scaled twice", 0},
    {"R2", ROUTE, misread_bias, NULL, 0, "the routing bias is read as another type", 0},
    {"R3", ROUTE, lose_bias, NULL, 0, "the routing bias is not loaded", 0},
    {"R4", ROUTE | FINALIZE, fail_without_positive_score, check_their_experts, 1,
     "top-k fails where no logit is positive", 0},
    {"R5", ROUTE, NULL, renormalize, 0, "the weights are renormalized, but should not be", 0},
    {"R5", ROUTE, NULL, skip_renormalizing, 0, "the softmax weights are not renormalized", 0},
    {"R5", ROUTE, NULL, skip_renormalizing, 1, "the sigmoid weights are not renormalized", 0},
    {"R6", MOEBIT_EXPERTS, move_weight, NULL, MOEBIT_WEIGHT_ON_INPUT_NONE,
     "the routing weight is applied to the expert's output", 0},
    {"R6", MOEBIT_EXPERTS, move_weight, NULL, MOEBIT_WEIGHT_ON_INPUT_X,
     "the routing weight is applied to the expert's input", 0},
    {"R6", MOEBIT_EXPERTS, move_weight, NULL, MOEBIT_WEIGHT_ON_INPUT_ACCUMULATOR,
     "the routing weight is applied to GEMM1's sums", 0},
    {"R7", FINALIZE, drop_last_slot, NULL, 0, "the last slot is left out of the sum", 0},
    {"D3", FINALIZE, NULL, leave_bias_unweighted, 0,
     "the down bias is not multiplied by the routing weight", 0},
    {0},
};
