/* The scheme hybrid, which each call turns into one of two others. */
#include "comm/layer.h"

/* What only one path could take would work until the batch crosses the threshold. */
static bool suits_both_paths(moebit_context *context, const moebit_layer_call *call)
{
    const moebit_moe_args *args = &call->plan.args;
    if (call->reduction.numerics.input_scales)
        return moebit_invalid(context, "the scheme hybrid chooses input_scales itself");
    if (args->first_stage != MOEBIT_STAGE_QUANTIZE)
        return moebit_invalid(context, "the scheme hybrid quantizes the tokens itself");
    return moebit_expect_absent(context, "expert_map", &args->expert_map, "to the scheme hybrid") &&
           moebit_expect_tensor(context, "x", &args->x, MOEBIT_FLOATS);
}

bool moebit_choose_hybrid_path(const moebit_comm *comm, moebit_layer_call *call)
{
    const moebit_moe_args *args = &call->plan.args;
    moebit_numerics *numerics = &call->reduction.numerics;
    if (!suits_both_paths(comm->context, call))
        return false;
    const int64_t tokens = moebit_tensor_rows(&args->x);
    const bool nvfp4 = args->weights && args->weights->w13.plain.format == MOEBIT_FORMAT_NVFP4;
    const bool few = nvfp4 && tokens > 0 && tokens <= call->rank_share.parallel.token_threshold;
    numerics->input_scales = few ? MOEBIT_INPUT_SCALES_MAX : MOEBIT_INPUT_SCALES_PER_EXPERT;
    if (numerics->preset == MOEBIT_PRESET_TRTLLM ||
        numerics->preset == MOEBIT_PRESET_DEEPGEMM_NVFP4)
        numerics->preset = few ? MOEBIT_PRESET_TRTLLM : MOEBIT_PRESET_DEEPGEMM_NVFP4;
    /* Every rank is given the whole term, which an all-reduce must add once. */
    if (few && comm->config.rank > 0)
        call->reduction.args.shared_output = (moebit_tensor){0};
    moebit_take_path(&call->rank_share, few ? MOEBIT_SCHEME_TEP : MOEBIT_SCHEME_SP_PER_ROUTE);
    return true;
}
