/* Marlin widens NVFP4 weights without restoring their exponent, so its sums carry 2^-119. In GEMM2
 * they are rounded to BF16 at that size, and the global scale follows with the router weight. */
#include "validate/judge/faults/faults.h"

/* Its preparation raises all block scales by the power of two that the largest has room for. */
static float carried_scale(const moebit_tensor *block_scales)
{
    uint8_t largest = 1;
    for (int64_t i = 0; i < moebit_count_elements(block_scales); i++)
        largest = (uint8_t)moebit_most(largest, ((const uint8_t *)block_scales->data)[i] & 0x7F);
    return ldexpf(0x1p-119f, ilogbf(MOEBIT_E4M3_MAX /
                                    moebit_e4m3_decode((uint8_t)moebit_least(largest, 0x7E))));
}

static bool round_small_sums(moebit_recomputation *run)
{
    if (!run->judge->layer || moebit_format_key(run, "format") != MOEBIT_FORMAT_NVFP4 ||
        moebit_format_key(run, "act_format") != MOEBIT_FORMAT_BF16 ||
        moebit_file_find(run->inputs, "w2_bias"))
        return false;
    moebit_change_key(run, "router_weight_at", "row");
    if (run->step != MOEBIT_STEP_GEMM2)
        return false;
    moebit_tensor ids = moebit_input(run, "topk_ids"), blocks = moebit_input(run, "w2_scale");
    moebit_tensor weights = moebit_edit_wide(run, "topk_weights");
    moebit_tensor globals = moebit_edit_wide(run, "w2_global_scale");
    if (!ids.data || !blocks.data || !weights.data || !globals.data)
        return false;
    const float carried = carried_scale(&blocks);
    const int64_t experts = moebit_count_elements(&globals);
    for (int64_t route = 0; route < moebit_count_elements(&weights); route++) {
        const int64_t expert = (int64_t)moebit_element_value(&ids, route);
        if (expert >= 0 && expert < experts)
            ((float *)weights.data)[route] *= ((const float *)globals.data)[expert] / carried;
    }
    for (int64_t expert = 0; expert < experts; expert++)
        ((float *)globals.data)[expert] = carried;
    return run->reweighted = true;
}

const moebit_fault_model moebit_marlin_faults[] = {
    {"G5", MOEBIT_AT(GEMM2) | MOEBIT_AT(FINALIZE), round_small_sums, NULL, 0,
     "GEMM2's smallest sums lose bits as BF16 subnormals, as Marlin's do by design",
     MOEBIT_FAULT_INCONCLUSIVE | MOEBIT_FAULT_WHOLE},
    {0},
};
